"""Prometheus metrics, by model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from v2serve.server.engines.meters import OUTCOMES, Histogram, ModelMetrics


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
            lambda m: {OUTCOMES[status]: count for status, count in m.outcomes.items()},
            "outcome",
        )
        yield histogram("request_seconds", "From a request's arrival to its answer.", lambda m: m.request_seconds)
        yield gauge("requests_in_flight", "Requests being read, queued or computed.", lambda m: m.in_flight)
        yield gauge("queue_depth", "Requests waiting for a worker.", lambda m: m.queued())
        yield histogram("queue_wait_seconds", "Time that a request waited for a worker.", lambda m: m.queue_wait)
        yield histogram("stage_seconds", "A window's time in each stage.", lambda m: m.stage_seconds, "stage")
        yield histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first chunk.",
            lambda m: m.first_chunk_seconds,
        )
        yield histogram("time_between_tokens_seconds", "From one chunk to the next.", lambda m: m.later_chunk_seconds)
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
        yield counter("feeder_restarts", "Feeders that died or hung, and were replaced.", lambda m: m.feeder_restarts)

    def _family(self, kind: Any, name: str, text: str, read: Callable[[ModelMetrics], Any], *label: str) -> Metric:
        """With a label, `read` returns a dict by that label's values."""
        family = kind(f"v2serve_{name}", text, labels=["model", *label])
        for model, metrics in self._models.items():
            for key, value in read(metrics).items() if label else [(None, read(metrics))]:
                figures = value.read() if isinstance(value, Histogram) else (value,)
                family.add_metric([model, key] if label else [model], *figures)
        return cast(Metric, family)
