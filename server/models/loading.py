"""Starts and stops the workers of the catalogue's models."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from v2serve.envelopes.errors import show
from v2serve.server.observe.metrics import Metrics
from v2serve.server.pool.backend import SERVER_STOPPING, LoadError, ModelPlan

from .catalogue import Catalogue
from .instance import Instance
from .loader import Loader
from .model import Model
from .model_config import config_of
from .residency import Residency
from .store import Source

logger = logging.getLogger("v2serve")
Result = TypeVar("Result")

NO_WORKERS = "it was scaled to no workers"
AT_THE_START = "at the start"
_REPLACED = "it was replaced by a later load"
_POLL_SECONDS = 0.02


class Loading:
    """A caller makes each change to a name's versions inside `changing(name)`."""

    def __init__(self, catalogue: Catalogue, metrics: Metrics) -> None:
        self.loader: Loader | None = None
        self.residency: Residency | None = None
        self.last_configs: dict[str, dict[str, Any]] = {}
        """Each stopped model's configuration, which a client may send back with its next load."""
        self._catalogue = catalogue
        self._metrics = metrics
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._instances: set[Instance] = set()
        self._retired: defaultdict[str, set[Instance]] = defaultdict(set)
        """What the change that holds each name's lock has retired so far."""
        self._tasks: set[asyncio.Task[Any]] = set()

    def open(self, loader: Loader, sizes_file: Path | None) -> None:
        self.loader, self.residency = loader, Residency(loader, self._metrics, self._catalogue.used_by)
        self.residency.sizes.open(sizes_file)

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks[name]

    @asynccontextmanager
    async def changing(self, name: str) -> AsyncIterator[None]:
        """Holds the name's lock. Then it waits for the old workers to end, unless they have work that may never end.

        That wait is outside the lock, so that the next change takes effect at once.
        """
        async with self.lock(name):
            try:
                yield
            finally:
                retired = self._retired.pop(name, set())
                self._catalogue.forget_unlisted(name)
        while any(not instance.pool.has_lasting_work for instance in retired & self._instances):
            await asyncio.sleep(_POLL_SECONDS)

    async def end_lasting_work_after(self, seconds: float) -> None:
        """Runs during a shutdown, until it is cancelled. A request that waited behind streams may become one itself."""
        await asyncio.sleep(seconds)
        while True:
            for instance in self._instances:
                instance.pool.end_lasting_work(SERVER_STOPPING)
            await asyncio.sleep(_POLL_SECONDS)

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
        closing = [self.residency.close()] if self.residency else []
        await asyncio.gather(*self._tasks, *closing, return_exceptions=True)

    async def replace(
        self, name: str, sources: list[Source], cause: str, on_switch: Callable[[], Awaitable[None]] | None = None
    ) -> list[str]:
        """Makes these the name's versions, and returns the failures. If it was serving, a failure changes nothing.

        `on_switch` runs once requests go to the new versions.
        """
        catalogue = self._catalogue
        sources = list({source.version: source for source in sources}.values())
        before = catalogue.versions(name)
        old = {model.instance: model.source for model in before if model.instance}
        if not old:
            catalogue.set_versions(name, sources)
            for model in catalogue.versions(name):
                model.loading = True
        results = await asyncio.gather(*(self._start(source, cause) for source in sources))
        failures = [result for result in results if isinstance(result, str)]
        if failures and old:
            for source, result in zip(sources, results, strict=True):
                if isinstance(result, Instance):
                    self._retire(result, source, _REPLACED)
            return failures
        catalogue.set_versions(name, sources)
        for source, result in zip(sources, results, strict=True):
            _settle(catalogue.find(name, source.version), source, result)
        for model in before:
            if model not in catalogue.versions(name):  # A request that is still arriving goes to the new default.
                model.instance, model.successor = None, catalogue.find(name)
                _log(model.source, "unloaded, as the load left it out")
        for instance, source in old.items():
            self._retire(instance, source, _REPLACED)
        if on_switch and len(failures) < len(sources):
            await on_switch()
        return failures

    async def start(self, model: Model, source: Source, cause: str) -> None:
        """Gives workers to a listed version that has none, or raises LoadError."""
        assert model.instance is None
        model.loading = True
        result = await self._start(source, cause)
        _settle(model, source, result)
        if isinstance(result, str):
            raise LoadError(result)

    async def scale(self, model: Model, count: int) -> None:
        """Raises LoadError."""
        assert self.residency is not None and model.instance is not None
        await self.residency.scale(model.instance, count)

    def stop(self, model: Model, reason: str) -> None:
        """The model takes no more requests. Its workers end once they have answered those that are open."""
        if model.info:
            self.last_configs[model.name] = config_of(model)
        instance, model.instance, model.failure = model.instance, None, reason
        if instance:
            model.sessions.lose_all(instance, f"model {model.name!r} closed it: {reason}")
            self._retire(instance, model.source, reason, is_unload=True)

    async def _start(self, source: Source, cause: str) -> Instance | ModelPlan | str:
        assert self.loader is not None and self.residency is not None
        started = time.monotonic()
        try:
            if source.is_gone:
                raise LoadError(
                    f"version {source.version} is pinned, but the store no longer holds it: put its archive back "
                    f"and restart, load another version, or run `v2serve release {source.name}`"
                )
            prepared = await self.loader.prepare(source, self._metrics.of(source.name, source.version))
            if isinstance(prepared, ModelPlan):
                return prepared
            sessions = self._catalogue.sessions_of(source.name)
            instance = await self.residency.add(prepared, sessions, is_optional=cause == AT_THE_START)
        except LoadError as error:
            logger.error("model %s did not load: %s", show(source.name), error, extra=_about(source))
            return str(error)
        self._instances.add(instance)
        if instance.has_info:
            _log(source, f"loaded in {time.monotonic() - started:.1f} s, {cause}")
        else:
            _log(source, "it loads on its first request, as the memory budget has no room for it now")
        return instance

    def _retire(self, instance: Instance, source: Source, cause: str, is_unload: bool = False) -> None:
        async def retire() -> None:
            assert self.residency is not None
            started = time.monotonic()
            try:
                await self.residency.retire(instance, cause)
            finally:
                self._instances.discard(instance)
            if is_unload:
                _log(source, f"unloaded in {time.monotonic() - started:.1f} s, as a client asked")

        self._retired[source.name].add(instance)
        self.detached(retire())


def _about(source: Source) -> dict[str, str]:
    return {"model": source.name, "version": source.version}


def _log(source: Source, event: str) -> None:
    logger.info("model %s %s: %s", source.name, source.version, event, extra=_about(source))


def _settle(model: Model, source: Source, result: Instance | ModelPlan | str) -> None:
    model.source, model.loading, model.is_parked = source, False, isinstance(result, ModelPlan)
    if isinstance(result, Instance):
        model.instance, model.plan, model.failure = result, result.plan, ""
        model.is_unknown = not result.has_info
    elif isinstance(result, ModelPlan):
        model.instance, model.plan, model.failure = None, result, NO_WORKERS
    else:
        model.instance, model.failure = None, result
