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

from v2serve.envelopes import InvalidRequest
from v2serve.server.models.pin_report import pinned_lines
from v2serve.server.options import STATUS_PATH

from .readings import Work
from .remote import DEFAULT_URL, ApiKeyFile, CaFile, ClientCert, ClientKey, Remote, Url

_COLUMNS = (
    "Model",
    "Version",
    "State",
    "Workers",
    "Requests/s",
    "Busy",
    "Answered",
    "Failed",
    "Batch",
    "Mean ms",
    "In queue",
)


def status(
    model: Annotated[str | None, Argument(help="Only this one.")] = None,
    seconds: Annotated[float, Option(min=0.1, max=600, help="The time over which rates are taken.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print the server's counts as they are.")] = False,
    url: Url = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
) -> None:
    """Show a running server's models, their rates and batch sizes, and where their time goes."""
    server = Remote(url, api_key_file, ca_file, client_cert, client_key)
    before = server.ask(STATUS_PATH)
    names = sorted({row["name"] for row in (*before["models"], *before["pinned"]["models"])})
    if model and model not in names:
        raise InvalidRequest(f"no model named {model!r}; the server has {names}")
    if as_json:
        return print(json.dumps(_only(before, model) | {"pinned": _only(before["pinned"], model)}))
    time.sleep(seconds)
    after = server.ask(STATUS_PATH)
    table, notes = Table(*_COLUMNS, box=None, pad_edge=False), []
    for row in _only(after, model)["models"]:
        label = f"{row['name']} {row['version']}"
        cells = [row["name"], f"{row['version']}*" if row.get("is_default") else row["version"], row["state"].lower()]
        if "counts" in row:
            ever = Work.between(None, after, row)
            cells += _cells(Work.between(before, after, row), ever)
            shares = [f"{stage} {share:.0%}" for stage, share in ever.stage_shares.items() if share >= 0.005]
            if shares:
                notes.append(f"{label}: its workers' time goes to {', '.join(shares)}")
        if row.get("unbatched_reason"):
            notes.append(f"{label} gets a forward for each request: {row['unbatched_reason']}")
        if row["reason"]:
            notes.append(f"{label}: {row['reason']}")
        table.add_row(*map(Text, cells))
    notes += pinned_lines(_only(after["pinned"], model), url)
    Console(highlight=False, width=1000).print(table)
    legend = f"* is the default version. Requests/s and Busy are over {seconds:g} s; the rest, since the start."
    return print("", *notes, f"The server is {'ready' if after['ready'] else 'not ready'}. {legend}", sep="\n")


def load(
    model: Annotated[str, Argument(help="A model in the server's store.")],
    version: Annotated[list[str] | None, Option(help="Serve only this one. Repeat it for more.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="The most requests, and rows, in one forward.")] = None,
    workers: Annotated[int | None, Option(min=1, help="For each GPU, or on the CPU.")] = None,
    url: Url = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
) -> None:
    """Load a model, load it again, or go back to one of its versions. The server needs --model-control."""
    server = Remote(url, api_key_file, ca_file, client_cert, client_key)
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


def unload(
    model: Annotated[str, Argument(help="The model's name.")],
    url: Url = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
) -> None:
    """Unload every version of a model, once its requests are answered. The server needs --model-control."""
    server = Remote(url, api_key_file, ca_file, client_cert, client_key)
    reply = server.ask(f"/v2/repository/models/{quote(model, safe='')}/unload", {})
    print(f"{model} is unloaded")
    _print_notes(reply)


def release(
    model: Annotated[str, Argument(help="The model's name.")],
    url: Url = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
) -> None:
    """Drop a model's rollback and other pins, and serve it as a first start would. The server needs --model-control."""
    server = Remote(url, api_key_file, ca_file, client_cert, client_key)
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


def _cells(now: Work, ever: Work) -> list[str]:
    model = now.model
    workers = [f"{count} on {device}" for device, count in Counter(model["devices"]).items()]
    workers += [model["precision"]] * bool(model["precision"]) + [f"{model['feeders']} feeders"] * bool(
        model["feeders"]
    )
    return [
        ", ".join(workers),
        f"{now.requests / now.seconds:.1f}",
        f"{now.busy('runner'):.0%}" + f", feeders {now.busy('feeders'):.0%}" * bool(model["feeders"]),
        f"{ever.counts['ok']:.0f}",
        f"{ever.failed:.0f}",
        f"{ever.per_forward('requests'):.1f} of {model['window']} ({ever.per_forward('rows'):.1f} rows)",
        f"{ever.milliseconds('request_seconds'):.1f}",
        f"{ever.milliseconds('queue'):.1f}",
    ]
