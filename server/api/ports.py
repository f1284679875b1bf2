"""Puts the APIs together on each port."""

from collections.abc import Callable

from v2serve.server.limits import Allowance
from v2serve.server.models.repository import Repository
from v2serve.server.observe.call_log import CallLog
from v2serve.server.observe.metrics import Metrics
from v2serve.server.options import LOOPBACK, Management
from v2serve.server.transport.connections import Port
from v2serve.server.transport.dual_port import DualProtocolPort
from v2serve.server.transport.http1 import HttpPort

from .auth import Access, Gate
from .openai.rerank import RerankApi
from .openai.routes import OpenAiApi
from .openai.tei import TeiApi
from .openapi.route import OpenApiDescription
from .prometheus import MetricsApi
from .routing import Route, Router
from .status import StatusApi
from .torchserve.grpc import STREAM_PREDICTIONS_2, torchserve_methods
from .torchserve.inference import TorchServeApi
from .torchserve.kserve_v1 import KServeV1Api
from .torchserve.management import ManagementApi
from .torchserve.registry import Registry
from .torchserve.tokens import TokenApi
from .torchserve.workflows import WorkflowInferenceApi, WorkflowManagementApi, Workflows
from .triton.routes import TritonApi
from .v2.grpc import STREAM_INFER, GrpcApi
from .v2.reflection import reflection_methods
from .v2.rest import RestApi

# The access that each gRPC method needs. All others need USE.
_ACCESS = dict.fromkeys(("ServerLive", "ServerReady", "ModelReady", "Check", "Watch"), Access.PROBE)
_ACCESS |= {"Ping": Access.PING, "RepositoryIndex": Access.INSPECT}
_ACCESS |= dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), Access.CHANGE)


class Ports:
    def __init__(self, repository: Repository, metrics: Metrics, gate: Gate, call_log: CallLog) -> None:
        self._repository = repository
        self._metrics = metrics
        self._gate = gate
        self._call_log = call_log
        arriving = Allowance()  # This is for bodies that name no model until they are whole, or none at all.
        self._openai = OpenAiApi(repository, arriving)
        triton = TritonApi(repository)
        self._routes = [*triton.routes(), *RestApi(repository, arriving, gate).routes(), *self._openai.routes()]
        self._routes += [*RerankApi(repository, arriving).routes(), *_for_operators(StatusApi(repository).routes())]
        self._description = OpenApiDescription(repository, gate)
        self._routes += [*TeiApi(repository, arriving).routes(), *self._description.routes()]
        self._methods = GrpcApi(repository).methods() | triton.methods()
        self._management: tuple[Registry, Workflows, Management] | None = None
        self.withheld: dict[str, set[str]] = {}
        """The inference APIs ("rest", "grpc") that each role's port must not serve."""
        self.exports_metrics = True

    def stand_in_for_torchserve(
        self, registry: Registry, workflows: Workflows, management: Management, envelope: Callable[[], str]
    ) -> None:
        """`envelope` returns the `service_envelope`, which a store that appears late may yet set."""
        repository = self._repository
        first, last = KServeV1Api(repository, self._openai, envelope), TorchServeApi(repository, envelope)
        self._routes = [*first.routes(), *self._routes, *WorkflowInferenceApi(repository, workflows).routes()]
        self._routes += last.routes()
        self._methods |= torchserve_methods(repository)
        self._management = registry, workflows, management
        self._description.workflows = workflows

    def port_for(self, role: str) -> Port:
        port = self._metrics_port() if role == "metrics" else self._api_port(role)
        if self._gate.is_closed:
            port.has_key = self._gate.knows
        return port

    def _metrics_port(self) -> Port:
        """Probes are answered here too, as a kubelet has no client certificate."""
        routes = [route for route in self._routes if route.path.startswith("/v2/health/")]
        scrape = MetricsApi(self._metrics, lambda: self.exports_metrics).scrape
        return HttpPort(Router([*routes, Route("", ".*", scrape, access=Access.PROBE)], [0] * 10, self._gate))

    def _api_port(self, role: str) -> Port:
        withheld = self.withheld.get(role, set())
        routes = [] if "rest" in withheld else self._routes
        methods = {} if "grpc" in withheld else self._methods | reflection_methods(self._methods)
        router = Router([*routes, *self._management_routes(role)], self._metrics.torchserve.responses, self._gate)
        probes = []
        for path, method in methods.items():
            access = _ACCESS.get(path.rpartition("/")[2], Access.USE)
            methods[path] = self._call_log.over_grpc(path, self._gate.guarded(method, access))
            if access in (Access.PROBE, Access.PING):
                probes.append(path)
        answer = self._call_log.over_http(router)
        return DualProtocolPort(
            answer, methods, lambda: self._repository.limits, [STREAM_INFER, STREAM_PREDICTIONS_2], probes
        )

    def _management_routes(self, role: str) -> list[Route]:
        routes: list[Route] = []
        host: str | None = LOOPBACK  # The torchserve backend has no management API, but its tokens need renewing.
        if self._management:
            registry, workflows, where = self._management
            host = where.host if role in where.roles else None
            models = ManagementApi(self._repository, registry, host, where.is_elsewhere_too)
            routes = _for_operators([*models.routes(), *WorkflowManagementApi(models, workflows).routes()])
        if self._gate.tokens and host:
            routes += TokenApi(self._gate.tokens, host).routes()
        return routes


def _for_operators(routes: list[Route]) -> list[Route]:
    """These routes, even those that only read, need the management token where TorchServe's tokens are on."""
    return [route._replace(access=Access.INSPECT) if route.access is Access.USE else route for route in routes]
