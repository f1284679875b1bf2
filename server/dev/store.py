"""The store of `v2serve serve`: its targets, loaded from where they lie, and again when they are edited."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from v2serve.common.worker_config import WorkerConfig
from v2serve.server.config.server_config import NamedModel
from v2serve.server.logs import show_always
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.models.store import Source, Store
from v2serve.server.options import StartError

from .target import Target
from .terminal import lend_terminal
from .watching import next_change

logger = logging.getLogger("v2serve")

_PROGRESS_SECONDS = 5
_A_WEEK = 7 * 24 * 3600
# A breakpoint must not be taken for a hang, and only one process can have the terminal.
_WHILE_DEBUGGING = {"responseTimeout": _A_WEEK, "startupTimeout": _A_WEEK, "clientTimeoutInMills": 0, "feeders": 0}


class DevStore(Store):
    def __init__(self, targets: Sequence[Target], debugs: bool) -> None:
        super().__init__(targets[0].path)
        self._targets, self.debugs = targets, debugs
        self._watched = [target for target in targets if target.is_watched]

    @property
    def config_file(self) -> None:
        return None

    def scan(self) -> list[Source]:
        return [self._source(target) for target in self._targets]

    def at_start(self, scanned: list[Source] | None = None) -> list[Source]:
        return self.scan() if scanned is None else scanned

    def named(self, models: list[NamedModel]) -> list[Source]:
        logger.warning("config.properties names models to load, but `serve` loads only its targets")
        return self.scan()

    def again(self, sources: list[Source]) -> list[Source]:
        names = {source.name for source in sources}
        return [source for source in self.scan() if source.name in names]

    def skipped(self, sources: list[Source]) -> list[str]:
        return []

    def at(self, url: str, name: str) -> Source | None:
        found = (source for source in self.scan() if source.path.name == url)
        return next((replace(source, name=name or source.name) for source in found), None)

    async def run(
        self, opening: Awaitable[None], repository: Repository, scratch: Path, announce: Callable[[], None]
    ) -> None:
        """Runs until it is cancelled. Raises StartError if a model does not load, unless an edit may yet mend it."""
        with ExitStack() as stack:
            terminal = str(scratch / "terminal") if self.debugs else None
            if terminal:
                stack.enter_context(lend_terminal(Path(terminal)))
            for target in self._targets:
                example_file = str(scratch / f"{target.name}-request.json")
                target.worker = WorkerConfig(example_file=example_file, terminal=terminal)
            with self._showing_progress(self._targets):
                await opening
            for target in self._targets:
                failure = repository.find(target.name).failure
                if failure and not target.is_watched:
                    raise StartError(f"{target.name} did not load: {failure}")
            self._announce(repository, announce)
            await asyncio.gather(*(self._watch(target, repository, announce) for target in self._watched))
            await asyncio.Event().wait()  # The terminal stays lent until the server stops.

    def _source(self, target: Target) -> Source:
        source = target.source()
        return replace(source, overrides=_WHILE_DEBUGGING, workers=1) if self.debugs else source

    async def _watch(self, target: Target, repository: Repository, announce: Callable[[], None]) -> None:
        while True:
            changed = await next_change(target.last_seen, target.snapshot)
            before = _example(repository, target)
            was_serving = any(model.instance for model in _versions(repository, target))
            target.worker = replace(target.worker, is_edit=was_serving, was_warmed_up=bool(before))
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            with self._showing_progress([target]):
                failures = await repository.reload(self._source(target), f"as {changed[0].name}{more} changed")
            if failures:
                outcome = "the last version that loaded goes on serving" if was_serving else "waiting for an edit"
                logger.warning("model %s: %s", target.name, outcome)
            elif not was_serving or _example(repository, target) != before:
                self._announce(repository, announce)

    def _announce(self, repository: Repository, announce: Callable[[], None]) -> None:
        announce()
        for target in self._targets:
            name, versions = target.name, _versions(repository, target)
            if any(model.is_stock for model in versions):
                show_always(f"\n{name} declares no inputs. Send it a file: curl -T FILE to /predictions/{name}")
            elif any(model.info for model in versions) and not _example(repository, target):
                show_always(
                    f"\nNo request in JSON is known to work for {name}. One is shown once it has such an `example`."
                )
        if self._watched:
            show_always("\nWatching for edits.")

    @contextmanager
    def _showing_progress(self, targets: Sequence[Target]) -> Iterator[None]:
        names = ", ".join(target.name for target in targets)
        subject = f"model {names}" if len(targets) == 1 else f"models {names}"

        async def show() -> None:
            for seconds in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
                await asyncio.sleep(_PROGRESS_SECONDS)
                logger.info("%s: still loading, after %d s", subject, seconds)

        logger.info("%s: loading", subject)
        task = None if self.debugs else asyncio.create_task(show())  # It would write over a debugger's prompt.
        try:
            yield
        finally:
            if task:
                task.cancel()


def _versions(repository: Repository, target: Target) -> list[Model]:
    return [model for model in repository.models if model.name == target.name]


def _example(repository: Repository, target: Target) -> str | None:
    return next((model.info.example for model in _versions(repository, target) if model.info), None)
