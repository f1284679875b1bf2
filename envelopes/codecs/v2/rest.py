"""The REST codec: JSON, with or without the binary tensor extension."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.json_reader import JsonBody, decode_data
from v2serve.envelopes.codecs.json_writer import as_event, dumps, encode_data
from v2serve.envelopes.datatypes import Array, parse_datatype
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.extensions import refuse_shared_memory
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import (
    JSON_LENGTH_HEADER,
    Answer,
    Buffer,
    Parameters,
    Reply,
    Request,
    StreamEncoder,
    Tensor,
)
from v2serve.envelopes.params import parse_bool
from v2serve.envelopes.shapes import parse_shape

from . import layouts
from .raw import decode_raw, encode_raw
from .raw_request import decode_bare

_NOTHING = memoryview(b"")


class _Tail:
    """The bytes after the JSON, handed out in order."""

    def __init__(self, view: memoryview) -> None:
        self.left = view

    def take(self, size: object) -> memoryview:
        if type(size) is not int or size < 0:
            raise Mismatch(f"expected binary_data_size as a count of bytes, got {show(size)}")
        if size > len(self.left):
            raise Mismatch(f"expected {size} bytes of binary data (binary_data_size), got {len(self.left)}")
        taken, self.left = self.left[:size], self.left[size:]
        return taken


def decode_request(body: Any, json_length: str | None = None) -> Request:
    """`body` is bytes or text, or what TorchServe has parsed already."""
    if isinstance(body, str):
        body = body.encode("utf-8", "surrogatepass")
    if not isinstance(body, Buffer):
        return _decode_document(body, _Tail(_NOTHING))
    text, tail = _split(body, json_length)
    if (request := layouts.recall(text, tail)) is None:
        request = _decode_document(text.parse(), _Tail(tail))
        layouts.remember(text, tail, request)
    return request


def _decode_document(document: Any, tail: _Tail) -> Request:
    if not isinstance(document, dict):
        raise InvalidRequest(f'expected a JSON object with "inputs", got {show(document)}')
    if "inputs" not in document:
        hint = " (this is a V1 request)" if "instances" in document else ""
        raise InvalidRequest(f'expected "inputs", a list of tensors, got only {show(list(document))}{hint}')
    inputs = _decode_tensors(document["inputs"], "input", tail)
    if not inputs:
        raise InvalidRequest('expected at least one tensor in "inputs"')
    outputs: dict[str, Parameters] = {}
    for name, entry in _named_entries(document["outputs"], "output") if "outputs" in document else ():
        outputs[name] = _parameters(entry, "output", name)
    request = Request(inputs, _id(document.get("id")), _parameters(document, "the request"), outputs, {})
    for output in (None, *outputs) if outputs or request.parameters else ():
        _wants_binary(request, output)  # refuse a bad flag before the model runs
    return request


def encode_reply(answer: Answer) -> Reply:
    request = answer.request
    document: dict[str, Any] = {"model_name": answer.model_name}
    if answer.model_version is not None:
        document["model_version"] = answer.model_version
    if request.id is not None:
        document["id"] = request.id
    if answer.parameters:
        document["parameters"] = answer.parameters
    tail: list[bytes] = []
    document["outputs"] = entries = []
    for tensor in answer.outputs:
        entries.append(encode_tensor(tensor, tail if _wants_binary(request, tensor.name) else None))
    header = dumps(document)
    return Reply(200, b"".join([header, *tail]), len(header)) if tail else Reply(200, header)


class _Events(StreamEncoder):
    """Each chunk is a server-sent event that holds a JSON reply. An answer that comes whole is a plain reply."""

    def chunk(self, answer: Answer) -> bytes:
        return as_event(encode_reply(replace(answer, request=Request({}, answer.request.id))).body)

    def __call__(self, answer: Answer) -> Reply:
        return encode_reply(answer)


def encode_tensor(tensor: Tensor, tail: list[bytes] | None) -> dict[str, Any]:
    """A tensor's JSON entry. Its data goes to `tail` instead, if there is one."""
    entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.data.shape}
    if tensor.parameters:
        entry["parameters"] = tensor.parameters
    if tail is not None:
        tail.append(encode_raw(tensor.data))
        entry["parameters"] = {**tensor.parameters, "binary_data_size": len(tail[-1])}
        return entry
    try:
        entry["data"] = encode_data(tensor.data)
    except UnicodeDecodeError:
        raise InvalidRequest(
            f"output {show(tensor.name)} holds bytes that are not UTF-8, which JSON cannot carry: "
            'ask for binary, with the request parameter "binary_data_output": true'
        ) from None
    return entry


