"""TLS between a socket and a connection, which takes it for its transport.

The event loop's own TLS transport does not count the encrypted bytes that wait to be sent, on which the limits on
unread replies and the drain depend. Nor has it `write_eof`, and it hides a connection until its handshake is done.
"""

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, cast

logger = logging.getLogger("v2serve")

_HANDSHAKE_RECORD = 0x16
_RECORD_BYTES = 16 << 10
# Encrypted at a time: the rest of a large reply waits as it is, and holds up no other connection.
_BYTES_AT_ONCE = 256 << 10
# What OpenSSL keeps for a session.
_SESSION_BYTES = 48 << 10
_NOT_TLS = b'{"error": "this port speaks TLS: use https://"}'
_PLAIN_REFUSAL = b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n" + _NOT_TLS


class Tls(asyncio.Protocol, asyncio.Transport):
    def __init__(self, context: ssl.SSLContext, protocol: asyncio.BufferedProtocol) -> None:
        self._protocol = protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = self._backlog_bytes = self._most_incoming = 0
        self._has_begun = self._is_secured = self._is_paused = self._is_full = False
        self._is_ending = self._is_closing = self._has_ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._protocol.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_ending = self._is_closing = self._has_ended = True
        self._unsent.clear()
        self._unsent_bytes = 0
        self._protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._has_begun and data[0] != _HANDSHAKE_RECORD:
            self._socket.write(_PLAIN_REFUSAL)
            self.write_eof()
        self._has_begun = True
        if not self._is_ending:
            self._incoming.write(data)
            self._most_incoming = max(self._most_incoming, self._incoming.pending)
            self._decrypt()

    def pause_writing(self) -> None:
        self._is_full = True
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._is_full = False
        asyncio.get_running_loop().call_soon(self._go_on_writing)  # the socket is in the middle of its own write

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.BufferedProtocol, protocol)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "tls_bytes":  # the memory that it takes: its buffer never shrinks
            return _SESSION_BYTES + self._most_incoming
        return self._socket.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        """Never more than was written, though encryption adds to it."""
        return min(self._backlog_bytes, self._unsent_bytes + self._socket.get_write_buffer_size())

    def is_closing(self) -> bool:
        return self._is_closing or self._socket.is_closing()

    def pause_reading(self) -> None:
        self._is_paused = True
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        self._socket.resume_reading()
        asyncio.get_running_loop().call_soon(self._decrypt)

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        if not self._is_ending:
            pieces = list(list_of_data)
            size = sum(map(len, pieces))
            self._backlog_bytes = self.get_write_buffer_size() + size
            self._unsent += map(memoryview, [b"".join(pieces)] if size <= _RECORD_BYTES else pieces)
            self._unsent_bytes += size
            self._encrypt()

    def write_eof(self) -> None:
        self._is_ending = True
        self._encrypt()

    def close(self) -> None:
        self._is_closing = True
        self.write_eof()

    def abort(self) -> None:
        self._socket.abort()

    def _decrypt(self) -> None:
        try:
            if not (self._is_secured or self._is_ending):
                self._session.do_handshake()
                self._is_secured = True
            while not (self._is_paused or self._is_ending) and (self._incoming.pending or self._session.pending()):
                self._fill(memoryview(self._protocol.get_buffer(0)))
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            logger.debug("TLS with %s failed: %s", self.get_extra_info("peername"), error)
            self._is_secured = False
            self.close()
        self._flush()

    def _fill(self, buffer: memoryview) -> None:
        filled = 0
        try:
            while filled < len(buffer) and (self._incoming.pending or self._session.pending()):
                if not (count := cast(int, self._session.read(len(buffer) - filled, cast(Any, buffer[filled:])))):
                    return self.close()  # the client has said that it is leaving
                filled += count
        finally:
            if filled:
                self._protocol.buffer_updated(filled)

    def _go_on_writing(self) -> None:
        self._encrypt()
        if not (self._is_full or self._socket.is_closing()):
            self._protocol.resume_writing()

    def _encrypt(self) -> None:
        unsent = self._unsent
        while unsent and self._is_secured and not (self._is_full or self._socket.is_closing()):
            while unsent and self._outgoing.pending < _BYTES_AT_ONCE:
                piece = unsent.popleft()
                count = self._session.write(piece[:_RECORD_BYTES]) if piece else 0
                self._unsent_bytes -= count
                if count < len(piece):
                    unsent.appendleft(piece[count:])
            self._flush()
        if self._is_ending and not (unsent and self._is_secured):
            self._end()

    def _end(self) -> None:
        if not (self._has_ended or self._socket.is_closing()):
            if self._is_secured:
                with suppress(ssl.SSLError):  # it would wait for the client to say the same
                    self._session.unwrap()
            self._flush()
            self._has_ended = True
            self._socket.write_eof()
        if self._is_closing:
            self._socket.close()

    def _flush(self) -> None:
        if self._outgoing.pending and not (self._has_ended or self._socket.is_closing()):
            self._socket.write(self._outgoing.read())
