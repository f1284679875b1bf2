"""The one allowance for all that callers with no key make the server hold, where inference needs a key.

A connection counts until one of its requests has shown a valid key. After that only its keyless gRPC calls do, as a
proxy may carry both kinds on it. None of this counts against the limits that keyed requests share.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .connections import Connection

KEYLESS_BYTES = 16 << 20
# Eviction goes this far, so that the search is seldom made.
_BYTES_AFTER_EVICTION = KEYLESS_BYTES * 3 // 4
# An ordinary probe holds less. Connections that differ by less than this are evicted by their age.
_PROBE_BYTES = 16 << 10


class KeylessAllowance:
    def __init__(self) -> None:
        self.total = 0
        self._sizes: dict[Connection, int] = {}
        self._is_evicting = False

    @property
    def is_half_full(self) -> bool:
        return self.total > KEYLESS_BYTES // 2

    def count(self, connection: "Connection") -> None:
        self.release(connection)
        if connection in connection.port.connections:
            self._sizes[connection] = size = connection.keyless_bytes + connection.keyless_overhead
            self.total += size

    def release(self, connection: "Connection") -> None:
        self.total -= self._sizes.pop(connection, 0)

    def charge(self, connection: "Connection", is_replying: bool = False) -> None:
        """Counts a connection again, and evicts if the allowance is full. A reply that is being written is spared."""
        self.count(connection)
        if self.total > KEYLESS_BYTES and not self._is_evicting:
            self._is_evicting = True  # an eviction writes refusals, which are charged too
            try:
                self._evict(connection if is_replying else None)
            finally:
                self._is_evicting = False

    def _evict(self, spared: "Connection | None") -> None:
        """Evicts the connections that hold most, then the longest silent, so a well-behaved probe comes last."""
        for connection in list(self._sizes):
            self.count(connection)  # replies may have been read since
        holders = {connection: size for connection, size in self._sizes.items() if size and connection is not spared}
        excess = sum(holders.values()) - _BYTES_AFTER_EVICTION
        in_order = sorted(holders, key=lambda holder: (-(holder.keyless_bytes // _PROBE_BYTES), holder.last_read))
        for connection in in_order:
            if excess <= 0:
                break
            connection.evict_keyless()
            self.release(connection)
            excess -= holders[connection]
