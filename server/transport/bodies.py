"""A request's body while it arrives."""

from v2serve.common import shared_memory
from v2serve.envelopes.messages import Buffer


class Body:
    """A body is kept in shared memory if its size is known and suits that, and otherwise in the pieces it came in."""

    __slots__ = ("_shared", "pieces", "size")

    def __init__(self, expected: int = 0) -> None:
        self._shared = shared_memory.take(expected) if expected >= shared_memory.MIN_BYTES else None
        self.pieces: list[Buffer] = [] if self._shared is None else [self._shared]
        """The pieces may be read only once all has arrived."""
        self.size = 0

    def add(self, piece: Buffer) -> None:
        if self._shared is not None:
            self._shared[self.size : self.size + len(piece)] = piece
        elif self.pieces and len(piece) + len(self.pieces[-1]) <= 1024:
            # Tiny pieces would take many times the memory that they are counted for.
            self.pieces[-1] = b"".join((self.pieces[-1], piece))
        else:
            self.pieces.append(bytes(piece))
        self.size += len(piece)

    def room(self) -> memoryview | None:
        """Returns where the rest can be written in place, if anywhere. The writer adds to `size`."""
        return self._shared and self._shared[self.size :]
