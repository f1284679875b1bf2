"""TLS as a layer: it is the socket's protocol, and the connection's transport.

The event loop's own TLS transport does not count the encrypted bytes that wait to be sent, on which the limits on
unread replies and the drain depend. Nor has it `write_eof`, and it hides a connection until its handshake is done.

The handshake and the shutdown have states of their own, as a connection may be closed at any point of its handshake.
"""

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, cast

logger = logging.getLogger("v2serve")

_HANDSHAKE_RECORD = 0x16
_RECORD_BYTES = 16 << 10
# This much is encrypted at a time, so that a large reply holds up no other connection.
_BYTES_AT_ONCE = 256 << 10
# OpenSSL keeps this much for a session.
_SESSION_BYTES = 48 << 10
_NOT_TLS = b'{"error": "this port speaks TLS: use https://"}'
_PLAIN_REFUSAL = b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n" + _NOT_TLS


class _Handshake(Enum):
    NOT_BEGUN = auto()
    UNDER_WAY = auto()
    DONE = auto()
    FAILED = auto()


class _Shutdown(Enum):
    NOT_BEGUN = auto()
    EOF_WHEN_SENT = auto()
    CLOSE_WHEN_SENT = auto()
    DONE = auto()


class Tls(asyncio.Protocol, asyncio.Transport):
    def __init__(self, context: ssl.SSLContext, protocol: asyncio.BufferedProtocol) -> None:
        self._protocol = protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = self._backlog_bytes = self._most_incoming = 0
        self._handshake, self._shutdown = _Handshake.NOT_BEGUN, _Shutdown.NOT_BEGUN
        self._is_reading = self._socket_has_room = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._protocol.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._shutdown = _Shutdown.DONE
        self._unsent.clear()
        self._unsent_bytes = 0
        self._protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._handshake is _Handshake.NOT_BEGUN and self._is_open:
            self._handshake = _Handshake.UNDER_WAY
            if data[0] != _HANDSHAKE_RECORD:
                self._socket.write(_PLAIN_REFUSAL)
                self.write_eof()
        if self._is_open:
            self._incoming.write(data)
            self._most_incoming = max(self._most_incoming, self._incoming.pending)
            self._decrypt()

    def pause_writing(self) -> None:
        self._socket_has_room = False
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._socket_has_room = True
        asyncio.get_running_loop().call_soon(self._go_on_writing)  # the socket is in the middle of its own write

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.BufferedProtocol, protocol)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "tls_bytes":  # the layer's memory; its buffer never shrinks
            return _SESSION_BYTES + self._most_incoming
        return self._socket.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        """The result is never more than was written, though encryption adds bytes."""
        return min(self._backlog_bytes, self._unsent_bytes + self._socket.get_write_buffer_size())

    def is_closing(self) -> bool:
        return self._shutdown is _Shutdown.CLOSE_WHEN_SENT or self._socket.is_closing()

    def pause_reading(self) -> None:
        self._is_reading = False
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._is_reading = True
        self._socket.resume_reading()
        asyncio.get_running_loop().call_soon(self._decrypt)

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        if self._is_open:
            pieces = list(list_of_data)
            size = sum(map(len, pieces))
            self._backlog_bytes = self.get_write_buffer_size() + size
            self._unsent += map(memoryview, [b"".join(pieces)] if size <= _RECORD_BYTES else pieces)
            self._unsent_bytes += size
            self._encrypt()

    def write_eof(self) -> None:
        if self._is_open:
            self._shutdown = _Shutdown.EOF_WHEN_SENT
            self._encrypt()

    def close(self) -> None:
        if self._shutdown is _Shutdown.DONE:
            self._socket.close()
        else:
            self._shutdown = _Shutdown.CLOSE_WHEN_SENT
            self._encrypt()

    def abort(self) -> None:
        self._socket.abort()

    @property
    def _is_open(self) -> bool:
        return self._shutdown is _Shutdown.NOT_BEGUN

    def _decrypt(self) -> None:
        try:
            if self._handshake is _Handshake.UNDER_WAY and self._is_open:
                self._session.do_handshake()
                self._handshake = _Handshake.DONE
            while self._is_reading and self._is_open and (self._incoming.pending or self._session.pending()):
                self._fill(memoryview(self._protocol.get_buffer(0)))
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            logger.debug("TLS with %s failed: %s", self.get_extra_info("peername"), error)
            self._handshake = _Handshake.FAILED
            self.close()
        self._flush()

    def _fill(self, buffer: memoryview) -> None:
        filled = 0
        try:
            while filled < len(buffer) and (self._incoming.pending or self._session.pending()):
                count = cast(int, self._session.read(len(buffer) - filled, cast(Any, buffer[filled:])))
                if not count:  # the client has said that it is leaving
                    self.close()
                    return
                filled += count
        finally:
            if filled:
                self._protocol.buffer_updated(filled)

    def _go_on_writing(self) -> None:
        self._encrypt()
        if self._socket_has_room and not self._socket.is_closing():
            self._protocol.resume_writing()

    def _encrypt(self) -> None:
        unsent, is_secured = self._unsent, self._handshake is _Handshake.DONE
        while unsent and is_secured and self._socket_has_room and not self._socket.is_closing():
            while unsent and self._outgoing.pending < _BYTES_AT_ONCE:
                piece = unsent.popleft()
                count = self._session.write(piece[:_RECORD_BYTES]) if piece else 0
                self._unsent_bytes -= count
                if count < len(piece):
                    unsent.appendleft(piece[count:])
            self._flush()
        if self._shutdown in (_Shutdown.EOF_WHEN_SENT, _Shutdown.CLOSE_WHEN_SENT) and not (unsent and is_secured):
            self._end()

    def _end(self) -> None:
        if not self._socket.is_closing():
            if self._handshake is _Handshake.DONE:
                with suppress(ssl.SSLError):  # OpenSSL would wait for the client to end its side too
                    self._session.unwrap()
            self._flush()
            self._socket.write_eof()
        if self._shutdown is _Shutdown.CLOSE_WHEN_SENT:
            self._socket.close()
        self._shutdown = _Shutdown.DONE

    def _flush(self) -> None:
        if self._outgoing.pending and self._shutdown is not _Shutdown.DONE and not self._socket.is_closing():
            self._socket.write(self._outgoing.read())
