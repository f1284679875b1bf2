"""TorchServe's inference API over gRPC."""

import json
from functools import partial

from v2serve.envelopes.codecs.descriptors import TORCHSERVE_PACKAGE, TORCHSERVE_SERVICE, message_class
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError, as_java_writes
from v2serve.envelopes.codecs.torchserve.protobuf import read_head
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Reply
from v2serve.server.api import handler_headers
from v2serve.server.models.admission import Arrived, admit
from v2serve.server.models.repository import Repository
from v2serve.server.transport.grpc_calls import Call, GrpcError, Method
from v2serve.server.transport.inflating import joined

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
        raise V2Error(Kind.INTERNAL, error.message) from None  # as TorchServe has it
    if head.sequence_id:
        raise V2Error(Kind.INVALID, "sequence_id: v2serve has no sequence batching")
    arrived, headers = (
        Arrived([body], call.arrived_at, call.timeout, call.connection, call.tag),
        handler_headers.on_grpc(model, call),
    )
    reply = await admit(model, repository.limits, codec, arrived, headers, outlet, head.model_version)
    if reply.status != 200:
        kind = Kind.from_http(reply.status)
        is_own = reply.status == kind.http or reply.status >= 500
        raise GrpcError(
            _CODES.get(reply.status, kind.grpc_code if is_own else _FAILED_PRECONDITION),
            json.loads(reply.body)["message"],
        )
    return _message(reply) if reply.body or model.is_stock else None


class _Messages:
    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def unsent_bytes(self) -> int:
        return self._call.unsent_bytes

    def send(self, chunk: Reply) -> None:
        self._call.send(_message(chunk))


def _message(reply: Reply) -> bytes:
    return bytes(_Response(prediction=reply.body).SerializeToString())
