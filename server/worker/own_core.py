"""Keeps busy workers from piling up on one core.

Linux wakes a process on the core of the one that wrote to it. So workers queue up behind the front and each other,
while another core is idle, and their windows are too short for the load balancer to notice.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class OwnCore:
    """Where one of a model's workers wakes. It has a core of its own only if there are as many cores as workers."""

    def __init__(self, index: int, workers: int) -> None:
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._own = {sorted(self._cores)[index]} if len(self._cores) == workers > 1 else None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Only the wait is pinned: a handler's threads inherit nothing, and it can leave a core that another needs."""
        if self._own is None:
            yield
            return
        _move(self._cores, self._own)
        try:
            yield
        finally:
            _move(self._own, self._cores)


def _move(source: set[int], target: set[int]) -> None:
    with suppress(OSError):  # a sandbox may forbid it
        if os.sched_getaffinity(0) == source:  # else someone has chosen other cores, as with taskset
            os.sched_setaffinity(0, target)
