"""Memory that the front shares with one worker, so that a large window is copied once, not twice through a socket.

It is an anonymous file: the size of /dev/shm does not limit it, only the pages in use count, and it goes with its two
processes however they end. A window that does not suit it goes through the socket.
"""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

SLOT_BYTES = 8 << 20
_MIN_BYTES = 64 << 10
# A handler may keep an array that is a view of a slot. That slot is then left alone, and another is used.
_SLOTS = 4


def create() -> int | None:
    """A descriptor for both sides to map, where the system has such files."""
    try:
        descriptor = os.memfd_create("v2serve-windows")
    except (AttributeError, OSError):
        return None
    os.ftruncate(descriptor, _SLOTS * SLOT_BYTES)
    return descriptor


def suits(size: int) -> bool:
    return _MIN_BYTES <= size <= SLOT_BYTES


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)

    def write(self, slot: int, chunks: Iterable[bytes]) -> None:
        self._memory.seek(slot * SLOT_BYTES)
        for chunk in chunks:
            self._memory.write(chunk)


class Reader:
    def __init__(self, descriptor: int) -> None:
        # Writable: torch ignores an array's read-only flag, and a handler's write to its input must not be a crash.
        self._memory = mmap.mmap(descriptor, 0)
        self._lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def read(self, slot: int) -> memoryview:
        # Every view of this array keeps it alive, which is how `free_slot` knows.
        self._lent[slot] = array = np.frombuffer(self._memory, np.uint8, SLOT_BYTES, slot * SLOT_BYTES)
        return array.data

    def free_slot(self) -> int | None:
        return next((slot for slot in range(_SLOTS) if slot not in self._lent), None)
