"""How many of its requests a worker has begun, in memory that it shares with the front.

A message would not do: a worker sends none during a forward, and one before each forward would slow every batch.
"""

import mmap
import os
import sys
import tempfile

_BYTES = 8
ALL = sys.maxsize
"""The count of a worker that begins all it holds at once, as one with a stock handler does."""


class BegunCount:
    """The front's end, which only reads."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
        self.file.truncate(_BYTES)

    def read(self) -> int:
        return int.from_bytes(os.pread(self.file.fileno(), _BYTES, 0), sys.byteorder)


def open_count(descriptor: int) -> memoryview:
    """Returns the worker's end: a sequence of one number."""
    with open(descriptor, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")
