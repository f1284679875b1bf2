"""Divides the cores among the models that are busy, by changing their workers' threads."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

_SAMPLE_SECONDS = 0.1
# A model is busy if it was computing at 3 of the last 10 samples. A lone request to another thus changes nothing.
_SAMPLES, _BUSY_SAMPLES = 10, 3


class UsesCores(Protocol):
    @property
    def most_threads(self) -> int:
        """Each worker's threads while no other model is busy, or 0 if the server does not set them."""

    @property
    def is_computing(self) -> bool: ...

    def share_cores(self, models: int) -> None:
        """The model gets one share of the cores, out of this many."""


class CoreShares:
    def __init__(self, pools: Callable[[], Sequence[UsesCores]]) -> None:
        self._pools = pools
        self._samples: dict[UsesCores, deque[bool]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def update(self) -> None:
        """Call it when the models or their workers have changed. It repeats while there is something to divide."""
        pools = self._pools()
        self._samples = {pool: self._samples.get(pool) or deque(maxlen=_SAMPLES) for pool in pools}
        for pool, samples in self._samples.items():
            samples.append(pool.is_computing)
        busy = {pool for pool, samples in self._samples.items() if sum(samples) >= _BUSY_SAMPLES}
        for pool in pools:
            pool.share_cores(len(busy) + (pool not in busy))  # an idle model is ready to join the others
        if self._timer:
            self._timer.cancel()
        if len(pools) > 1 and any(pool.most_threads > 1 for pool in pools):
            self._timer = asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self.update)
