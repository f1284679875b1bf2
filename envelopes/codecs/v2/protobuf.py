"""The gRPC codec: serialized ModelInferRequest in, serialized ModelInferResponse out."""

import json
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.datatypes import Array, cast, parse_datatype
from v2serve.envelopes.errors import InvalidRequest, Mismatch, show
from v2serve.envelopes.extensions import hides_session_id, refuse_shared_memory
from v2serve.envelopes.limits import RequestLimits, active_limits
from v2serve.envelopes.messages import (
    Answer,
    Buffer,
    ModelInfo,
    Parameters,
    Reply,
    ReplyTemplate,
    Request,
    StreamEncoder,
    Tensor,
)
from v2serve.envelopes.shapes import parse_shape, resolve_shape

from . import layouts
from .protobuf_fields import ID, MODEL_NAME, MODEL_VERSION, RAW_INPUT_CONTENTS, check_nested, field_prefix, top_fields
from .raw import decode_raw, encode_raw, raw_reader

_InferRequest = message_class("ModelInferRequest")
_InferResponse = message_class("ModelInferResponse")
_StreamResponse = message_class("ModelStreamInferResponse")
_NOT_A_REQUEST = "the body is not a ModelInferRequest"
# Below this, letting protobuf copy the tensors is quicker than stepping around them in Python.
_MIN_BYTES_TO_SCAN = 32 << 10

# The number of a field of ModelInferResponse, and of one of ModelStreamInferResponse.
_RAW_OUTPUT_CONTENTS, _INFER_RESPONSE = 6, 2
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
    """Parses a request at least as far as the fields with these numbers."""
    return _parse(pieces[0] if len(pieces) == 1 else b"".join(pieces), limits, numbers)[0]


def decode_request(body: Any, info: ModelInfo | None = None) -> tuple[Request, Encoder]:
    """Returns the request, and an encoder that answers with raw contents if the request had them."""
    if not isinstance(body, Buffer):
        raise InvalidRequest(_NOT_A_REQUEST)
    limits = active_limits.get()
    message, raw = _parse(body, limits)
    values: list[Any] = raw or _take_typed_contents(message, limits)
    request_id = message.id or None
    message.ClearField("id")
    message.ClearField("raw_input_contents")
    session_id = _take_session_id(message) if info and info.sessions and hides_session_id(info) else None

    rest = message.SerializeToString()
    key = ("grpc", rest, len(raw))
    layout = layouts.known.get(key)
    request = layout and layout.fill(values, request_id)
    if not request:
        request = _decode_in_full(message, values, bool(raw), request_id)
        if len(rest) <= layouts.MAX_KEY_BYTES:
            readers = [raw_reader(tensor.datatype) if raw else _decode_typed for tensor in request.inputs.values()]
            layouts.remember([key], request, readers, range(len(values)))
    if session_id:
        request.parameters["sequence_id"] = session_id
    return request, _encode_raw_reply if raw else _encode_reply


def _take_session_id(message: Any) -> Any:
    """Removes it from the message, so that the requests of all sessions have one layout."""
    parameters = message.parameters
    filled = parameters["sequence_id"].ListFields()
    del parameters["sequence_id"]
    return filled[0][1] if filled else None


def _take_typed_contents(message: Any, limits: RequestLimits) -> list[Any]:
    """Removes each input's contents from the message, and returns the fields that were filled in them."""
    limits.check_tensors(len(message.inputs))
    taken = []
    for entry in message.inputs[:]:  # a list is quicker to walk than protobuf's container
        taken.append(entry.contents.ListFields())
        entry.ClearField("contents")
    return taken


