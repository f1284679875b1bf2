"""The engine that needs no Java: worker processes that take windows from one queue for each model."""

import asyncio
import logging
import time
from collections import OrderedDict
from typing import Any

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Reply

from .children import Children, back_off
from .engine import Deployment, LoadError, Payload, Runner, deadline_passed, queue_full
from .forker_handle import Forker
from .worker_handle import Worker

logger = logging.getLogger("v2serve")

# Requests that have reached the machine take a few turns of the loop to reach the queue. A window that is not full
# waits while that goes on, and no longer: this is no timer.
_QUIET_TURNS = 4
_MAX_GATHERING_SECONDS = 0.002
# A worker that has lived this long was not dying in a loop.
_STABLE_SECONDS = 10


class EmbeddedEngine:
    def __init__(self, children: Children) -> None:
        self._children = children

    async def start(self) -> None:
        pass

    async def load(self, deployment: Deployment) -> Runner:
        pool = Pool(deployment, self._children)
        try:
            await pool.first_load
        except BaseException:
            await pool.close()
            raise
        return pool

    async def stop(self) -> None:
        pass


class Pool:
    """One model's queue, and its workers."""

    def __init__(self, deployment: Deployment, children: Children) -> None:
        self._deployment = deployment
        self.metadata: dict[str, Any] = {}
        self._forker = Forker(deployment, children)
        self._plan = deployment.plan
        self._loop = asyncio.get_running_loop()
        self.first_load: asyncio.Future[None] = self._loop.create_future()
        self._queue: OrderedDict[asyncio.Future[Reply], tuple[Payload, float]] = OrderedDict()
        self._loaded: set[Worker] = set()
        self._idle: list[Worker] = []
        self._gathering = False
        self._last_window = 0
        self._timer: asyncio.TimerHandle | None = None
        self._failed_slots: set[int] = set()
        self._refusal: str | None = None
        self._supervisors = [self._loop.create_task(self._supervise(slot)) for slot in range(len(self._plan.gpu_ids))]

    @property
    def ready(self) -> bool:
        return bool(self._loaded)

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def call(self, payload: Payload) -> Reply:
        if self._refusal:
            raise V2Error(Kind.UNAVAILABLE, self._refusal)
        # What an idle worker is about to take does not count as waiting.
        if len(self._queue) >= self._plan.queue_size + len(self._idle) * self._plan.window:
            raise queue_full(self._deployment.name)
        future: asyncio.Future[Reply] = self._loop.create_future()
        self._queue[future] = (payload, time.monotonic())
        if self._idle:
            self._begin_gathering()
        try:
            return await future
        finally:
            self._queue.pop(future, None)
            del future  # its error's traceback holds this frame, and the cycle would keep the body

    async def close(self) -> None:
        self._refuse(f"model {self._deployment.name!r} is being stopped")
        for supervisor in self._supervisors:
            supervisor.cancel()
        try:
            await asyncio.gather(*self._supervisors, return_exceptions=True)
        finally:
            self._forker.close()

    def _take_more(self, worker: Worker) -> None:
        self._idle.append(worker)
        if len(self._queue) >= self._plan.window:
            self._dispatch()
        elif self._queue:
            self._begin_gathering()

    def _begin_gathering(self) -> None:
        if not self._gathering:
            self._gathering = True
            # After a lone request another is likely. It waits only for those that were read with it.
            is_quiet = self._last_window == 1 and len(self._idle) == len(self._loaded)
            quiet_turns = _QUIET_TURNS if is_quiet else 1
            self._loop.call_soon(self._gather, len(self._queue), quiet_turns, time.monotonic() + _MAX_GATHERING_SECONDS)

    def _gather(self, seen: int, quiet_turns: int, give_up: float) -> None:
        waiting = len(self._queue)
        quiet_turns = 1 if waiting > seen else quiet_turns + 1
        if quiet_turns <= _QUIET_TURNS and waiting < self._plan.window and time.monotonic() < give_up:
            self._loop.call_soon(self._gather, waiting, quiet_turns, give_up)
        else:
            self._gathering = False
            self._dispatch()

    def _dispatch(self) -> None:
        while self._idle and self._queue and not self._is_filling():
            if window := self._take_window(self._fair_share()):
                self._idle.pop().send(window)  # the last to finish, whose caches are warm
                self._last_window = len(window)

    def _is_filling(self) -> bool:
        """Whether the model's own maxBatchDelay says to wait for more requests."""
        if not self._plan.delay_ms or len(self._queue) >= self._plan.window:
            return False
        _, oldest = next(iter(self._queue.values()))
        wait = oldest + self._plan.delay_ms / 1000 - time.monotonic()
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(wait, 0.001), self._dispatch) if wait > 0 else None
        return wait > 0

    def _fair_share(self) -> int:
        """A worker that took every open request would leave its fellows, and then the front, idle in turn."""
        if self._plan.delay_ms or len(self._queue) == 1:  # the model asks for full windows, or there is no choice
            return self._plan.window
        open_requests = len(self._queue) + sum(worker.holding for worker in self._loaded)
        return min(self._plan.window, -(-open_requests // len(self._loaded)))

    def _take_window(self, most: int) -> list[tuple[asyncio.Future[Reply], Payload]]:
        window: list[tuple[asyncio.Future[Reply], Payload]] = []
        size = 0
        now = time.monotonic()
        observe_wait = self._deployment.metrics.queue_wait.observe
        while self._queue and len(window) < most:
            future, (payload, queued_at) = next(iter(self._queue.items()))
            if window and size + payload.size > self._plan.window_bytes:
                break
            del self._queue[future]
            if future.done():
                continue
            if payload.deadline is not None and payload.deadline <= now:
                future.set_exception(deadline_passed())
                continue
            observe_wait(now - queued_at)
            window.append((future, payload))
            size += payload.size
        return window

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        while self._queue:
            future, _ = self._queue.popitem()
            if not future.done():
                future.set_exception(V2Error(Kind.UNAVAILABLE, reason))

    async def _supervise(self, slot: int) -> None:
        name = self._deployment.name
        failures = 0
        while True:
            worker = Worker(self._deployment, self._take_more)
            try:
                self.metadata = await worker.start(self._forker, slot)
                loaded_at = time.monotonic()
                self._loaded.add(worker)
                self._failed_slots.discard(slot)
                self._refusal = None
                if not self.first_load.done():
                    self.first_load.set_result(None)
                self._take_more(worker)
                await worker.lost.wait()
                failures = 0 if time.monotonic() - loaded_at > _STABLE_SECONDS else failures + 1
                problem = None
            except (LoadError, OSError) as error:
                failures += 1
                problem = f"did not load: {error}"
                self._failed_slots.add(slot)
                if len(self._failed_slots) == len(self._plan.gpu_ids):
                    self._refuse(f"model {name!r} has no worker, as the last one {problem}")
                    if not self.first_load.done():
                        self.first_load.set_exception(LoadError(str(error)))
                        return
            finally:
                self._loaded.discard(worker)
                if worker in self._idle:
                    self._idle.remove(worker)
                ending = await worker.end()
            if not self.first_load.done():  # its fellows will probably fail the same way
                await asyncio.wait([self.first_load])
                if self.first_load.cancelled() or self.first_load.exception():
                    return
            logger.warning(
                "model %s: a worker %s; restarting it in %.1f s", name, problem or ending, back_off(failures)
            )
            self._deployment.metrics.restarts += 1
            await asyncio.sleep(back_off(failures))
