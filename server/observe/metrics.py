"""Prometheus metrics, by model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, cast

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from v2serve.envelopes.sessions import Ending
from v2serve.server.ipc.messages import Recorded

from .meters import BUSY_SECONDS, OUTCOMES, Histogram, ModelMetrics
from .torchserve_metrics import TorchServeMetrics

# A metric with this prefix has the label `version` too. The others are sums over the versions.
_BY_VERSION = "version_"


class Metrics(Collector):
    def __init__(self) -> None:
        self._models: dict[tuple[str, str], ModelMetrics] = {}
        self.memory: Callable[[], dict[str, dict[str, int]]] = dict
        """Returns the budget of each device, and how much of it is used."""
        self.torchserve = TorchServeMetrics()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def of(self, name: str, version: str) -> ModelMetrics:
        if (name, version) not in self._models:
            self._models[name, version] = ModelMetrics(partial(self._record, name, version))
        return self._models[name, version]

    def keep_only(self, name: str, versions: Collection[str]) -> None:
        """With no versions, nothing of the model is left."""
        for (model, version), metrics in list(self._models.items()):
            if model == name:
                metrics.is_listed = version in versions
                if not versions:
                    del self._models[name, version]
        if not versions:
            self.torchserve.forget(name)

    def _record(self, name: str, version: str, recorded: Sequence[Recorded]) -> None:
        if (name, version) in self._models:  # A removed model's workers may report once more.
            self.torchserve.record(name, recorded)

    def text(self) -> bytes:
        return generate_latest(self.registry) + self.torchserve.text(self._models).encode(errors="replace")

    def collect(self) -> Iterator[Metric]:
        for metrics in self._models.values():
            metrics.sum_up()
        kinds = (CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily)
        for prefix in ("", _BY_VERSION):
            counter, gauge, histogram = (partial(self._family, prefix, kind) for kind in kinds)
            yield counter("requests", "Inference requests, by outcome.", _outcomes, "outcome")
            yield histogram("request_seconds", "From a request's arrival to its answer.", lambda m: m.request_seconds)
            yield gauge("requests_in_flight", "Requests being read, queued or computed.", lambda m: m.in_flight)
            yield gauge("queue_depth", "Requests that wait, in the queue or in a worker.", lambda m: m.queued())
            yield histogram("queue_wait_seconds", "Time that a request waited for a worker.", lambda m: m.queue_wait)
            yield histogram("stage_seconds", "A batch's time in each stage.", lambda m: m.stage_seconds, "stage")
            yield histogram(
                "time_to_first_token_seconds", "To a request's first chunk.", lambda m: m.first_chunk_seconds
            )
            yield histogram(
                "time_between_tokens_seconds", "From one chunk to the next.", lambda m: m.later_chunk_seconds
            )
            yield histogram("forward_rows", "Rows in each forward.", lambda m: m.forward_rows)
            yield histogram("forward_requests", "Requests in each forward.", lambda m: m.forward_requests)
            yield counter(
                "forward_cells", "Tokens (or rows, if not ragged) computed: real, or padding.", _cells, "kind"
            )
            yield counter(
                "tokens",
                "Tokens of prompts, those of them that were cached, and generated.",
                lambda m: m.tokens,
                "kind",
            )
            yield counter("worker_restarts", "Workers that died or hung, and were restarted.", lambda m: m.restarts)
            yield counter(
                "feeder_restarts", "Feeders that died or hung, and were replaced.", lambda m: m.feeder_restarts
            )
        yield from self._of_memory()
        yield from self._of_workers()
        yield from self._of_sessions()
        shares = GaugeMetricFamily(
            "v2serve_padding_share",
            "The share of cells that were padding or filler, since the start.",
            labels=["model"],
        )
        padding = self._sums(_cells, by_version=False)
        for model in dict.fromkeys(name for name, _ in self._models):
            shares.add_metric(
                [model], padding[model, "padding"] / (padding[model, "padding"] + padding[model, "real"] or 1)
            )
        yield shares

    def _of_memory(self) -> Iterator[Metric]:
        counter, gauge = (partial(self._family, "", kind) for kind in (CounterMetricFamily, GaugeMetricFamily))
        yield gauge("model_memory_bytes", "What the model takes.", lambda m: {"cpu": 0, **m.memory()}, "device")
        yield gauge("model_loaded", "How many of its versions have workers.", lambda m: int(bool(m.memory())))
        yield counter("model_loads", "Loads that succeeded.", lambda m: m.loads)
        yield counter("model_load_seconds", "The time that those took.", lambda m: m.load_seconds)
        yield counter("model_evictions", "Unloads for memory, or for idleTimeout.", lambda m: m.evictions, "cause")
        for kind, text in {"budget": "The memory budget.", "used": "What the server and its models take."}.items():
            family = GaugeMetricFamily(f"v2serve_memory_{kind}_bytes", text, labels=["device"])
            for device, figures in self.memory().items():
                family.add_metric([device], figures[kind])
            yield family

    def _of_sessions(self) -> Iterator[Metric]:
        now_open = GaugeMetricFamily("v2serve_sessions_open", "Sessions that are open.", labels=["model"])
        closed = CounterMetricFamily("v2serve_sessions_closed", "Sessions, by their end.", labels=["model", "ending"])
        refused = CounterMetricFamily("v2serve_sessions_refused", "Starts refused at the limit.", labels=["model"])
        tables = {name: table for (name, _), metrics in self._models.items() if (table := metrics.sessions())}
        for name, table in tables.items():
            now_open.add_metric([name], len(table.open))
            refused.add_metric([name], table.counts["refused"])
            for ending in Ending:
                closed.add_metric([name, ending.value], table.counts[ending])
        if tables:
            yield from (now_open, closed, refused)

    def _of_workers(self) -> Iterator[Metric]:
        whose = ["model", "version", "worker"]
        seconds = CounterMetricFamily("v2serve_busy_seconds", "Time in the stages.", labels=[*whose, "role"])
        shares = GaugeMetricFamily(
            "v2serve_busy_share", f"The share of the last {BUSY_SECONDS} s.", labels=[*whose, "role"]
        )
        memory = GaugeMetricFamily("v2serve_gpu_memory_bytes", "A worker's, and its GPU's.", labels=[*whose, "kind"])
        for labels, metrics in self._models.items():
            for (worker, role), count in metrics.processes().items():
                seconds.add_metric([*labels, str(worker), role], metrics.busy[worker, role].total)
                shares.add_metric([*labels, str(worker), role], metrics.busy[worker, role].share(count))
                if role == "runner":
                    for kind, size in metrics.gpu_bytes.get(worker, {}).items():
                        memory.add_metric([*labels, str(worker), kind], size)
        yield from (seconds, shares, memory)

    def _family(
        self, prefix: str, kind: Any, name: str, text: str, read: Callable[[ModelMetrics], Any], *label: str
    ) -> Metric:
        """With a label, `read` returns a dict by that label's values."""
        by_version = bool(prefix)
        model_labels = ["model", "version"] if by_version else ["model"]
        family = kind(f"v2serve_{prefix}{name}", text, labels=[*model_labels, *label])
        for labels, value in self._sums(read, by_version).items():
            if isinstance(value, Histogram):
                family.add_metric(labels, *value.read())
            else:
                family.add_metric(labels, value)
        return cast(Metric, family)

    def _sums(self, read: Callable[[ModelMetrics], Any], by_version: bool) -> dict[tuple[str, ...], Any]:
        sums: dict[tuple[str, ...], Any] = {}
        for (name, version), metrics in self._models.items():
            if by_version and not metrics.is_listed:
                continue
            model_labels, values = (name, version) if by_version else (name,), read(metrics)
            if isinstance(values, dict):
                series = {(*model_labels, label): value for label, value in values.items()}
            else:
                series = {model_labels: values}
            for labels, value in series.items():
                sums[labels] = sums[labels] + value if labels in sums else value
        return sums


def _outcomes(metrics: ModelMetrics) -> dict[str, int]:
    return {OUTCOMES[status]: count for status, count in metrics.outcomes.items()}


def _cells(metrics: ModelMetrics) -> dict[str, int]:
    return {"real": metrics.real_cells, "padding": metrics.padding_cells}
