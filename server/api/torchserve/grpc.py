"""TorchServe's inference API over gRPC."""

from functools import partial

from v2serve.envelopes.codecs.descriptors import TORCHSERVE_PACKAGE, TORCHSERVE_SERVICE, message_class
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError, as_java_writes
from v2serve.envelopes.codecs.torchserve.protobuf import read_head
from v2serve.envelopes.errors import Kind, V2Error, http_status
from v2serve.server.api import handler_headers
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.inflating import joined
from v2serve.server.ipc.messages import ReplyChunk
from v2serve.server.models.repository import Repository
from v2serve.server.transport.grpc_calls import Call, GrpcError, Method

from .inference import find, health

_Health, _Response = (
    message_class(name, TORCHSERVE_PACKAGE) for name in ("TorchServeHealthResponse", "PredictionResponse")
)
# gRPC's codes for the statuses that V2 has no kind for, as TorchServe maps them.
_CODES = {401: 16, 409: 10, 416: 11, 429: 8, 499: 1, 501: 12}
_FAILED_PRECONDITION = 9


def torchserve_methods(repository: Repository) -> dict[str, Method]:
    return {
        f"/{TORCHSERVE_SERVICE}/Ping": partial(_ping, repository),
        f"/{TORCHSERVE_SERVICE}/Predictions": partial(_predict, repository, "torchserve_grpc"),
        f"/{TORCHSERVE_SERVICE}/StreamPredictions": partial(_predict, repository, "torchserve_grpc_stream"),
    }


async def _ping(repository: Repository, call: Call) -> bytes:
    await call.receive_only(call.limits.small_message_bytes)
    return bytes(_Health(health=as_java_writes(health(repository)).rstrip()).SerializeToString())


async def _predict(repository: Repository, codec: str, call: Call) -> bytes | None:
    body = await joined(await call.receive_only())
    head, outlet = read_head(body, repository.limits.of_a_request), _Messages(call)
    try:
        if not head.model_name:
            raise TorchServeError(400, "BadRequest", "Parameter model_name is required.")
        model = find(repository, head.model_name, head.model_version)
    except TorchServeError as error:
        raise V2Error(Kind.INTERNAL, error.message) from None  # TorchServe uses this code too
    if head.sequence_id:
        raise V2Error(Kind.INVALID, "sequence_id: v2serve has no sequence batching")
    headers = handler_headers.on_grpc(model, call)
    ticket = ticket_for_body(call, body, repository.limits, codec, headers, head.model_version, outlet)
    try:
        reply = await model.submit(ticket)
    except V2Error as error:
        raise GrpcError(_grpc_code(http_status(error)), error.message) from None
    return _message(reply.body) if reply.body or model.is_stock else None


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


def _message(body: bytes) -> bytes:
    return bytes(_Response(prediction=body).SerializeToString())
