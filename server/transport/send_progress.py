"""How far a connection's peer has got with what was written to it."""

import array
import asyncio
import fcntl
import termios
import time
from contextlib import suppress

# This long after a backlog begins, the peer's kernel has filled its buffers.
_SETTLING_SECONDS = 0.25


class SendProgress:
    __slots__ = ("_largest", "_moved_at", "_taken", "_written", "has_moved")

    def __init__(self) -> None:
        self._written = self._largest = 0
        self._taken: int | None = None
        self._moved_at = 0.0
        self.has_moved = False
        """Whether the peer has read since the backlog began. Its kernel's first intake does not count."""

    def wrote(self, transport: asyncio.Transport, size: int) -> bool:
        """Counts a write, and returns whether some of it has to wait."""
        self._written += size
        waiting = transport.get_write_buffer_size()
        if not waiting:
            self._largest = 0
            return False
        if waiting <= size:  # all earlier writes have left
            self._largest = 0
            self.begin_backlog(transport)
        self._largest = max(self._largest, size)
        return True

    def begin_backlog(self, transport: asyncio.Transport) -> None:
        self._taken, self._moved_at, self.has_moved = None, time.monotonic(), False
        asyncio.get_running_loop().call_later(_SETTLING_SECONDS, self.silence, transport)

    def held(self, transport: asyncio.Transport) -> int:
        """A reply stays in memory whole until its last byte has left."""
        waiting = transport.get_write_buffer_size()
        return max(waiting, self._largest) if waiting else 0

    def silence(self, transport: asyncio.Transport) -> float:
        """Returns the seconds since the peer was last seen to take a byte.

        The kernel's count is needed: it takes more from us only once a third of its megabytes have gone.
        """
        if transport.is_closing() and not transport.get_write_buffer_size():
            return 0
        in_kernel = array.array("i", [0])
        with suppress(OSError, ValueError, AttributeError):  # the socket has closed, or the system does not say
            fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, in_kernel)
        taken = self._written - transport.get_write_buffer_size() - in_kernel[0]
        if self._taken is not None and taken != self._taken:
            self._moved_at, self.has_moved = time.monotonic(), True
        self._taken = taken
        return time.monotonic() - self._moved_at
