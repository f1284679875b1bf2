"""Most clients send the same JSON around different numbers and ids. That JSON is checked once, and remembered.

Like the fast JSON path, this only ever accepts: a request that does not fit what is remembered is read in full.
"""

import itertools
import json
import re
from dataclasses import dataclass

from v2serve.envelopes.codecs.json_reader import JsonBody, decode_data
from v2serve.envelopes.errors import Mismatch
from v2serve.envelopes.messages import Parameters, Request, Tensor

from .raw import decode_raw

_MAX_LAYOUTS = 64
_MAX_OUTLINE_BYTES = 2048
# Printable ASCII with no quote or backslash: any such text can stand for another, and reads as it is written.
_PLAIN_ID = re.compile(rb'"id"[ \t\r\n]*:[ \t\r\n]*"([ !#-\[\]-~]*)"')

_Key = tuple[bytes, ...]


@dataclass(slots=True)
class _Layout:
    inputs: list[tuple[str, str, list[int], Parameters]]
    parameters: Parameters
    outputs: dict[str, Parameters]
    tail_bytes: int
    number: int
    """Stands for this layout in each request. It is never used again."""


_layouts: dict[_Key, _Layout] = {}
_numbers = itertools.count()


def recall(body: JsonBody, tail: memoryview) -> Request | None:
    if len(body.outline) > _MAX_OUTLINE_BYTES:
        return None
    key, request_id = _split_at_id(body.outline)
    layout = _layouts.get(key)
    if layout is None or layout.tail_bytes != len(tail):
        return None
    inputs, start = {}, 0
    try:
        for index, (name, datatype, shape, parameters) in enumerate(layout.inputs):
            if not body.spans:
                data = decode_raw(tail[start : (start := start + parameters["binary_data_size"])], datatype, shape)
            elif (numbers := body.numbers(index, datatype)) is not None:
                data = decode_data(numbers, datatype, shape)
            else:
                return None
            inputs[name] = Tensor(name, datatype, data, parameters.copy(), bool(body.spans))
    except Mismatch:
        return None
    outputs = _copies(layout.outputs) if layout.outputs else {}
    return Request(inputs, request_id, layout.parameters.copy(), outputs, {}, layout.number)


def remember(body: JsonBody, tail: memoryview, request: Request) -> None:
    """Takes what `body` was just decoded to, if all that may differ next time lies outside the outline."""
    if len(body.outline) > _MAX_OUTLINE_BYTES:
        return
    tensors = list(request.inputs.values())
    is_cut_out = body.lists_are_data and len(body.spans) == len(tensors)
    for tensor in tensors:
        # An empty tensor's shape may have been read from its nesting.
        if not tensor.data.size or not (is_cut_out and tensor.from_json if body.spans else not tensor.from_json):
            return
    # Each request gets its own copy of the parameters, and a shallow one is quick.
    levels = [request.parameters, *request.outputs.values(), *(tensor.parameters for tensor in tensors)]
    if any(isinstance(value, dict | list) for level in levels for value in level.values()):
        return
    key, request_id = _split_at_id(body.outline)
    if request_id != request.id or (request_id is not None and not _is_around_the_id(key, request_id)):
        return
    if len(_layouts) >= _MAX_LAYOUTS:
        _layouts.clear()
    inputs = [(own.name, own.datatype, list(own.shape), own.parameters.copy()) for own in tensors]
    _layouts[key] = _Layout(inputs, request.parameters.copy(), _copies(request.outputs), len(tail), next(_numbers))


def _split_at_id(outline: bytes) -> tuple[_Key, str | None]:
    if found := _PLAIN_ID.search(outline):
        return (outline[: found.start(1)], outline[found.end(1) :]), found[1].decode()
    return (outline,), None


def _is_around_the_id(key: _Key, request_id: str) -> bool:
    """A parameter may be named "id" too, and have the same value. If this is the request's, changing it shows."""
    changed = f"{request_id}?"
    try:
        return bool(json.loads(changed.encode().join(key)).get("id") == changed)
    except (ValueError, RecursionError):
        return False


def _copies(outputs: dict[str, Parameters]) -> dict[str, Parameters]:
    return {name: parameters.copy() for name, parameters in outputs.items()}
