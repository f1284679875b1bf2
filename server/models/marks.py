"""Finds what a request says of its session, without decoding its tensors."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from v2serve.envelopes.codecs.v2.scheduling_parameters import peek_parameters
from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.extensions import SCHEDULED_CODECS
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, Buffer
from v2serve.envelopes.sessions import Mark, read_mark
from v2serve.server.pool.ticket import Ticket

MARK_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
GRPC_CODECS = ("grpc", "grpc_stream")


class _Parameters(TypedDict, total=False):
    sequence_id: int | float | str | bool | None
    sequence_start: int | str | bool | None
    sequence_end: int | str | bool | None


class _Body(_Parameters, total=False):
    """The generate routes take parameters at the top level too."""

    parameters: _Parameters | None


# msgspec steps over the other fields in C, and makes no objects of them.
_read_json = msgspec.json.Decoder(_Body).decode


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
