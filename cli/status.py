"""`v2serve status`, `load` and `unload`."""

import json
import time
from collections import Counter
from typing import Annotated, Any
from urllib.parse import quote

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from v2serve.envelopes import InvalidRequest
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
    if model and model not in (names := sorted({own["name"] for own in before["models"]})):
        raise InvalidRequest(f"no model named {model!r}; the server has {names}")
    if as_json:
        return print(json.dumps(before | {"models": _named(before, model)}))
    time.sleep(seconds)
    after = server.ask(STATUS_PATH)
    table, notes = Table(*_COLUMNS, box=None, pad_edge=False), []
    for own in _named(after, model):
        cells = [own["name"], own["version"] + "*" * own.get("is_default", False), own["state"].lower()]
        if "counts" in own:
            cells += _cells(Work.between(before, after, own), ever := Work.between(None, after, own))
            shares = [f"{stage} {share:.0%}" for stage, share in ever.stage_shares.items() if share >= 0.005]
            notes += [f"{own['name']} {own['version']}: its workers' time goes to {', '.join(shares)}"] * bool(shares)
        notes += [f"{own['name']} {own['version']}: {own['reason']}"] * bool(own["reason"])
        table.add_row(*map(Text, cells))
    Console(highlight=False, width=1000).print(table)
    legend = f"* is the default version. Requests/s and Busy are over {seconds:g} s; the rest, since the start."
    return print("", *notes, f"The server is {'ready' if after['ready'] else 'not ready'}. {legend}", sep="\n")


def load(
    model: Annotated[str, Argument(help="A model in the server's store.")],
    version: Annotated[
        list[str] | None, Option(help="Serve only this one. Repeat it for more.  [default: all]")
    ] = None,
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
    server.ask(f"/v2/repository/models/{quote(model, safe='')}/load", {"parameters": {"config": json.dumps(config)}})
    serving = [own["version"] for own in server.ask("/v2/repository/index", {"ready": True}) if own["name"] == model]
    print(f"{model} is loaded, and serves version {' and '.join(serving)}")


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
    server.ask(f"/v2/repository/models/{quote(model, safe='')}/unload", {})
    print(f"{model} is unloaded")


def _named(reading: dict[str, Any], name: str | None) -> list[dict[str, Any]]:
    return [own for own in reading["models"] if name in (None, own["name"])]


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