def _decode_in_full(message: Any, values: list[Any], is_raw: bool, request_id: str | None) -> Request:
    limits, strings = active_limits.get(), 0
    limits.check_tensors(max(len(message.inputs), len(message.outputs)))
    entries = message.inputs[:]
    if not entries:
        raise InvalidRequest("expected at least one tensor in inputs")
    if len(values) != len(entries):
        for entry in entries:
            refuse_shared_memory("input", entry.name, entry.parameters)
        raise InvalidRequest(f"expected raw_input_contents for each of {len(entries)} inputs, got {len(values)}")
    decode = decode_raw if is_raw else _decode_typed
    inputs: dict[str, Tensor] = {}
    for entry, contents in zip(entries, values, strict=True):
        name, parameters = entry.name, read_parameters(entry.parameters)
        if name in inputs:
            raise InvalidRequest(f"input {show(name)} is named twice")
        refuse_shared_memory("input", name, parameters)
        try:
            datatype, shape = parse_datatype(entry.datatype), parse_shape(entry.shape[:])
            for field, _ in entry.contents.ListFields():  # these are left only beside raw contents
                raise Mismatch(f"expected either raw_input_contents or {field.name}, got both")
            data = decode(contents, datatype, shape)
        except Mismatch as error:
            raise InvalidRequest(f"input {show(name)}: {error}") from None
        if datatype == "BYTES":
            strings += data.size
            limits.check_strings(strings)
        inputs[name] = Tensor(name, datatype, data, parameters)
    outputs: dict[str, Parameters] = {}
    for entry in message.outputs[:]:
        if entry.name in outputs:
            raise InvalidRequest(f"output {show(entry.name)} is named twice")
        outputs[entry.name] = read_parameters(entry.parameters)
    return Request(inputs, request_id, read_parameters(message.parameters), outputs, {})


def _decode_typed(filled: Any, datatype: str, shape: list[int]) -> Array:
    """`filled` has each field of the contents that is set, with its values."""
    if datatype not in _TYPED_FIELDS:
        raise Mismatch(f"expected raw_input_contents, the only way to send {datatype}")
    expected, dtype = _TYPED_FIELDS[datatype]
    values: Any = ()
    for field, values in filled:  # noqa: B007
        if field.name != expected:
            names = ", ".join(field.name for field, _ in filled)
            raise Mismatch(f"expected {datatype} data in {expected}, got {names}")
    shape = resolve_shape(shape, len(values))
    return cast(np.fromiter(values[:], dtype, len(values)), datatype).reshape(shape)


# A serialized message is its fields one after another. So a reply is joined from pieces, most of which are remembered,
# and protobuf never copies a tensor's raw contents.


def _encode_reply(answer: Answer) -> Reply:
    return Reply(200, b"".join(_reply_pieces(answer, answer.parameters, False)))


def _encode_raw_reply(answer: Answer) -> Reply:
    return Reply(200, b"".join(_reply_pieces(answer, answer.parameters, True)))


def _reply_pieces(answer: Answer, parameters: Parameters, is_raw: bool) -> list[bytes]:
    pieces = [_model_fields(answer.model_name, answer.model_version)]
    if answer.request.id or parameters:
        message = _InferResponse(id=answer.request.id)
        for name, value in parameters.items():
            _write_parameter(message.parameters[name], value)
        pieces.append(message.SerializeToString())
    # The specification allows raw contents for all outputs or for none.
    if not is_raw and all(tensor.datatype in _TYPED_FIELDS for tensor in answer.outputs):
        return [*pieces, *map(_typed_output, answer.outputs)]
    contents: list[bytes] = []
    for tensor in answer.outputs:
        raw = encode_raw(tensor.data)
        pieces.append(_raw_output(tensor.name, tensor.datatype, tensor.data.shape))
        contents += field_prefix(_RAW_OUTPUT_CONTENTS, len(raw)), raw
    return pieces + contents


def _make_template(answer: Answer, encode: Encoder) -> ReplyTemplate | None:
    """Covers raw replies. They hold the model's fields, the id, each output's description, and then the contents."""
    if encode is not _encode_raw_reply:
        return None
    model = _model_fields(answer.model_name, answer.model_version)
    described = b"".join(_raw_output(tensor.name, tensor.datatype, tensor.shape) for tensor in answer.outputs)
    prefixes = [(tensor.name, field_prefix(_RAW_OUTPUT_CONTENTS, tensor.data.nbytes)) for tensor in answer.outputs]

    def write(request_id: str | None, arrays: Mapping[str, Array]) -> Reply:
        pieces = [model, _InferResponse(id=request_id).SerializeToString() if request_id else b"", described]
        for name, prefix in prefixes:
            pieces += prefix, arrays[name].tobytes()
        return Reply(200, b"".join(pieces))

    return write


