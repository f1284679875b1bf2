"""Triton's extensions that have calls of their own: configuration, statistics, and those that are refused by name."""

from functools import partial

from v2serve.envelopes.codecs.descriptors import SERVICE_NAME
from v2serve.envelopes.errors import InvalidRequest
from v2serve.server.models.model_config import config_of
from v2serve.server.models.repository import Repository
from v2serve.server.models.statistics import statistics_of
from v2serve.server.transport.grpc_calls import UNIMPLEMENTED, Call, GrpcError, Method
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response

from .grpc_api import small_methods
from .rest import MODEL_PATH
from .routing import Route

_REGIONS = [f"{kind}SharedMemory{verb}" for kind in ("System", "Cuda") for verb in ("Status", "Register", "Unregister")]
# Each extension's routes, its methods, and what to use in its place.
_REFUSED = {
    "shared memory": ("/v2/(?:system|cuda)sharedmemory/.*", _REGIONS, "send tensors as binary data"),
    "trace": ("/v2(?:/models/[^/]+)?/trace/setting", ["TraceSetting"], "set the server's OTEL_* variables"),
    "logging": ("/v2/logging", ["LogSettings"], "start the server with --log-level and --log-format"),
}


class TritonApi:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def routes(self) -> list[Route]:
        return [
            Route("GET", f"{MODEL_PATH}/config", self._config),
            Route("GET", f"{MODEL_PATH}/stats", self._statistics),
            *(Route("", path, partial(_refuse_route, name)) for name, (path, _, _) in _REFUSED.items()),
        ]

    def methods(self) -> dict[str, Method]:
        repository = self._repository
        refused = {method: name for name, (_, methods, _) in _REFUSED.items() for method in methods}
        return {f"/{SERVICE_NAME}/{method}": partial(_refuse_call, name) for method, name in refused.items()} | (
            small_methods(
                {
                    "ModelConfig": lambda asked: {"config": config_of(repository.find(asked.name, asked.version))},
                    "ModelStatistics": lambda asked: statistics_of(repository, asked.name, asked.version),
                }
            )
        )

    async def _config(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        return json_response(config_of(self._repository.find(name, version)))

    async def _statistics(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        return json_response(statistics_of(self._repository, name, version))


async def _refuse_route(extension: str, request: HttpRequest) -> HttpResponse:
    raise InvalidRequest(_refusal(extension))


async def _refuse_call(extension: str, call: Call) -> None:
    raise GrpcError(UNIMPLEMENTED, _refusal(extension))


def _refusal(extension: str) -> str:
    return f"Triton's {extension} extension is not supported: {_REFUSED[extension][2]}"
