"""Decides how one model is run, from its settings and the machine."""

import os

from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import DEFAULT_BATCH_SIZE
from v2serve.archives.reader import UnpackedModel
from v2serve.common.archive_info import READY_MADE
from v2serve.common.settings import switch, whole_numbers
from v2serve.server.config.server_config import ServerConfig
from v2serve.server.pool.backend import ModelPlan

from .machine import Machine
from .model_settings import ModelSettings
from .store import Source

DEFAULT_QUEUE_SIZE = 1024
DEFAULT_RESPONSE_TIMEOUT = 120
DEFAULT_STARTUP_TIMEOUT = 600
# Past this many workers, spare cores become threads instead.
MAX_DEFAULT_CPU_WORKERS = 4
# A lone stream is as quick as its worker has threads, and each worker has a cache of its own.
_CORES_FOR_GENERATION = 8
MAX_DEFAULT_FEEDERS = 16
GPU_BATCH_SIZE = 128
_WORKER_BASE_BYTES = 400 << 20
# On a CPU a larger batch only falls out of the cache. A GPU needs many rows, even of images sent as JSON.
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 8 << 20, 128 << 20


def allowed_gpus(machine: Machine, config: ServerConfig) -> int:
    limit = config.counts.number_of_gpu
    return machine.gpus if limit is None else min(machine.gpus, limit)


def plan_model(
    model: UnpackedModel,
    source: Source,
    settings: ModelSettings,
    config: ServerConfig,
    machine: Machine,
    workers: int | None,
    first_gpu: int = 0,
) -> ModelPlan:
    """`workers` is the flag --workers. `first_gpu` spreads the first workers of different models over the GPUs."""
    gpus = _gpus(settings, allowed_gpus(machine, config), source)
    if machine.gpu_problem and settings.device_type == "gpu":
        raise ArchiveError(f"{source.path.name} has deviceType: gpu, but the GPU cannot be used: {machine.gpu_problem}")

    asked = settings.workers_each * (len(gpus) or 1)
    workers = source.workers or asked or workers or settings.min_workers or source.initial_workers
    if workers is None:
        workers = config.counts.default_workers_per_model
    # As in TorchServe, a registered model has no workers unless something asks. What `pack` wrote always gets some.
    leaves_it_to_us = "minWorkers" in model.info.filled_in and source.initial_workers is None
    if not workers and (leaves_it_to_us or not source.is_registered):
        workers = len(gpus) or _cpu_workers(model, machine)
        workers = min(workers, settings.max_workers or workers)

    feeders = settings.feeders or 0
    if gpus and settings.feeders is None and model.info.handler in READY_MADE:
        spare_cores = (machine.cores - 1) // (workers or 1) - 1  # The front and each worker need a core too.
        feeders = max(0, min(MAX_DEFAULT_FEEDERS, spare_cores))
    default_batch_size = 1
    if "batchSize" in model.info.filled_in:
        default_batch_size = GPU_BATCH_SIZE if feeders and gpus else DEFAULT_BATCH_SIZE

    try:
        shares_weights = model.settings.get("shareWeights") is None or switch(model.settings, "shareWeights")
    except ValueError as error:
        raise ArchiveError(f"{source.path.name}: {error}") from None

    plan = ModelPlan(
        feeders=feeders,
        gpu_ids=[],
        threads=None,
        gpus=[gpus[(first_gpu + index) % len(gpus)] for index in range(len(gpus))],
        cores=None if "OMP_NUM_THREADS" in os.environ else machine.cores,
        shares_weights=shares_weights,
        batch_size=settings.batch_size or default_batch_size,
        batch_bytes=_GPU_BATCH_BYTES if gpus else _CPU_BATCH_BYTES,
        delay_ms=settings.delay_ms,
        queue_size=settings.queue_size or DEFAULT_QUEUE_SIZE,
        response_timeout=settings.response_timeout or DEFAULT_RESPONSE_TIMEOUT,
        startup_timeout=settings.startup_timeout or DEFAULT_STARTUP_TIMEOUT,
        deadline=settings.deadline_ms / 1000 or None,
        priority_levels=settings.priority_levels,
        default_priority=min(settings.priority_levels, settings.default_priority or settings.priority_levels),
        takes_timeout=settings.takes_timeout,
        session_limits=settings.session_limits,
        sequence_headers=config.sequence_headers,
    )
    return plan.with_workers(0 if source.workers == 0 else workers)


def _gpus(settings: ModelSettings, available: int, source: Source) -> list[int]:
    if not available or settings.device_type == "cpu":
        return []
    given, present = settings.device_ids, list(range(available))
    wanted = [] if given is None else whole_numbers(given)
    if wanted is None or set(wanted) - set(present):
        raise ArchiveError(f"{source.path.name}: deviceIds is {given!r}, but the GPUs are {present}")
    return wanted or present


def _cpu_workers(model: UnpackedModel, machine: Machine) -> int:
    # A handler's load may keep its workers from sharing the weights, so there must be room for a copy in each.
    weights = sum(file.stat().st_size for file in model.folder.rglob("*") if file.is_file())
    affordable = machine.memory // 2 // (2 * weights + _WORKER_BASE_BYTES)
    most = max(1, min(machine.cores, MAX_DEFAULT_CPU_WORKERS, affordable))
    if model.info.handler == "generation":
        most = max(1, min(most, machine.cores // _CORES_FOR_GENERATION))
    # This count leaves the fewest cores idle: six cores get three workers of two threads, not four of one.
    return max(range(1, most + 1), key=lambda count: (count * (machine.cores // count), count))
