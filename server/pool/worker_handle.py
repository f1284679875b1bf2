"""The front's side of one embedded worker, and of its feeders."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

from v2serve.common import shared_memory
from v2serve.envelopes.messages import ModelInfo
from v2serve.server.ipc.forking import request_fork
from v2serve.server.ipc.messages import Chunk, Credit, Done, Message, NotLoaded, Ready, Stats, Threads

from .backend import Deployment, LoadError, WorkerState
from .children import back_off, describe_exit
from .dispatch import Consumer, Dispatcher
from .forker_handle import Forked, Forker
from .peer import Peer

logger = logging.getLogger("v2serve")


class Worker:
    def __init__(
        self,
        deployment: Deployment,
        index: int,
        gpu_id: int | None,
        dispatcher: Dispatcher,
        on_credit: Callable[[], None],
    ) -> None:
        self.has_served = self.was_busy = False
        """Known once it is lost."""
        self._index, self._gpu_id, self._started_at = index, gpu_id, time.time()
        self._deployment = deployment
        self._dispatcher = dispatcher
        self._on_credit = on_credit
        self._loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Ready | NotLoaded] = self._loop.create_future()
        self._takers: dict[Consumer, Peer] = {}
        self._peer, self._taker = self._connect()
        self._peer.lost.add_done_callback(self._lose_all)
        self._orders: socket.socket | None = None
        self._feeders: list[asyncio.Task[None]] = []

    async def start(self, forker: Forker) -> ModelInfo:
        plan, peer, shared = self._deployment.plan, self._peer, shared_memory.slots()
        self._orders, theirs = socket.socketpair()
        with theirs:
            others = [theirs.fileno(), *([shared.descriptor] if shared else [])]
            process = await peer.start(lambda front: forker.fork(self._gpu_id, [front, *others]))
        either: list[asyncio.Future[Any]] = [self._loaded, peer.lost]
        await asyncio.wait(either, timeout=plan.startup_timeout, return_when=asyncio.FIRST_COMPLETED)
        if not self._loaded.done():
            if peer.lost.done():
                raise LoadError(f"its worker {describe_exit(await process.end(patience=5))} while loading")
            raise LoadError(f"it took more than its startupTimeout of {plan.startup_timeout} s to load")
        if isinstance(loaded := self._loaded.result(), NotLoaded):
            raise LoadError(loaded.reason)
        if plan.feeders:  # the front cannot tell when a runner is busy, so that one is never silent
            peer.watch_silence(plan.response_timeout, lambda: 0.0)
            self._feeders = [asyncio.create_task(self._keep_feeder(self._orders, process)) for _ in range(plan.feeders)]
        else:
            self._watch(peer, self._taker)
        return ModelInfo.of(loaded.described)

    @property
    def state(self) -> WorkerState:
        is_ready = self._loaded.done() and type(self._loaded.result()) is Ready and not self._peer.lost.done()
        pid = self._peer.process.pid if self._peer.process else -1
        return WorkerState(self._index, self._started_at, is_ready, pid, self._gpu_id)

    def use_threads(self, count: int) -> None:
        self._peer.send([Threads(count)])

    async def wait_until_lost(self) -> None:
        await asyncio.wait([self._peer.lost, *self._feeders], return_when=asyncio.FIRST_COMPLETED)

    async def end(self) -> str:
        """Returns what became of it, for the log."""
        for feeder in self._feeders:
            feeder.cancel()
        try:
            await asyncio.gather(*self._feeders, return_exceptions=True)
        finally:
            if self._orders:
                self._orders.close()
            ending = await self._retire(self._peer, self._taker, patience=1 if self._loaded.done() else 0)
        return ending

    async def _keep_feeder(self, orders: socket.socket, worker: Forked) -> None:
        """Returns if no feeder can be forked any more. The whole worker is then replaced."""
        failures = 0
        while True:
            peer, taker = self._connect()
            try:
                await peer.start(lambda front: Forked(worker, request_fork(orders, None, [front])))
                if not self._peer.lost.done():
                    self._dispatcher.enrol(taker)
                self._watch(peer, taker)
                await asyncio.wait([peer.lost])
            except OSError:
                return
            finally:
                ending = await self._retire(peer, taker, patience=0.2)
            self._on_credit()  # its fellows may be free for what it held
            failures = 0 if taker.sent else failures + 1
            logger.warning(
                "model %s: a feeder %s; replacing it", self._deployment.name, ending, extra=self._deployment.in_log
            )
            self._deployment.metrics.feeder_restarts += 1
            await asyncio.sleep(back_off(failures) if failures else 0)

    def _connect(self) -> tuple[Peer, Consumer]:
        peer = Peer(lambda messages: self._hear(taker, messages))
        taker: Consumer = Consumer(peer.send, self._index)
        self._takers[taker] = peer
        return peer, taker

    def _watch(self, peer: Peer, taker: Consumer) -> None:
        peer.watch_silence(self._deployment.plan.response_timeout, lambda: taker.busy_since if taker.held else None)

    def _lose(self, peer: Peer, taker: Consumer) -> None:
        self.has_served |= taker.sent > 0
        self.was_busy |= bool(taker.held)
        self._dispatcher.lose(taker, hung=bool(peer.hung_for or self._peer.hung_for))

    def _lose_all(self, _: object) -> None:
        """At once: a feeder that outlives its runner for a moment must not be given a suspect."""
        for taker, peer in self._takers.items():
            self._lose(peer, taker)

    async def _retire(self, peer: Peer, taker: Consumer, patience: float) -> str:
        self._lose(peer, taker)
        self._takers.pop(taker, None)
        ending = await peer.end(patience)
        taker.lent.clear()  # only now can it read them no more
        return ending

    def _count(self, taker: Consumer, stats: Stats) -> None:
        metrics = self._deployment.metrics
        metrics.count_window(*stats[:-1])
        metrics.busy[self._index, "runner" if taker is self._taker else "feeders"].add(sum(stats.seconds.values()))
        if stats.gpu_bytes:
            metrics.gpu_bytes[self._index] = stats.gpu_bytes

    def _hear(self, taker: Consumer, messages: list[Message]) -> None:
        asks = False
        for message in messages:
            if type(message) is Stats:
                # Two turns on: by then the replies have been written.
                self._loop.call_soon(self._loop.call_soon, self._count, taker, message)
            elif self._loaded.done():
                asks |= type(message) in (Credit, Done)  # an answer may make room under the same credit
                asks |= type(message) is Chunk and bool(
                    self._dispatcher.queue or self._dispatcher.suspects
                )  # it may end a trial
                self._dispatcher.hear(taker, message)
            elif isinstance(message, Ready | NotLoaded):
                self._loaded.set_result(message)
                if type(message) is Ready:
                    self._dispatcher.retries = ModelInfo.of(message.described).retry
                    if not self._deployment.plan.feeders:
                        self._dispatcher.enrol(taker)
        if asks:  # the replies are written only after this, so the worker computes meanwhile
            self._on_credit()