@lru_cache(64)
def _model_fields(name: str, version: str | None) -> bytes:
    return bytes(_InferResponse(model_name=name, model_version=version).SerializeToString())


@lru_cache(layouts.MAX_LAYOUTS)
def _raw_output(name: str, datatype: str, shape: tuple[int, ...]) -> bytes:
    return bytes(_InferResponse(outputs=[{"name": name, "datatype": datatype, "shape": shape}]).SerializeToString())


def _typed_output(tensor: Tensor) -> bytes:
    message = _InferResponse.FromString(_raw_output(tensor.name, tensor.datatype, tensor.data.shape))
    field, _ = _TYPED_FIELDS[tensor.datatype]
    getattr(message.outputs[0].contents, field).extend(tensor.data.ravel().tolist())
    return bytes(message.SerializeToString())


class _StreamedReplies(StreamEncoder):
    """Each reply is one ModelStreamInferResponse."""

    def __init__(self, request: Request, model: Served, is_raw: bool) -> None:
        self._request = request
        self._model = model
        self._is_raw = is_raw

    def chunk(self, answer: Answer) -> bytes:
        return self._encode(answer, is_final=False)

    def end(self) -> bytes:
        if self._request.parameters.get("triton_enable_empty_final_response") is not True:
            return b""
        return self._encode(Answer(self._model.name, self._model.version, self._request, [], {}), is_final=True)

    def __call__(self, answer: Answer) -> Reply:
        return Reply(200, self._encode(answer, is_final=True))

    def _encode(self, answer: Answer, is_final: bool) -> bytes:
        pieces = _reply_pieces(answer, {"triton_final_response": is_final, **answer.parameters}, self._is_raw)
        return b"".join([field_prefix(_INFER_RESPONSE, sum(map(len, pieces))), *pieces])


def _decode_streamed(body: Any, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    request, encode = decode_request(body, model.info)
    return request, _StreamedReplies(request, model, encode is _encode_raw_reply)


def encode_stream_error(head: Any, problem: str) -> bytes:
    """`head` is what `read_head` returned, or None if the request could not be read."""
    head = head or _InferRequest()
    response = {"model_name": head.model_name, "model_version": head.model_version, "id": head.id}
    message = _StreamResponse(error_message=problem or "the request failed", infer_response=response)
    message.infer_response.parameters["triton_final_response"].bool_param = True
    return bytes(message.SerializeToString())


def read_parameters(parameters: Any) -> Parameters:
    if not parameters:
        return {}
    kinds = {name: parameters[name].WhichOneof("parameter_choice") for name in parameters}
    return {name: kind and getattr(parameters[name], kind) for name, kind in kinds.items()}


def _write_parameter(parameter: Any, value: Any) -> None:
    if isinstance(value, bool):
        parameter.bool_param = value
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        parameter.int64_param = value
    elif isinstance(value, int) and 0 <= value < 1 << 64:
        parameter.uint64_param = value
    elif isinstance(value, float):
        parameter.double_param = value
    else:
        parameter.string_param = value if isinstance(value, str) else json.dumps(value)


def _parse(body: Buffer, limits: RequestLimits, only: Set[int] = frozenset()) -> tuple[Any, list[Buffer]]:
    """Returns the message and its raw contents. In a large body these are views, not copies."""
    try:
        if len(body) < _MIN_BYTES_TO_SCAN:
            message = _InferRequest.FromString(bytes(body))
            return message, [] if only else message.raw_input_contents[:]
        view = memoryview(body).toreadonly()
        fields = top_fields(view, limits)
        if fields[-1].end != len(view):
            raise DecodeError
        if not only:
            check_nested(view, fields, limits)
        kept = only or {field.number for field in fields} - {RAW_INPUT_CONTENTS}
        head = b"".join(view[field.start : field.end] for field in fields if field.number in kept)
        raw: list[Buffer] = [view[field.value : field.end] for field in fields if field.number == RAW_INPUT_CONTENTS]
        return _InferRequest.FromString(head), raw
    except (DecodeError, IndexError, UnicodeDecodeError):
        raise InvalidRequest(_NOT_A_REQUEST) from None


CODEC = Codec(lambda body, headers, model: decode_request(body, model.info), make_template=_make_template)
STREAM_CODEC = Codec(_decode_streamed)
