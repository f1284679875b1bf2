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

from v2serve.cli.readings import Work
from v2serve.cli.remote import DEFAULT_URL, ApiKeyFile, CaFile, ClientCert, ClientKey, Remote, Url, model_path
from v2serve.cli.typed_requests import INPUTS_HELP, typed_parameters, typed_request
from v2serve.envelopes import InvalidRequest, Spec, V2Error
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.v2.rest import decode_request
from v2serve.envelopes.messages import JSON_LENGTH_HEADER
from v2serve.envelopes.signature import Signature
from v2serve.server.options import STATUS_PATH

from .advice import Level, advise, knee
from .clients import make_load, on_the_wire

_LEAST_DEFAULT_CLIENTS, _MOST_DEFAULT_CLIENTS = 16, 512
_HEADING = "Clients  Requests/s    p50 ms    p99 ms   Batch  Workers busy  Failed"
_LOCAL = ("127.0.0.1", "localhost", "::1")


def bench(
    model: Annotated[str, Argument(help="A model of a running server.")],
    inputs: Annotated[list[str] | None, Argument(help=f"{INPUTS_HELP}  [default: made from the signature]")] = None,
    param: Annotated[list[str] | None, Option("--param", "-p", help="NAME=VALUE, a request parameter.")] = None,
    version: Annotated[str | None, Option(help="The model's version.")] = None,
    path: Annotated[str | None, Option(help="Send the file as it is to this route, like /predictions/NAME.")] = None,
    seconds: Annotated[float, Option(min=0.1, max=600, help="At each level.")] = 2,
    max_clients: Annotated[int | None, Option(min=1, max=4096, help="[default: twice what fills the batches]")] = None,
    plot: Annotated[Path | None, Option(help="Draw the curve in this .png, .svg or .pdf.")] = None,
    url: Url = DEFAULT_URL,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
) -> None:
    """Load a running server with more and more clients, and say what limits a model and which setting to change."""
    plotter, server = plot and _plotter(plot), Remote(url, api_key_file, ca_file, client_cert, client_key)
    server.ask(model_path(model, version))  # it says why, if the model cannot answer
    described = _find(server.ask(STATUS_PATH), model, version)
    if inputs:
        body, headers = typed_request(inputs, param or [], (), lambda: described["inputs"])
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
        raise error if inputs else InvalidRequest(f"a made-up request failed, so give one: {error}") from None
    filling = 2 * described["window"] * len(described["devices"])
    most = max_clients or min(max(_LEAST_DEFAULT_CLIENTS, filling), _MOST_DEFAULT_CLIENTS)
    print(
        f"{model} {described['version']}: a {'given' if inputs else 'made-up'} request of {len(body)} bytes",
        _HEADING,
        sep="\n\n",
    )
    request, levels = on_the_wire(server, route, body, headers), []
    for clients in sorted({*(1 << power for power in range(most.bit_length())), most}):
        levels.append(_measure(server, request, clients, seconds, described))
        print(_row(levels[-1]), flush=True)
    if not (best := knee(levels).load).rate:
        raise InvalidRequest(f"no request was answered under load: {dict(best.failures)}")
    more = "it may not be the most: raise --max-clients" if best.clients == most else "more gain little"
    print(f"\n{best.clients} clients get {best.rate:.1f} requests a second, and {more}.")
    print(*advise(levels, is_json=JSON_LENGTH_HEADER not in headers), sep="\n")
    if plot and plotter:
        plotter.draw(levels, f"{model} {described['version']}", plot)
        print(f"The curve is in {plot}.")


def _plotter(file: Path) -> ModuleType:
    """Before the minutes of load, not after them."""
    try:
        from . import plot
    except ModuleNotFoundError:
        raise BadParameter("--plot needs matplotlib: in the clone, pip install '.[plot]'") from None
    if file.suffix.lower()[1:] not in plot.FORMATS or not file.parent.is_dir():
        raise BadParameter(f"--plot: expected a file like curve.png, in a folder that exists, got {str(file)!r}")
    return plot


def _find(reading: dict[str, Any], name: str, version: str | None) -> dict[str, Any]:
    for own in reading["models"]:
        is_wanted = own["version"] in (version, f"{version}.0") if version else own.get("is_default")
        if own["name"] == name and is_wanted and "counts" in own:
            return dict(own)
    raise InvalidRequest(f"model {name!r} is no longer loaded")


def _made_up(model: dict[str, Any], parameters: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The request of its warm-up, if the server has kept that."""
    if model["example"]:
        example = decode_request(model["example"])
        return encode_request(example.inputs.values(), example.parameters | parameters)
    if not model["inputs"]:
        raise InvalidRequest(f"model {model['name']!r} declares no inputs: give a request")
    specs = {
        own["name"]: Spec(own["datatype"], own["shape"], own["name"] in model["optional"]) for own in model["inputs"]
    }
    return encode_request(Signature(specs, {}, {}, batched=False).made_up_inputs().values(), parameters)


def _measure(server: Remote, request: bytes, clients: int, seconds: float, model: dict[str, Any]) -> Level:
    before = server.ask(STATUS_PATH)
    psutil.cpu_percent()
    load = uvloop.run(make_load(server, request, clients, seconds))
    machine_share, after = psutil.cpu_percent() / 100, server.ask(STATUS_PATH)
    work = Work.between(before, after, _find(after, model["name"], model["version"]))
    if load.latencies and not work.requests:
        raise BadParameter(f"the requests do not go to version {model['version']} of {model['name']!r}")
    if (unseen := min(len(load.latencies), int(work.failed) - load.failures.total())) > 0:
        load.failures["an error in the middle of a stream"] = unseen
        del load.latencies[-unseen:]
    return Level(load, work, machine_share * (server.address.hostname in _LOCAL))


def _row(level: Level) -> str:
    load, work = level.load, level.work
    p50, p99 = 1000 * np.percentile(load.latencies or [np.nan], [50, 99])
    return (
        f"{load.clients:7}{load.rate:12.1f}{p50:10.1f}{p99:10.1f}{work.per_forward('requests'):8.1f}"
        f"{work.busy('runner'):14.0%}{load.failures.total():8}"
    )