def decode_reply(body: Buffer, json_length: int | str | None) -> tuple[dict[str, Tensor], Parameters]:
    """The client's side: a successful reply's outputs and parameters."""
    text, tail = _split(body, None if json_length is None else str(json_length))
    document = text.parse()
    return _decode_tensors(document["outputs"], "output", _Tail(tail)), document.get("parameters", {})


def _split(body: Buffer, json_length: str | None) -> tuple[JsonBody, memoryview]:
    if json_length is None:
        return JsonBody(body), _NOTHING
    view = memoryview(body).toreadonly()
    digits = json_length.strip()
    split = int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 20 else 0
    if not 0 < split <= len(view):
        raise InvalidRequest(
            f"expected Inference-Header-Content-Length between 1 and the body's {len(view)} bytes, "
            f"got {show(json_length)}"
        )
    return JsonBody(view[:split]), view[split:]


def _decode_tensors(entries: object, role: str, tail: _Tail) -> dict[str, Tensor]:
    tensors, strings = {}, 0
    for name, entry in _named_entries(entries, role):
        if parameters := _parameters(entry, role, name):
            refuse_shared_memory(role, name, parameters)
        try:
            datatype = parse_datatype(entry.get("datatype"))
            binary = parameters.get("binary_data_size") is not None
            data = _decode_tensor_data(entry, datatype, tail if binary else None)
        except Mismatch as error:
            raise InvalidRequest(f"{role} {show(name)}: {error}") from None
        if datatype == "BYTES":
            active_limits.get().check_strings(strings := strings + data.size)
        tensors[name] = Tensor(name, datatype, data, parameters, not binary)
    if tail.left:
        raise InvalidRequest(
            f"{len(tail.left)} bytes of binary data are left over after the binary_data_size of {show(list(tensors))}"
        )
    return tensors


def _decode_tensor_data(entry: dict[str, Any], datatype: str, tail: _Tail | None) -> Array:
    shape = parse_shape(entry.get("shape"))
    data = entry.get("data")
    if tail is None:
        if data is None:
            raise Mismatch('expected "data", or the parameter binary_data_size, got neither')
        return decode_data(data, datatype, shape)
    if data is not None and not _is_empty(data, datatype):
        raise Mismatch('expected either "data" or the parameter binary_data_size, got both')
    return decode_raw(tail.take(entry["parameters"]["binary_data_size"]), datatype, shape)


def _is_empty(data: Any, datatype: str) -> bool:
    return decode_data(data, datatype, [-1]).size == 0


def _named_entries(entries: object, role: str) -> Iterable[tuple[str, dict[str, Any]]]:
    if not entries and (entries is None or isinstance(entries, list | dict | str)):
        return ()
    if not isinstance(entries, list):
        raise InvalidRequest(f'expected "{role}s" as a list, got {show(entries)}')
    active_limits.get().check_tensors(len(entries))
    named: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise InvalidRequest(f'{role} {index}: expected an object with a "name", got {show(entry)}')
        name = entry.get("name")
        if not isinstance(name, str) or not _is_unicode(name):
            raise InvalidRequest(f'{role} {index}: expected a "name" in valid Unicode, got {show(name)}')
        if name in named:
            raise InvalidRequest(f"{role} {show(name)} is named twice")
        named[name] = entry
    return named.items()


def _parameters(holder: dict[str, Any], owner: str, name: str | None = None) -> Parameters:
    parameters = holder.get("parameters")
    if isinstance(parameters, dict):
        return parameters
    if parameters is None or parameters in ([], ""):
        return {}
    owner = owner if name is None else f"{owner} {show(name)}"
    raise InvalidRequest(f'expected the "parameters" of {owner} as an object, got {show(parameters)}')


def _id(value: object) -> str | None:
    if value is None:
        return None
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or not _is_unicode(value):
        raise InvalidRequest(f'expected "id" as a string in valid Unicode, got {show(value)}')
    return value


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _wants_binary(request: Request, output: str | None) -> bool:
    name = "binary_data"
    flag = request.outputs[output].get(name) if output in request.outputs else None
    if flag is None:
        name = "binary_data_output"
        flag = request.parameters.get(name)
    try:
        return flag is not None and parse_bool(flag)
    except ValueError:
        raise InvalidRequest(f"parameter {name!r}: expected true or false, got {show(flag)}") from None


def _decode(body: Any, headers: dict[str, str], model: Served) -> Request:
    if (json_length := headers.get(JSON_LENGTH_HEADER)) == "0" and isinstance(body, Buffer):
        return decode_bare(body, model.info)
    return decode_request(body, json_length)


CODEC = Codec(lambda body, headers, model: (_decode(body, headers, model), encode_reply))
STREAM_CODEC = Codec(lambda body, headers, model: (_decode(body, headers, model), _Events()))
