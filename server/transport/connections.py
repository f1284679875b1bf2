"""What both transports share: one read buffer, and the open connections of a port."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from .accept_queue import drain_accept_queue
from .connection_limits import ConnectionLimits
from .send_progress import SendProgress
from .tls import Tls

BACKLOG = 4096
# A client that stops for this long in the middle of a request has gone, and must not keep its share of the queue.
STALL_SECONDS = 60
# Longer than a load balancer keeps an idle connection, or its next request would race our closing.
IDLE_SECONDS = 3700
# A draining port waits this long for a new connection's first request.
_FIRST_REQUEST_SECONDS = 5
_SWEEP_SECONDS = 5
# The longest that one connection's bytes are worked on while others wait.
SLICE_SECONDS = 0.005
# What Python's objects take, beside the bytes that they hold.
_CONNECTION_BYTES, HEADER_BYTES = 6 << 10, 200

# Each read is used up before the next begins, so all connections can share it.
READ_BYTES = bytearray(1 << 20)
READ_BUFFER = memoryview(READ_BYTES)


class Connection(asyncio.BufferedProtocol):
    def __init__(self, port: "Port") -> None:
        self.port = port
        self.last_read = time.monotonic()
        self.expected_until = self.last_read + _FIRST_REQUEST_SECONDS
        """Until when a first request is expected. It is zero once one has come."""
        self.send_progress = SendProgress()
        self.is_keyless = port.has_key is not None
        """Whether the server asks for keys, and no request on this connection has shown one."""
        self._pauses: set[str] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.port.connections.add(self)
        # Finds a peer that vanished during a long call.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.port.connection_limits.join(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.port.connections.discard(self)
        self.port.connection_limits.leave(self)

    @property
    def busy(self) -> bool:
        """Whether a request is open."""
        raise NotImplementedError

    @property
    def is_owed(self) -> bool:
        """Whether a whole request waits for its answer."""
        raise NotImplementedError

    @property
    def peer(self) -> str:
        return str((self.transport.get_extra_info("peername") or [""])[0])

    @property
    def local_host(self) -> str:
        """The server's address that the peer connected to."""
        return str((self.transport.get_extra_info("sockname") or ["127.0.0.1"])[0])

    @property
    def keyless_bytes(self) -> int:
        """The bytes of requests and replies that the connection holds for callers with no key."""
        return self.unsent if self.is_keyless else 0

    @property
    def keyless_overhead(self) -> int:
        """What the connection itself takes. A burst of new clients is not charged for that before it can show keys."""
        if not self.is_keyless or time.monotonic() < self.expected_until:
            return 0
        return _CONNECTION_BYTES + int(self.transport.get_extra_info("tls_bytes", 0))

    def shows_key(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether a request has a valid key, or the server asks for none."""
        if self.port.has_key and not self.port.has_key(headers):
            return False
        if self.is_keyless:
            self.is_keyless = False
            self.port.connection_limits.keyless.count(self)
        return True

    def evict_keyless(self) -> None:
        """Gives up what it holds for callers with no key."""
        self.transport.abort()

    @property
    def unsent(self) -> int:
        """The bytes of replies that it keeps in memory."""
        return self.send_progress.held(self.transport)

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        if not self.transport.is_closing():
            self.transport.writelines(pieces)
            if self.send_progress.wrote(self.transport, sum(map(len, pieces))):
                self.port.connection_limits.backlogged.add(self)
            if self.is_keyless:
                self.port.connection_limits.keyless.charge(self, is_replying=True)

    def make_room(self, size: int, limit: int) -> None:
        """Raises if a reply of this size cannot be written, because unread replies fill the server's limit."""
        if self.port.connection_limits.backlogged:
            self.port.connection_limits.make_room(self, size, limit)

    def set_paused(self, reason: str, paused: bool) -> None:
        """The connection is read only while no reason for a pause remains."""
        was_paused = bool(self._pauses)
        if paused:
            self._pauses.add(reason)
        else:
            self._pauses.discard(reason)
        if was_paused == bool(self._pauses) or self.transport.is_closing():
            return
        self.last_read = time.monotonic()
        if was_paused:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def give_way(self, then: Callable[[], None] = lambda: None) -> None:
        """Lets the other connections have their turn, once this one has used up its slice of time."""

        def go_on() -> None:
            self.set_paused("turn", False)
            then()

        self.set_paused("turn", True)
        asyncio.get_running_loop().call_later(0.001, go_on)

    def drop_unread(self) -> None:
        """Gives up on the replies that its peer does not take."""
        self.transport.abort()

    def end_stalled(self, before: float) -> None:
        """Gives up on requests that have not grown since that time."""
        raise NotImplementedError

    def is_abandoned(self, now: float) -> bool:
        """Whether it has long been idle, or its peer has stopped reading."""
        is_stuck = self.transport.get_write_buffer_size() and self.send_progress.silence(self.transport) > STALL_SECONDS
        return bool(is_stuck) or (self.last_read < now - IDLE_SECONDS and not self.busy and not self.unsent)

    def announce_end(self) -> None:
        """Tells the peer that the port is draining, where the protocol can."""

    def hang_up(self) -> None:
        """Stops answering. The connection may stay open until the peer has read what was."""
        self.close()

    def close(self) -> None:
        self.transport.close()


class Port:
    """A listening socket. One timer serves all its connections: one for each request would cost too much."""

    def __init__(self) -> None:
        self.connection_limits = ConnectionLimits()
        """All the ports of a server share one of these."""
        self.connections: set[Connection] = set()
        self.has_key: Callable[[Mapping[bytes, bytes]], bool] | None = None
        """Whether a request's headers hold a valid key. None where inference needs none."""
        self.closing = False
        """Whether clients are told to take their next request elsewhere. This may precede `stop_accepting`."""
        self._loop = asyncio.get_running_loop()

    def connect(self) -> Connection:
        raise NotImplementedError

    async def start(self, listener: socket.socket, tls: Callable[[], ssl.SSLContext] | None = None) -> None:
        self._listener = listener
        accept = self.connect if tls is None else lambda: Tls(tls(), self.connect())
        self._server = await self._loop.create_server(accept, sock=listener, backlog=BACKLOG)
        self._sweep()

    @property
    def busy(self) -> bool:
        now = time.monotonic()
        return any(
            connection.busy or now < connection.expected_until or connection.transport.get_write_buffer_size()
            for connection in self.connections
        )

    async def stop_accepting(self) -> None:
        self.closing = True
        for connection in list(self.connections):
            connection.announce_end()
        await drain_accept_queue(self._listener)
        self._server.close()
        await asyncio.sleep(0)  # the last one accepted has yet to join `connections`

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.hang_up()

    def close(self) -> None:
        self._server.close()
        self._timer.cancel()
        for connection in list(self.connections):
            connection.close()

    def _sweep(self) -> None:
        self._timer = self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        now = time.monotonic()
        for connection in list(self.connections):
            connection.end_stalled(now - STALL_SECONDS)
            if connection.is_abandoned(now):
                connection.transport.abort()
            elif connection.is_keyless:
                self.connection_limits.keyless.charge(connection)


def header_bytes(fields: Iterable[tuple[bytes, bytes]]) -> int:
    """The memory that parsed headers take."""
    return sum(len(name) + len(value) + HEADER_BYTES for name, value in fields)
