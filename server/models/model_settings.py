"""Merges a model's settings from its YAML, `config.properties` and the call that loads it, and gives them types."""

from dataclasses import dataclass
from typing import Any

from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import check_servable
from v2serve.archives.reader import UnpackedModel
from v2serve.archives.torchserve_settings import Place, check_refused
from v2serve.common.settings import SessionLimits, Unloading, truth, whole_number, word
from v2serve.server.config.server_config import ServerConfig

from .store import Source


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """A count of 0 means that nothing sets it."""

    min_workers: int
    max_workers: int
    workers_each: int
    """A load's count of workers for each GPU."""
    feeders: int | None
    device_type: str
    device_ids: object
    """The value as it was written. It is checked only on a machine that has GPUs."""
    batch_size: int
    max_rows: int
    delay_ms: int
    queue_size: int
    response_timeout: int
    startup_timeout: int
    deadline_ms: int
    priority_levels: int
    default_priority: int
    takes_timeout: bool
    json_output: bool
    session_limits: SessionLimits


def read_settings(model: UnpackedModel, source: Source, config: ServerConfig) -> ModelSettings:
    """A snapshot or a load outranks the YAML, and the YAML outranks `models`. What `pack` filled in does not count."""
    filled_in = {key: model.settings.get(key) for key in model.info.filled_in}
    written = {key: value for key, value in model.settings.items() if key not in filled_in}
    overrides = source.overrides
    # `pack --upload-folder` repeats in the snapshot what it filled in, as TorchServe's snapshots need every key.
    if all(overrides.get(key) == value for key, value in filled_in.items()):
        overrides = {key: value for key, value in overrides.items() if key not in filled_in}
    defaults = config.model_defaults.get(source.name, {}).get(model.version, {})
    _check_refusals(source, written, defaults | overrides)
    merged = defaults | written | overrides

    def count(key: str) -> int:
        number = whole_number(merged.get(key) or 0)
        if number is None or number < 0:
            raise ArchiveError(f"{source.path.name}: {key}: expected a whole number, got {merged[key]!r}")
        return number

    try:
        session_limits = SessionLimits.parse(merged)
        Unloading.parse(written)
    except ValueError as error:
        raise ArchiveError(f"{source.path.name}: {error}") from None
    return ModelSettings(
        min_workers=count("minWorkers"),
        max_workers=0 if count("minWorkers") else count("maxWorkers"),  # It only caps the default count.
        workers_each=overrides.get("workers_each", 0),
        feeders=None if merged.get("feeders") is None else count("feeders"),
        device_type=word(merged.get("deviceType", "")),
        device_ids=merged.get("deviceIds"),
        batch_size=count("batchSize"),
        max_rows=overrides.get("max_rows", 0),
        delay_ms=count("maxBatchDelay"),
        queue_size=count("jobQueueSize") or config.counts.job_queue_size,
        response_timeout=count("responseTimeout") or config.counts.default_response_timeout,
        startup_timeout=count("startupTimeout") or config.counts.default_startup_timeout,
        deadline_ms=count("clientTimeoutInMills"),
        priority_levels=count("priorityLevels"),
        default_priority=count("defaultPriorityLevel"),
        takes_timeout=bool(truth(merged.get("allowTimeoutOverride"))),
        json_output=bool(truth(merged.get("json_output"))),
        session_limits=session_limits,
    )


def _check_refusals(source: Source, in_yaml: dict[str, Any], in_properties: dict[str, Any]) -> None:
    """Each is checked alone. A snapshot cannot switch off what the YAML asks for, as the handler relies on that."""
    try:
        check_servable(in_yaml)
    except ValueError as error:
        raise ArchiveError(f"{source.path.name}: in its YAML, {error}") from None
    try:
        check_servable(in_properties)
        check_refused(in_properties, Place.ENTRY)
    except ValueError as error:
        raise ArchiveError(f"{source.path.name}: in config.properties, {error}") from None
