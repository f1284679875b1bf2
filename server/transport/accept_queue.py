"""Empties a listener's accept queue before it closes, which would reset the clients that wait there."""

import asyncio
import select
import socket
import time
from contextlib import suppress

_SO_BINDTOIFINDEX = 62  # Python 3.11 has no name for it
_NO_SUCH_INTERFACE = (1 << 31) - 1
_HANDSHAKE_SECONDS = 0.1
# Where the kernel cannot refuse new connections, the queue may never be empty.
_LONGEST_SECONDS = 3


async def drain_accept_queue(listener: socket.socket) -> None:
    """Makes the kernel refuse new connections, and returns once the event loop has accepted those in the queue."""
    with suppress(OSError):  # the option needs Linux 5.7
        listener.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_SUCH_INTERFACE)
    await asyncio.sleep(_HANDSHAKE_SECONDS)
    queue = select.poll()
    queue.register(listener, select.POLLIN)
    give_up = time.monotonic() + _LONGEST_SECONDS
    while queue.poll(0) and time.monotonic() < give_up:
        await asyncio.sleep(0)
