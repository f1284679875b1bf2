"""Starts and stops the workers of the catalogue's models."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from v2serve.envelopes.errors import show
from v2serve.server.observe.metrics import Metrics
from v2serve.server.pool.backend import LoadError, ModelPlan

from .catalogue import Catalogue
from .loader import Loader
from .model import Instance, Model
from .model_config import config_of
from .store import Source

logger = logging.getLogger("v2serve")
Result = TypeVar("Result")

NO_WORKERS = "it was scaled to no workers"


class Loading:
    """A caller holds `lock(name)` for each change to that name's versions."""

    def __init__(self, catalogue: Catalogue, metrics: Metrics) -> None:
        self.loader: Loader | None = None
        self.last_configs: dict[str, dict[str, Any]] = {}
        """Each stopped model's configuration, which a client may send back with its next load."""
        self._catalogue = catalogue
        self._metrics = metrics
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._instances: set[Instance] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks[name]

    def detached(self, work: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
        """The work goes on to its end if the caller leaves or never waits, so that no model is left half loaded."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        shielded = asyncio.shield(task)
        shielded.add_done_callback(lambda done: done.cancelled() or done.exception())  # The failure has been logged.
        return shielded

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        closing = [instance.pool.close() for instance in self._instances]
        await asyncio.gather(*self._tasks, *closing, return_exceptions=True)

    async def replace(
        self, name: str, sources: list[Source], cause: str, on_switch: Callable[[], Awaitable[None]] | None = None
    ) -> list[str]:
        """Makes these the name's versions, and returns the failures. If it was serving, a failure changes nothing.

        `on_switch` runs once requests go to the new versions, and before the wait for the old ones' last requests.
        """
        catalogue = self._catalogue
        sources = list({source.version: source for source in sources}.values())
        before = catalogue.versions(name)
        old = [model.instance for model in before if model.instance]
        if not old:
            catalogue.set_versions(name, sources)
            for model in catalogue.versions(name):
                model.loading = True
        results = await asyncio.gather(*(self._start(source, cause) for source in sources))
        failures = [result for result in results if isinstance(result, str)]
        if failures and old:
            await self._retire([result for result in results if isinstance(result, Instance)])
            return failures
        catalogue.set_versions(name, sources)
        for source, result in zip(sources, results, strict=True):
            _settle(catalogue.find(name, source.version), source, result)
        for model in before:
            if model not in catalogue.versions(name):  # A request that is still arriving goes to the new default.
                model.instance, model.successor = None, catalogue.find(name)
                _log(model.source, "unloaded, as the load left it out")
        if on_switch and len(failures) < len(sources):
            await on_switch()
        await self._retire(old)
        return failures

    async def start(self, model: Model, source: Source, cause: str) -> None:
        """Gives workers to a listed version that has none, or raises LoadError."""
        assert model.instance is None
        model.loading = True
        result = await self._start(source, cause)
        _settle(model, source, result)
        if isinstance(result, str):
            raise LoadError(result)

    async def stop(self, model: Model, reason: str) -> None:
        """Returns once the model's requests are answered, and its workers have ended."""
        if model.instance:
            self.last_configs[model.name] = config_of(model)
        instance, model.instance, model.failure = model.instance, None, reason
        if instance:
            started = time.monotonic()
            await self._retire([instance])
            _log(model.source, f"unloaded in {time.monotonic() - started:.1f} s, as a client asked")

    async def _start(self, source: Source, cause: str) -> Instance | ModelPlan | str:
        assert self.loader is not None
        started = time.monotonic()
        try:
            if source.is_gone:
                raise LoadError(
                    f"version {source.version} is pinned, but the store no longer holds it: put its archive back "
                    f"and restart, load another version, or run `v2serve release {source.name}`"
                )
            result = await self.loader.load(source, self._metrics.of(source.name, source.version))
        except LoadError as error:
            logger.error("model %s did not load: %s", show(source.name), error, extra=_about(source))
            return str(error)
        if isinstance(result, Instance):
            self._instances.add(result)
            _log(source, f"loaded in {time.monotonic() - started:.1f} s, {cause}")
        return result

    async def _retire(self, instances: list[Instance]) -> None:
        await asyncio.gather(*(instance.retire() for instance in instances))
        self._instances -= set(instances)


def _about(source: Source) -> dict[str, str]:
    return {"model": source.name, "version": source.version}


def _log(source: Source, event: str) -> None:
    logger.info("model %s %s: %s", source.name, source.version, event, extra=_about(source))


def _settle(model: Model, source: Source, result: Instance | ModelPlan | str) -> None:
    model.source, model.loading, model.is_parked = source, False, isinstance(result, ModelPlan)
    if isinstance(result, Instance):
        model.instance, model.plan, model.failure = result, result.plan, ""
    elif isinstance(result, ModelPlan):
        model.instance, model.plan, model.failure = None, result, NO_WORKERS
    else:
        model.instance, model.failure = None, result
