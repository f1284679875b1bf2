"""The gRPC codec: serialized ModelInferRequest in, serialized ModelInferResponse out."""

import json
from collections.abc import Callable, Set
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.datatypes import Array, cast, objects, parse_datatype
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.extensions import refuse_shared_memory
from v2serve.envelopes.limits import RequestLimits, active_limits
from v2serve.envelopes.messages import Answer, Buffer, Parameters, Reply, Request, StreamEncoder, Tensor
from v2serve.envelopes.shapes import parse_shape, resolve_shape

from .protobuf_fields import ID, MODEL_NAME, MODEL_VERSION, RAW_INPUT_CONTENTS, check_nested, top_fields
from .raw import decode_raw, encode_raw

_InferRequest = message_class("ModelInferRequest")
_InferResponse = message_class("ModelInferResponse")
_StreamResponse = message_class("ModelStreamInferResponse")
_NOT_A_REQUEST = "the body is not a ModelInferRequest"
# Below this, letting protobuf copy the tensors is quicker than stepping around them in Python.
_MIN_BYTES_TO_SCAN = 32 << 10

_DEFAULT_LIMITS = RequestLimits()
_ROUTE = frozenset({MODEL_NAME, MODEL_VERSION, ID})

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


def read_route(pieces: list[Buffer], limits: RequestLimits = _DEFAULT_LIMITS) -> tuple[str, str]:
    """The model's name and version, without copying a large request's tensors."""
    message = read_head(pieces, limits)
    return message.model_name, message.model_version


def read_head(pieces: list[Buffer], limits: RequestLimits, numbers: Set[int] = _ROUTE) -> Any:
    """A request of which these fields can be read."""
    return _parse(pieces[0] if len(pieces) == 1 else b"".join(pieces), limits, numbers)[0]


def decode_request(body: Any) -> tuple[Request, Callable[[Answer], Reply]]:
    """The request, and the encoder that answers in the form it was asked in."""
    if not isinstance(body, Buffer):
        raise InvalidRequest(_NOT_A_REQUEST)
    limits, strings = active_limits.get(), 0
    message, raw = _parse(body, limits)
    limits.check_tensors(max(len(message.inputs), len(message.outputs)))
    entries = message.inputs[:]  # a list, which is quicker to walk than protobuf's own container
    if not entries:
        raise InvalidRequest("expected at least one tensor in inputs")
    if raw and len(raw) != len(entries):
        for entry in entries:
            refuse_shared_memory("input", entry.name, entry.parameters)
        raise InvalidRequest(f"expected raw_input_contents for each of {len(entries)} inputs, got {len(raw)}")
    inputs: dict[str, Tensor] = {}
    for index, entry in enumerate(entries):
        name = entry.name
        if name in inputs:
            raise InvalidRequest(f"input {show(name)} is named twice")
        if parameters := read_parameters(entry.parameters):
            refuse_shared_memory("input", name, parameters)
        try:
            datatype = parse_datatype(entry.datatype)
            data = _decode_contents(entry, datatype, raw[index] if raw else None)
        except Mismatch as error:
            raise InvalidRequest(f"input {show(name)}: {error}") from None
        if datatype == "BYTES":
            limits.check_strings(strings := strings + data.size)
        inputs[name] = Tensor(name, datatype, data, parameters)
    outputs: dict[str, Parameters] = {}
    for entry in message.outputs[:]:
        if entry.name in outputs:
            raise InvalidRequest(f"output {show(entry.name)} is named twice")
        outputs[entry.name] = read_parameters(entry.parameters)
    request = Request(inputs, message.id or None, read_parameters(message.parameters), outputs, {})
    return request, _encode_raw_reply if raw else _encode_reply


def _encode_reply(answer: Answer, raw: bool = False) -> Reply:
    message = _InferResponse(model_name=answer.model_name, model_version=answer.model_version, id=answer.request.id)
    _fill(message, answer, raw)
    return Reply(200, message.SerializeToString())


class _StreamedReplies(StreamEncoder):
    """Each is one ModelStreamInferResponse."""

    def __init__(self, request: Request, model: Served, raw: bool) -> None:
        self._nothing = Answer(model.name, model.version, request, [], {})
        self._raw = raw

    def chunk(self, answer: Answer) -> bytes:
        return self._encode(answer, is_final=False)

    def end(self) -> bytes:
        is_wanted = self._nothing.request.parameters.get("triton_enable_empty_final_response") is True
        return self._encode(self._nothing, is_final=True) if is_wanted else b""

    def __call__(self, answer: Answer) -> Reply:
        return Reply(200, self._encode(answer, is_final=True))

    def _encode(self, answer: Answer, is_final: bool) -> bytes:
        message = _stream_response(answer.model_name, answer.model_version, answer.request.id, is_final)
        _fill(message.infer_response, answer, self._raw)
        return bytes(message.SerializeToString())


def _decode_streamed(body: Any, headers: dict[str, str], model: Served) -> tuple[Request, StreamEncoder]:
    request, encode = decode_request(body)
    return request, _StreamedReplies(request, model, raw=encode is _encode_raw_reply)


def encode_stream_error(head: Any, problem: str) -> bytes:
    """`head` is the request's, if it could be read."""
    head = head or _InferRequest()
    message = _stream_response(head.model_name, head.model_version, head.id, is_final=True)
    message.error_message = problem or "the request failed"
    return bytes(message.SerializeToString())


def _stream_response(name: str, version: str | None, request_id: str | None, is_final: bool) -> Any:
    message = _StreamResponse(infer_response={"model_name": name, "model_version": version, "id": request_id})
    message.infer_response.parameters["triton_final_response"].bool_param = is_final
    return message


def _fill(message: Any, answer: Answer, raw: bool) -> None:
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


def read_parameters(parameters: Any) -> Parameters:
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


def _parse(body: Buffer, limits: RequestLimits, only: Set[int] = frozenset()) -> tuple[Any, list[Buffer]]:
    """The message, and its raw contents: views of the body, where that is large."""
    try:
        if len(body) < _MIN_BYTES_TO_SCAN:
            message = _InferRequest.FromString(body if isinstance(body, bytes) else bytes(body))
            return message, [] if only else message.raw_input_contents[:]
        fields = top_fields(view := memoryview(body).toreadonly(), limits)
        if fields[-1][3] != len(view):
            raise DecodeError
        if not only:
            check_nested(view, fields, limits)
        kept = only or {field[0] for field in fields} - {RAW_INPUT_CONTENTS}
        message = _InferRequest.FromString(b"".join(view[start:end] for n, start, _, end in fields if n in kept))
        return message, [view[value:end] for number, _, value, end in fields if number == RAW_INPUT_CONTENTS]
    except (DecodeError, IndexError, UnicodeDecodeError):
        raise InvalidRequest(_NOT_A_REQUEST) from None


CODEC = Codec(lambda body, headers, model: decode_request(body))
STREAM_CODEC = Codec(_decode_streamed)
