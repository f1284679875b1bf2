"""How one model is run: its YAML, `config.properties` and the machine, settled into numbers."""

import os
from typing import Any

from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import TORCHSERVE_DEFAULTS, check_servable
from v2serve.archives.reader import UnpackedModel
from v2serve.archives.torchserve_settings import Place, check_refused
from v2serve.common.archive_info import READY_MADE
from v2serve.common.settings import truth, whole_number, whole_numbers, word
from v2serve.server.config.server_config import ServerConfig
from v2serve.server.pool.backend import ModelPlan

from .machine import Machine
from .store import Source

DEFAULT_QUEUE_SIZE = 1024
DEFAULT_RESPONSE_TIMEOUT = 120
DEFAULT_STARTUP_TIMEOUT = 600
# Each worker holds its own weights. Past this many, spare cores become threads instead.
MAX_DEFAULT_CPU_WORKERS = 4
MAX_DEFAULT_FEEDERS = 16
GPU_WINDOW = 128
_WORKER_BASE_BYTES = 400 << 20
# On a CPU a larger window only falls out of the cache. A GPU needs many rows, even of images sent as JSON.
_CPU_WINDOW_BYTES, _GPU_WINDOW_BYTES = 8 << 20, 128 << 20


def allowed_gpus(machine: Machine, config: ServerConfig) -> int:
    return min(machine.gpus, config.counts.get("number_of_gpu", machine.gpus))


def plan_model(
    model: UnpackedModel,
    source: Source,
    config: ServerConfig,
    machine: Machine,
    workers: int | None,
    first_gpu: int = 0,
    has_feeders: bool = True,
) -> ModelPlan:
    filled_in = {key: model.settings.get(key) for key in model.info.filled_in}
    written = {key: value for key, value in model.settings.items() if key not in filled_in}
    # `pack --upload-folder` repeats in the snapshot what it filled in, as TorchServe's snapshots need every key.
    repeats = bool(filled_in) and all(source.overrides.get(key) == value for key, value in filled_in.items())
    overrides = {key: value for key, value in source.overrides.items() if not (repeats and key in filled_in)}
    defaults = config.model_defaults.get(source.name, {}).get(model.version, {})
    _check_settings(source, written, defaults | overrides)
    settings = {**defaults, **written, **overrides}

    is_worker_count_filled_in = "minWorkers" in filled_in

    def count(key: str, server_key: str = "", default: int = 0) -> int:
        value = settings.get(key) or config.counts.get(server_key) or default
        if (number := whole_number(value)) is None or number < 0:
            raise ArchiveError(f"{source.path.name}: {key}: expected a whole number, got {value!r}")
        return number

    gpus = _gpus(settings, allowed_gpus(machine, config), source)
    if machine.gpu_problem and word(settings.get("deviceType")) == "gpu":
        raise ArchiveError(f"{source.path.name} has deviceType: gpu, but the GPU cannot be used: {machine.gpu_problem}")
    asked = overrides.get("workers_each", 0) * (len(gpus) or 1)
    workers = source.workers or asked or workers or count("minWorkers") or source.initial_workers
    if workers is None:
        workers = config.counts.get("default_workers_per_model", 0)
    if not workers and (not source.is_registered or (is_worker_count_filled_in and source.initial_workers is None)):
        workers = len(gpus) or _cpu_workers(model, machine)
        workers = min(workers, count("maxWorkers", default=workers))
    feeders = count("feeders") if has_feeders else 0
    if has_feeders and gpus and settings.get("feeders") is None and model.info.handler in READY_MADE:
        feeders = min(
            MAX_DEFAULT_FEEDERS, (machine.cores - 1) // (workers or 1) - 1
        )  # the front and runners need cores
    default_window = TORCHSERVE_DEFAULTS["batchSize"] if "batchSize" in filled_in else 1
    if feeders > 0 and gpus and "batchSize" in filled_in:
        default_window = GPU_WINDOW
    plan = ModelPlan(
        feeders=max(0, feeders),
        gpu_ids=[],
        threads=None,
        gpus=[gpus[(first_gpu + index) % len(gpus)] for index in range(len(gpus))],
        cores=None if "OMP_NUM_THREADS" in os.environ else machine.cores,
        window=count("batchSize", default=default_window),
        window_bytes=_GPU_WINDOW_BYTES if gpus else _CPU_WINDOW_BYTES,
        delay_ms=count("maxBatchDelay"),
        queue_size=count("jobQueueSize", "job_queue_size", DEFAULT_QUEUE_SIZE),
        response_timeout=count("responseTimeout", "default_response_timeout", DEFAULT_RESPONSE_TIMEOUT),
        startup_timeout=count("startupTimeout", "default_startup_timeout", DEFAULT_STARTUP_TIMEOUT),
        deadline=count("clientTimeoutInMills") / 1000 or None,
        priority_levels=(levels := count("priorityLevels")),
        default_priority=min(levels, count("defaultPriorityLevel", default=levels)),
        takes_timeout=bool(truth(settings.get("allowTimeoutOverride"))),
    )
    return plan.with_workers(0 if source.workers == 0 else workers)


def _check_settings(source: Source, in_yaml: dict[str, Any], in_properties: dict[str, Any]) -> None:
    """A snapshot cannot switch off what the YAML asks for: the handler was written for it."""
    try:
        check_servable(in_yaml)
    except ValueError as error:
        raise ArchiveError(f"{source.path.name}: in its YAML, {error}") from None
    try:
        check_servable(in_properties)
        check_refused(in_properties, Place.ENTRY)
    except ValueError as error:
        raise ArchiveError(f"{source.path.name}: in config.properties, {error}") from None


def _gpus(settings: dict[str, Any], available: int, source: Source) -> list[int]:
    if not available or word(settings.get("deviceType")) == "cpu":
        return []
    given = settings.get("deviceIds")
    if (wanted := [] if given is None else whole_numbers(given)) is None or set(wanted) - set(range(available)):
        raise ArchiveError(f"{source.path.name}: deviceIds is {given!r}, but the GPUs are {list(range(available))}")
    return wanted or list(range(available))


def _cpu_workers(model: UnpackedModel, machine: Machine) -> int:
    weights = sum(file.stat().st_size for file in model.folder.rglob("*") if file.is_file())
    affordable = machine.memory // 2 // (2 * weights + _WORKER_BASE_BYTES)
    most = max(1, min(machine.cores, MAX_DEFAULT_CPU_WORKERS, affordable))
    # The count that leaves the fewest cores idle: six cores are three workers of two threads, not four of one.
    return max(range(1, most + 1), key=lambda count: (count * (machine.cores // count), count))
