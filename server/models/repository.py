"""The models being served, and everything that both transports ask about them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Coroutine
from importlib.metadata import version as package_version
from typing import Any, TypeVar

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import check_name
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.server.engines.engine import LoadError
from v2serve.server.transport.limits import SizeLimits

from .loader import Loader
from .metrics import Metrics
from .model import Instance, Model
from .store import Source, Store, version_order

logger = logging.getLogger("v2serve")
Result = TypeVar("Result")


class Repository:
    def __init__(self, store: Store, metrics: Metrics, limits: SizeLimits, model_control: bool) -> None:
        self.limits = limits
        self.draining = False
        self._store = store
        self._metrics = metrics
        self._model_control = model_control
        self._loader: Loader | None = None
        self._models: dict[str, dict[str, Model]] = {}
        self._defaults: dict[str, Model] = {}
        self._named_at_start: dict[str, list[Source]] = {}
        self._required: set[str] | None = None
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._instances: set[Instance] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def ready(self) -> bool:
        if self.draining or self._required is None:
            return False
        return all(model.ready for name in self._required for model in self._models[name].values())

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
        extensions = ["binary_tensor_data", "model_repository"]
        return {"name": "v2serve", "version": package_version("v2serve"), "extensions": extensions}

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
        await asyncio.gather(*(self._load(name, own) for name, own in self._named_at_start.items()))

    async def load(self, name: str) -> None:
        self._allow_control(name)
        scanned = await self._scan()
        named = self._named_at_start.get(name, [])
        sources = [source for source in scanned if source.name == name]
        if any(source.overrides for source in named) or not sources:  # config.properties says what the name means
            sources = await asyncio.to_thread(self._store.again, named)
        sources = sources or [Source(name, s.version, s.path) for s in scanned if s.path.name == f"{name}.mar"]
        if not sources:
            raise V2Error(Kind.NOT_FOUND, f"the model store holds no model named {name!r}")
        if failures := await self._detached(self._load(name, sources)):
            raise V2Error(Kind.INTERNAL, f"model {name!r} did not load: {failures[0]}")

    async def unload(self, name: str) -> None:
        self._allow_control(name)
        self.find(name)
        await self._detached(self._unload(name))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *(i.runner.close() for i in self._instances), return_exceptions=True)

    def _allow_control(self, name: str) -> None:
        if not self._model_control:
            raise V2Error(Kind.FORBIDDEN, "loading and unloading are off: start the server with --model-control")
        try:
            check_name(name)
        except ArchiveError as error:
            raise InvalidRequest(str(error)) from None
        if self._loader is None or self.draining:
            raise V2Error(Kind.UNAVAILABLE, "the server is starting or stopping")

    async def _scan(self) -> list[Source]:
        try:
            return await asyncio.to_thread(self._store.scan)
        except OSError:  # not mounted yet
            return []

    async def _detached(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Goes on to its end if the caller leaves, so that no model is left half loaded."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    def _list(self, name: str, sources: list[Source]) -> None:
        """Makes these the name's versions. A Model that stays is kept, as requests being read already hold it."""
        metrics = self._metrics.of(name)
        known = self._models.get(name, {})
        ordered = sorted({source.version for source in sources}, key=version_order)
        self._models[name] = versions = {v: known.get(v) or Model(name, v, metrics) for v in ordered}
        self._defaults[name] = versions[next((s.version for s in sources if s.is_default), ordered[-1])]
        metrics.queued = lambda: sum(model.instance.runner.queued for model in versions.values() if model.instance)

    async def _load(self, name: str, sources: list[Source]) -> list[str]:
        """Returns the failures. A reload that fails changes nothing."""
        sources = list({source.version: source for source in sources}.values())
        async with self._locks[name]:
            before = list(self._models.get(name, {}).values())
            old = [model.instance for model in before if model.instance]
            if not old:
                self._list(name, sources)
                for model in self._models[name].values():
                    model.loading = True
            results = await asyncio.gather(*(self._start(source) for source in sources))
            failures = [result for result in results if isinstance(result, str)]
            if failures and old:
                await self._retire([result for result in results if isinstance(result, Instance)])
                return failures
            self._list(name, sources)
            for source, result in zip(sources, results, strict=True):
                model = self._models[name][source.version]
                model.loading = False
                model.instance, model.failure = (None, result) if isinstance(result, str) else (result, "")
            for model in before:
                if model.version not in self._models[name]:  # replaced by a newer version: its uploads go there
                    model.instance = self._defaults[name].instance
            await self._retire(old)
            return failures

    async def _start(self, source: Source) -> Instance | str:
        assert self._loader is not None
        try:
            instance = await self._loader.load(source, self._metrics.of(source.name))
        except LoadError as error:
            logger.error("model %s did not load: %s", show(source.name), error)
            return str(error)
        self._instances.add(instance)
        return instance

    async def _unload(self, name: str) -> None:
        async with self._locks[name]:
            models = self._models.pop(name, {}).values()
            self._defaults.pop(name, None)
            if self._required:
                self._required.discard(name)
            instances = [model.instance for model in models if model.instance]
            for model in models:
                model.instance, model.failure = None, "it was unloaded"
            await self._retire(instances)

    async def _retire(self, instances: list[Instance]) -> None:
        await asyncio.gather(*(instance.retire() for instance in instances))
        self._instances -= set(instances)
