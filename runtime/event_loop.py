"""An asyncio loop that runs only while its owner calls it, so that an engine can step coroutines."""

import asyncio
import selectors
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any


class _Selector(selectors.DefaultSelector):
    """asyncio has no call that runs until it is idle. But it tells its selector how long it could wait."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self.busy_until = self.wait_until = self.waited = 0.0
        self._stop = stop

    def select(self, timeout: float | None = None) -> list[Any]:
        now = perf_counter()
        if timeout == 0:
            if now >= self.busy_until:
                self._stop()
            return super().select(0)
        left = self.wait_until - now
        if left <= 0:
            self._stop()
            return []
        events = super().select(left if timeout is None else min(timeout, left))
        self.waited += perf_counter() - now
        return events


class SteppedLoop:
    def __init__(self) -> None:
        self._selector = _Selector(lambda: self.loop.stop())
        self.loop: asyncio.AbstractEventLoop = asyncio.SelectorEventLoop(self._selector)

    def run(self, busy_seconds: float, wait_seconds: float = 0.0) -> float:
        """Runs the callbacks that are due, for at most `busy_seconds`. Returns the seconds that they took.

        With nothing to run, it waits for timers and sockets until `wait_seconds` have passed, or `wake` is called.
        """
        selector, started = self._selector, perf_counter()
        selector.busy_until, selector.wait_until, selector.waited = started + busy_seconds, started + wait_seconds, 0.0
        # A notebook or an async test steps this loop from within its own.
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            with suppress(SystemExit):  # a task that called exit() also raises that in whoever awaits it
                self.loop.run_forever()
        finally:
            asyncio._set_running_loop(outer)
        return perf_counter() - started - selector.waited

    def wake(self) -> None:
        """A callback calls this to make `run` return once nothing else is due."""
        self._selector.wait_until = 0.0
