"""Memory that one process writes and another reads in place: large bodies as they arrive, and a feeder's rows.

It is an anonymous file: the size of /dev/shm does not limit it, only the pages in use count, and it goes with its
processes however they end. What finds no slot goes through a socket.

A slot is free again when its last view has gone, on either side. So a handler may keep an array that it was given.
"""

import mmap
import os
import resource
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

MIN_BYTES = 64 << 10
SLOT_BYTES = 8 << 20
SLOTS = 512
# Free slots of each size keep this many bytes of their pages, as faulting them in again costs more than a copy.
_WARM_BYTES = 32 << 20
_MAX_WARM_SLOTS = 64
_MAP_NORESERVE = 0x4000  # Python 3.11 has no name for it


class _Taken(np.ndarray[Any, np.dtype[np.uint8]]):
    owner: "Slots"
    slot: int

    def __del__(self) -> None:
        if self.owner.pid == os.getpid():  # a forked child has only a copy of the bookkeeping
            self.owner.release(self.slot, self.size)


class Slots:
    """The writer's side."""

    def __init__(self, slot_bytes: int = SLOT_BYTES, count: int = SLOTS) -> None:
        self.pid = os.getpid()
        self._slot_bytes = slot_bytes
        self.descriptor = os.memfd_create("v2serve-bodies")
        self.close = weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, count * slot_bytes)
        self._memory = mmap.mmap(self.descriptor, 0)
        self._wipe(0)  # this fails at once in a sandbox that forbids it
        self._cold = list(range(count))
        self._warm: defaultdict[int, list[int]] = defaultdict(list)

    @classmethod
    def if_possible(cls, slot_bytes: int = SLOT_BYTES, count: int = SLOTS) -> "Slots | None":
        """Returns None where the system has no anonymous files, or limits their size or the address space."""
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            return None  # the workers need their address space for the model
        try:
            return cls(slot_bytes, count)
        except (AttributeError, OSError):
            return None

    @staticmethod
    def number_of(taken: memoryview) -> int:
        assert isinstance(taken.obj, _Taken)
        return taken.obj.slot

    @property
    def free(self) -> int:
        return len(self._cold) + sum(map(len, self._warm.values()))

    def take(self, size: int) -> memoryview | None:
        free = self._warm[size.bit_length()] or self._cold
        if not free:
            return None
        slot = free.pop()
        taken = _Taken(size, np.uint8, self._memory, slot * self._slot_bytes)
        taken.owner, taken.slot = self, slot
        return taken.data

    def release(self, slot: int, size: int) -> None:
        warm = self._warm[size.bit_length()]
        if len(warm) * size < _WARM_BYTES and len(warm) < _MAX_WARM_SLOTS:
            warm.append(slot)
        else:
            self._wipe(slot)
            self._cold.append(slot)

    def _wipe(self, slot: int) -> None:
        self._memory.madvise(mmap.MADV_REMOVE, slot * self._slot_bytes, self._slot_bytes)


@cache
def slots() -> Slots | None:
    """Returns the slots in which the front keeps large bodies."""
    return Slots.if_possible()


def take(size: int) -> memoryview | None:
    """Returns shared memory for a body, if its size suits a slot and one is free."""
    if not MIN_BYTES <= size <= SLOT_BYTES:
        return None
    shared = slots()
    return shared.take(size) if shared else None


def slot_of(pieces: Sequence[object]) -> int | None:
    """Returns the slot that holds a body, if `take` gave its memory."""
    if pieces and isinstance(pieces[0], memoryview) and isinstance(pieces[0].obj, _Taken):
        return pieces[0].obj.slot
    return None


class Reader:
    """The reader's side."""

    def __init__(self, descriptor: int, slot_bytes: int = SLOT_BYTES, private: bool = False) -> None:
        """With `private`, what is written here stays here, so that a request can be run again as it came."""
        self._slot_bytes = slot_bytes
        self._descriptor = descriptor
        self._private = private
        # The map is writable: torch ignores an array's read-only flag, and a handler may write to its input.
        self._memory = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED)
        self._lent: dict[int, weakref.ref[Any]] = {}
        self._done: list[int] = []

    def read(self, slot: int, size: int) -> memoryview:
        array = np.frombuffer(self._memory, np.uint8, size, slot * self._slot_bytes)  # every view keeps it alive
        self._lent[slot] = weakref.ref(array, lambda _: self._let_go(slot, size))
        return array.data

    def write(self, slot: int, pieces: Sequence[bytes]) -> None:
        """Fills a slot that was lent for this. It needs the descriptor to be open still."""
        offset = slot * self._slot_bytes
        for piece in pieces:
            offset += os.pwrite(self._descriptor, piece, offset)

    def give_back(self, slot: int) -> None:
        self._done.append(slot)

    def _let_go(self, slot: int, size: int) -> None:
        if self._private:  # a page that was written to would hide the slot's next body
            self._memory.madvise(mmap.MADV_DONTNEED, slot * self._slot_bytes, size)
        self._done.append(slot)

    def done_with(self) -> list[int]:
        """Returns the slots whose last view has gone since the last call."""
        return [self._done.pop() for _ in range(len(self._done))]
