"""The front's side of one embedded worker: its process, its socket and the window that it holds."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import Any

from v2serve.common import shared_memory
from v2serve.envelopes.messages import Buffer, Reply
from v2serve.server.worker.frames import FrameProtocol, frame

from .children import describe_exit
from .engine import Deployment, LoadError, Payload, worker_lost
from .forker_handle import Forked, Forker


class Worker:
    def __init__(self, deployment: Deployment, on_idle: Callable[["Worker"], None]) -> None:
        self.lost = asyncio.Event()
        self._on_idle = on_idle
        self._deployment = deployment
        self._loop = asyncio.get_running_loop()
        self._metadata: asyncio.Future[dict[str, Any] | str | None] = self._loop.create_future()
        self._protocol = FrameProtocol(self._on_frame, self._on_lost)
        self._child: Forked | None = None
        self._lent: dict[int, Buffer] = {}
        """The shared slots that the worker may still read, kept from being used again."""
        self._tasks: list[asyncio.Task[None]] = []
        self._window: list[asyncio.Future[Reply]] = []
        self._sent_at = 0.0
        self._hung = False

    async def start(self, forker: Forker, index: int) -> dict[str, Any]:
        plan = self._deployment.plan
        ours, theirs = socket.socketpair()
        with theirs:
            await self._loop.create_unix_connection(lambda: self._protocol, sock=ours)
            shared = shared_memory.slots()
            self._child = child = forker.fork(index, [theirs.fileno(), *([shared.descriptor] if shared else [])])
        self._tasks = [self._loop.create_task(self._watch_exit(child)), self._loop.create_task(self._watch_time())]
        try:
            async with asyncio.timeout(plan.startup_timeout):  # wait_for can swallow a cancellation
                metadata = await self._metadata
        except TimeoutError:
            raise LoadError(f"it took more than its startupTimeout of {plan.startup_timeout} s to load") from None
        if metadata is None:
            raise LoadError(f"its worker {describe_exit(await child.end(patience=5))} while loading")
        if isinstance(metadata, str):
            raise LoadError(metadata)
        return metadata

    @property
    def holding(self) -> int:
        return len(self._window)

    def send(self, window: list[tuple[asyncio.Future[Reply], Payload]]) -> None:
        self._window = [future for future, _ in window]
        self._sent_at = time.monotonic()
        requests, chunks = [], []
        for _, payload in window:
            slot = shared_memory.slot_of(payload.chunks)
            requests.append((slot, sum(map(len, payload.chunks)), payload.headers))
            if slot is None:
                chunks += payload.chunks
            else:
                self._lent[slot] = payload.chunks[0]
        if not self._protocol.transport.is_closing():  # if it is, `end` is about to fail the window
            self._protocol.transport.writelines(frame(requests, chunks))

    async def end(self) -> str:
        """Returns what became of it, for the log."""
        for task in self._tasks:
            task.cancel()
        for future in self._window:
            if not future.done():
                future.set_exception(worker_lost(self._deployment.name))
        self._window = []  # each error's traceback will hold its request
        if self._child is None:
            return "could not be started"
        self._protocol.transport.abort()
        # An idle worker exits by itself, and runs its handler's exit hooks.
        loading = not self._metadata.done() or self._metadata.cancelled()
        status = await self._child.end(patience=0 if self._hung or loading else 1)
        self._lent.clear()
        return f"gave no answer in {self._deployment.plan.response_timeout} s" if self._hung else describe_exit(status)

    def _on_frame(self, head: Any, bodies: memoryview) -> None:
        if not self._metadata.done():
            self._metadata.set_result(head)
            return
        if self.lost.is_set() or self._metadata.cancelled():
            return
        answered, self._window = self._window, []
        replies, seconds, forwards, done_with = head
        self._on_idle(self)  # first, so that the worker computes while the replies are written
        start = 0
        for future, (status, json_length, size) in zip(answered, replies, strict=True):
            if not future.done():
                future.set_result(Reply(status, bytes(bodies[start : start + size]), json_length))
            start += size
        for slot in done_with:
            del self._lent[slot]
        # Two turns on: by then the replies have been written.
        self._loop.call_soon(self._loop.call_soon, self._deployment.metrics.count_window, seconds, forwards)

    def _on_lost(self) -> None:
        if not self._metadata.done():
            self._metadata.set_result(None)
        self.lost.set()

    async def _watch_exit(self, child: Forked) -> None:
        await child.wait()  # the socket stays open if the handler has forked
        self._on_lost()

    async def _watch_time(self) -> None:
        timeout = self._deployment.plan.response_timeout
        while (left := self._sent_at + timeout - time.monotonic() if self._window else timeout) > 0:
            await asyncio.sleep(left)
        self._hung = True
        self._on_lost()
