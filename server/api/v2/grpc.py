"""The V2 protocol over gRPC, with the standard health service."""

import asyncio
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
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.inflating import joined
from v2serve.server.limits import SizeLimits
from v2serve.server.models.repository import Repository
from v2serve.server.transport.grpc_calls import Call, Method

from .grpc_stream import stream_infer

STREAM_INFER = f"/{SERVICE_NAME}/ModelStreamInfer"
_HEALTH_SERVICE = "grpc.health.v1.Health"
# This message has a request's model name and version under the same field numbers, and skips all other fields.
_Route = message_class("ModelReadyRequest")
# protobuf copies what it skips, so a larger message is scanned in place.
_MAX_BYTES_COPIED = 32 << 10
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
        pieces, limits = await call.receive_only(), self._repository.limits
        body = pieces[0] if len(pieces) == 1 else await joined(pieces)
        del pieces  # they would double the memory of a joined body
        name, version = _route_of(body, limits)
        model = self._repository.find(name, version)
        if model.is_unknown:
            await model.learn(call.timeout)
        ticket = ticket_for_body(call, body, limits, "grpc", handler_headers.on_grpc(model, call), version)
        return (await model.submit(ticket)).body

    async def _check_health(self, call: Call) -> bytes:
        status = self._health((await _receive_small(health_pb2.HealthCheckRequest, call)).service)
        if status == _Health.SERVICE_UNKNOWN:
            raise V2Error(Kind.NOT_FOUND, "no such service or model")
        return bytes(_Health(status=status).SerializeToString())

    async def _watch_health(self, call: Call) -> None:
        service = (await _receive_small(health_pb2.HealthCheckRequest, call)).service
        last = None
        while True:
            status = self._health(service)
            if status != last:
                call.send(_Health(status=status).SerializeToString())
                last = status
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
    fields = answer(await _receive_small(message_class(f"{name}Request"), call), call)
    if isinstance(fields, Awaitable):
        fields = await fields or {}
    return bytes(message_class(f"{name}Response")(**fields).SerializeToString())


async def _receive_small(kind: Any, call: Call) -> Any:
    return parse(kind, await call.receive_only(call.limits.small_message_bytes))


def _route_of(body: Buffer, limits: SizeLimits) -> tuple[str, str]:
    if len(body) < _MAX_BYTES_COPIED:
        try:
            route = _Route.FromString(bytes(body))
            return route.name, route.version
        except (DecodeError, UnicodeDecodeError):
            pass  # `read_route` words the error
    return read_route([body], limits.of_a_request)


def parse(kind: Any, pieces: list[Buffer]) -> Any:
    try:
        return kind.FromString(b"".join(pieces))
    except (DecodeError, UnicodeDecodeError):
        raise InvalidRequest(f"the message is not a {kind.DESCRIPTOR.name}") from None
