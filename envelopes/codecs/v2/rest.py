"""The REST codec: JSON, with or without the binary tensor extension."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.json_reader import (
    CutList,
    cut_out_numbers,
    decode_cut_list,
    decode_data,
    parse_body,
    split_values,
)
from v2serve.envelopes.codecs.json_writer import as_event, dumps, encode_data
from v2serve.envelopes.datatypes import Array, parse_datatype
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.extensions import hides_session_id, refuse_shared_memory
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import (
    JSON_LENGTH_HEADER,
    Answer,
    Buffer,
    Parameters,
    Reply,
    ReplyTemplate,
    Request,
    StreamEncoder,
    Tensor,
)
from v2serve.envelopes.params import parse_bool
from v2serve.envelopes.shapes import parse_shape

from . import layouts
from .raw import decode_raw, encode_raw, raw_reader
from .raw_request import decode_bare

_NOTHING = memoryview(b"")
# Printable ASCII with no quote or backslash reads as it is written, so any such id can take another's place.
_PLAIN_ID = re.compile(rb'"id": ?"([ !#-\[\]-~]*)"')
_PLAIN_SESSION_ID = re.compile(rb'"sequence_id": ?(?:([1-9]\d{0,19})(?=[,}])|"([ !#-\[\]-~]+)")')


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
    if not isinstance(body, Buffer):
        if not isinstance(body, str):
            return _decode_document(body, _Tail(_NOTHING))
        body = body.encode("utf-8", "surrogatepass")
    return _decode_split(*_split(body, json_length))


def _decode_in_session(body: Buffer, json_length: str | None) -> Request:
    """Decodes the request with a fixed id in the place of its session's, which it then puts back."""
    text, tail = _split(body, json_length)
    pieces = _PLAIN_SESSION_ID.split(text)
    if len(pieces) == 4:
        before, number, name, after = pieces
        request = _decode_split(b'%s"sequence_id":-1%s' % (before, after), tail)
        if request.parameters.get("sequence_id") == -1:  # else the match was not among the request's own parameters
            request.parameters["sequence_id"] = int(number) if number else name.decode()
            return request
    return _decode_split(text, tail)


def _decode_split(text: bytes, tail: memoryview) -> Request:
    outline, lists = (text, []) if tail else cut_out_numbers(text)

    # Most requests have the very same outline as an earlier one, but for a plain id.
    pieces = _PLAIN_ID.split(outline, 1)
    request_id = pieces.pop(1).decode() if len(pieces) > 1 else None
    layout = layouts.known.get((len(tail), *pieces))
    request = layout and layout.fill(tail or lists, request_id)
    if request:
        return request
    return _decode_parsed(text, tail, outline, lists, layout)


def _decode_parsed(
    text: bytes, tail: memoryview, outline: bytes, lists: list[CutList], tried: layouts.Layout | None
) -> Request:
    """Parses the outline to look for its layout, as an id with escapes or a list of texts needs."""
    parts = split_values(outline, lists) if len(outline) <= layouts.MAX_KEY_BYTES else None
    if parts is None:
        return _decode_in_full(text, tail)
    rest, request_id, values = parts
    key = ("rest", rest, len(tail))
    layout = layouts.known.get(key)
    is_valid_id = request_id is None or (type(request_id) is str and _is_unicode(request_id))
    if layout and layout is not tried and is_valid_id:
        request = layout.fill(tail or values, request_id)
        if request:
            if len(values) == len(lists):
                layouts.keep(layout, _outline_keys(outline, lists, tail, request_id))
            return request

    request = _decode_in_full(text, tail)
    keys = _outline_keys(outline, lists, tail, request_id) if len(values) == len(lists) else []
    _remember([key, *keys], request, values, is_binary=bool(tail))
    return request


def _outline_keys(outline: bytes, lists: list[CutList], tail: memoryview, request_id: object) -> list[Hashable]:
    """The key that `decode_request` looks up, if it reads the id rightly. A parameter may be named "id" too."""
    pieces = _PLAIN_ID.split(outline, 1)
    if len(pieces) == 1:
        return [(len(tail), outline)] if request_id is None else []
    before, _, after = pieces
    for probe in ("a", "b"):
        parts = split_values(b'%s"id":"%s"%s' % (before, probe.encode(), after), lists)
        if parts is None or parts[1] != probe:
            return []
    return [(len(tail), before, after)]


def _remember(keys: list[Hashable], request: Request, values: list[Any], is_binary: bool) -> None:
    """Remembers a layout whose inputs are all binary, or all lists in the JSON."""
    tensors = request.inputs.values()
    if any(tensor.from_json == is_binary for tensor in tensors):
        return
    if is_binary and not values:
        edges = accumulate((tensor.parameters["binary_data_size"] for tensor in tensors), initial=0)
        readers = [raw_reader(tensor.datatype) for tensor in tensors]
        layouts.remember(keys, request, readers, starmap(slice, pairwise(edges)))
    elif not is_binary and len(values) == len(tensors):
        decoders = [decode_data if type(data) is list else decode_cut_list for data in values]
        layouts.remember(keys, request, decoders, range(len(values)))


def _decode_in_full(text: bytes, tail: memoryview) -> Request:
    return _decode_document(parse_body(text, *cut_out_numbers(text)), _Tail(tail))


