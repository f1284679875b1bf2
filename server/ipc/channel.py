"""A worker's or a feeder's end of a socket that carries messages."""

import os
import select
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet

from .frames import FrameReader, frame
from .messages import Message

_READ_BYTES = 128 << 10
_open: WeakSet[socket.socket] = WeakSet()


def _close_all() -> None:
    """A forked child must never speak on its parent's channels, or take what was sent there."""
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_all)


class Channel:
    """Its methods raise EOFError or ConnectionError once the peer has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        _open.add(connection)
        self.connection = connection
        self.unsent: deque[memoryview] = deque()
        self._reader = FrameReader()
        self._pid = os.getpid()

    def receive(self, wait: bool) -> list[Message]:
        self._end_if_forked()
        reader, flags = self._reader, 0 if wait else socket.MSG_DONTWAIT
        messages: list[Message] = []
        try:
            while True:
                if reader.missing:
                    count = self.connection.recv_into(reader.missing, 0, flags or socket.MSG_WAITALL)
                    messages += reader.filled(count)
                else:
                    data = self.connection.recv(_READ_BYTES, flags)
                    count = len(data)
                    messages += reader.feed(data)
                if not count:
                    raise EOFError
                if not reader.missing:
                    return messages
        except BlockingIOError:
            return messages

    def send(self, messages: Sequence[Message]) -> None:
        """Blocks until all is sent. That is safe only towards the front, which always reads."""
        self._end_if_forked()
        self.connection.sendall(frame(messages))

    def post(self, messages: Sequence[Message] = ()) -> None:
        """Sends what the socket takes, and keeps the rest: two processes that blocked on each other would deadlock."""
        self._end_if_forked()
        unsent = self.unsent
        if messages:
            unsent.append(memoryview(frame(messages)))
        with suppress(BlockingIOError):
            while unsent:
                unsent[0] = unsent[0][self.connection.send(unsent[0], socket.MSG_DONTWAIT) :]
                if not unsent[0]:
                    unsent.popleft()

    def _end_if_forked(self) -> None:
        """A fork in native code runs none of Python's hooks, so its child must notice here."""
        if os.getpid() != self._pid:
            os._exit(0)


def readable(channels: Sequence[Channel], seconds: float | None, *sockets: socket.socket) -> set[int]:
    """Waits until something can be read or a channel can send again, and returns the descriptors that can be read."""
    poll = select.poll()
    for channel in channels:
        poll.register(channel.connection, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    for connection in sockets:
        poll.register(connection, select.POLLIN)
    return {number for number, events in poll.poll(seconds and seconds * 1000) if events != select.POLLOUT}
