"""Passes a stream's chunks to its caller, and keeps what the caller has not read within bounds."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Reply
from v2serve.server.transport.connections import Connection

# Past the first, the stream is asked to pause. It may not, where it shares its steps: past the second, it is cut off.
PAUSE_BYTES, MAX_UNREAD_BYTES = 1 << 20, 32 << 20
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.002, 0.1


class Outlet(Protocol):
    @property
    def unsent_bytes(self) -> int: ...

    def send(self, chunk: Reply, /) -> None: ...


class Relay:
    def __init__(self, outlet: Outlet, tag: RequestId, connection: Connection, all_replies_bytes: int) -> None:
        self._outlet = outlet
        self._tag = tag
        self._connection = connection
        self._all_replies_bytes = all_replies_bytes
        self._watch: asyncio.TimerHandle | None = None
        self._largest = 0
        self._behind = 0
        """Its own bytes since the backlog began: others may share the outlet."""

    def send(self, chunk: Reply, pause: Callable[[bool], None]) -> None:
        self._tag.id = chunk.request_id or self._tag.id
        self._largest = max(self._largest, size := len(chunk.body))
        unsent = self._behind = min(self._behind, self._outlet.unsent_bytes)
        self._behind += size
        if unsent > (limit := max(MAX_UNREAD_BYTES, 4 * self._largest)):  # a few are on their way when a pause begins
            raise V2Error(Kind.TOO_LARGE, f"the stream was cut off, as over {limit} bytes of it had not been read")
        self._connection.port.crowd.make_room(self._connection, size, self._all_replies_bytes)
        self._outlet.send(chunk)
        if not self._watch and self._outlet.unsent_bytes > PAUSE_BYTES:
            pause(True)
            self._look_later(pause, _FIRST_LOOK_SECONDS)

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()

    def _look_later(self, pause: Callable[[bool], None], seconds: float) -> None:
        self._watch = asyncio.get_running_loop().call_later(seconds, self._look, pause, seconds)

    def _look(self, pause: Callable[[bool], None], waited: float) -> None:
        if self._outlet.unsent_bytes > PAUSE_BYTES // 2:
            return self._look_later(pause, min(2 * waited, _LAST_LOOK_SECONDS))
        self._watch = None
        return pause(False)
