"""The two ways in which callers in this process get an engine stepped: by turns, or by a thread of its own."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Response
from v2serve.envelopes.stats import BatchStats

from .calls import Call, SharedEngine

Sample = Mapping[str, Any]
"""A request, as a dict of its `inputs`, and perhaps its `parameters` and `outputs`."""


class CallersDriver:
    """A caller that waits steps the engine for all. Nothing runs while nobody waits, so tests are repeatable."""

    def __init__(self, shared: SharedEngine) -> None:
        self.shared = shared
        self._stepping = threading.RLock()

    def wait(self, call: Call) -> None:
        while not call.has_news:
            with self._stepping:
                if not call.has_news:
                    self.shared.turn()

    def leave(self, call: Call) -> None:
        with self._stepping:
            self.shared.cancel(call)
            self.shared.apply_cancellations()

    def run_together(self, samples: Sequence[Sample]) -> tuple[list[Response | V2Error], BatchStats]:
        """Returns each request's response or error, and what the engine did meanwhile."""
        shared = self.shared
        made: list[Call | V2Error] = []
        for sample in samples:
            try:
                made.append(
                    shared.make_call(sample["inputs"], sample.get("parameters"), sample.get("outputs", ()), False)
                )
            except V2Error as error:
                made.append(error)
        shared.stats = stats = BatchStats()
        shared.submit([call for call in made if isinstance(call, Call)])
        results: list[Response | V2Error] = []
        for call in made:
            if isinstance(call, V2Error):
                results.append(call)
            else:
                self.wait(call)
                assert call.outcome is not None
                results.append(call.outcome)
        return results, stats


class ThreadDriver:
    """One thread calls `serve`, and runs every hook. Callers only wait."""

    def __init__(self, shared: SharedEngine, batch_size: int, delay: float) -> None:
        """An idle engine waits up to `delay` seconds for `batch_size` requests."""
        self.shared = shared
        self._batch_size = batch_size
        self._delay = delay
        self._refusal = ""
        self._pid = os.getpid()

    def serve(self) -> None:
        """Returns after `stop`."""
        shared = self.shared
        try:
            while self._wait_for_work():
                shared.stats = BatchStats()  # nobody reads them, so they must not grow
                shared.turn()
            shared.release_streams()
        except BaseException as error:  # as when the CUDA context breaks: no later call could work
            self.stop(f"the model has failed, and must be loaded again: {type(error).__name__}: {error}")
        finally:
            with shared.changed:
                shared.fail_all(lambda: V2Error(Kind.UNAVAILABLE, self._refusal))

    def stop(self, reason: str) -> None:
        """Calls that are open, and all later ones, fail with this reason."""
        with self.shared.changed:
            self._refusal = self._refusal or reason
            self.shared.changed.notify()

    def start(self, call: Call) -> Callable[[Call], None]:
        """Submits the call. Returns a function that blocks until it has news."""
        news = threading.Event()
        call.notify = news.set

        def wait(call: Call) -> None:
            try:
                while not call.has_news:
                    news.wait()
                    news.clear()
            except BaseException:  # Ctrl-C
                self.shared.cancel(call)
                raise

        self.submit(call)
        return wait

    async def answer(self, call: Call) -> None:
        """Submits the call, and returns once it has ended."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(ended.set)

        call.notify = notify
        self.submit(call)
        try:
            await ended.wait()
        finally:
            self.shared.cancel(call)

    def submit(self, call: Call) -> None:
        """The caller has set the call's `notify`."""
        if os.getpid() != self._pid:  # a fork has no copy of the thread
            raise V2Error(Kind.UNAVAILABLE, "the model was loaded before a fork: load it in the process that calls it")
        with self.shared.changed:
            if self._refusal:
                raise V2Error(Kind.UNAVAILABLE, self._refusal)
            self.shared.submit([call])

    def _wait_for_work(self) -> bool:
        shared = self.shared
        with shared.changed:
            shared.changed.wait_for(lambda: self._refusal or shared.has_work)
            if self._delay and shared.is_idle and shared.waiting:
                seconds = shared.waiting[0].arrived_at + self._delay - time.monotonic()
                shared.changed.wait_for(lambda: self._refusal or len(shared.waiting) >= self._batch_size, seconds)
            return not self._refusal
