"""`context.metrics`: TorchServe's class, changed to keep the values for the front and to log none."""

import logging
from pathlib import Path
from typing import Any

import ts
from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.metrics.metric_type_enum import MetricTypes

from v2serve.server.ipc.messages import Recorded

from .report import recorded

logger = logging.getLogger("v2serve")

# The most values that are kept between two reports to the front.
_MAX_RECORDED = 100_000


class _Metric(CachingMetric):  # type: ignore[misc]
    def add_or_update(self, value: Any, dimension_values: Any = (), request_id: str = "") -> None:
        try:
            labels = dict(zip(map(str, self.dimension_names), map(str, dimension_values or ()), strict=True))
            number = float(value)
            self._validate_metric_value(number)
        except (ValueError, TypeError) as error:
            logger.error(
                "the metric %s was not recorded, with the dimensions %s: %s",
                self.metric_name,
                self.dimension_names,
                error,
            )
            return
        if len(recorded) < _MAX_RECORDED:
            recorded.append(Recorded(self.metric_type.value, str(self.metric_name), labels, number))


class HandlerMetrics(MetricsCacheYamlImpl):  # type: ignore[misc]
    recorded = recorded

    def __init__(self, config: str | None) -> None:
        super().__init__(config or str(Path(ts.__file__).parent / "configs" / "metrics.yaml"))
        if self._parsed_file.get("model_metrics"):
            self.initialize_cache()

    def add_metric_to_cache(
        self, metric_name: str, unit: str, dimension_names: Any = (), metric_type: Any = MetricTypes.COUNTER
    ) -> Any:
        metric = super().add_metric_to_cache(metric_name, unit, list(dimension_names or ()), metric_type)
        metric.__class__ = _Metric
        return metric

    def note_prediction_time(self, seconds: float) -> None:
        labels = {"ModelName": str(self.model_name), "Level": "Model"}
        recorded.append(Recorded("gauge", "PredictionTime", labels, round(1000 * seconds, 2)))
