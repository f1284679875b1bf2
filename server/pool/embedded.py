"""The engine that needs no Java: worker processes that ask for requests from one queue for each model."""

import asyncio
import logging
import time

from v2serve.common.check_marker import died_in_check
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ModelInfo, Reply

from .backend import Deployment, LoadError, Payload, Runner, WorkerState
from .children import Children, back_off
from .dispatch import Dispatcher
from .forker_handle import Forker
from .worker_handle import Worker

logger = logging.getLogger("v2serve")

# Requests that have reached the machine take a few turns of the loop to reach the queue. A window that is not full
# waits while that goes on, and no longer: this is no timer.
_QUIET_TURNS = 4
_MAX_GATHERING_SECONDS = 0.002
# A worker that has lived this long was not dying in a loop.
_STABLE_SECONDS = 10
# A request that kills the last worker does not make the model unready, if a new one loads within this time.
_EXCUSED_SECONDS = 10
_LOOK_SECONDS = 0.02


class EmbeddedBackend:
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
        self.info = ModelInfo()
        self._forker = Forker(deployment, children)
        self._plan = deployment.plan
        self._loop = asyncio.get_running_loop()
        self.first_load: asyncio.Future[None] = self._loop.create_future()
        self._dispatcher = Dispatcher(deployment.name, self._plan, deployment.metrics.queue_wait.observe)
        self._queue = self._dispatcher.queue
        self._loaded: set[Worker] = set()
        self._excused_until = 0.0
        self._gathering = False
        self._timer: asyncio.TimerHandle | None = None
        self._failed_slots: dict[int, str] = {}
        self._workers: dict[int, Worker] = {}
        self._refusal: str | None = None
        self._supervisors = [self._loop.create_task(self._supervise(slot)) for slot in range(len(self._plan.gpu_ids))]

    @property
    def ready(self) -> bool:
        return bool(self._loaded) or (time.monotonic() < self._excused_until and not self._refusal)

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def call(self, payload: Payload) -> Reply:
        if self._refusal:
            raise V2Error(Kind.UNAVAILABLE, self._refusal)
        dispatcher = self._dispatcher
        future: asyncio.Future[Reply] = self._loop.create_future()
        ticket = dispatcher.submit(payload, future)
        if dispatcher.asking:
            self._begin_gathering()
        timer = self._loop.call_later(payload.patience, dispatcher.expire, ticket) if payload.patience else None
        try:
            return await future
        finally:
            if timer:
                timer.cancel()
            if future.cancelled():
                dispatcher.cancel(ticket)
            del future, ticket  # its error's traceback holds this frame, and the cycle would keep the body

    @property
    def workers(self) -> list[WorkerState]:
        return [worker.state for _, worker in sorted(self._workers.items())]

    async def scale(self, count: int) -> None:
        before, self._plan = len(self._supervisors), self._plan.with_workers(count)
        added = range(before, count)
        self._supervisors += [self._loop.create_task(self._supervise(slot)) for slot in added]
        while not all(self._workers.get(slot) in self._loaded for slot in added):
            if failures := [self._failed_slots[slot] for slot in added if slot in self._failed_slots]:
                await self.scale(before)
                raise LoadError(failures[0])
            await asyncio.sleep(_LOOK_SECONDS)
        await self._dismiss_from(count)
        for worker in self._loaded if self._plan.threads else ():
            worker.use_threads(self._plan.threads or 1)

    async def _dismiss_from(self, first: int) -> None:
        """Those workers end once they have answered what they hold."""
        dispatcher, slots = self._dispatcher, set(range(first, len(self._supervisors)))
        dispatcher.dismiss(slots)
        while any(taker.held for taker in dispatcher.takers if taker.worker in slots):
            await asyncio.sleep(_LOOK_SECONDS)
        for supervisor in self._supervisors[first:]:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors[first:], return_exceptions=True)
        del self._supervisors[first:]
        for slot in slots:
            dispatcher.reassign_suspects(slot)
            self._workers.pop(slot, None)
            self._failed_slots.pop(slot, None)
        dispatcher.leaving.clear()
        self._take_more()

    def displace(self, client: int, size: int, lacking: int) -> bool:
        return self._dispatcher.displace(client, size, lacking)

    async def close(self) -> None:
        self._dispatcher.retries = False
        self._refuse(f"model {self._deployment.name!r} is being stopped")
        for supervisor in self._supervisors:
            supervisor.cancel()
        try:
            await asyncio.gather(*self._supervisors, return_exceptions=True)
        finally:
            self._forker.close()

    def _take_more(self) -> None:
        if len(self._queue) >= self._plan.window or self._dispatcher.suspects:
            self._dispatch()
        elif self._queue:
            self._begin_gathering()

    def _begin_gathering(self) -> None:
        if not self._gathering:
            self._gathering = True
            # After a lone request another is likely. It waits only for those that were read with it.
            # Nor is there cause to wait for feeders, whose rows meet in the runner.
            is_quiet = self._plan.feeders or (self._dispatcher.last_delivery == 1 and not self._dispatcher.held)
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
        self._dispatcher.deliver(self._has_filled)

    def _has_filled(self) -> bool:
        """False while the model's own maxBatchDelay says to wait for more requests."""
        if not (delay_ms := self._plan.front_delay_ms) or len(self._queue) >= self._plan.window:
            return True
        if not self._dispatcher.wants_full_windows and self._dispatcher.held:  # under load, batches form by themselves
            return True
        wait = next(iter(self._queue)).queued_at + delay_ms / 1000 - time.monotonic()
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(wait, 0.001), self._dispatch) if wait > 0 else None
        return wait <= 0

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self._dispatcher.refuse_waiting(lambda: V2Error(Kind.UNAVAILABLE, reason))

    async def _supervise(self, slot: int) -> None:
        name, gpu_id = self._deployment.name, self._plan.gpu_ids[slot]
        failures, lost_at = 0, 0.0
        while True:
            self._workers[slot] = worker = Worker(self._deployment, slot, gpu_id, self._dispatcher, self._take_more)
            try:
                self.info = await worker.start(self._forker)
                loaded_at = time.monotonic()
                self._loaded.add(worker)
                self._failed_slots.pop(slot, None)
                if self._plan.threads and self._plan.threads != self._deployment.plan.threads:
                    worker.use_threads(self._plan.threads)
                self._refusal = None
                if lost_at:
                    seconds = loaded_at - lost_at
                    logger.info(
                        "model %s: the worker is back, after %.1f s", name, seconds, extra=self._deployment.in_log
                    )
                if not self.first_load.done():
                    self.first_load.set_result(None)
                await worker.wait_until_lost()
                lost_at = time.monotonic()
                # One that dies by itself, soon after it has loaded, has as good as failed to load.
                failures = 0 if worker.has_served or time.monotonic() - loaded_at > _STABLE_SECONDS else failures + 1
                if worker.was_busy:
                    self._excused_until = time.monotonic() + _EXCUSED_SECONDS
                problem = None
            except (LoadError, OSError) as error:
                if died_in_check(self._deployment.model.folder, worker.state.pid):  # the next worker skips the check
                    continue
                failures += 1
                problem = f"did not load: {error}"
                self._failed_slots[slot] = str(error)
                self._dispatcher.reassign_suspects(slot)
                self._take_more()
                if len(self._failed_slots) == len(self._supervisors):
                    self._refuse(f"model {name!r} has no worker, as the last one {problem}")
                    if not self.first_load.done():
                        self.first_load.set_exception(LoadError(str(error)))
                        return
            finally:
                self._loaded.discard(worker)
                ending = await worker.end()
            if not self.first_load.done():  # its fellows will probably fail the same way
                await asyncio.wait([self.first_load])
                if self.first_load.cancelled() or self.first_load.exception():
                    return
            pause = back_off(failures) if failures else 0
            logger.warning(
                "model %s: a worker %s; restarting it in %.1f s",
                name,
                problem or ending,
                pause,
                extra=self._deployment.in_log,
            )
            self._deployment.metrics.restarts += 1
            await asyncio.sleep(pause)
