"""What all connections share: file descriptors, and the memory for replies that have not been read."""

import sys
from typing import TYPE_CHECKING

from v2serve.envelopes.errors import Kind, V2Error

from .keyless import KeylessAllowance

if TYPE_CHECKING:
    from .connections import Connection

# Each connection may always hold this many bytes of replies, so that small answers never suffer from large ones.
_ALWAYS_SENT = 64 << 10
# When another reply needs the room, a peer that has taken nothing for this long loses its own.
_SECONDS_TO_START, _SECONDS_TO_GO_ON = 3, 15
# These are allowed beyond the limit, for probes while every connection is owed an answer.
SPARE_CONNECTIONS = 32


class ConnectionLimits:
    def __init__(self, max_connections: int = sys.maxsize) -> None:
        self.backlogged: set[Connection] = set()
        self.keyless = KeylessAllowance()
        self._max_connections = max_connections
        self._connections: set[Connection] = set()
        self.is_over_limit = False

    def join(self, newcomer: "Connection") -> None:
        self._connections.add(newcomer)
        if len(self._connections) > self._max_connections:
            self._close_some(newcomer)
        self.is_over_limit = len(self._connections) > self._max_connections

    def _close_some(self, newcomer: "Connection") -> None:
        """Several connections go at once, so that the search is seldom made."""
        for connection in self._closable(newcomer)[: 1 + self._max_connections // 32]:
            self._connections.discard(connection)
            if connection.unsent:
                connection.transport.abort()
            else:
                connection.close()
        if len(self._connections) > self._max_connections + SPARE_CONNECTIONS:
            self._connections.discard(newcomer)
            newcomer.transport.abort()

    def _closable(self, newcomer: "Connection") -> list["Connection"]:
        """Lists connections with no key, then idle ones, then uploads. Within a kind the longest silent comes first."""
        others = sorted(self._connections - {newcomer}, key=lambda other: other.last_read)
        keyless = [other for other in others if other.is_keyless]
        # The newest few may be probes, or be about to show a key.
        older = keyless[: -min(SPARE_CONNECTIONS, 1 + self._max_connections // 8)]
        if older:
            return older
        closable = [other for other in others if not (other.is_owed or other.unsent)]
        return sorted(closable, key=lambda other: other.busy and not other.is_keyless)

    def leave(self, connection: "Connection") -> None:
        self._connections.discard(connection)
        self.is_over_limit = len(self._connections) > self._max_connections
        self.backlogged.discard(connection)
        self.keyless.release(connection)

    def make_room(self, connection: "Connection", size: int, limit: int) -> None:
        """Drops stalled readers to make room for a reply. Raises if unread replies still fill the limit."""
        if size + connection.unsent <= _ALWAYS_SENT:
            return
        held = {other: other.unsent for other in self.backlogged if not other.is_keyless and other.unsent}
        self.backlogged, total = set(held), sum(held.values())
        if not total or total + size <= limit:
            return
        silences = {other: other.send_progress.silence(other.transport) for other in held if other is not connection}
        for other in sorted(silences, key=silences.__getitem__, reverse=True):
            if silences[other] > (_SECONDS_TO_GO_ON if other.send_progress.has_moved else _SECONDS_TO_START):
                self.backlogged.discard(other)
                other.drop_unread()
                total -= held[other]
                if not total or total + size <= limit:
                    return
        raise V2Error(Kind.UNAVAILABLE, "too many bytes of replies are waiting to be read: try again later")
