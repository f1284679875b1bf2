"""Passes a stream's chunks to its caller, and keeps what the caller has not read within bounds."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.ipc.messages import ReplyChunk

# A stream with this much unread is asked to pause.
PAUSE_BYTES = 1 << 20
# A stream that shares its steps with others cannot pause, and is cut off here.
MAX_UNREAD_BYTES = 32 << 20
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.002, 0.1


class OutletClosed(Exception):
    """An outlet wants no more chunks. Its request is cancelled, and counts as answered."""


class Outlet(Protocol):
    @property
    def unsent_bytes(self) -> int: ...

    def send(self, chunk: ReplyChunk, /) -> None: ...


class Relay:
    def __init__(self, outlet: Outlet, pause: Callable[[bool], None]) -> None:
        """`pause` is called with True when the caller falls behind, and with False when it has caught up."""
        self._outlet = outlet
        self._pause = pause
        self._timer: asyncio.TimerHandle | None = None
        self._largest_chunk = 0
        self._unread = 0
        """This stream's part of the outlet's backlog, which other streams may share."""

    def send(self, chunk: ReplyChunk) -> None:
        """Raises V2Error to cut the stream off."""
        size = len(chunk.body)
        self._largest_chunk = max(self._largest_chunk, size)
        unread = min(self._unread, self._outlet.unsent_bytes)
        limit = max(MAX_UNREAD_BYTES, 4 * self._largest_chunk)  # a few chunks are on their way when a pause begins
        if unread > limit:
            raise V2Error(Kind.TOO_LARGE, f"the stream was cut off, as over {limit} bytes of it had not been read")
        self._unread = unread + size
        self._outlet.send(chunk)
        if not self._timer and self._outlet.unsent_bytes > PAUSE_BYTES:
            self._pause(True)
            self._poll_after(_FIRST_POLL_SECONDS)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _poll_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._poll, seconds)

    def _poll(self, waited: float) -> None:
        if self._outlet.unsent_bytes > PAUSE_BYTES // 2:
            self._poll_after(min(2 * waited, _LAST_POLL_SECONDS))
        else:
            self._timer = None
            self._pause(False)
