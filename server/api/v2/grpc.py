"""The V2 protocol over gRPC, with the standard health service."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class
from v2serve.envelopes.codecs.v2.protobuf import read_parameters, read_route
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.envelopes.messages import Buffer
from v2serve.server.api import handler_headers
from v2serve.server.models.admission import Arrived, admit
from v2serve.server.models.repository import Repository
from v2serve.server.transport.grpc_calls import Call, Method
from v2serve.server.transport.inflating import joined

from .grpc_stream import stream_infer

STREAM_INFER = f"/{SERVICE_NAME}/ModelStreamInfer"
_HEALTH_SERVICE = "grpc.health.v1.Health"
_Health = health_pb2.HealthCheckResponse


class GrpcApi:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def methods(self) -> dict[str, Method]:
        repository = self._repository
        small: dict[str, Callable[[Any, Call], Any]] = {
            "ServerLive": lambda request, call: {"live": True},
            "ServerReady": lambda request, call: {"ready": repository.ready},
            "ServerMetadata": lambda request, call: repository.server_metadata(),
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda request, call: repository.model_metadata(request.name, request.version),
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": partial(_control, repository.load),
            "RepositoryModelUnload": partial(_control, repository.unload),
        }
        return {
            **small_methods(small),
            f"/{SERVICE_NAME}/ModelInfer": self._infer,
            STREAM_INFER: partial(stream_infer, repository),
            f"/{_HEALTH_SERVICE}/Check": self._check_health,
            f"/{_HEALTH_SERVICE}/Watch": self._watch_health,
        }

    async def _infer(self, call: Call) -> bytes:
        repository = self._repository
        pieces = await call.receive_only()
        if len(pieces) > 1:
            pieces = [await joined(pieces)]
        name, version = read_route(pieces, repository.limits.of_a_request)
        model, arrived = (
            repository.find(name, version),
            Arrived(pieces, call.arrived_at, call.timeout, call.connection, call.tag),
        )
        reply = await admit(
            model, repository.limits, "grpc", arrived, handler_headers.on_grpc(model, call), None, version
        )
        if reply.status != 200:
            raise V2Error(Kind.from_http(reply.status), json.loads(reply.body)["error"])
        return reply.body

    async def _check_health(self, call: Call) -> bytes:
        status = self._health(
            parse(health_pb2.HealthCheckRequest, await call.receive_only(call.limits.small_message_bytes)).service
        )
        if status == _Health.SERVICE_UNKNOWN:
            raise V2Error(Kind.NOT_FOUND, "no such service or model")
        return bytes(_Health(status=status).SerializeToString())

    async def _watch_health(self, call: Call) -> None:
        service = parse(health_pb2.HealthCheckRequest, await call.receive_only(call.limits.small_message_bytes)).service
        last = None
        while True:
            if (status := self._health(service)) != last:
                call.send(_Health(status=(last := status)).SerializeToString())
            if self._repository.draining:
                return  # an open stream would hold up the shutdown
            await asyncio.sleep(0.2)

    async def _index(self, request: Any, call: Call) -> dict[str, Any]:
        return {"models": await self._repository.index(request.ready)}

    def _model_ready(self, request: Any, call: Call) -> dict[str, bool]:
        try:
            return {"ready": self._repository.find(request.name, request.version).ready}
        except V2Error:  # tritonclient's is_model_ready would raise
            return {"ready": False}

    def _health(self, service: str) -> Any:
        """A model's name is a service too."""
        try:
            ready = self._repository.ready if service in ("", SERVICE_NAME) else self._repository.find(service).ready
        except V2Error:
            return _Health.SERVICE_UNKNOWN
        return _Health.SERVING if ready and not self._repository.draining else _Health.NOT_SERVING


def small_methods(answers: dict[str, Callable[[Any, Call], Any]]) -> dict[str, Method]:
    """Each answer takes the request and its call, and returns the response's fields, or a coroutine that does."""
    return {f"/{SERVICE_NAME}/{name}": partial(_answer_small, name, answer) for name, answer in answers.items()}


async def _control(
    action: Callable[[str, dict[str, Any]], Awaitable[dict[str, str]]], request: Any, call: Call
) -> None:
    """The response has no field for the action's notes, so they go in trailing metadata."""
    notes = await action(request.model_name or request.repository_name, read_parameters(request.parameters))
    for name, text in notes.items():
        call.add_trailer(f"v2serve-{name}", text)


async def _answer_small(name: str, answer: Callable[[Any, Call], Any], call: Call) -> bytes:
    fields = answer(
        parse(message_class(f"{name}Request"), await call.receive_only(call.limits.small_message_bytes)), call
    )
    if isinstance(fields, Awaitable):
        fields = await fields or {}
    return bytes(message_class(f"{name}Response")(**fields).SerializeToString())


def parse(kind: Any, pieces: list[Buffer]) -> Any:
    try:
        return kind.FromString(b"".join(pieces))
    except (DecodeError, UnicodeDecodeError):
        raise InvalidRequest(f"the message is not a {kind.DESCRIPTOR.name}") from None
