"""The backend that needs no Java: worker processes that ask for requests from one queue for each model."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from v2serve.common.check_marker import died_in_check
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ModelInfo
from v2serve.envelopes.sessions import Session
from v2serve.server.ipc.messages import Message

from .backend import SERVER_STOPPING, Deployment, LoadError, Pool, WorkerState, server_stopping
from .children import Children, back_off
from .core_shares import CoreShares, Sample
from .dispatch import Consumer, Dispatcher
from .fork_servers import ForkServers
from .model_forker import Forker
from .ticket import Ticket
from .worker_handle import WorkerHandle

logger = logging.getLogger("v2serve")

# Requests that have reached the machine take a few turns of the loop to reach the queue. A batch that is not full
# waits until the queue has not grown for this many turns.
_QUIET_TURNS = 4
_MAX_GATHERING_SECONDS = 0.002
# A worker that has lived this long was not dying in a loop.
_STABLE_SECONDS = 10
# A request that kills the last worker does not make the model unready, if a new one loads within this time.
_EXCUSED_SECONDS = 10
_SCALED_DOWN = "it was scaled down"
_POLL_SECONDS = 0.02
_FORK_SECONDS = 2
_QUEUE_CHECK_SECONDS = 0.25


class EmbeddedBackend:
    def __init__(self, children: Children) -> None:
        self._fork_servers = ForkServers(children)
        self.pools: list[EmbeddedPool] = []
        """Those that are still loading too."""
        self._core_shares = CoreShares(lambda: self.pools)
        self.calls_for: Callable[[Deployment], Callable[[Consumer, Message], None]] | None = None
        """Makes the router of a pipeline's calls to other models."""

    @property
    def shared_pids(self) -> list[int]:
        return self._fork_servers.pids

    async def start(self) -> None:
        pass

    async def load(self, deployment: Deployment) -> Pool:
        pool = EmbeddedPool(deployment, Forker(deployment, self._fork_servers), self._core_shares, self._on_closed)
        self.pools.append(pool)
        if self.calls_for:
            pool.route_calls(self.calls_for(deployment))
        try:
            await pool.first_load
            await pool.wait_for_forks()
        except BaseException:
            await pool.close()
            raise
        self._core_shares.update()
        return pool

    async def stop(self) -> None:
        await self._fork_servers.end_all_but(())

    async def _on_closed(self, closed: "EmbeddedPool") -> None:
        """The fork servers for the server's own packages stay, so that the next load is quick."""
        self.pools = [pool for pool in self.pools if pool is not closed]
        self._core_shares.update()
        await self._fork_servers.end_all_but({None, *(pool.packages for pool in self.pools)})


