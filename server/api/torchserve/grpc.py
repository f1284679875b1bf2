"""TorchServe's inference API over gRPC."""

from functools import partial
from typing import Any

from v2serve.envelopes.codecs.descriptors import TORCHSERVE_PACKAGE, TORCHSERVE_SERVICE, message_class
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError, as_java_writes
from v2serve.envelopes.codecs.torchserve.protobuf import read_flags, read_head
from v2serve.envelopes.errors import Kind, V2Error, http_status
from v2serve.envelopes.extensions import no_sessions
from v2serve.envelopes.messages import Buffer
from v2serve.envelopes.sessions import Mark
from v2serve.server.api import handler_headers
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.api.v2.grpc_stream import answer_each, ticket_in_stream
from v2serve.server.inflating import joined
from v2serve.server.ipc.messages import ReplyChunk
from v2serve.server.limits import SizeLimits
from v2serve.server.models.marks import checked_id, new_session_id
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.pool.relay import Outlet
from v2serve.server.transport.grpc_calls import Call, GrpcError, Method

from .inference import find, health

_Health, _Response = (
    message_class(name, TORCHSERVE_PACKAGE) for name in ("TorchServeHealthResponse", "PredictionResponse")
)
# gRPC's codes for the statuses that V2 has no kind for, as TorchServe maps them.
_CODES = {401: 16, 409: 10, 416: 11, 429: 8, 499: 1, 501: 12}
_FAILED_PRECONDITION = 9
STREAM_PREDICTIONS_2 = f"/{TORCHSERVE_SERVICE}/StreamPredictions2"


def torchserve_methods(repository: Repository) -> dict[str, Method]:
    return {
        f"/{TORCHSERVE_SERVICE}/Ping": partial(_ping, repository),
        f"/{TORCHSERVE_SERVICE}/Predictions": partial(_predict, repository, "torchserve_grpc"),
        f"/{TORCHSERVE_SERVICE}/StreamPredictions": partial(_predict, repository, "torchserve_grpc_stream"),
        STREAM_PREDICTIONS_2: lambda call: answer_each(call, partial(_predict_in_stream, repository, call)),
    }


async def _ping(repository: Repository, call: Call) -> bytes:
    await call.receive_only(call.limits.small_message_bytes)
    return bytes(_Health(health=as_java_writes(health(repository)).rstrip()).SerializeToString())


async def _predict(repository: Repository, codec: str, call: Call) -> bytes | None:
    body = await joined(await call.receive_only())
    head = read_head(body, repository.limits.of_a_request)
    model = _find(repository, head)
    if model.is_unknown:
        await model.learn(call.timeout)
    headers = handler_headers.on_grpc(model, call)
    ticket = ticket_for_body(call, body, repository.limits, codec, headers, head.model_version, _Messages(call))
    if head.sequence_id or model.sessions.is_used:
        ticket.mark = _mark(model, head.sequence_id, body, repository.limits)
    try:
        reply = await model.submit(ticket)
    except V2Error as error:
        raise GrpcError(_grpc_code(http_status(error)), error.message) from None
    return _message(reply.body) if reply.body or model.is_stock else None


async def _predict_in_stream(repository: Repository, call: Call, body: Buffer, outlet: Outlet) -> bytes:
    """One request of StreamPredictions2. Its error is a message, and the call goes on."""
    limits, session_id = repository.limits, ""
    try:
        head = read_head(body, limits.of_a_request)
        model, session_id = _find(repository, head), head.sequence_id
        if model.is_unknown:
            await model.learn()
        mark = _mark(model, session_id, body, limits)
        if mark is None:
            raise V2Error(Kind.INTERNAL, "Parameter sequenceId is required.")  # TorchServe's code and words
        session_id = mark.id
        chunks = _InStream(outlet, session_id)
        ticket = ticket_in_stream(call, body, model, limits, "torchserve_grpc_stream", head.model_version, chunks)
        ticket.mark = mark
        reply = await model.submit(ticket)
        return _message(reply.body, session_id) if reply.body or model.is_stock else b""
    except V2Error as error:
        status = {"code": _grpc_code(http_status(error)), "message": error.message}
        return bytes(_Response(sequence_id=session_id, status=status).SerializeToString())


def _find(repository: Repository, head: Any) -> Model:
    try:
        if not head.model_name:
            raise TorchServeError(400, "BadRequest", "Parameter model_name is required.")
        return find(repository, head.model_name, head.model_version)
    except TorchServeError as error:
        raise V2Error(Kind.INTERNAL, error.message) from None  # TorchServe uses this code too


def _mark(model: Model, session_id: str, body: Buffer, limits: SizeLimits) -> Mark | None:
    """Fields of the input mark a session's start and end. A start with no id is given one."""
    names = model.loaded().plan.sequence_headers
    starts, ends = read_flags(body, limits.of_a_request, names[1:])
    if not (session_id or starts):
        return None
    if not model.keeps_sessions:
        raise no_sessions(model.is_stock)
    return Mark(checked_id(session_id) if session_id else new_session_id(), starts, ends)


def _grpc_code(status: int) -> int:
    kind = Kind.from_http(status)
    if status in _CODES:
        return _CODES[status]
    return kind.grpc_code if status == kind.http or status >= 500 else _FAILED_PRECONDITION


class _Messages:
    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def unsent_bytes(self) -> int:
        return self._call.unsent_bytes

    def send(self, chunk: ReplyChunk) -> None:
        self._call.send(_message(chunk.body))


class _InStream:
    """The outlet of one request of StreamPredictions2."""

    def __init__(self, outlet: Outlet, session_id: str) -> None:
        self._outlet, self._session_id = outlet, session_id

    @property
    def unsent_bytes(self) -> int:
        return self._outlet.unsent_bytes

    def send(self, chunk: ReplyChunk) -> None:
        self._outlet.send(ReplyChunk(chunk.id, _message(chunk.body, self._session_id)))


def _message(body: bytes, session_id: str = "") -> bytes:
    return bytes(_Response(prediction=body, sequence_id=session_id).SerializeToString())
