"""Joins, scans and inflates large bodies off the event loop. They take turns, and stop if their caller leaves."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import TypeVar
from weakref import WeakKeyDictionary

from v2serve.envelopes.compression import inflate
from v2serve.envelopes.messages import Buffer

Result = TypeVar("Result")

_SLICE_SECONDS = 0.004
_THREADS = 2
# Joining more than this would stall the loop.
_MAX_JOINED_AT_ONCE = 4 << 20
_MAX_SCANNED_AT_ONCE = 256 << 10
_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


async def joined(pieces: list[Buffer]) -> Buffer:
    if len(pieces) == 1:
        return pieces[0]
    if sum(map(len, pieces)) <= _MAX_JOINED_AT_ONCE:
        return b"".join(pieces)
    return await off_the_loop(lambda: b"".join(pieces))


async def scanned(scan: Callable[[Buffer], Result], body: Buffer) -> Result:
    return scan(body) if len(body) <= _MAX_SCANNED_AT_ONCE else await off_the_loop(lambda: scan(body))


async def off_the_loop(work: Callable[[], Result]) -> Result:
    async with _turn():
        return await asyncio.to_thread(work)


async def inflated_size(body: Buffer, limit: int) -> int:
    """Measures without keeping the result, so that a decompression bomb is never held."""
    return await _in_slices(inflate(body, limit), None)


async def inflated(body: Buffer, limit: int) -> Buffer:
    pieces: list[Buffer] = []
    await _in_slices(inflate(body, limit), pieces)
    return await joined(pieces)


def _turn() -> asyncio.Semaphore:
    return _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_THREADS))


async def _in_slices(source: Iterator[bytes], kept: list[Buffer] | None) -> int:
    total = 0

    def goes_on() -> bool:
        nonlocal total
        stop = time.monotonic() + _SLICE_SECONDS
        for piece in source:
            total += len(piece)
            if kept is not None:
                kept.append(piece)
            if time.monotonic() > stop:
                return True
        return False

    while await off_the_loop(goes_on):
        pass
    return total
