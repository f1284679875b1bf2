"""The V2 protocol over gRPC, with reflection and the standard health service."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from v2serve.envelopes.descriptors import POOL, SERVICE_NAME, message_class
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import PROTOCOL_HEADER
from v2serve.envelopes.protobuf import read_route

from .engine import Payload
from .model import Passage
from .repository import Repository

_HEALTH_SERVICE = "grpc.health.v1.Health"
_Health = health_pb2.HealthCheckResponse
_HEADERS = {PROTOCOL_HEADER: "grpc"}


def make_grpc_server(repository: Repository) -> Any:
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", min(repository.limits.request_bytes, (1 << 31) - 1)),
            ("grpc.max_send_message_length", -1),
            ("grpc.so_reuseport", 0),  # else a second server would share the port silently
        ]
    )
    api = GrpcApi(repository)
    methods = {name: _unary(name, answer) for name, answer in api.small_methods().items()}
    methods["ModelInfer"] = grpc.unary_unary_rpc_method_handler(api.infer)  # bytes in, bytes out
    codec = (health_pb2.HealthCheckRequest.FromString, _Health.SerializeToString)
    health = {
        "Check": grpc.unary_unary_rpc_method_handler(api.check_health, *codec),
        "Watch": grpc.unary_stream_rpc_method_handler(api.watch_health, *codec),
    }
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(*service)
            for service in ((SERVICE_NAME, methods), (_HEALTH_SERVICE, health))
        ]
    )
    for module in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    reflection.enable_server_reflection([SERVICE_NAME, _HEALTH_SERVICE, reflection.SERVICE_NAME], server, POOL)
    return server


class GrpcApi:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def small_methods(self) -> dict[str, Callable[[Any], Any]]:
        """Each takes the request, and returns the response's fields, or a coroutine that does."""
        repository = self._repository
        return {
            "ServerLive": lambda request: {"live": True},
            "ServerReady": lambda request: {"ready": repository.ready},
            "ServerMetadata": lambda request: repository.server_metadata(),
            "ModelReady": lambda request: {"ready": repository.find(request.name, request.version).ready},
            "ModelMetadata": lambda request: repository.model_metadata(request.name, request.version),
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": lambda request: repository.load(request.model_name or request.repository_name),
            "RepositoryModelUnload": lambda request: repository.unload(request.model_name or request.repository_name),
        }

    async def infer(self, body: bytes, context: Any) -> bytes:
        repository = self._repository
        try:
            with Passage(repository.find(*read_route(body)), repository.limits) as passage:
                passage.hold(len(body))
                # gRPC cancels this task when the deadline passes or the caller leaves.
                reply = await passage.call(Payload([body], len(body), _HEADERS), context.time_remaining())
            if reply.status != 200:
                raise V2Error(Kind.from_http(reply.status), json.loads(reply.body)["error"])
        except V2Error as error:
            await _abort(context, error)
        return reply.body

    async def check_health(self, request: Any, context: Any) -> Any:
        status = self._health(request.service)
        if status == _Health.SERVICE_UNKNOWN:
            await _abort(context, V2Error(Kind.NOT_FOUND, "no such service or model"))
        return _Health(status=status)

    async def watch_health(self, request: Any, context: Any) -> AsyncIterator[Any]:
        last = None
        while True:
            if (status := self._health(request.service)) != last:
                yield _Health(status=(last := status))
            if self._repository.draining and status != _Health.SERVING:
                return  # an open stream would hold up the shutdown
            await asyncio.sleep(0.2)

    async def _index(self, request: Any) -> dict[str, Any]:
        return {"models": await self._repository.index(request.ready)}

    def _health(self, service: str) -> Any:
        """A model's name is a service too."""
        try:
            ready = self._repository.ready if service in ("", SERVICE_NAME) else self._repository.find(service).ready
        except V2Error:
            return _Health.SERVICE_UNKNOWN
        return _Health.SERVING if ready and not self._repository.draining else _Health.NOT_SERVING


def _unary(name: str, answer: Callable[[Any], Any]) -> Any:
    request_class, response_class = message_class(f"{name}Request"), message_class(f"{name}Response")

    async def call(request: Any, context: Any) -> Any:
        try:
            fields = answer(request)
            return response_class(**((await fields or {}) if isinstance(fields, Awaitable) else fields))
        except V2Error as error:
            await _abort(context, error)

    return grpc.unary_unary_rpc_method_handler(call, request_class.FromString, response_class.SerializeToString)


async def _abort(context: Any, error: V2Error) -> None:
    await context.abort(grpc.StatusCode[error.kind.grpc], error.message)
