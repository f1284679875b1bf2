"""TorchServe's `metrics_config`: which metrics are exported, and under which labels."""

from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path

from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import read_yaml

Listed = dict[tuple[str, str], list[str]]
"""The labels of each metric, by its kind and name."""
_HOST_GAUGES = ("CPU", "Memory", "Disk", "GPU")


@dataclass(frozen=True)
class MetricsConfig:
    path: Path | None = None
    server: Listed | None = None
    """None means that all of the server's metrics are exported."""
    model: Listed = field(default_factory=dict)
    takes_unlisted: bool = True


def choose_metrics(path: Path | None, takes_unlisted: bool | None, has_host_gauges: bool) -> MetricsConfig:
    """All metrics are exported unless a setting holds some back. With no `path`, TorchServe's default list applies."""
    if path is None and takes_unlisted is not False and has_host_gauges:
        return MetricsConfig()
    config = read_metrics_config(path or Path(str(files("ts") / "configs/metrics.yaml")), bool(takes_unlisted))
    if path is None and takes_unlisted is not False:
        config = MetricsConfig(server=config.server)
    if has_host_gauges:
        return config
    listed = (config.server or {}).items()
    return replace(config, server={key: labels for key, labels in listed if not key[1].startswith(_HOST_GAUGES)})


def read_metrics_config(path: Path, takes_unlisted: bool) -> MetricsConfig:
    sections = read_yaml(path)
    try:
        server, model = (
            {
                (kind, str(metric["name"])): [str(label) for label in metric["dimensions"] or ()]
                for kind, metrics in (sections.get(section) or {}).items()
                for metric in metrics or ()
            }
            for section in ("ts_metrics", "model_metrics")
        )
    except (AttributeError, KeyError, TypeError):
        raise ArchiveError(f"{path.name}: expected lists of metrics by kind, each with a name and dimensions") from None
    for kind, _ in (*server, *model):
        if kind not in ("counter", "gauge", "histogram"):
            raise ArchiveError(f"{path.name}: expected counter, gauge or histogram, got {kind!r}")
    return MetricsConfig(path.absolute(), server, model, takes_unlisted)
