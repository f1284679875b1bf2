"""Changes to one version of a model at a time, as TorchServe's management API makes them."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import check_name
from v2serve.envelopes.codecs.torchserve.errors import TorchServeError
from v2serve.envelopes.errors import show
from v2serve.server.models.choices import Choice, Edit, Registration, Scale
from v2serve.server.models.loading import NO_WORKERS
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.models.store import Source, Store
from v2serve.server.models.versions import registered
from v2serve.server.pool.backend import LoadError

logger = logging.getLogger("v2serve")
Value = TypeVar("Value")


class Registry:
    def __init__(self, repository: Repository, store: Store) -> None:
        self.is_enabled = False
        """The value of `enable_model_api`."""
        self._repository = repository
        self._loading = repository.loading
        self._pins = repository.pins
        self._store = store

    async def register(self, name: str, entry: Registration, waits: bool) -> Model:
        """The model is listed at once, and unlisted if its load fails."""
        repository = self._repository
        repository.require_open()
        source = registered(await self._source_at(entry.url, name), entry)
        name, version = source.name, source.version
        if any(model.version == version and not model.source.is_gone for model in repository.versions(name)):
            raise _conflict(source)
        model = repository.add(source)
        entry = replace(entry, default_version=repository.find(name).version)

        def edit(choice: Choice) -> Choice:
            registrations = _with(choice.registered, version, entry)
            return replace(choice, registered=registrations, scaled=_with(choice.scaled, version, None))

        def undo(choice: Choice) -> Choice:
            return replace(choice, registered=_with(choice.registered, version, None))

        async def load() -> None:
            nonlocal entry
            if model not in repository.versions(name) or model.source is not source:  # A load or an unload came first.
                raise _conflict(source)
            try:
                await self._loading.start(model, source, "as a client registered it")
            except LoadError:
                repository.remove(model)
                if self._pins.of(name).default_version == version:  # A client made it the default meanwhile.
                    await self._pins.keep(name, lambda choice: replace(choice, default_version=None))
                raise
            entry = replace(entry, default_version=repository.find(name).version)  # The default may have changed.

        await self._change(model, load, edit, undo, waits)
        return model

    async def scale(self, model: Model, scale: Scale, waits: bool) -> None:
        self._repository.require_open()
        before = self._pins.of(model.name).scaled.get(model.version)

        def edit(choice: Choice) -> Choice:
            return replace(choice, scaled=_with(choice.scaled, model.version, scale))

        def undo(choice: Choice) -> Choice:
            if choice.scaled.get(model.version) != scale:  # A later change has taken its place.
                return choice
            return replace(choice, scaled=_with(choice.scaled, model.version, before))

        await self._change(model, lambda: self._scale(model, scale), edit, undo, waits)

    async def set_default(self, model: Model) -> None:
        """This takes no lock, so that a rollback never waits for a load."""

        async def switch() -> None:
            self._require_listed(model)
            self._repository.set_default(model)
            logger.info("model %s: version %s is now the default", model.name, model.version)
            await self._pins.keep(model.name, lambda choice: replace(choice, default_version=model.version))

        await self._loading.detached(switch())

    async def unregister(self, model: Model) -> None:
        self._repository.require_open()
        self._refuse_default(model)
        await self._loading.detached(self._unregister(model))

    async def _source_at(self, url: str, name: str) -> Source:
        require_file_name(url, "model")
        try:
            source = await asyncio.to_thread(self._store.at, url, name)
            if source is None:
                raise TorchServeError(404, "ModelNotFound", f"Model not found at: {url}")
            check_name(source.name)
        except ArchiveError as error:
            raise TorchServeError(400, "InvalidModel", str(error)) from None
        return source

    async def _change(
        self, model: Model, work: Callable[[], Coroutine[Any, Any, None]], edit: Edit, undo: Edit, waits: bool
    ) -> None:
        """A caller who does not wait is answered before the work is done, so the choice is kept first."""
        accepted = asyncio.Event()

        async def change() -> None:
            if not waits:
                await self._pins.keep(model.name, edit)
                accepted.set()
            async with self._loading.changing(model.name):
                try:
                    await work()
                except (LoadError, TorchServeError):
                    if not waits:
                        await self._pins.keep(model.name, undo)
                    raise
                await self._pins.keep(model.name, edit)  # A load that held the lock may have dropped the first save.

        changing = self._loading.detached(change())
        try:
            await (changing if waits else accepted.wait())
        except LoadError as error:
            problem = f"Failed to start workers for model {model.name} version: {model.version}: {error}"
            raise TorchServeError(500, "InternalServer", problem) from None

    async def _scale(self, model: Model, scale: Scale) -> None:
        self._require_listed(model)
        count = scale.min_workers
        source = dataclasses.replace(model.source, workers=count, max_workers=scale.max_workers)
        if not count:
            model.is_parked = True
            self._loading.stop(model, NO_WORKERS)
        elif model.instance:
            await self._loading.scale(model, count)
            logger.info("model %s %s: scaled to %d workers, as a client asked", model.name, model.version, count)
        else:
            await self._loading.start(model, source, "as a client scaled it")
        model.source = source

    async def _unregister(self, model: Model) -> None:
        repository, name, version = self._repository, model.name, model.version
        async with self._loading.changing(name):
            if repository.versions(name) == [model]:
                await repository.unload_all(name, "it was unregistered")
                return
            would_return = not model.source.is_registered or not (await repository.stored(name)).one(version).is_gone
            self._require_listed(model)
            self._refuse_default(model)

            def edit(choice: Choice) -> Choice:
                return replace(
                    choice,
                    unregistered=sorted({*choice.unregistered, version}) if would_return else choice.unregistered,
                    registered=_with(choice.registered, version, None),
                    scaled=_with(choice.scaled, version, None),
                    default_version=None if choice.default_version == version else choice.default_version,
                )

            repository.remove(model)
            self._loading.stop(model, "it was unregistered")
            await self._pins.keep(name, edit)

    def _require_listed(self, model: Model) -> None:
        if model not in self._repository.versions(model.name):
            problem = f"Model version: {model.version} does not exist for model: {model.name}"
            raise TorchServeError(404, "ModelVersionNotFound", problem)

    def _refuse_default(self, model: Model) -> None:
        if model is self._repository.default_of(model.name) and len(self._repository.versions(model.name)) > 1:
            raise TorchServeError(403, "InvalidModelVersion", f"Cannot remove default version for model {model.name}")


def require_file_name(url: str, store: str) -> None:
    if "://" in url or url.startswith(("/", "file:")) or ".." in url.split("/"):
        problem = f"only archives in the {store} store can be registered, by their file's name, and not {show(url)}"
        raise TorchServeError(400, "DownloadArchive", f"{problem}: v2serve fetches no URL")


def _conflict(source: Source) -> TorchServeError:
    problem = f"Model version {source.version} is already registered for model {source.name}"
    return TorchServeError(409, "ConflictStatus", problem)


def _with(by_version: dict[str, Value], version: str, value: Value | None) -> dict[str, Value]:
    """Returns a copy with this value for the version, or with none."""
    others = {key: entry for key, entry in by_version.items() if key != version}
    return others if value is None else others | {version: value}
