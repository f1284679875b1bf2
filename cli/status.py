"""`v2serve status`, `load`, `unload` and `release`."""

import json
import sys
import time
from collections import Counter
from typing import Annotated, Any
from urllib.parse import quote

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from v2serve.common.sizes import budget_lines, megabytes
from v2serve.envelopes import InvalidRequest
from v2serve.server.models.pin_report import pinned_lines
from v2serve.server.options import STATUS_PATH

from .pipeline_times import pipeline_lines
from .readings import Activity, Reading, read_status
from .remote import Remote, calls_server

_COLUMNS = (
    *("Model", "Version", "State", "Workers", "Requests/s", "Busy"),
    *("Answered", "Failed", "Batch size", "Mean ms", "In queue"),
    *("Memory", "Loads", "Evictions"),
)


@calls_server
def status(
    server: Remote,
    model: Annotated[str | None, Argument(help="Show only this model.")] = None,
    seconds: Annotated[float, Option(min=0.1, max=600, help="How many seconds to measure the rates over.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print the server's raw counts as JSON.")] = False,
) -> None:
    """Show a running server's models, their rates and batch sizes, and where their time goes."""
    before = read_status(server)
    names = sorted({*(row.name for row in before.models), *(pin["name"] for pin in before.pinned["models"])})
    if model and model not in names:
        raise InvalidRequest(f"no model named {model!r}; the server has {names}")
    if as_json:
        raw = server.ask(STATUS_PATH)
        print(json.dumps(_only(raw, model) | {"pinned": _only(raw["pinned"], model)}))
        return
    time.sleep(seconds)
    after = read_status(server)
    table, notes = Table(*_COLUMNS, box=None, pad_edge=False), []
    for row in after.models:
        if model not in (None, row.name):
            continue
        label = f"{row.name} {row.version}"
        cells = [row.name, f"{row.version}*" if row.is_default else row.version, row.state.lower()]
        if row.state == "READY" and not row.is_loaded:
            cells[-1] = "on demand"
        if row.counts:
            total = Activity.between(Reading(), after, row)
            cells += _cells(Activity.between(before, after, row), total)
            shares = [f"{stage} {share:.0%}" for stage, share in total.stage_shares.items() if share >= 0.005]
            if row.uses:
                notes += pipeline_lines(label, total)
            elif shares:
                notes.append(f"{label}: its workers' time goes to {', '.join(shares)}")
        if row.unbatched_reason:
            notes.append(f"{label} gets a forward for each request: {row.unbatched_reason}")
        if row.reason:
            notes.append(f"{label}: {row.reason}")
        table.add_row(*map(Text, cells))
    notes += budget_lines(after.memory)
    notes += pinned_lines(_only(after.pinned, model), server.url)
    Console(highlight=False, width=1000).print(table)
    legend = f"* is the default version. Requests/s and Busy are over {seconds:g} s; the rest, since the start."
    print("", *notes, f"The server is {'ready' if after.ready else 'not ready'}. {legend}", sep="\n")


@calls_server
def load(
    server: Remote,
    model: Annotated[str, Argument(help="A model in the server's store.")],
    version: Annotated[list[str] | None, Option(help="Serve only this version. May be repeated.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="The most requests, and rows, in one forward.")] = None,
    workers: Annotated[int | None, Option(min=1, help="How many workers to run on each GPU, or on the CPU.")] = None,
) -> None:
    """Load a model, load it again, or go back to one of its versions. The server needs --model-control."""
    asked = {
        "version_policy": version and {"specific": {"versions": version}},
        "max_batch_size": batch_size,
        "instance_group": workers and [{"count": workers}],
    }
    config = {name: value for name, value in asked.items() if value}
    reply = server.ask(
        f"/v2/repository/models/{quote(model, safe='')}/load",
        {"parameters": {"config": json.dumps(config)} if config else {}},
    )
    print(f"{model} is loaded, and serves version {_serving(server, model)}")
    _print_notes(reply)


@calls_server
def unload(server: Remote, model: Annotated[str, Argument(help="The model's name.")]) -> None:
    """Unload every version of a model, once its requests are answered. The server needs --model-control."""
    reply = server.ask(f"/v2/repository/models/{quote(model, safe='')}/unload", {})
    print(f"{model} is unloaded")
    _print_notes(reply)


@calls_server
def release(server: Remote, model: Annotated[str, Argument(help="The model's name.")]) -> None:
    """Drop a model's rollback and other pins, and serve it as a first start would. The server needs --model-control."""
    reply = server.ask(f"/v2serve/models/{quote(model, safe='')}/release", {})
    serving = _serving(server, model)
    print(f"{model} is released, and serves version {serving}" if serving else f"{model} is released, and unloaded")
    _print_notes(reply)


def _serving(server: Remote, model: str) -> str:
    ready = server.ask("/v2/repository/index", {"ready": True})
    return " and ".join(row["version"] for row in ready if row["name"] == model)


def _print_notes(reply: dict[str, Any]) -> None:
    if "released" in reply:
        print(f"note: no longer pinned: {reply['released']}", file=sys.stderr)
    if "warning" in reply:
        print(f"warning: {reply['warning']}", file=sys.stderr)


def _only(reading: dict[str, Any], name: str | None) -> dict[str, Any]:
    return reading | {"models": [row for row in reading["models"] if name in (None, row["name"])]}


def _cells(recent: Activity, total: Activity) -> list[str]:
    model = recent.model
    workers = [f"{count} on {device}" for device, count in Counter(model.devices).items()]
    busy = f"{recent.busy('runner'):.0%}"
    if model.precision:
        workers.append(model.precision)
    if model.feeders:
        workers.append(f"{model.feeders} feeders")
        busy += f", feeders {recent.busy('feeders'):.0%}"
    batch_size = f"{total.per_forward('requests'):.1f} of {model.batch_size} ({total.per_forward('rows'):.1f} rows)"
    return [
        ", ".join(workers),
        f"{recent.requests / recent.seconds:.1f}",
        busy,
        f"{total.counts['ok']:.0f}",
        f"{total.failed:.0f}",
        "-" if model.uses else batch_size,
        f"{total.milliseconds_per_request('request_seconds'):.1f}",
        f"{total.milliseconds_per_request('queue'):.1f}",
        ", ".join(f"{megabytes(size)} on {device}" for device, size in model.memory.items()),
        str(model.loads),
        str(model.evictions),
    ]
