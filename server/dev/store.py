"""The store of `v2serve serve`: one model, loaded from where it lies, and again when it is edited."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from v2serve.archives.in_place import open_in_place
from v2serve.archives.reader import UnpackedModel, peek, unpack
from v2serve.archives.sources import Staging
from v2serve.archives.writer import Recipe
from v2serve.common.worker_config import WorkerConfig
from v2serve.server.config.server_config import NamedModel
from v2serve.server.logs import show_always
from v2serve.server.models.repository import Repository
from v2serve.server.models.store import Source, Store
from v2serve.server.options import StartError

from .terminal import lend_terminal
from .watching import Snapshot, named_beside, next_change, snapshot

logger = logging.getLogger("v2serve")

_PROGRESS_SECONDS = 5
_A_WEEK = 7 * 24 * 3600
# A breakpoint must not be taken for a hang, and only one process can have the terminal.
_WHILE_DEBUGGING = {"responseTimeout": _A_WEEK, "startupTimeout": _A_WEEK, "clientTimeoutInMills": 0, "feeders": 0}


class DevStore(Store):
    def __init__(
        self, name: str, path: Path, recipe: Recipe | None, reloads: bool, debugs: bool, trusts: bool = False
    ) -> None:
        """`path` is an archive, unless there is a recipe. `trusts` gives an archive `--trust-remote-code`."""
        super().__init__(path)
        self._name, self._recipe, self._reloads, self.debugs = name, recipe, reloads, debugs
        self._trusts = trusts
        self._worker = WorkerConfig()
        self._imported: set[Path] = set()
        self._last_seen: Snapshot = {}

    @property
    def config_file(self) -> None:
        return None

    def scan(self) -> list[Source]:
        version = self._recipe.version if self._recipe else peek(self.path)[1]
        source = Source(self._name, version, self.path, opener=self._open)
        return [replace(source, overrides=_WHILE_DEBUGGING, workers=1) if self.debugs else source]

    def named(self, models: list[NamedModel]) -> list[Source]:
        logger.warning("config.properties names models to load, but `serve` loads only its target")
        return self.scan()

    def again(self, sources: list[Source]) -> list[Source]:
        return self.scan() if sources else []

    def skipped(self, sources: list[Source]) -> list[str]:
        return []

    def at(self, url: str, name: str) -> Source | None:
        return replace(self.scan()[0], name=name or self._name) if url == self.path.name else None

    async def run(
        self, opening: Awaitable[None], repository: Repository, scratch: Path, announce: Callable[[], None]
    ) -> None:
        """Runs until it is cancelled. Raises StartError if the model does not load, unless an edit may yet mend it."""
        with ExitStack() as stack:
            self._worker = WorkerConfig(example_file=str(scratch / "request.json"))
            if self.debugs:
                stack.enter_context(lend_terminal(scratch / "terminal"))
                self._worker = replace(self._worker, terminal=str(scratch / "terminal"))
            with self._showing_progress():
                await opening
            failure = repository.find(self._name).failure
            if failure and not self._reloads:
                raise StartError(f"{self._name} did not load: {failure}")
            self._announce(repository, announce)
            while self._reloads:
                await self._reload(await next_change(self._last_seen, self._snapshot), repository, announce)
            await asyncio.Event().wait()  # The terminal stays lent until the server stops.

    async def _reload(self, changed: list[Path], repository: Repository, announce: Callable[[], None]) -> None:
        before = _example(repository)
        was_serving = any(model.instance for model in repository.models)
        self._worker = replace(self._worker, is_edit=was_serving, was_warmed_up=bool(before))
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        with self._showing_progress():
            failures = await repository.reload(self.scan()[0], f"as {changed[0].name}{more} changed")
        if failures:
            outcome = "the last version that loaded goes on serving" if was_serving else "waiting for an edit"
            logger.warning("model %s: %s", self._name, outcome)
        elif not was_serving or _example(repository) != before:
            self._announce(repository, announce)

    def _announce(self, repository: Repository, announce: Callable[[], None]) -> None:
        announce()
        model = repository.find(self._name)
        if model.is_stock:
            show_always(f"\nIts handler declares no inputs. Send it a file: curl -T FILE to /predictions/{model.name}")
        elif model.instance and not _example(repository):
            show_always("\nNo request in JSON is known to work. One is shown once the handler has such an `example`.")
        if self._reloads:
            show_always("\nWatching for edits.")

    @contextmanager
    def _showing_progress(self) -> Iterator[None]:
        async def show() -> None:
            for seconds in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
                await asyncio.sleep(_PROGRESS_SECONDS)
                logger.info("model %s: still loading, after %d s", self._name, seconds)

        logger.info("model %s: loading", self._name)
        task = None if self.debugs else asyncio.create_task(show())  # It would write over a debugger's prompt.
        try:
            yield
        finally:
            if task:
                task.cancel()

    def _open(self, folder: Path) -> UnpackedModel:
        # The snapshot comes before the files are read, so that an edit during the load is noticed after it.
        self._last_seen = self._snapshot()
        if self._recipe is None:
            model = unpack(self.path, folder, links=True)
            if self._trusts:
                model = replace(model, info=replace(model.info, trust_remote_code=True))
        else:
            staging = Staging(folder, links=True)
            try:
                model = open_in_place(self._recipe, staging)
            finally:
                self._imported = {path for name, path in staging.origins.items() if name.endswith(".py")}
                self._last_seen = {path: self._last_seen.get(path, now) for path, now in self._snapshot().items()}
        return replace(model, worker=replace(self._worker, origins=model.worker.origins))

    def _snapshot(self) -> Snapshot:
        if not self._reloads:
            return {}
        recipe = self._recipe
        if recipe is None:
            return snapshot([self.path])
        named = [self.path, recipe.model, recipe.config, recipe.model_file, *recipe.extra_files, *self._imported]
        beside = [path for file in self._imported for path in named_beside(file, with_data=not recipe.model)]
        nearby_yaml = [] if recipe.config else recipe.nearby_yaml()
        return snapshot(Path(path).absolute() for path in (*named, *beside, *nearby_yaml) if path)


def _example(repository: Repository) -> str | None:
    return next((model.instance.pool.info.example for model in repository.models if model.instance), None)
