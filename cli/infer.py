"""`v2serve infer`."""

import http.client
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import numpy as np
from typer import Argument, BadParameter, Option

from v2serve.envelopes import InvalidRequest, Tensor, V2Error
from v2serve.envelopes.client import encode_request, readable
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.codecs.plain import text_role
from v2serve.envelopes.codecs.rest import decode_reply, encode_tensor
from v2serve.envelopes.datatypes import objects, widen
from v2serve.envelopes.errors import Kind, Mismatch
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, ROWS_PARAMETER
from v2serve.envelopes.outputs import to_array, to_tensor

_EVENTS = "text/event-stream"


def infer(
    model: Annotated[str, Argument(help="The model's name.")],
    inputs: Annotated[
        list[str],
        Argument(
            help="A file that holds a V2 request (- for standard input), or NAME=VALUE for each input. "
            "A value is text, JSON like [[1, 2]], or @FILE. Repeat a name for more rows."
        ),
    ],
    param: Annotated[list[str] | None, Option("--param", "-p", help="NAME=VALUE, a request parameter.")] = None,
    output: Annotated[list[str] | None, Option("--output", "-o", help="Ask only for this output.")] = None,
    url: Annotated[str, Option(help="The server.")] = "http://127.0.0.1:8080",
    version: Annotated[str | None, Option(help="The model's version.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the outputs as JSON, in full.")] = False,
) -> None:
    """Send one request, and print its outputs. A stream is printed as it comes, unless with --json."""
    path = f"/v2/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")
    if len(inputs) == 1 and ("=" not in inputs[0] or _is_file(inputs[0])):
        if param or output:
            raise BadParameter("a request from a file has its own parameters and outputs")
        body, headers = _read(inputs[0]), {"Content-Type": "application/json"}
    else:
        with _reply(url, path) as reply:
            declared = {spec["name"]: spec for spec in json.load(reply)["inputs"]}
        tensors = [_tensor(name, values, declared) for name, values in _pairs(inputs).items()]
        parameters = {name: _parameter(values) for name, values in _pairs(param or []).items()}
        body, headers = encode_request(tensors, parameters, output or ())
    with _reply(url, f"{path}/infer", body, headers | ({} if as_json else {"Accept": _EVENTS})) as reply:
        if reply.getheader("Content-Type", "").startswith(_EVENTS):
            return _print_stream(reply)
        outputs, reply_parameters = decode_reply(reply.read(), reply.getheader(JSON_LENGTH_HEADER))
    if not as_json:
        return _print(outputs, reply_parameters)
    document = {"outputs": [encode_tensor(tensor, None) for tensor in outputs.values()]}
    return print(dumps({**document, "parameters": reply_parameters} if reply_parameters else document).decode())


def _print_stream(reply: http.client.HTTPResponse) -> None:
    """One row's text runs on, and the last chunk's other outputs follow it. Any other chunk is printed whole."""
    rest = None
    try:
        for event in _events(reply):
            outputs, parameters = decode_reply(event, None)
            name = text_role([{"name": own.name, "datatype": own.datatype} for own in outputs.values()], "text")
            if name and outputs[name].data.size == 1 and ROWS_PARAMETER not in parameters:
                print(outputs.pop(name).data.item().decode(), end="", flush=True)
                rest = outputs, parameters
            else:
                _print(outputs, parameters)
                sys.stdout.flush()
    finally:
        if rest:
            print()
    if rest:
        _print(*rest)


def _events(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    unread = b""
    while piece := reply.read1():  # reading by lines would take a broken connection for the end
        *events, unread = (unread + piece).split(b"\n\n")
        for event in events:
            if event.startswith(b'data: {"error"'):
                raise V2Error(Kind.INTERNAL, f"the stream failed: {json.loads(event[6:])['error']}")
            yield event.removeprefix(b"data: ")


def _print(outputs: dict[str, Tensor], reply_parameters: dict[str, Any]) -> None:
    for tensor in outputs.values():
        # numpy's own format would write every number with an exponent, once one of them is small.
        with np.printoptions(formatter={"float_kind": "{:.6g}".format}, linewidth=100, threshold=200):
            text = np.array2string(widen(readable(tensor)), separator=", ")
        print(f"{tensor.name}  {tensor.datatype} {list(tensor.shape)}\n  " + text.replace("\n", "\n  "))
    for name, value in reply_parameters.items():
        print(f"{name} = {json.dumps(value)}")


@contextmanager
def _reply(
    url: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
) -> Iterator[http.client.HTTPResponse]:
    try:
        address = urlsplit(url if "://" in url else f"http://{url}")
        kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        connection = kind(address.netloc, timeout=600)
        connection.request("GET" if body is None else "POST", address.path.rstrip("/") + path, body, headers or {})
        with connection.getresponse() as response:
            if response.status != 200:
                raise _refusal(response.status, response.read())
            yield response
    except BrokenPipeError:  # of standard output, as under `head`
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise V2Error(Kind.UNAVAILABLE, f"no answer from {url} ({error}): is `v2serve start` running?") from None


def _refusal(status: int, reply: bytes) -> V2Error:
    try:
        message = json.loads(reply)["error"]
    except (ValueError, KeyError, TypeError):
        message = reply[:200].decode(errors="replace")
    return V2Error(Kind.from_http(status), f"{message} (HTTP {status})")


def _pairs(arguments: list[str]) -> dict[str, list[str]]:
    pairs: dict[str, list[str]] = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals:
            raise BadParameter(f"expected NAME=VALUE, got {argument!r}")
        pairs.setdefault(name, []).append(value)
    return pairs


def _tensor(name: str, values: list[str], declared: dict[str, Any]) -> Tensor:
    spec = declared.get(name) or (next(iter(declared.values())) if len(declared) == 1 else {})
    if spec.get("datatype") != "BYTES":
        try:
            rows = [_numbers(value) for value in values]
            return to_tensor(name, rows[0] if len(rows) == 1 else rows)
        except (ValueError, Mismatch, V2Error):
            if spec:
                raise InvalidRequest(
                    f"input {name!r}: expected {spec['datatype']} numbers, like [[1, 2]], got {values}"
                ) from None
    return Tensor(name, "BYTES", objects([element for value in values for element in _elements(value)]))


def _numbers(value: str) -> Any:
    if value.startswith("@") and value.endswith(".npy") and _is_file(value[1:]):
        return np.load(value[1:], allow_pickle=False)
    text = _read(value[1:]).decode("utf-8-sig") if value.startswith("@") and _is_file(value[1:]) else value
    array = to_array(json.loads(text if text.lstrip().startswith("[") else f"[{text}]"))
    if array.dtype.kind == "O":
        raise ValueError
    return array


def _elements(value: str) -> list[bytes]:
    if value.startswith("@") and (_is_file(value[1:]) or (" " not in value and Path(value).suffix)):
        return [_read(value[1:])]
    parsed = _parameter([value])
    is_list = isinstance(parsed, list) and parsed and all(isinstance(item, str) for item in parsed)
    return [text.encode(errors="surrogateescape") for text in (parsed if is_list else [value])]


def _parameter(values: list[str]) -> Any:
    if len(values) > 1:
        return values
    try:
        return json.loads(values[0])
    except ValueError:
        return values[0]


def _is_file(name: str) -> bool:
    try:
        return Path(name).is_file()
    except OSError:  # too long to be a file's name
        return False


def _read(name: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{name}: {error.strerror}") from None
