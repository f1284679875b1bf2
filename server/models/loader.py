"""Unpacks one archive from the store, and starts its workers as often as they are needed."""

import asyncio
import itertools
import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import UnpackedModel, check_name
from v2serve.archives.torchserve_settings import SETTINGS, Place, Verdict
from v2serve.common.worker_config import DEFAULT_MAX_RESPONSE_BYTES, WorkerConfig
from v2serve.envelopes.limits import RequestLimits
from v2serve.server.config.server_config import ServerConfig
from v2serve.server.observe.meters import ModelMetrics
from v2serve.server.options import Options
from v2serve.server.pool.backend import Backend, Deployment, LoadError, ModelPlan, Pool
from v2serve.server.pool.children import Children

from .budget import RAM
from .machine import Machine
from .memory_use import Measurement, MemoryMeter
from .model_plan import allowed_gpus, plan_model
from .model_settings import ModelSettings, read_settings
from .model_sizes import Files, gpu_name, survey
from .requirements import install_requirements
from .store import Source

logger = logging.getLogger("v2serve")

_TURN_SECONDS = 8
_DEFAULT_SHARE_OF_MEMORY = 0.9


class Prepared(NamedTuple):
    """A model's private copy. It stays while the model is cold, so a change in the store never changes its answers."""

    deployment: Deployment
    scratch: Path
    files: Files


class Loader:
    def __init__(
        self,
        backend: Backend,
        children: Children,
        options: Options,
        config: ServerConfig,
        machine: Machine,
        limits: RequestLimits,
    ) -> None:
        self._backend = backend
        self._children = children
        self._workers = options.workers
        self._stream_grace = options.stream_grace
        self._is_embedded = options.engine == "embedded"
        self._config = config
        self._installs = options.install_requirements or config.install_requirements
        self.memory_limits = {RAM: options.max_memory or int(_DEFAULT_SHARE_OF_MEMORY * machine.memory)}
        for gpu, size in enumerate(machine.gpu_memory[: allowed_gpus(machine, config)]):
            self.memory_limits[gpu_name(gpu)] = min(
                size, options.max_gpu_memory or int(_DEFAULT_SHARE_OF_MEMORY * size)
            )
        self._machine = replace(machine, memory=min(machine.memory, options.max_memory or machine.memory))
        self._limits = limits
        self._meter = MemoryMeter()
        self._numbers = itertools.count()
        # Loading more at once than there are cores only risks the startup timeouts.
        self.parallel_loads = max(2, machine.cores)
        self._turns = asyncio.Semaphore(self.parallel_loads)

    async def measure(self, pools: list[Pool]) -> Measurement:
        return await asyncio.to_thread(self._meter.measure, self._backend.shared_pids, [pool.pids for pool in pools])

    @property
    def gpus(self) -> int:
        return allowed_gpus(self._machine, self._config)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A slow or hung load gives up its turn after a while, and goes on beside the others."""
        await self._turns.acquire()
        release = cache(self._turns.release)
        timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    async def prepare(self, source: Source, metrics: ModelMetrics) -> Prepared | ModelPlan:
        """Returns only the plan if that has no workers. Raises LoadError."""
        number = next(self._numbers)
        scratch = self._children.scratch / f"m{number}"
        try:
            check_name(source.name)
            scratch.mkdir()
            model = await asyncio.to_thread(source.open, scratch / "model")
            settings = self._settings(model, source)
            plan = plan_model(model, source, settings, self._config, self._machine, self._workers, number)
            shares_weights = plan.shares_weights and self._is_embedded
            plan = replace(plan, stream_grace=self._stream_grace, shares_weights=shares_weights)
            if settings.device_type == "gpu" and not plan.gpus:
                logger.warning("model %s has deviceType: gpu, but there is none: it runs on the CPU", source.name)
            if not plan.gpu_ids:
                await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
                return plan
            packages = None
            if model.requirements and self._installs:
                async with self._turn():  # A large store must not start all its pips at once.
                    packages = await install_requirements(model.requirements, scratch / "packages", self._children)
            deployment = Deployment(
                source.name, model, plan, metrics, scratch / "load-error.txt", packages, self._config.metrics.path
            )
            files = await asyncio.to_thread(survey, source.name, model)
            model.tell_worker(self._worker_config(deployment, settings))
            return Prepared(deployment, scratch, files)
        except (ArchiveError, LoadError, OSError) as error:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
            raise LoadError(str(error)) from None

    async def start(self, deployment: Deployment) -> Pool:
        """Raises LoadError."""
        try:
            async with self._turn():
                return await self._backend.load(deployment)
        except (LoadError, OSError) as error:
            if deployment.model.requirements and not self._installs and "ModuleNotFoundError" in str(error):
                cure = "--install-requirements, or install_py_dep_per_model=true in config.properties"
                raise LoadError(f"{error} (its requirements are installed only with {cure})") from None
            raise LoadError(str(error)) from None

    def _settings(self, model: UnpackedModel, source: Source) -> ModelSettings:
        """Returns the model's settings, and logs those that this backend ignores."""
        settings = read_settings(model, source, self._config)
        if self._is_embedded:
            for key, setting in SETTINGS[Place.MODEL].items():
                if key in model.settings and setting.verdict is Verdict.IGNORED:
                    logger.info("model %s: ignoring %s in its YAML: %s", source.name, key, setting.note)
            return settings
        if settings.feeders:
            logger.warning("model %s: the torchserve engine ignores feeders in its YAML", source.name)
        if settings.priority_levels or settings.takes_timeout:
            logger.warning("model %s: the torchserve engine ignores priorities and timeouts", source.name)
        return replace(settings, feeders=0)

    def _worker_config(self, deployment: Deployment, settings: ModelSettings) -> WorkerConfig:
        plan = deployment.plan
        gpu = plan.gpu_ids[0]
        budget = self.memory_limits.get(RAM if gpu is None else gpu_name(gpu))
        return replace(
            deployment.model.worker,
            name=deployment.name,
            on_cpu=not plan.gpus,
            threads=plan.threads,
            memory_bytes=budget and budget // plan.gpu_ids.count(gpu),
            packages=str(deployment.packages) if deployment.packages else None,
            metrics_config=str(deployment.metrics_config) if deployment.metrics_config else None,
            error_file=str(deployment.error_file),
            batch_size=plan.batch_size,
            batch_bytes=plan.batch_bytes,
            delay_ms=plan.delay_ms,
            feeders=plan.feeders,
            max_rows=settings.max_rows or None,
            scheduling=plan.scheduling if self._is_embedded else [],
            keeps_sessions=self._is_embedded,
            sequence_headers=list(plan.sequence_headers),
            decodes_bodies=self._config.decodes_bodies,
            json_output=settings.json_output,
            max_request_bytes=self._limits.request_bytes,
            max_request_strings=self._limits.strings,
            max_request_tensors=self._limits.tensors,
            max_response_bytes=self._config.counts.max_response_size or DEFAULT_MAX_RESPONSE_BYTES,
        )