class EmbeddedPool:
    """One model's queue, and its workers."""

    def __init__(
        self,
        deployment: Deployment,
        forker: Forker,
        core_shares: CoreShares,
        on_closed: Callable[["EmbeddedPool"], Awaitable[None]],
    ) -> None:
        self._deployment = deployment
        self.packages = deployment.packages
        self.info = ModelInfo()
        self._forker, self._on_closed = forker, on_closed
        self._core_shares = core_shares
        self._plan = deployment.plan
        self._threads = self._plan.threads
        self._sampled_deliveries = 0
        self._loop = asyncio.get_running_loop()
        self.first_load: asyncio.Future[None] = self._loop.create_future()
        self._dispatcher = Dispatcher(deployment.name, self._plan, deployment.metrics.count_wait)
        self._queue = self._dispatcher.queue
        self._loaded: set[WorkerHandle] = set()
        self._excused_until = 0.0
        self._gathering = False
        self._timer: asyncio.TimerHandle | None = None
        self._failed_slots: dict[int, str] = {}
        self._workers: dict[int, WorkerHandle] = {}
        self._refusal: str | None = None
        self._numbers = itertools.count()
        self._supervisors: dict[int, asyncio.Task[None]] = {}
        """The task that keeps each worker running, by the worker's number, in the order of their slots."""
        self._background = {self._loop.create_task(self._watch_queue())}
        self._add_workers(range(len(self._plan.gpu_ids)))

    @property
    def ready(self) -> bool:
        if any(worker in self._loaded and worker.can_serve for worker in self._workers.values()):
            return True
        return time.monotonic() < self._excused_until and not self._refusal

    @property
    def has_lasting_work(self) -> bool:
        return self._dispatcher.has_lasting_work()

    def end_lasting_work(self, cause: str) -> None:
        self._dispatcher.end_lasting_work(cause)

    @property
    def queued(self) -> int:
        return self._queue.count

    @property
    def waiting(self) -> int:
        suspects = sum(map(len, self._dispatcher.isolation.suspects.values()))
        return self.queued + suspects + sum(worker.waiting for worker in self._workers.values())

    def submit(self, ticket: Ticket) -> None:
        if self._refusal:
            raise V2Error(Kind.UNAVAILABLE, self._refusal)
        self._dispatcher.submit(ticket)
        if self._dispatcher.credits and not self._gathering:
            self._begin_gathering()

    @property
    def max_wait(self) -> int:
        return self._dispatcher.max_wait

    def route_calls(self, router: Callable[[Consumer, Message], None]) -> None:
        self._dispatcher.on_call = router

    def forget(self, session: Session[Any]) -> None:
        if self._dispatcher.sessions:
            self._dispatcher.sessions.forget(session)

    def cancel(self, ticket: Ticket) -> None:
        self._dispatcher.cancel(ticket)

    def expire(self, ticket: Ticket) -> None:
        self._dispatcher.expire(ticket)

    @property
    def workers(self) -> list[WorkerState]:
        return [worker.state for _, worker in sorted(self._workers.items())]

    @property
    def pids(self) -> list[int]:
        return self._forker.pids

    async def scale(self, count: int) -> None:
        before, self._plan = len(self._supervisors), self._plan.with_workers(count)
        added = range(before, count)
        self._add_workers(added)
        while not all(self._workers.get(slot) in self._loaded for slot in added):
            failures = [self._failed_slots[slot] for slot in added if slot in self._failed_slots]
            if failures:
                await self.scale(before)
                raise LoadError(failures[0])
            await asyncio.sleep(_POLL_SECONDS)
        await self._dismiss_from(count)
        self._core_shares.update()

    async def wait_for_forks(self) -> None:
        """Waits for the workers that are forked from the first one's template, which takes only a moment."""
        give_up = time.monotonic() + _FORK_SECONDS
        while self._forker.has_template and len(self._loaded) < len(self._supervisors) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS / 4)

    @property
    def most_threads(self) -> int:
        return self._plan.threads or 0

    def sample(self) -> Sample:
        """A pipeline that waits does not count as sleeping, as its worker can take more requests meanwhile."""
        dispatcher, workers = self._dispatcher, self._loaded
        batches, self._sampled_deliveries = dispatcher.deliveries - self._sampled_deliveries, dispatcher.deliveries
        if self._plan.gpus or not (batches or dispatcher.held):
            return Sample()
        return Sample(
            bool(dispatcher.held) and any(worker.is_computing for worker in workers),
            not self.info.uses and any(worker.is_sleeping for worker in workers),
            sum(worker.take_cpu_seconds() for worker in workers),
            batches,
        )

    def share_cores(self, models: int, taken: float) -> None:
        plan = self._plan
        threads = max(1, self.most_threads // (1 if plan.gpus else models))
        self._dispatcher.max_splits = None
        if taken and plan.cores and not plan.feeders:
            self._dispatcher.max_splits = max(1, round((plan.cores - taken) / threads))
        if self.most_threads and threads != self._threads:
            self._threads = threads
            for worker in self._loaded:
                worker.use_threads(threads)

    def _add_workers(self, slots: range) -> None:
        for slot in slots:
            number = next(self._numbers)
            self._supervisors[number] = self._loop.create_task(self._supervise(slot, number))

    async def _dismiss_from(self, first: int) -> None:
        """Gives the workers from this slot on nothing more. It waits for their end only if they are idle."""
        idle = []
        for slot, number in list(enumerate(self._supervisors))[first:]:
            self._dispatcher.dismiss({number})
            self._workers.pop(slot, None)
            self._failed_slots.pop(slot, None)
            supervisor = self._supervisors.pop(number)
            ending = self._loop.create_task(self._wind_down(number, supervisor))
            for task in (supervisor, ending):
                self._background.add(task)
                task.add_done_callback(self._background.discard)
            if not self._is_needed(number):
                self._dispatcher.end_lasting_work(_SCALED_DOWN, [number])  # a stock handler's idle sessions
                supervisor.cancel()
                idle.append(ending)
        await asyncio.gather(*idle)

    def _is_needed(self, number: int) -> bool:
        return self._dispatcher.has_callers([number]) or self._dispatcher.has_lasting_work([number])

    async def _wind_down(self, number: int, supervisor: asyncio.Task[None]) -> None:
        """Ends a dismissed worker once it has answered what it holds, and its streams have had their grace."""
        dispatcher, grace_ends_at = self._dispatcher, time.monotonic() + self._plan.stream_grace
        while self._is_needed(number):
            dispatcher.reassign_suspects(number)
            self._take_more()
            if time.monotonic() >= grace_ends_at:
                dispatcher.end_lasting_work(_SCALED_DOWN, [number])
                if not dispatcher.has_callers([number]):
                    break
            await asyncio.sleep(_POLL_SECONDS)
        dispatcher.end_lasting_work(_SCALED_DOWN, [number])
        if not supervisor.cancelling():
            supervisor.cancel()
        await asyncio.wait([supervisor])
        dispatcher.reassign_suspects(number)
        dispatcher.leaving.discard(number)
        self._take_more()

    async def _watch_queue(self) -> None:
        while True:
            await asyncio.sleep(_QUEUE_CHECK_SECONDS)
            if self._dispatcher.refuse_overdue(time.monotonic()) and self.info.is_stock:
                self._dispatcher.resume_streams()  # a stock handler's call keeps its worker while it is paused

    def displace(self, caller: int, size: int, lacking: int) -> bool:
        return self._dispatcher.displace(caller, size, lacking)

    async def close(self) -> None:
        self._dispatcher.isolation.retries = False
        stopping = server_stopping(self._deployment.name)  # only a shutdown closes a pool that has open requests
        self._refuse(stopping.message)
        self._dispatcher.refuse_held(stopping)
        self._dispatcher.end_lasting_work(SERVER_STOPPING)
        tasks = [*self._supervisors.values(), *self._background]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            await self._forker.close()
            await self._on_closed(self)

    def _take_more(self) -> None:
        if self._queue.count >= self._plan.batch_size or self._dispatcher.isolation.suspects:
            self._dispatch()
        elif self._queue.count and not self._gathering:
            self._begin_gathering()

    def _begin_gathering(self) -> None:
        self._gathering = True
        # After a lone request another lone one is likely, so it waits only for those that were read with it.
        # With feeders nothing is gained by waiting, as their rows meet in the runner.
        is_quiet = self._plan.feeders or (self._dispatcher.last_delivery == 1 and not self._dispatcher.held)
        quiet_turns = _QUIET_TURNS if is_quiet else 1
        self._loop.call_soon(self._gather, self._queue.count, quiet_turns, time.monotonic() + _MAX_GATHERING_SECONDS)

    def _gather(self, seen: int, quiet_turns: int, give_up: float) -> None:
        waiting = self._queue.count
        quiet_turns = 1 if waiting > seen else quiet_turns + 1
        if quiet_turns <= _QUIET_TURNS and waiting < self._plan.batch_size and time.monotonic() < give_up:
            self._loop.call_soon(self._gather, waiting, quiet_turns, give_up)
        else:
            self._gathering = False
            self._dispatch()

    def _dispatch(self) -> None:
        self._dispatcher.deliver(self._has_filled)

    def _has_filled(self) -> bool:
        """Returns False while the model's maxBatchDelay says to wait for more requests."""
        delay_ms = self._plan.front_delay_ms
        if not delay_ms or self._queue.count >= self._plan.batch_size:
            return True
        if not self._dispatcher.wants_full_batches and self._dispatcher.held:  # under load, batches form by themselves
            return True
        wait = next(iter(self._queue)).queued_at + delay_ms / 1000 - time.monotonic()
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(wait, 0.001), self._dispatch) if wait > 0 else None
        return wait <= 0

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self._dispatcher.refuse_waiting(V2Error(Kind.UNAVAILABLE, reason))

    async def _supervise(self, slot: int, number: int) -> None:
        """Keeps one worker running: starts it, and replaces it whenever it is lost, until it is dismissed."""
        name, gpu_id = self._deployment.name, self._plan.gpu_ids[slot]
        failures, lost_at = 0, 0.0
        while number in self._supervisors:
            self._workers[slot] = worker = WorkerHandle(
                self._deployment, slot, number, gpu_id, self._dispatcher, self._take_more
            )
            try:
                async with self._forker.starting_worker(gpu_id, len(self._supervisors)) as fork:
                    self.info = await worker.start(fork)
                self._queue = self._dispatcher.queue  # a model that keeps sessions has another kind
                loaded_at = time.monotonic()
                self._loaded.add(worker)
                self._failed_slots.pop(slot, None)
                if self._threads:  # a worker starts with the number that the model had before any scaling
                    worker.use_threads(self._threads)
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
                # A worker that dies with no request, soon after its load, counts as a failed load.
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
                self._dispatcher.reassign_suspects(number)
                self._take_more()
                if len(self._failed_slots) == len(self._supervisors):
                    self._refuse(f"model {name!r} has no worker, as the last one {problem}")
                    if not self.first_load.done():
                        self.first_load.set_exception(LoadError(str(error)))
                        return
            finally:
                self._loaded.discard(worker)
                ending = await worker.end()
            self._take_more()  # another worker may start the sessions that waited for this one
            if not self.first_load.done():  # the other workers will probably fail the same way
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
