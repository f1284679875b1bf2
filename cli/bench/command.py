"""`v2serve bench`: its request, its levels of load and its table."""

import mimetypes
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any
from urllib.parse import quote

import numpy as np
import psutil
import uvloop
from typer import Argument, BadParameter, Option

from v2serve.cli.readings import Activity, ModelStatus, Reading, read_status
from v2serve.cli.remote import Remote, calls_server, model_path
from v2serve.cli.typed_requests import INPUTS_HELP, typed_parameters, typed_request
from v2serve.envelopes import InvalidRequest, Spec, V2Error
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.v2.rest import decode_request
from v2serve.envelopes.messages import JSON_LENGTH_HEADER
from v2serve.envelopes.signature import Signature

from .advice import Level, advise, knee
from .clients import make_load, on_the_wire

_LEAST_DEFAULT_CLIENTS, _MOST_DEFAULT_CLIENTS = 16, 512
_HEADING = "Clients  Requests/s    p50 ms    p99 ms   Batch  Workers busy  Failed"
_LOCAL = ("127.0.0.1", "localhost", "::1")


@calls_server
def bench(
    server: Remote,
    model: Annotated[str, Argument(help="A model of a running server.")],
    inputs: Annotated[list[str] | None, Argument(help=f"{INPUTS_HELP}  [default: made from the signature]")] = None,
    param: Annotated[list[str] | None, Option("--param", "-p", help="A request parameter, as NAME=VALUE.")] = None,
    version: Annotated[str | None, Option(help="The version to call.  [default: the default one]")] = None,
    path: Annotated[str | None, Option(help="Send the file as it is to this route, like /predictions/NAME.")] = None,
    seconds: Annotated[float, Option(min=0.1, max=600, help="How long to run each number of clients.")] = 2,
    max_clients: Annotated[
        int | None, Option(min=1, max=4096, help="The most clients to try.  [default: twice what fills the batches]")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw latency against throughput in this .png, .svg or .pdf.")] = None,
) -> None:
    """Load a running server with more and more clients, and say what limits a model and which setting to change."""
    plotter = _plotter(plot) if plot else None
    server.ask(model_path(model, version))  # This raises the reason if the model cannot answer.
    described = _find(read_status(server), model, version)
    if inputs:
        body, headers = typed_request(inputs, param or [], (), lambda: described.inputs)
    else:
        body, headers = _made_up(described, typed_parameters(param or []))
    if path and (not inputs or JSON_LENGTH_HEADER in headers):
        raise BadParameter("--path needs a file that holds the request")
    if path and inputs:
        headers["Content-Type"] = mimetypes.guess_type(inputs[0])[0] or "application/octet-stream"
    route = quote("/" + path.lstrip("/"), "/:?=&%") if path else f"{model_path(model, version)}/infer"
    try:
        with server.reply(route, body, headers) as reply:
            reply.read()
    except V2Error as error:
        if inputs:
            raise
        raise InvalidRequest(f"a made-up request failed, so give one: {error}") from None
    filling = 2 * described.batch_size * len(described.devices)
    most = max_clients or min(max(_LEAST_DEFAULT_CLIENTS, filling), _MOST_DEFAULT_CLIENTS)
    origin = "given" if inputs else "made-up"
    print(f"{model} {described.version}: a {origin} request of {len(body)} bytes\n\n{_HEADING}")
    request, levels = on_the_wire(server, route, body, headers), []
    for clients in sorted({*(1 << power for power in range(most.bit_length())), most}):
        levels.append(_measure(server, request, clients, seconds, described))
        print(_row(levels[-1]), flush=True)
    best = knee(levels).load
    if not best.rate:
        raise InvalidRequest(f"no request was answered under load: {dict(best.failures)}")
    more = "it may not be the most: raise --max-clients" if best.clients == most else "more gain little"
    print(f"\n{best.clients} clients get {best.rate:.1f} requests a second, and {more}.")
    print(*advise(levels, is_json=JSON_LENGTH_HEADER not in headers), sep="\n")
    if plot and plotter:
        plotter.draw(levels, f"{model} {described.version}", plot)
        print(f"The curve is in {plot}.")


def _plotter(file: Path) -> ModuleType:
    """Imports the plotting module and checks the file, so that a mistake shows before the minutes of load."""
    try:
        from . import plot
    except ModuleNotFoundError:
        raise BadParameter("--plot needs matplotlib: in the clone, pip install '.[plot]'") from None
    if file.suffix.lower()[1:] not in plot.FORMATS or not file.parent.is_dir():
        raise BadParameter(f"--plot: expected a file like curve.png, in a folder that exists, got {str(file)!r}")
    return plot


def _find(reading: Reading, name: str, version: str | None) -> ModelStatus:
    for row in reading.models:
        is_wanted = row.version in (version, f"{version}.0") if version else row.is_default
        if row.name == name and is_wanted and row.counts:
            return row
    raise InvalidRequest(f"model {name!r} is no longer loaded")


def _made_up(model: ModelStatus, parameters: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    """Returns the request of the model's warm-up if the server has kept it, or else one made from the signature."""
    if model.example:
        example = decode_request(model.example)
        return encode_request(example.inputs.values(), example.parameters | parameters)
    if not model.inputs:
        raise InvalidRequest(f"model {model.name!r} declares no inputs: give a request")
    specs = {
        spec["name"]: Spec(spec["datatype"], spec["shape"], spec["name"] in model.optional) for spec in model.inputs
    }
    return encode_request(Signature(specs, {}, {}, batched=False).made_up_inputs().values(), parameters)


def _measure(server: Remote, request: bytes, clients: int, seconds: float, model: ModelStatus) -> Level:
    before = read_status(server)
    psutil.cpu_percent()
    load = uvloop.run(make_load(server, request, clients, seconds))
    machine_share, after = psutil.cpu_percent() / 100, read_status(server)
    activity = Activity.between(before, after, _find(after, model.name, model.version))
    if load.latencies and not activity.requests:
        raise BadParameter(f"the requests do not go to version {model.version} of {model.name!r}")
    unseen = min(len(load.latencies), int(activity.failed) - load.failures.total())
    if unseen > 0:
        load.failures["an error in the middle of a stream"] = unseen
        del load.latencies[-unseen:]
    return Level(load, activity, machine_share if server.address.hostname in _LOCAL else 0)


def _row(level: Level) -> str:
    load, activity = level.load, level.activity
    p50, p99 = 1000 * np.percentile(load.latencies or [np.nan], [50, 99])
    return (
        f"{load.clients:7}{load.rate:12.1f}{p50:10.1f}{p99:10.1f}{activity.per_forward('requests'):8.1f}"
        f"{activity.busy('runner'):14.0%}{load.failures.total():8}"
    )