def _decode_document(document: Any, tail: _Tail) -> Request:
    if not isinstance(document, dict):
        raise InvalidRequest(f'expected a JSON object with "inputs", got {show(document)}')
    if "inputs" not in document:
        hint = " (this is a V1 request)" if "instances" in document else ""
        raise InvalidRequest(f'expected "inputs", a list of tensors, got only {show(list(document))}{hint}')
    inputs = _decode_tensors(document["inputs"], "input", tail)
    if not inputs:
        raise InvalidRequest('expected at least one tensor in "inputs"')
    named = _named_entries(document.get("outputs"), "output")
    outputs = {name: _parameters(entry, "output", name) for name, entry in named}
    request = Request(inputs, _id(document.get("id")), _parameters(document, "the request"), outputs, {})
    for output in (None, *outputs):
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
    if tail:
        return Reply(200, b"".join([header, *tail]), len(header))
    return Reply(200, header)


def _make_template(answer: Answer, encode: Encoder) -> ReplyTemplate | None:
    """Covers replies whose outputs are all binary, or all JSON."""
    flags = {_wants_binary(answer.request, tensor.name) for tensor in answer.outputs}
    if len(flags) != 1:
        return None
    is_binary = flags.pop()
    entries = [encode_tensor(tensor, [] if is_binary else None) for tensor in answer.outputs]
    for entry in entries:
        entry.pop("data", None)
    model = {"model_name": answer.model_name}
    if answer.model_version is not None:
        model["model_version"] = answer.model_version

    def write(request_id: str | None, arrays: Mapping[str, Array]) -> Reply:
        outputs = entries
        if not is_binary:
            outputs = [{**entry, "data": encode_data(arrays[entry["name"]])} for entry in entries]
        header = dumps(
            {**model, "outputs": outputs} if request_id is None else {**model, "id": request_id, "outputs": outputs}
        )
        if is_binary:
            return Reply(200, b"".join([header, *map(np.ndarray.tobytes, arrays.values())]), len(header))
        return Reply(200, header)

    return write


class _Events(StreamEncoder):
    """Each chunk is a server-sent event that holds a JSON reply. An answer that comes whole is a plain reply."""

    def chunk(self, answer: Answer) -> bytes:
        return as_event(encode_reply(replace(answer, request=Request({}, answer.request.id))).body)

    def __call__(self, answer: Answer) -> Reply:
        return encode_reply(answer)


def encode_tensor(tensor: Tensor, tail: list[bytes] | None) -> dict[str, Any]:
    """A tensor's JSON entry. Its data goes to `tail` instead, if there is one."""
    entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.data.shape}
    if tail is not None:
        raw = encode_raw(tensor.data)
        tail.append(raw)
        entry["parameters"] = {**tensor.parameters, "binary_data_size": len(raw)}
        return entry
    if tensor.parameters:
        entry["parameters"] = tensor.parameters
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
    document = parse_body(text, *cut_out_numbers(text))
    return _decode_tensors(document["outputs"], "output", _Tail(tail)), document.get("parameters", {})


def _split(body: Buffer, json_length: str | None) -> tuple[bytes, memoryview]:
    """Returns the JSON, and a view of the binary data after it."""
    if json_length is None:
        return bytes(body), _NOTHING
    view = memoryview(body).toreadonly()
    length = _parse_length(json_length)
    if not 0 < length <= len(view):
        raise InvalidRequest(
            f"expected Inference-Header-Content-Length between 1 and the body's {len(view)} bytes, "
            f"got {show(json_length)}"
        )
    return view[:length].tobytes(), view[length:]


@lru_cache(256)
def _parse_length(header: str) -> int:
    digits = header.strip()
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 20 else 0


def _decode_tensors(entries: object, role: str, tail: _Tail) -> dict[str, Tensor]:
    tensors, strings = {}, 0
    for name, entry in _named_entries(entries, role):
        parameters = _parameters(entry, role, name)
        refuse_shared_memory(role, name, parameters)
        try:
            datatype = parse_datatype(entry.get("datatype"))
            binary = parameters.get("binary_data_size") is not None
            data = _decode_tensor_data(entry, datatype, tail if binary else None)
        except Mismatch as error:
            raise InvalidRequest(f"{role} {show(name)}: {error}") from None
        if datatype == "BYTES":
            strings += data.size
            active_limits.get().check_strings(strings)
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
    if data is not None and decode_data(data, datatype, [-1]).size:
        raise Mismatch('expected either "data" or the parameter binary_data_size, got both')
    return decode_raw(tail.take(entry["parameters"]["binary_data_size"]), datatype, shape)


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
    if type(flag) is bool:
        return flag
    try:
        return flag is not None and parse_bool(flag)
    except ValueError:
        raise InvalidRequest(f"parameter {name!r}: expected true or false, got {show(flag)}") from None


def _decode(body: Any, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    json_length = headers.get(JSON_LENGTH_HEADER)
    if json_length == "0" and isinstance(body, Buffer):
        return decode_bare(body, model.info), encode_reply
    if model.info.sessions and hides_session_id(model.info):
        return _decode_in_session(body, json_length), encode_reply
    return decode_request(body, json_length), encode_reply


def _decode_streamed(body: Any, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    request, _ = _decode(body, headers, model)
    return request, _Events()


CODEC = Codec(_decode, make_template=_make_template)
STREAM_CODEC = Codec(_decode_streamed)
