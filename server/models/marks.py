"""Finds what a request says of its session, without decoding its tensors."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

import msgspec
from google.protobuf.message import DecodeError

from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.codecs.v2.scheduling_parameters import peek_parameters
from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.extensions import SCHEDULED_CODECS
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, Buffer
from v2serve.envelopes.sessions import MAX_ID_LENGTH, Mark, read_mark
from v2serve.server.pool.ticket import Ticket

MARK_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
GRPC_CODECS = ("grpc", "grpc_stream")
_MAX_QUICK_BYTES = 32 << 10
_FLAG_KINDS = ("bool_param", None)
_InferRequest = message_class("ModelInferRequest")


class _Parameters(TypedDict, total=False):
    sequence_id: int | float | str | bool | None
    sequence_start: int | str | bool | None
    sequence_end: int | str | bool | None


class _Body(_Parameters, total=False):
    """The generate routes take parameters at the top level too."""

    parameters: _Parameters | None


class _UsualParameters(msgspec.Struct, gc=False):
    sequence_id: Annotated[int, msgspec.Meta(gt=0)] | Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]
    sequence_start: bool = False
    sequence_end: bool = False


class _UsualBody(msgspec.Struct, gc=False):
    parameters: _UsualParameters


# msgspec steps over the other fields in C, and makes no objects of them.
_read_json = msgspec.json.Decoder(_Body).decode
_read_usual_json = msgspec.json.Decoder(_UsualBody).decode


def usual_mark(ticket: Ticket) -> Mark | None:
    """Reads a small V2 request as Triton's clients write it. `mark_in_body` reads all others."""
    if len(ticket.pieces) != 1 or ticket.size > _MAX_QUICK_BYTES:
        return None
    body = ticket.pieces[0]
    try:
        if ticket.codec == "rest":
            if JSON_LENGTH_HEADER in ticket.headers:
                body = body[: int(ticket.headers[JSON_LENGTH_HEADER])]
            found = _read_usual_json(body).parameters
            name = str(found.sequence_id)
            return Mark(name, found.sequence_start, found.sequence_end) if name not in ("", "0") else None
        if ticket.codec in GRPC_CODECS:
            parameters = _InferRequest.FromString(bytes(body)).parameters
            number = parameters["sequence_id"].int64_param
            start, end = parameters["sequence_start"], parameters["sequence_end"]
            kinds = start.WhichOneof("parameter_choice"), end.WhichOneof("parameter_choice")
            if number > 0 and kinds[0] in _FLAG_KINDS and kinds[1] in _FLAG_KINDS:
                return Mark(str(number), start.bool_param, end.bool_param)
    except (ValueError, RecursionError, msgspec.DecodeError, DecodeError):
        pass
    return None


def mark_in_body(ticket: Ticket, body: Buffer) -> Mark:
    codec = ticket.codec
    if codec not in SCHEDULED_CODECS:
        raise InvalidRequest("this model keeps sessions, which this route cannot name: use /v2/models/NAME/infer")
    if codec in GRPC_CODECS:
        return read_mark(peek_parameters(codec, body, None, ticket.limits.of_a_request))
    json_length = ticket.headers.get(JSON_LENGTH_HEADER)
    try:
        document: Any = _read_json(memoryview(body)[: int(json_length)] if json_length else body)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"cannot read the request's session: {error}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        # The worker's parser takes more than strict JSON, such as NaN, and words the errors.
        parameters = peek_parameters(codec, body, json_length, ticket.limits.of_a_request)
        if "sequence_id" not in parameters:
            raise InvalidRequest(f"expected a JSON request with the parameter sequence_id: {error}") from None
        return read_mark(parameters)
    parameters = document.get("parameters") or {}
    return read_mark(parameters if codec in ("rest", "rest_stream") else document | parameters)


def mark_in_headers(headers: Mapping[str, str], names: Sequence[str]) -> Mark | None:
    """`names` are those of the headers for the id, the start and the end. Any spelling of them counts."""
    given = {name.lower(): value for name, value in headers.items()}
    session_id, starts, ends = (given.get(name.lower(), "") for name in names)
    if not session_id:
        return None
    return Mark(checked_id(session_id), starts.lower() == "true", ends.lower() == "true")


def checked_id(text: str) -> str:
    """To TorchServe's clients, "0" is an id like any other."""
    return text if text == "0" else read_mark({"sequence_id": text}).id


def new_session_id() -> str:
    return f"ts-seq-{uuid.uuid4()}"
