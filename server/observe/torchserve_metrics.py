"""TorchServe's metrics and those of handlers, under the names that dashboards know.

They are written here, as prometheus-client would add `_total` to each counter's name.
"""

import logging
import re
import shutil
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import psutil

from v2serve.envelopes.errors import show
from v2serve.server.config.metrics_config import MetricsConfig
from v2serve.server.ipc.messages import Recorded

from .meters import Histogram, ModelMetrics, RequestSums

logger = logging.getLogger("v2serve")

MAX_SERIES = 2000
"""The most series that one model's handler may make."""
_MAX_LABEL_LENGTH = 256
_NAME = re.compile(r"(?!v2serve_|process_|ts_|__)[a-zA-Z_]\w{0,199}", re.ASCII)
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_BY_MODEL = ["model_name", "model_version", "hostname"]
_BY_HOST = ["Level", "Hostname"]
_COUNTERS: dict[str, Callable[[RequestSums], float]] = {
    "ts_inference_requests_total": lambda sums: sums.requests,
    "ts_inference_latency_microseconds": lambda sums: 1e6 * sums.seconds,
    "ts_queue_latency_microseconds": lambda sums: 1e6 * sums.queue_seconds,
}


@dataclass
class _Family:
    kind: str
    labels: list[str]
    series: dict[tuple[str, ...], float | Histogram] = field(default_factory=dict)


class TorchServeMetrics:
    def __init__(self) -> None:
        self.config = MetricsConfig()
        self.responses = [0] * 10
        """The count of responses, by the first digit of their status."""
        self._host = socket.gethostname()
        self._families: dict[str, _Family] = {}
        self._series: defaultdict[str, set[tuple[str, tuple[str, ...]]]] = defaultdict(set)
        """The series that each model has written to, by their name and labels. Models may share one."""
        self._reported: set[tuple[str, str]] = set()
        self._server_names = {name for name, _ in self._of_the_server({})}

    def record(self, model: str, recorded: Iterable[Recorded]) -> None:
        for metric in recorded:
            kind, name, given = metric.kind, metric.name, metric.labels
            labels = self.config.model.get((kind, name))
            if labels is None and not self.config.takes_unlisted:
                self._report(model, name, "metrics_config does not list it, and model_metrics_auto_detect is off")
                continue
            problem = self._add(model, kind, name, labels or list(given), [*given.values(), self._host], metric.value)
            if problem:
                self._report(model, name, problem)

    def forget(self, model: str) -> None:
        for name, key in self._series.pop(model, set()).difference(*self._series.values()):
            del self._families[name].series[key]
            if not self._families[name].series:
                del self._families[name]
        self._reported = {reported for reported in self._reported if reported[0] != model}

    def text(self, models: Mapping[tuple[str, str], ModelMetrics]) -> str:
        listed, families = self.config.server, dict(self._families)
        for name, family in self._of_the_server(models):
            labels = family.labels if listed is None else listed.get((family.kind, name), [])
            if len(labels) == len(family.labels):
                families[name] = _Family(family.kind, labels, family.series)
        return "".join(f"{line}\n" for name, family in families.items() for line in _lines(name, family))

    def _add(self, model: str, kind: str, name: str, labels: list[str], values: list[str], value: float) -> str:
        """Adds a value to its series, or returns why it cannot."""
        family = self._families.get(name) or _Family(kind, [*labels, "Hostname"])
        if (family.kind, len(family.labels)) != (kind, len(values)) or (labels != family.labels[:-1]):
            return f"it is known as a {family.kind} with the dimensions {show(family.labels[:-1])}"
        key = tuple(values)
        if key not in family.series:
            is_named_well = all(map(_NAME.fullmatch, [name, *labels])) and name not in self._server_names
            if not is_named_well or len({*labels, "Hostname", "le"}) != len(labels) + 2:
                return "its name, or a dimension's, is taken or is not valid in Prometheus"
            if len(self._series[model]) >= MAX_SERIES or max(map(len, values)) > _MAX_LABEL_LENGTH:
                return f"a model has at most {MAX_SERIES} series, with labels of {_MAX_LABEL_LENGTH} characters"
            self._families[name], family.series[key] = family, Histogram(_BUCKETS) if kind == "histogram" else 0.0
        self._series[model].add((name, key))
        so_far = family.series[key]
        if isinstance(so_far, Histogram):
            so_far.observe(value)
        else:
            family.series[key] = value + so_far if kind == "counter" else value
        return ""

    def _report(self, model: str, name: str, problem: str) -> None:
        if (model, name) not in self._reported and len(self._reported) < MAX_SERIES:
            self._reported.add((model, name))
            logger.warning("model %s: values of the metric %s are left out: %s", model, show(name), problem)

    def _of_the_server(self, models: Mapping[tuple[str, str], ModelMetrics]) -> Iterator[tuple[str, _Family]]:
        host, memory, disk = ("Host", self._host), psutil.virtual_memory(), shutil.disk_usage("/")
        for name, read in _COUNTERS.items():
            series: defaultdict[tuple[str, ...], float] = defaultdict(float)
            for (model, _), metrics in models.items():
                for version, sums in metrics.as_asked.items():
                    if metrics.is_listed or not version:
                        series[model, version or "default", self._host] += read(sums)
            yield name, _Family("counter", _BY_MODEL, dict(series))
        counts = {"2": self.responses[2], "4": self.responses[4]}
        for digit, count in (counts | {"5": sum(self.responses) - sum(counts.values())}).items():
            yield f"Requests{digit}XX", _Family("counter", _BY_HOST, {host: count})
        gauges = {
            "QueueTime": 1000 * max((metrics.last_wait for metrics in models.values()), default=0),
            "CPUUtilization": psutil.cpu_percent(),
            "MemoryUsed": memory.used / 2**20,
            "MemoryAvailable": memory.available / 2**20,
            "MemoryUtilization": memory.percent,
            "DiskUsage": disk.used / 2**30,
            "DiskAvailable": disk.free / 2**30,
            "DiskUtilization": 100 * disk.used / (disk.used + disk.free or 1),
        }
        for name, value in gauges.items():
            yield name, _Family("gauge", _BY_HOST, {host: value})


def _lines(name: str, family: _Family) -> Iterator[str]:
    yield f"# TYPE {name} {family.kind}"
    for values, value in family.series.items():
        escaped = (text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") for text in values)
        labels = ",".join(f'{label}="{text}"' for label, text in zip(family.labels, escaped, strict=True))
        if isinstance(value, Histogram):
            buckets, total = value.read()
            yield from (f'{name}_bucket{{{labels},le="{bound}"}} {count}' for bound, count in buckets)
            yield from (f"{name}_count{{{labels}}} {buckets[-1][1]}", f"{name}_sum{{{labels}}} {total}")
        else:
            yield f"{name}{{{labels}}} {float(value)}"
