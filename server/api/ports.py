"""Puts the APIs together on each port."""

from collections.abc import Callable
from functools import partial

from v2serve.server.models.metrics import Metrics
from v2serve.server.models.registry import Registry
from v2serve.server.models.repository import Repository
from v2serve.server.options import Management
from v2serve.server.transport.connections import Port
from v2serve.server.transport.either import EitherPort
from v2serve.server.transport.http1 import HttpPort
from v2serve.server.transport.limits import Allowance

from .gate import Access, Gate
from .grpc_api import STREAM_INFER, GrpcApi
from .kserve_v1 import KServeV1Api
from .management import ManagementApi
from .openai import OpenAiApi
from .prometheus import scrape
from .reflection import reflection_methods
from .rerank import RerankApi
from .rest import RestApi
from .routing import Router
from .status import StatusApi
from .torchserve import TorchServeApi
from .torchserve_grpc import torchserve_methods
from .triton import TritonApi
from .witness import Witness

# Of gRPC's methods, by name.
_ACCESS = dict.fromkeys(("ServerLive", "ServerReady", "ModelReady", "Check", "Watch", "Ping"), Access.PROBE)
_ACCESS |= dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), Access.CHANGE)


class Ports:
    def __init__(self, repository: Repository, metrics: Metrics, gate: Gate, witness: Witness) -> None:
        self._repository = repository
        self._metrics = metrics
        self._gate = gate
        self._witness = witness
        arriving = Allowance()  # for the bodies whose model is not known until they are whole, or that have none
        self._openai = OpenAiApi(repository, arriving)
        triton = TritonApi(repository)
        self._routes = [*triton.routes(), *RestApi(repository, arriving, gate).routes(), *self._openai.routes()]
        self._routes += [*RerankApi(repository, arriving).routes(), *StatusApi(repository).routes()]
        self._methods = GrpcApi(repository).methods() | triton.methods()
        self._management: tuple[Registry, Management] | None = None

    def stand_in_for_torchserve(self, registry: Registry, management: Management, envelope: Callable[[], str]) -> None:
        """`envelope` returns the `service_envelope`, which a store that appears late may yet set."""
        repository = self._repository
        first, last = KServeV1Api(repository, self._openai, envelope), TorchServeApi(repository, envelope)
        self._routes = [*first.routes(), *self._routes, *last.routes()]
        self._methods |= torchserve_methods(repository)
        self._management = registry, management

    def port_for(self, role: str) -> Port:
        if role == "metrics":
            probes = Router([own for own in self._routes if own.access is Access.PROBE], [0] * 10, Gate(None, None))
            return HttpPort(partial(scrape, self._metrics, probes))
        routes, methods = list(self._routes), self._methods | reflection_methods(self._methods)
        if self._management:
            registry, where = self._management
            if role == "management" and where.is_alone:
                routes, methods = [], {}
            host = where.host if role in where.roles else None
            routes += ManagementApi(self._repository, registry, host, where.is_elsewhere_too).routes()
        router = Router(routes, self._metrics.torchserve.responses, self._gate)
        for path, method in methods.items():
            access = _ACCESS.get(path.rpartition("/")[2], Access.USE)
            methods[path] = self._witness.over_grpc(path, self._gate.guarded(method, access))
        return EitherPort(self._witness.over_http(router), methods, lambda: self._repository.limits, [STREAM_INFER])
