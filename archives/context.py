"""TorchServe's Context, for a model folder that is loaded with no TorchServe running."""

import json
import logging
from pathlib import Path
from typing import Any

import ts
import yaml
from ts.context import Context
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl


def make_context(model_dir: Path, gpu_id: int | None = None, batch_size: int = 1, metrics: Any = None) -> Any:
    manifest = json.loads((model_dir / "MAR-INF" / "MANIFEST.json").read_bytes())
    config_file = manifest["model"].get("configFile")
    settings = yaml.safe_load((model_dir / config_file).read_bytes()) if config_file else None
    return new_context(model_dir, manifest, settings or {}, gpu_id, batch_size, metrics)


def new_context(
    model_dir: Path, manifest: Any, settings: Any, gpu_id: int | None, batch_size: int, metrics: Any = None
) -> Any:
    name = manifest["model"].get("modelName")
    if metrics is None:
        metrics = _default_metrics()
    metrics.model_name = name
    metrics.set_request_ids("load")
    return Context(name, str(model_dir), manifest, batch_size, gpu_id, ts.__version__, True, metrics, settings)


def _default_metrics() -> Any:
    """TorchServe's class logs to the root logger, which would configure that if it had no handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs" / "metrics.yaml"))
        metrics.initialize_cache()
    finally:
        logging.root.removeHandler(placeholder)
    return metrics
