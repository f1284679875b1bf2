"""Messages between the front and an embedded worker: two lengths, a marshalled head, then the bodies end to end."""

import asyncio
import marshal
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from v2serve.envelopes.messages import Buffer

_LENGTHS = struct.Struct("<IQ")
_FIRST_READ_BYTES = 128 << 10
# An order to the forker is padded to this size, so that two cannot be read as one.
ORDER_BYTES = 8


def frame(head: Any, bodies: Sequence[Buffer]) -> list[Buffer]:
    encoded = marshal.dumps(head)
    return [_LENGTHS.pack(len(encoded), sum(map(len, bodies))) + encoded, *bodies]


def receive(connection: socket.socket) -> tuple[Any, memoryview]:
    """Blocks. Raises EOFError once the front has gone."""
    first = connection.recv(_FIRST_READ_BYTES)  # never more than one frame: the next is sent once this is answered
    while len(first) < _LENGTHS.size:
        if not (more := connection.recv(_FIRST_READ_BYTES)):
            raise EOFError
        first += more
    head_size, bodies_size = _LENGTHS.unpack_from(first)
    start = _LENGTHS.size + head_size
    view = memoryview(first)
    if len(first) < start + bodies_size:
        # A new buffer each time: a handler may keep an array that is a view of it.
        view = np.empty(start + bodies_size, np.uint8).data
        view[: len(first)] = first
        _fill(connection, view[len(first) :])
    return marshal.loads(view[_LENGTHS.size : start]), view[start:]


def _fill(connection: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise EOFError
        view = view[count:]


class FrameProtocol(asyncio.Protocol):
    """The front's end."""

    def __init__(self, on_frame: Callable[[Any, memoryview], None], on_close: Callable[[], None]) -> None:
        self._on_frame = on_frame
        self._on_close = on_close
        self._chunks: list[bytes] = []
        self._size = 0
        self._needed = _LENGTHS.size

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        self._chunks.append(data)
        self._size += len(data)
        while self._size >= self._needed:
            view = memoryview(b"".join(self._chunks))
            head_size, bodies_size = _LENGTHS.unpack_from(view)
            bodies_start = _LENGTHS.size + head_size
            self._needed = end = bodies_start + bodies_size
            if end <= len(view):
                self._chunks = [bytes(view[end:])] if end < len(view) else []
                self._size -= end
                self._needed = _LENGTHS.size
                self._on_frame(marshal.loads(view[_LENGTHS.size : bodies_start]), view[bodies_start:end])
