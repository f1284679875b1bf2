"""The models being served, and everything that both transports ask about them."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Coroutine, Mapping
from importlib.metadata import version as package_version
from typing import Any, TypeVar

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import check_name, version_order
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.server.engines.engine import LoadError, ModelPlan
from v2serve.server.options import Options
from v2serve.server.transport.limits import SizeLimits

from .load_config import check_unload, read_load_config
from .loader import Loader
from .metrics import Metrics
from .model import Instance, Model
from .model_config import config_of
from .store import Source, Store
from .versions import find_versions

logger = logging.getLogger("v2serve")
Result = TypeVar("Result")

NO_WORKERS = "it was scaled to no workers"


class Repository:
    def __init__(self, store: Store, metrics: Metrics, limits: SizeLimits, options: Options) -> None:
        self.limits = limits
        self.draining = False
        self.extensions = [
            "binary_tensor_data",
            "model_repository",
            "model_configuration",
            "statistics",
            "classification",
        ]
        self._store = store
        self._metrics = metrics
        self.model_control = options.model_control
        self._loader: Loader | None = None
        self._models: dict[str, dict[str, Model]] = {}
        self._defaults: dict[str, Model] = {}
        self._named_at_start: dict[str, list[Source]] = {}
        self._last_configs: dict[str, dict[str, Any]] = {}
        self._required: set[str] | None = None
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._choosing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._instances: set[Instance] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def ready(self) -> bool:
        if self.draining or self._required is None:
            return False
        return all(
            model.ready or model.is_parked
            for name in self._required
            for model in self._models[name].values()
            if not model.source.is_registered
        )

    @property
    def is_healthy(self) -> bool:
        """Ready, and no model that was loaded later has lost its workers."""
        return self.ready and all(model.ready for model in self._defaults.values() if model.instance)

    @property
    def names_at_start(self) -> list[str]:
        return list(self._named_at_start)

    def default_of(self, name: str) -> Model | None:
        return self._defaults.get(name)

    def versions(self, name: str) -> list[Model]:
        return list(self._models.get(name, {}).values())

    @property
    def models(self) -> list[Model]:
        return [model for name in sorted(self._models) for model in self._models[name].values()]

    def find(self, name: str, version: str = "") -> Model:
        if name not in self._models:
            if self._required is None:
                raise V2Error(Kind.UNAVAILABLE, "the server has not read its model store yet")
            raise V2Error(Kind.NOT_FOUND, f"no model named {show(name)}; the server has {show(sorted(self._models))}")
        if not version:
            return self._defaults[name]
        versions = self._models[name]
        # Triton's clients count versions 1, 2, 3, and TorchServe's archives say 1.0.
        if model := versions.get(version) or versions.get(f"{version}.0"):
            return model
        raise V2Error(Kind.NOT_FOUND, f"model {name!r} has no version {show(version)}; it has {list(versions)}")

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "v2serve", "version": package_version("v2serve"), "extensions": self.extensions}

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        info = self.find(name, version).loaded().runner.info
        signature = {"inputs": info.inputs, "outputs": info.outputs}
        return {"name": name, "versions": list(self._models[name]), "platform": "pytorch", **signature}

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        rows = {(s.name, s.version): ("UNAVAILABLE", "it is not loaded") for s in await self._scan()}
        for model in self.models:
            state = "READY" if model.ready else "LOADING" if model.loading else "UNAVAILABLE"
            rows[model.name, model.version] = (state, model.reason)
        return [
            {"name": name, "version": version, "state": state, "reason": reason}
            for (name, version), (state, reason) in sorted(rows.items())
            if state == "READY" or not only_ready
        ]

    async def open(self, loader: Loader, sources: list[Source]) -> None:
        """Loads the models named at the start. One that fails is reported, and the others serve."""
        self._loader = loader
        for source in sources:
            self._named_at_start.setdefault(source.name, []).append(source)
        for name, own in self._named_at_start.items():
            self._list(name, own)
        self._required = set(self._named_at_start)
        await asyncio.gather(*(self._load(name, own, "at the start") for name, own in self._named_at_start.items()))

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        self.allow_control(name)
        if failures := await self.detached(self._load_as_asked(name, parameters)):
            raise V2Error(Kind.INTERNAL, f"model {name!r} did not load: {failures[0]}")

    async def reload(self, source: Source, cause: str) -> list[str]:
        """Returns the failures, after which what was loaded goes on serving."""
        return await self.detached(self._load(source.name, [source], cause))

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        self.allow_control(name)
        check_unload(parameters)
        self.find(name)
        await self.detached(self._unload(name))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *(i.runner.close() for i in self._instances), return_exceptions=True)

    def allow_control(self, name: str) -> None:
        if not self.model_control:
            raise V2Error(Kind.FORBIDDEN, "loading and unloading are off: start the server with --model-control")
        try:
            check_name(name)
        except ArchiveError as error:
            raise InvalidRequest(str(error)) from None
        self.require_open()

    def require_open(self) -> None:
        if self._loader is None or self.draining:
            raise V2Error(Kind.UNAVAILABLE, "the server is starting or stopping")

    async def _scan(self) -> list[Source]:
        try:
            return await asyncio.to_thread(self._store.scan)
        except OSError:  # not mounted yet
            return []

    def detached(self, work: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
        """Goes on to its end if the caller leaves or never waits, so that no model is left half loaded."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        shielded = asyncio.shield(task)
        shielded.add_done_callback(lambda own: own.cancelled() or own.exception())  # the failure has been logged
        return shielded

    def lock(self, name: str) -> asyncio.Lock:
        """Held for each change to that name's versions."""
        return self._locks[name]

    def set_default(self, model: Model) -> None:
        logger.info("model %s: version %s is now the default", model.name, model.version)
        self._defaults[model.name] = model

    def add(self, source: Source) -> Model:
        """Lists a version beside the others. The default stays as it is."""
        versions = {**self._models.get(source.name, {}), source.version: (model := self._new(source))}
        self._models[source.name] = {version: versions[version] for version in sorted(versions, key=version_order)}
        self._defaults.setdefault(source.name, model)
        return model

    def remove(self, model: Model) -> None:
        if model not in self.versions(name := model.name):
            return
        del self._models[name][model.version]
        if not self._models[name]:
            del self._models[name], self._defaults[name]
            (self._required or set()).discard(name)
        elif self._defaults[name] is model:
            self._defaults[name] = self.versions(name)[-1]

    async def start(self, model: Model, source: Source, cause: str) -> None:
        """Gives a listed version its workers, or raises LoadError."""
        model.loading = True
        _settle(model, source, result := await self._start(source, cause))
        if isinstance(result, str):
            raise LoadError(result)

    async def stop(self, model: Model, reason: str) -> None:
        """Returns once its requests are answered, and its workers have ended."""
        if model.instance:
            self._last_configs[model.name] = config_of(model)
        instance, model.instance, model.failure = model.instance, None, reason
        if instance:
            started = time.monotonic()
            await self._retire([instance])
            _log(model.source, f"unloaded in {time.monotonic() - started:.1f} s, as a client asked")

    def _new(self, source: Source) -> Model:
        model = Model(source.name, source.version, self._metrics.of(source.name, source.version), source)
        model.metrics.queued = lambda: (
            model.instance.runner.queued if model.instance and model in self.versions(model.name) else 0
        )
        model.metrics.processes = lambda: model.processes
        return model

    def _list(self, name: str, sources: list[Source]) -> None:
        """Makes these the name's versions. A Model that stays is kept, as requests being read already hold it."""
        known, ordered = self._models.get(name, {}), sorted(sources, key=lambda own: version_order(own.version))
        self._models[name] = versions = {own.version: known.get(own.version) or self._new(own) for own in ordered}
        self._defaults[name] = versions[next((own for own in sources if own.is_default), ordered[-1]).version]

    async def _load_as_asked(self, name: str, parameters: Mapping[str, Any]) -> list[str]:
        assert self._loader is not None
        async with self._choosing[name]:  # what it chooses depends on what the last one left serving
            default = self.default_of(name)
            serving = sorted((own for own in self.versions(name) if own.instance), key=lambda own: own is not default)
            known = config_of(serving[0]) if serving else self._last_configs.get(name)
            config = read_load_config(name, parameters, known, self._loader.gpus)
            if config.is_scheduling and "schedule_policy" not in self.extensions:
                raise InvalidRequest("config: priority_levels and allow_timeout_override need the embedded engine")
            scanned, named = await self._scan(), self._named_at_start.get(name, [])
            found = await asyncio.to_thread(find_versions, self._store, name, scanned, named, config.is_given)
            sources = config.applied(found, [own.source for own in serving])
            policy = f", with the version_policy {json.dumps(config.policy)}" if config.policy else ""
            return await self._load(name, sources, f"as a client asked{policy}")

    async def _load(self, name: str, sources: list[Source], cause: str) -> list[str]:
        """Returns the failures. A reload that fails changes nothing."""
        sources = list({source.version: source for source in sources}.values())
        async with self._locks[name]:
            before = self.versions(name)
            old = [model.instance for model in before if model.instance]
            if not old:
                self._list(name, sources)
                for model in self._models[name].values():
                    model.loading = True
            results = await asyncio.gather(*(self._start(source, cause) for source in sources))
            failures = [result for result in results if isinstance(result, str)]
            if failures and old:
                await self._retire([result for result in results if isinstance(result, Instance)])
                return failures
            self._list(name, sources)
            for source, result in zip(sources, results, strict=True):
                _settle(self._models[name][source.version], source, result)
            for model in before:
                if model.version not in self._models[name]:  # replaced by another version: its uploads go there
                    model.instance, model.successor = None, self._defaults[name]
                    _log(model.source, "unloaded, as the load left it out")
            await self._retire(old)
            return failures

    async def _start(self, source: Source, cause: str) -> Instance | ModelPlan | str:
        assert self._loader is not None
        started = time.monotonic()
        try:
            result = await self._loader.load(source, self._metrics.of(source.name, source.version))
        except LoadError as error:
            logger.error("model %s did not load: %s", show(source.name), error, extra=_about(source))
            return str(error)
        if isinstance(result, Instance):
            self._instances.add(result)
            _log(source, f"loaded in {time.monotonic() - started:.1f} s, {cause}")
        return result

    async def _unload(self, name: str) -> None:
        async with self._locks[name]:
            for model in (models := self.versions(name)):
                self.remove(model)
            await asyncio.gather(*(self.stop(model, "it was unloaded") for model in models))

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
