"""A request's body while it arrives."""

from v2serve.common import shared_memory
from v2serve.envelopes.messages import Buffer


class Body:
    """In shared memory if its size is known and suits that, else in the pieces that it came in."""

    __slots__ = ("_shared", "pieces", "size")

    def __init__(self, expected: int = 0) -> None:
        self._shared = shared_memory.take(expected)
        self.pieces: list[Buffer] = [] if self._shared is None else [self._shared]
        """To be read only once all has arrived."""
        self.size = 0

    def add(self, piece: Buffer) -> None:
        start, pieces = self.size, self.pieces
        self.size += len(piece)
        if self._shared is not None:
            self._shared[start : self.size] = piece
        elif pieces and len(piece) + len(pieces[-1]) <= 1024:
            pieces[-1] = b"".join((pieces[-1], piece))  # tiny pieces would take many times what they are counted for
        else:
            pieces.append(bytes(piece))

    def room(self) -> memoryview | None:
        """Where the rest can be written in place. The writer adds to `size`."""
        return self._shared and self._shared[self.size :]
