"""The gRPC codec: serialized ModelInferRequest in, serialized ModelInferResponse out."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from v2serve.envelopes.datatypes import Array, cast, objects, parse_datatype
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.messages import Answer, Buffer, Parameters, Reply, Request, Tensor
from v2serve.envelopes.shapes import parse_shape, resolve_shape

from . import Codec
from .descriptors import message_class
from .raw import decode_raw, encode_raw

_InferRequest = message_class("ModelInferRequest")
_InferResponse = message_class("ModelInferResponse")
_MODEL_NAME, _MODEL_VERSION, _RAW_INPUT_CONTENTS = 1, 2, 7
_NOT_A_REQUEST = "the body is not a ModelInferRequest"
# Below this, letting protobuf copy the tensors is quicker than stepping around them in Python.
_MIN_BYTES_TO_SCAN = 32 << 10
_MAX_FIELDS_TO_SCAN = 4096

_TYPED_FIELDS: dict[str, tuple[str, Any]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}


def read_route(pieces: list[Buffer]) -> tuple[str, str]:
    """The model's name and version, without copying a large request's tensors."""
    body = pieces[0] if len(pieces) == 1 else _before_last_tensor(pieces) or b"".join(pieces)
    message, _ = _parse(body, keep=(_MODEL_NAME, _MODEL_VERSION))
    return message.model_name, message.model_version


def decode_request(body: Any) -> tuple[Request, Callable[[Answer], Reply]]:
    """The request, and the encoder that answers in the form it was asked in."""
    if not isinstance(body, Buffer):
        raise InvalidRequest(_NOT_A_REQUEST)
    message, raw = _parse(body)
    entries = message.inputs[:]  # a list, which is quicker to walk than protobuf's own container
    if not entries:
        raise InvalidRequest("expected at least one tensor in inputs")
    if raw and len(raw) != len(entries):
        raise InvalidRequest(f"expected raw_input_contents for each of {len(entries)} inputs, got {len(raw)}")
    inputs: dict[str, Tensor] = {}
    for index, entry in enumerate(entries):
        name = entry.name
        if name in inputs:
            raise InvalidRequest(f"input {show(name)} is named twice")
        try:
            datatype = parse_datatype(entry.datatype)
            data = _decode_contents(entry, datatype, raw[index] if raw else None)
        except Mismatch as error:
            raise InvalidRequest(f"input {show(name)}: {error}") from None
        inputs[name] = Tensor(name, datatype, data, _read_parameters(entry.parameters))
    outputs: dict[str, Parameters] = {}
    for entry in message.outputs[:]:
        if entry.name in outputs:
            raise InvalidRequest(f"output {show(entry.name)} is named twice")
        outputs[entry.name] = _read_parameters(entry.parameters)
    request = Request(inputs, message.id or None, _read_parameters(message.parameters), outputs, {})
    return request, _encode_raw_reply if raw else _encode_reply


def _encode_reply(answer: Answer, raw: bool = False) -> Reply:
    message = _InferResponse(model_name=answer.model_name, model_version=answer.model_version, id=answer.request.id)
    for name, value in answer.parameters.items():
        _write_parameter(message.parameters[name], value)
    # The specification allows raw contents for all outputs or for none.
    raw = raw or any(tensor.datatype not in _TYPED_FIELDS for tensor in answer.outputs)
    for tensor in answer.outputs:
        entry = message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.data.shape)
        if raw:
            message.raw_output_contents.append(encode_raw(tensor.data))
        else:
            getattr(entry.contents, _TYPED_FIELDS[tensor.datatype][0]).extend(tensor.data.reshape(-1).tolist())
    return Reply(200, message.SerializeToString())


_encode_raw_reply = partial(_encode_reply, raw=True)


def _decode_contents(entry: Any, datatype: str, raw: Buffer | None) -> Array:
    shape = parse_shape(entry.shape[:])
    filled = [field.name for field, _ in entry.contents.ListFields()] if entry.HasField("contents") else []
    if raw is not None:
        if filled:
            raise Mismatch(f"expected either raw_input_contents or {filled[0]}, got both")
        return decode_raw(raw, datatype, shape)
    if datatype not in _TYPED_FIELDS:
        raise Mismatch(f"expected raw_input_contents, the only way to send {datatype}")
    field, dtype = _TYPED_FIELDS[datatype]
    if filled not in ([], [field]):
        raise Mismatch(f"expected {datatype} data in {field}, got {', '.join(filled)}")
    values = getattr(entry.contents, field)
    shape = resolve_shape(shape, len(values))
    if datatype == "BYTES":
        return objects(list(values)).reshape(shape)
    return cast(np.fromiter(values, dtype, len(values)), datatype).reshape(shape)


def _read_parameters(parameters: Any) -> Parameters:
    if not parameters:
        return {}
    kinds = {name: parameters[name].WhichOneof("parameter_choice") for name in parameters}
    return {name: kind and getattr(parameters[name], kind) for name, kind in kinds.items()}


def _write_parameter(parameter: Any, value: Any) -> None:
    if isinstance(value, bool):
        parameter.bool_param = value
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        setattr(parameter, "int64_param" if value < 1 << 63 else "uint64_param", value)
    elif isinstance(value, float):
        parameter.double_param = value
    else:
        parameter.string_param = value if isinstance(value, str) else json.dumps(value)


def _parse(body: Buffer, keep: tuple[int, ...] | None = None) -> tuple[Any, list[Buffer]]:
    """The message, and its raw contents: views of the body, where that is large."""
    try:
        if len(body) >= _MIN_BYTES_TO_SCAN:
            view = memoryview(body).toreadonly()
            fields = list(_scan(view))
            if fields and fields[-1][3] == len(view):
                raw: list[Buffer] = [
                    view[value:end] for number, _, value, end in fields if number == _RAW_INPUT_CONTENTS
                ]
                rest = (
                    view[start:end]
                    for number, start, _, end in fields
                    if number in (keep or range(_RAW_INPUT_CONTENTS))
                )
                return _InferRequest.FromString(b"".join(rest)), raw
        message = _InferRequest.FromString(body if isinstance(body, bytes) else bytes(body))
    except (DecodeError, IndexError, UnicodeDecodeError):
        raise InvalidRequest(_NOT_A_REQUEST) from None
    return message, [] if keep else message.raw_input_contents[:]


def _before_last_tensor(pieces: list[Buffer]) -> Buffer | None:
    """All the other fields, in the usual case that raw contents run from the first piece to the end."""
    first = memoryview(pieces[0] if pieces else b"")
    with suppress(DecodeError, IndexError):
        number, start, _, end = list(_scan(first))[-1]
        if number == _RAW_INPUT_CONTENTS and end == sum(map(len, pieces)):
            return first[:start]
    return None


def _scan(view: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each top-level field's number, start, value's start and end. Stops early at anything unusual."""
    position = 0
    for _ in range(_MAX_FIELDS_TO_SCAN):
        if position >= len(view):
            return
        tag, after_tag = _varint(view, position)
        if tag & 7 != 2:  # every field that the request defines is length-delimited
            return
        length, value = _varint(view, after_tag)
        yield tag >> 3, position, value, value + length
        position = value + length


def _varint(view: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = view[position + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError


CODEC = Codec(lambda body, headers, model: decode_request(body))
