"""Prometheus metrics, by model.

Only the event loop counts, so the counts are plain numbers that a collector reads at each scrape. prometheus-client's
own take a lock for each, which costs more than a small model's share of a request.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from v2serve.envelopes.errors import Kind

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_STAGES = ("decode", "prepare", "fill", "forward", "finish", "encode")
CANCELLED = 499
_OUTCOMES = {200: "ok", CANCELLED: "cancelled"} | {kind.http: kind.name.lower() for kind in Kind}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self) -> tuple[list[tuple[str, int]], float]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)), self._sum


class ModelMetrics:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(_OUTCOMES, 0)
        self.request_seconds = Histogram(_SECONDS)
        self.queue_wait = Histogram(_SECONDS)
        self.stage_seconds = {stage: Histogram(_SECONDS) for stage in _STAGES}
        self.forward_rows = Histogram(_COUNTS)
        self.forward_requests = Histogram(_COUNTS)
        self.real_cells = self.padding_cells = self.restarts = self.in_flight = 0
        self.queued: Callable[[], int] = lambda: 0

    def count_request(self, status: int, seconds: float) -> None:
        self.outcomes[status] += 1
        self.request_seconds.observe(seconds)

    def count_window(self, seconds: Mapping[str, float], forwards: Iterable[Sequence[int]]) -> None:
        for stage, spent in seconds.items():
            self.stage_seconds[stage].observe(spent)
        for requests, rows, real, cells in forwards:
            self.forward_requests.observe(requests)
            self.forward_rows.observe(rows)
            self.real_cells += real
            self.padding_cells += cells - real


class Metrics(Collector):
    def __init__(self) -> None:
        self._models: dict[str, ModelMetrics] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def of(self, name: str) -> ModelMetrics:
        if name not in self._models:
            self._models[name] = ModelMetrics()
        return self._models[name]

    def collect(self) -> Iterator[Metric]:
        kinds = (CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily)
        counter, gauge, histogram = (partial(self._family, kind) for kind in kinds)
        yield counter(
            "requests",
            "Inference requests, by outcome.",
            lambda m: {_OUTCOMES[status]: count for status, count in m.outcomes.items()},
            "outcome",
        )
        yield histogram("request_seconds", "From a request's arrival to its answer.", lambda m: m.request_seconds)
        yield gauge("requests_in_flight", "Requests being read, queued or computed.", lambda m: m.in_flight)
        yield gauge("queue_depth", "Requests waiting for a worker.", lambda m: m.queued())
        yield histogram("queue_wait_seconds", "Time that a request waited for a worker.", lambda m: m.queue_wait)
        yield histogram("stage_seconds", "A window's time in each stage.", lambda m: m.stage_seconds, "stage")
        yield histogram("forward_rows", "Rows in each forward.", lambda m: m.forward_rows)
        yield histogram("forward_requests", "Requests in each forward.", lambda m: m.forward_requests)
        yield counter(
            "forward_cells",
            "Tokens (or rows, if not ragged) computed: real, or padding.",
            lambda m: {"real": m.real_cells, "padding": m.padding_cells},
            "kind",
        )
        yield gauge(
            "padding_share",
            "The share of cells that were padding or filler, since the start.",
            lambda m: m.padding_cells / (m.real_cells + m.padding_cells or 1),
        )
        yield counter("worker_restarts", "Workers that died or hung, and were restarted.", lambda m: m.restarts)

    def _family(self, kind: Any, name: str, text: str, read: Callable[[ModelMetrics], Any], *label: str) -> Metric:
        """With a label, `read` returns a dict by that label's values."""
        family = kind(f"v2serve_{name}", text, labels=["model", *label])
        for model, metrics in self._models.items():
            for key, value in read(metrics).items() if label else [(None, read(metrics))]:
                figures = value.read() if isinstance(value, Histogram) else (value,)
                family.add_metric([model, key] if label else [model], *figures)
        return cast(Metric, family)
