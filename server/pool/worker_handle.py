"""The front's side of one embedded worker, and of its feeders."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

from v2serve.common import shared_memory
from v2serve.envelopes.messages import SALT_PARAMETER, ModelInfo
from v2serve.server.ipc.begun import BegunCount
from v2serve.server.ipc.forking import ForkRequest, request_fork
from v2serve.server.ipc.messages import Message, NotLoaded, Ready, Stats, Threads

from .backend import Deployment, LoadError, WorkerState
from .children import back_off, describe_exit
from .dispatch import Consumer, Dispatcher
from .forker_handle import Forked
from .model_forker import Fork
from .peer import Peer

logger = logging.getLogger("v2serve")


class WorkerHandle:
    def __init__(
        self,
        deployment: Deployment,
        index: int,
        number: int,
        gpu_id: int | None,
        dispatcher: Dispatcher,
        deliver: Callable[[], None],
    ) -> None:
        """`index` is what users see, and is used again after scaling. The dispatcher's `number` is not.

        `deliver` is called whenever the worker may have room for more requests.
        """
        self.has_served = self.was_busy = False
        """Both are known once the worker is lost."""
        self._index, self._gpu_id, self._started_at = index, gpu_id, time.time()
        self._number = number
        self._failing_feeders = 0
        self._cpu_seconds = 0.0
        self._deployment = deployment
        self._dispatcher = dispatcher
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Ready | NotLoaded] = self._loop.create_future()
        self._consumers: dict[Consumer, Peer] = {}
        self._peer, self._consumer = self._connect()
        self._peer.lost.add_done_callback(self._lose_all)
        self._begun = BegunCount()
        self._fork_requests: socket.socket | None = None
        self._feeders: list[asyncio.Task[None]] = []

    async def start(self, fork: Fork) -> ModelInfo:
        plan, peer, shared = self._deployment.plan, self._peer, shared_memory.slots()
        self._fork_requests, theirs = socket.socketpair()
        with theirs:
            others = [theirs.fileno(), self._begun.file.fileno(), *([shared.descriptor] if shared else [])]
            process = await peer.start(lambda front: fork([front, *others]))
        outcomes: list[asyncio.Future[Any]] = [self._loaded, peer.lost]
        await asyncio.wait(outcomes, timeout=plan.startup_timeout, return_when=asyncio.FIRST_COMPLETED)
        if not self._loaded.done():
            if peer.lost.done():
                raise LoadError(f"its worker {describe_exit(await process.end(grace=5))} while loading")
            raise LoadError(f"it took more than its startupTimeout of {plan.startup_timeout} s to load")
        loaded = self._loaded.result()
        if isinstance(loaded, NotLoaded):
            raise LoadError(loaded.reason)
        self.take_cpu_seconds()  # the load's do not count
        if plan.feeders:  # the front cannot tell when a runner is busy, so a runner must never be silent
            peer.watch_silence(plan.response_timeout, lambda: 0.0)
            self._feeders = [
                asyncio.create_task(self._keep_feeder(self._fork_requests, process)) for _ in range(plan.feeders)
            ]
        else:
            self._watch(peer, self._consumer)
        return _info_of(loaded)

    @property
    def state(self) -> WorkerState:
        is_ready = self._loaded.done() and type(self._loaded.result()) is Ready and not self._peer.lost.done()
        pid = self._peer.process.pid if self._peer.process else -1
        return WorkerState(self._index, self._started_at, is_ready, pid, self._gpu_id)

    @property
    def can_serve(self) -> bool:
        """False while every one of its feeders dies as it starts."""
        return not self._feeders or self._failing_feeders < len(self._feeders)

    @property
    def waiting(self) -> int:
        """How many requests the worker and its feeders hold, and have not begun."""
        held = sum(len(consumer.held) for consumer in self._consumers)
        return max(0, held - self._begun.read()) if held and not self._begun.file.closed else 0

    @property
    def is_computing(self) -> bool:
        return self._peer.process is not None and self._peer.process.is_computing

    @property
    def is_sleeping(self) -> bool:
        """Whether it holds requests, and neither computes nor has answered them."""
        return bool(self._consumer.held) and not self.is_computing and not self._peer.has_unread

    def take_cpu_seconds(self) -> float:
        """Returns how many it has used since the last call."""
        before, self._cpu_seconds = self._cpu_seconds, self._peer.process.cpu_seconds if self._peer.process else 0.0
        return max(0.0, self._cpu_seconds - before)

    def use_threads(self, count: int) -> None:
        self._peer.send([Threads(count)])

    async def wait_until_lost(self) -> None:
        await asyncio.wait([self._peer.lost, *self._feeders], return_when=asyncio.FIRST_COMPLETED)

    async def end(self) -> str:
        """Returns what became of the worker, for the log."""
        self._lose_all()
        for feeder in self._feeders:
            feeder.cancel()
        try:
            await asyncio.gather(*self._feeders, return_exceptions=True)
        finally:
            self._begun.file.close()
            if self._fork_requests:
                self._fork_requests.close()
            ending = await self._retire(self._peer, self._consumer, grace=1 if self._loaded.done() else 0)
        return ending

    async def _keep_feeder(self, fork_requests: socket.socket, worker: Forked) -> None:
        """Returns if no feeder can be forked any more. The whole worker is then replaced."""
        failures = 0
        while True:
            peer, consumer = self._connect()
            try:
                await peer.start(lambda front: Forked(worker, request_fork(fork_requests, ForkRequest(), [front])))
                if not self._peer.lost.done():
                    self._dispatcher.add_consumer(consumer)
                self._watch(peer, consumer)
                await asyncio.wait([peer.lost])
            except OSError:
                return
            finally:
                ending = await self._retire(peer, consumer, grace=0.2)
            self._deliver()  # other feeders may be free for what it held
            failures = 0 if consumer.sent else failures + 1
            logger.warning(
                "model %s: a feeder %s; replacing it", self._deployment.name, ending, extra=self._deployment.in_log
            )
            self._deployment.metrics.feeder_restarts += 1
            if failures:
                self._failing_feeders += 1
                await asyncio.sleep(back_off(failures))
                self._failing_feeders -= 1

    def _connect(self) -> tuple[Peer, Consumer]:
        peer = Peer(lambda messages: self._handle(consumer, messages))
        consumer: Consumer = Consumer(peer.send, self._number)
        self._consumers[consumer] = peer
        return peer, consumer

    def _watch(self, peer: Peer, consumer: Consumer) -> None:
        peer.watch_silence(
            self._deployment.plan.response_timeout, lambda: consumer.busy_since if consumer.held else None
        )

    def _lose_all(self, _: object = None) -> None:
        """Drops the feeders at once: one that outlives its runner for a moment must not be given a suspect."""
        self.has_served |= any(consumer.sent for consumer in self._consumers)
        self.was_busy |= any(consumer.held for consumer in self._consumers)
        self._dispatcher.lose_worker(self._number, hung=bool(self._peer.hung_for))

    async def _retire(self, peer: Peer, consumer: Consumer, grace: float) -> str:
        if self._peer.lost.done():
            self._lose_all()
        self.has_served |= consumer.sent > 0
        self._dispatcher.lose(consumer, hung=bool(peer.hung_for))
        self._consumers.pop(consumer, None)
        ending = await peer.end(grace)
        consumer.lent.clear()  # until the process has ended, it may read them
        return ending

    def _count(self, consumer: Consumer, stats: Stats) -> None:
        metrics = self._deployment.metrics
        metrics.count_work(stats)
        metrics.busy[self._index, "runner" if consumer is self._consumer else "feeders"].add(
            sum(stats.seconds.values())
        )
        if stats.gpu_bytes:
            metrics.gpu_bytes[self._index] = stats.gpu_bytes

    def _handle(self, consumer: Consumer, messages: list[Message]) -> None:
        handle, is_loaded = self._dispatcher.handle, self._loaded.done()
        for message in messages:
            if type(message) is Stats:
                # The counting waits for two turns of the loop, by when the replies have been written.
                self._loop.call_soon(self._loop.call_soon, self._count, consumer, message)
            elif is_loaded:
                handle(consumer, message)
            elif isinstance(message, Ready | NotLoaded):
                self._on_loaded(message)
                is_loaded = True
        self._deliver()  # the replies are written only after this, so the worker computes meanwhile

    def _on_loaded(self, message: Ready | NotLoaded) -> None:
        self._loaded.set_result(message)
        if isinstance(message, Ready):
            info = _info_of(message)
            self._dispatcher.isolation.retries = info.retry
            if info.sessions and not self._peer.lost.done():
                self._dispatcher.keep_sessions(self._number, self._peer.send)
            if SALT_PARAMETER in info.parameters:
                self._dispatcher.follow_prefixes()
            self._dispatcher.max_wait = message.max_wait
            if not self._deployment.plan.feeders:
                self._dispatcher.add_consumer(self._consumer)


def _info_of(ready: Ready) -> ModelInfo:
    return ModelInfo.of(json.loads(ready.info_json))
