"""Prometheus metrics, by model."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from v2serve.envelopes.errors import Kind

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_STAGES = ("decode", "prepare", "fill", "forward", "finish", "encode")
CANCELLED = 499
_OUTCOMES = {200: "ok", CANCELLED: "cancelled"} | {kind.http: kind.name.lower() for kind in Kind}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"v2serve_{name}", text, ["model", *labels], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"v2serve_{name}", text, ["model"], registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"v2serve_{name}", text, ["model", *labels], buckets=buckets, registry=registry)

        self.requests = counter("requests", "Inference requests, by outcome.", "outcome")
        self.request_seconds = histogram("request_seconds", "From a request's arrival to its answer.", _SECONDS)
        self.in_flight = gauge("requests_in_flight", "Requests being read, queued or computed.")
        self.queue_depth = gauge("queue_depth", "Requests waiting for a worker.")
        self.queue_wait = histogram("queue_wait_seconds", "Time that a request waited for a worker.", _SECONDS)
        self.stage_seconds = histogram("stage_seconds", "Time that a window spent in each stage.", _SECONDS, "stage")
        self.forward_rows = histogram("forward_rows", "Rows in each forward.", _COUNTS)
        self.forward_requests = histogram("forward_requests", "Requests in each forward.", _COUNTS)
        self.cells = counter("forward_cells", "Tokens (or rows, if not ragged) computed: real, or padding.", "kind")
        self.padding_share = gauge("padding_share", "The share of cells that were padding or filler, since the start.")
        self.restarts = counter("worker_restarts", "Workers that died or hung, and were started again.")
        self._models: dict[str, ModelMetrics] = {}

    def of(self, name: str) -> "ModelMetrics":
        if name not in self._models:
            self._models[name] = ModelMetrics(self, name)
        return self._models[name]


class ModelMetrics:
    """Labels are bound once, off the path of a request."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._outcomes = {status: metrics.requests.labels(name, outcome) for status, outcome in _OUTCOMES.items()}
        self._request_seconds = metrics.request_seconds.labels(name)
        self._stages = {stage: metrics.stage_seconds.labels(name, stage) for stage in _STAGES}
        self._rows = metrics.forward_rows.labels(name)
        self._requests = metrics.forward_requests.labels(name)
        self._real = metrics.cells.labels(name, "real")
        self._padding = metrics.cells.labels(name, "padding")
        self._cells = self._padded_cells = 0
        self.queue_wait = metrics.queue_wait.labels(name)
        self.restarts = metrics.restarts.labels(name)
        self.in_flight = 0
        self.queued: Callable[[], int] = lambda: 0
        metrics.in_flight.labels(name).set_function(lambda: self.in_flight)
        metrics.queue_depth.labels(name).set_function(lambda: self.queued())
        metrics.padding_share.labels(name).set_function(lambda: self._padded_cells / (self._cells or 1))

    def count_request(self, status: int, seconds: float) -> None:
        self._outcomes[status].inc()
        self._request_seconds.observe(seconds)

    def count_window(self, seconds: Mapping[str, float], forwards: Iterable[Sequence[int]]) -> None:
        for stage, spent in seconds.items():
            self._stages[stage].observe(spent)
        for requests, rows, real, cells in forwards:
            self._requests.observe(requests)
            self._rows.observe(rows)
            self._real.inc(real)
            self._cells += cells
            if cells > real:
                self._padding.inc(cells - real)
                self._padded_cells += cells - real
