"""Changes to one version of a model at a time, as TorchServe's management API makes them."""

import asyncio
import logging
from collections.abc import Awaitable
from dataclasses import replace

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import check_name
from v2serve.envelopes.codecs.torchserve_errors import TorchServeError
from v2serve.envelopes.errors import show
from v2serve.server.engines.engine import LoadError

from .model import Model
from .repository import NO_WORKERS, Repository
from .store import Store

logger = logging.getLogger("v2serve")


class Registry:
    def __init__(self, repository: Repository, store: Store) -> None:
        self.is_enabled = False
        """By `enable_model_api`."""
        self._repository = repository
        self._store = store

    async def register(
        self, url: str, name: str, settings: dict[str, int], workers: int | None
    ) -> tuple[Model, Awaitable[None]]:
        """The model is listed at once. Its load goes on whether or not it is awaited, and unlists it if it fails."""
        repository = self._repository
        repository.require_open()
        if "://" in url or url.startswith(("/", "file:")) or ".." in url.split("/"):
            problem = f"only archives in the model store can be registered, by their file's name, and not {show(url)}"
            raise TorchServeError(400, "DownloadArchive", f"{problem}: v2serve fetches no URL")
        try:
            source = await asyncio.to_thread(self._store.at, url, name)
            if source is None:
                raise TorchServeError(404, "ModelNotFound", f"Model not found at: {url}")
            check_name(source.name)
        except ArchiveError as error:
            raise TorchServeError(400, "InvalidModel", str(error)) from None
        if any(own.version == source.version for own in repository.versions(source.name)):
            raise TorchServeError(
                409, "ConflictStatus", f"Model version {source.version} is already registered for model {source.name}"
            )
        model = repository.add(replace(source, overrides=settings, is_registered=True, initial_workers=workers))
        return model, repository.detached(self._first_load(model))

    def scale(self, model: Model, least: int, most: int) -> Awaitable[None]:
        self._repository.require_open()
        return self._repository.detached(self._scale(model, least, most))

    async def unregister(self, model: Model) -> None:
        repository = self._repository
        repository.require_open()
        if model is repository.find(model.name) and len(repository.versions(model.name)) > 1:
            raise TorchServeError(403, "InvalidModelVersion", f"Cannot remove default version for model {model.name}")
        await repository.detached(self._unregister(model))

    async def _first_load(self, model: Model) -> None:
        async with self._repository.lock(model.name):
            if model not in self._repository.versions(model.name):
                raise LoadError("a load or an unload of the model took its place")
            try:
                await self._repository.start(model, model.source, "as a client registered it")
            except LoadError:
                self._repository.remove(model)
                raise

    async def _scale(self, model: Model, least: int, most: int) -> None:
        async with self._repository.lock(model.name):
            if model not in self._repository.versions(model.name):
                raise LoadError("it was unregistered")
            model.max_workers = most
            if not least:
                model.is_parked = True
                await self._repository.stop(model, NO_WORKERS)
            elif model.instance:
                await model.instance.runner.scale(least)
                logger.info("model %s %s: scaled to %d workers, as a client asked", model.name, model.version, least)
            else:
                await self._repository.start(model, replace(model.source, workers=least), "as a client scaled it")

    async def _unregister(self, model: Model) -> None:
        async with self._repository.lock(model.name):
            self._repository.remove(model)
            await self._repository.stop(model, "it was unregistered")
