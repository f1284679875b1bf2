"""Triton's extensions that have calls of their own: configuration, statistics, and those that are refused by name."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from v2serve.envelopes.codecs.descriptors import SERVICE_NAME
from v2serve.envelopes.errors import InvalidRequest
from v2serve.server.api.routing import Route
from v2serve.server.api.v2.grpc import small_methods
from v2serve.server.api.v2.rest import MODEL_PATH
from v2serve.server.models.model_config import config_of
from v2serve.server.models.repository import Repository
from v2serve.server.transport.grpc_calls import UNIMPLEMENTED, Call, GrpcError, Method
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response

from . import perf_analyzer
from .statistics import statistics_of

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
            Route("GET", f"{MODEL_PATH}/config", self._config_over_rest),
            Route("GET", f"{MODEL_PATH}/stats", self._statistics_over_rest),
            Route("GET", "/v2/models/stats", self._all_statistics),
            *(Route("", path, partial(_refuse_route, name)) for name, (path, _, _) in _REFUSED.items()),
        ]

    def methods(self) -> dict[str, Method]:
        refused = {method: name for name, (_, methods, _) in _REFUSED.items() for method in methods}
        answered = {
            "ModelConfig": self._config_over_grpc,
            "ModelStatistics": lambda asked, call: self._statistics(call.headers, asked.name, asked.version),
        }
        return {
            **{f"/{SERVICE_NAME}/{method}": partial(_refuse_call, name) for method, name in refused.items()},
            **small_methods(answered),
        }

    async def _config_over_rest(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        return json_response(await self._config(request.headers, name, version))

    async def _config_over_grpc(self, asked: Any, call: Call) -> dict[str, Any]:
        return {"config": await self._config(call.headers, asked.name, asked.version)}

    async def _statistics_over_rest(self, request: HttpRequest, name: str, version: str) -> HttpResponse:
        return json_response(self._statistics(request.headers, name, version))

    async def _config(self, headers: Mapping[bytes, bytes], name: str, version: str) -> dict[str, Any]:
        config = config_of(await self._repository.known(name, version))
        return perf_analyzer.adapt_config(config) if perf_analyzer.is_caller(headers) else config

    def _statistics(self, headers: Mapping[bytes, bytes], name: str, version: str) -> dict[str, Any]:
        statistics = statistics_of(self._repository, name, version)
        if perf_analyzer.is_caller(headers):
            return perf_analyzer.adapt_statistics(statistics, self._repository)
        return statistics

    async def _all_statistics(self, request: HttpRequest) -> HttpResponse:
        if self._repository.versions("stats"):  # A model named "stats" has its metadata at this path.
            return json_response(await self._repository.model_metadata("stats", ""))
        return json_response(self._statistics(request.headers, "", ""))


async def _refuse_route(extension: str, request: HttpRequest) -> HttpResponse:
    raise InvalidRequest(_refusal(extension))


async def _refuse_call(extension: str, call: Call) -> None:
    raise GrpcError(UNIMPLEMENTED, _refusal(extension))


def _refusal(extension: str) -> str:
    return f"Triton's {extension} extension is not supported: {_REFUSED[extension][2]}"
