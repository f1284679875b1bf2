"""The front's side of one worker's or feeder's process: its socket, its silence and its end."""

import asyncio
import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import cast

from msgspec import DecodeError

from v2serve.envelopes.messages import Buffer
from v2serve.server.ipc.frames import FrameReader, frame
from v2serve.server.ipc.messages import BEAT_SECONDS, Message

from .children import describe_exit
from .forker_handle import Forked


class Peer(asyncio.Protocol):
    def __init__(self, on_messages: Callable[[list[Message]], None]) -> None:
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.process: Forked | None = None
        self.hung_for: int | None = None
        self._on_messages = on_messages
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._last_read_at = 0.0
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, fork: Callable[[int], Forked]) -> Forked:
        """`fork` is given the descriptor of the new process's end of the socket."""
        ours, theirs = socket.socketpair()
        with theirs:
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=ours)
            self.process = process = fork(theirs.fileno())
        self._tasks.append(asyncio.create_task(self._watch_exit(process)))
        return process

    def watch_silence(self, seconds: int, busy_since: Callable[[], float | None]) -> None:
        """The process counts as hung once it has been busy and silent for so many seconds."""
        self._tasks.append(asyncio.create_task(self._watch_silence(seconds, busy_since)))

    @property
    def has_unread(self) -> bool:
        """Whether the process has written something that the front has not read yet."""
        if self._transport is None or self._transport.is_closing():
            return False
        poll = select.poll()
        poll.register(self._transport.get_extra_info("socket"), select.POLLIN)
        return bool(poll.poll(0))

    def send(self, messages: Sequence[Message], attachment: Sequence[Buffer] = ()) -> None:
        if self._transport and not self._transport.is_closing():  # otherwise its requests are about to be taken back
            self._transport.writelines([frame(messages, sum(map(len, attachment))), *attachment])

    async def end(self, grace: float) -> str:
        """Returns what became of the process, for the log. An idle one exits by itself, and runs its exit hooks."""
        for task in self._tasks:
            task.cancel()
        if self._transport:
            self._transport.abort()
        if self.process is None:
            return "could not be started"
        status = await self.process.end(0 if self.hung_for else grace)
        return f"gave no answer in {self.hung_for} s" if self.hung_for else describe_exit(status)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None = None) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._last_read_at = time.monotonic()
        try:
            messages = self._reader.feed(data)
        except (DecodeError, ValueError, LookupError, MemoryError):  # something else wrote to the socket
            self.connection_lost()
            return
        if messages and not self.lost.done():
            self._on_messages(messages)

    async def _watch_exit(self, process: Forked) -> None:
        await process.wait()  # the socket stays open if native code has forked
        self.connection_lost()

    async def _watch_silence(self, seconds: int, busy_since: Callable[[], float | None]) -> None:
        left = limit = seconds + 2 * BEAT_SECONDS
        while left > 0:
            await asyncio.sleep(left)
            since = busy_since()
            left = limit if since is None else max(since, self._last_read_at) + limit - time.monotonic()
        self.hung_for = seconds
        self.connection_lost()
