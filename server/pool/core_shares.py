"""Divides the cores among the models that are busy: their workers' threads, and how many workers split a queue."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

_SAMPLE_SECONDS = 0.1
# A model is busy if it was computing at 3 of the last 10 samples. A lone request to another thus changes nothing.
_SAMPLES, _BUSY_SAMPLES = 10, 3
# A model that ran this many batches in those samples has short ones, whose fixed costs matter.
_MANY_BATCHES = 30
# Samples seldom catch such a model computing, but its threads spin between the batches. This load makes it busy.
_BUSY_CORES = 0.1


class Sample(NamedTuple):
    """What a model's CPU workers do at this instant, and have done since the last sample."""

    is_computing: bool = False
    is_sleeping: bool = False
    """Whether a worker waits inside its handler, as for a file or a service."""
    cpu_seconds: float = 0.0
    batches: int = 0


class UsesCores(Protocol):
    @property
    def most_threads(self) -> int:
        """Each worker's threads while no other model is busy, or 0 if the server does not set them."""

    def sample(self) -> Sample: ...

    def share_cores(self, models: int, taken: float) -> None:
        """The model's threads get one share of the cores, out of this many.

        Its queue is split only among the workers that fit beside `taken` cores, or among all if that is 0.
        """


class _Usage:
    """One model's recent samples, and what they say."""

    load = 0.0
    """How many cores it has used."""
    is_busy = gains_from_whole_batches = False

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES)

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        computing, sleeping, cpu_seconds, batches = map(sum, zip(*self._samples, strict=True))
        self.load = cpu_seconds / (_SAMPLES * _SAMPLE_SECONDS)
        has_short_batches = batches >= _MANY_BATCHES
        self.is_busy = computing >= _BUSY_SAMPLES or (has_short_batches and self.load >= _BUSY_CORES)
        self.gains_from_whole_batches = has_short_batches and not sleeping


class CoreShares:
    def __init__(self, pools: Callable[[], Sequence[UsesCores]]) -> None:
        self._pools = pools
        self._usage: dict[UsesCores, _Usage] = {}
        self._front = _Usage()
        self._front_seconds = time.process_time()
        self._timer: asyncio.TimerHandle | None = None

    def update(self) -> None:
        """Call it when the models or their workers have changed. It repeats while there is something to divide."""
        pools = self._pools()
        self._usage = {pool: self._usage.get(pool) or _Usage() for pool in pools}
        for pool, usage in self._usage.items():
            usage.add(pool.sample())
        before, self._front_seconds = self._front_seconds, time.process_time()
        self._front.add(Sample(cpu_seconds=self._front_seconds - before))
        busy = sum(usage.is_busy for usage in self._usage.values())
        load = sum(usage.load for usage in self._usage.values())
        for pool, usage in self._usage.items():
            others, taken = load - usage.load, 0.0
            if usage.gains_from_whole_batches and others >= _BUSY_CORES:
                taken = others + self._front.load
            pool.share_cores(busy + (not usage.is_busy), taken)  # an idle model is ready to join the others
        if self._timer:
            self._timer.cancel()
        if len(pools) > 1 and any(pool.most_threads for pool in pools):
            self._timer = asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self.update)
