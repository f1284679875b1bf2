"""What is counted for one version of a model.

Only the event loop counts, so the counts are plain numbers that a collector reads at each scrape. prometheus-client's
own take a lock for each, which costs more than a small model's share of a request.
"""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import add

from v2serve.envelopes.errors import Kind
from v2serve.envelopes.stats import STAGES
from v2serve.server.ipc.messages import CANCELLED, Recorded

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
BUSY_SECONDS = 10
"""The time over which a busy share is taken."""
OUTCOMES = {200: "ok", CANCELLED: "cancelled"} | {kind.http: kind.name.lower() for kind in Kind}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    @property
    def count(self) -> int:
        return sum(self._counts)

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self._bounds)
        both._counts, both.sum = list(map(add, self._counts, other._counts)), self.sum + other.sum
        return both

    def read(self) -> tuple[list[tuple[str, int]], float]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)), self.sum


class Busy:
    """The seconds of work that one runner, or all its feeders, have reported."""

    def __init__(self) -> None:
        self.total = 0.0
        self._stretches: deque[list[float]] = deque(maxlen=4 * BUSY_SECONDS)
        """Each one's start, end and seconds of work."""

    def add(self, seconds: float) -> None:
        now, stretches = time.monotonic(), self._stretches
        self.total += seconds
        if stretches and now - stretches[-1][0] < 0.5:
            stretches[-1][1] = now
            stretches[-1][2] += seconds
        elif seconds:
            stretches.append([now - seconds, now, seconds])

    def share(self, processes: int) -> float:
        since = time.monotonic() - BUSY_SECONDS
        recent = sum(
            own * min(1, (end - since) / (end - start or 1)) for start, end, own in self._stretches if end > since
        )
        return min(1.0, recent / BUSY_SECONDS / processes)


class Totals:
    """For Triton's statistics. Their three computing times are before the forward, in it, and after it."""

    def __init__(self) -> None:
        self.rows = 0
        self.last_at = self.success_seconds = self.queue_seconds = 0.0
        self.compute_seconds = [0.0, 0.0, 0.0]
        """A forward's time counts for each request in it."""
        self.by_rows: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0, 0.0, 0.0])
        """Forwards of each size, and their three times."""
        self._unshared = (0.0, 0.0, 0.0)

    def add(self, seconds: Mapping[str, float], forwards: Sequence[Sequence[int]]) -> None:
        """Feeders' work, and the end of a forward on a GPU, are reported apart. They go to the next forwards."""
        get, (before, inside, after) = seconds.get, self._unshared
        own = get("decode", 0) + get("prepare", 0) + get("fill", 0), get("finish", 0) + get("encode", 0)
        self.compute_seconds[0] += own[0]
        self.compute_seconds[2] += own[1]
        self._unshared = before, inside, after = before + own[0], inside + get("forward", 0), after + own[1]
        if forwards:
            self._unshared, all_cells = (0.0, 0.0, 0.0), sum([forward[3] for forward in forwards]) or 1
            for requests, rows, _, cells in forwards:
                share, sums = cells / all_cells, self.by_rows[rows]
                sums[:] = sums[0] + 1, sums[1] + share * before, sums[2] + share * inside, sums[3] + share * after
                self.compute_seconds[1] += share * inside * requests


class ModelMetrics:
    def __init__(self, record: Callable[[Sequence[Recorded]], None] = lambda values: None) -> None:
        """`record` takes the values of the handler's own metrics."""
        self._record = record
        self.as_asked: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        """By the version that was asked for, as TorchServe counts: requests, their seconds, and those in the queue."""
        self.last_wait = 0.0
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.request_seconds = Histogram(_SECONDS)
        self.queue_wait = Histogram(_SECONDS)
        self.stage_seconds = {stage: Histogram(_SECONDS) for stage in STAGES}
        self.first_chunk_seconds = Histogram(_SECONDS)
        self.later_chunk_seconds = Histogram(_SECONDS)
        self.forward_rows = Histogram(_COUNTS)
        self.forward_requests = Histogram(_COUNTS)
        self.real_cells = self.padding_cells = self.restarts = self.feeder_restarts = self.in_flight = 0
        self.totals = Totals()
        self.busy: defaultdict[tuple[int, str], Busy] = defaultdict(Busy)
        """By worker and role."""
        self.gpu_bytes: dict[int, dict[str, int]] = {}
        """By worker and kind."""
        self.queued: Callable[[], int] = lambda: 0
        self.processes: Callable[[], dict[tuple[int, str], int]] = dict
        """How many there are now, by worker and role."""

    def count_request(self, status: int, seconds: float, waited: float, version: str, rows: int = 0) -> None:
        self.outcomes[status if status in OUTCOMES else 200 if status < 400 else Kind.from_http(status).http] += 1
        self.totals.last_at = time.time()
        if status < 400:
            self.totals.rows += rows
            self.totals.success_seconds += seconds
            self.totals.queue_seconds += waited
        totals, self.last_wait = self.as_asked[version], waited
        totals[0] += 1
        totals[1] += seconds
        totals[2] += waited
        self.request_seconds.observe(seconds)

    def count_window(
        self,
        seconds: Mapping[str, float],
        forwards: Sequence[Sequence[int]],
        first_chunks: Iterable[float] = (),
        later_chunks: Iterable[float] = (),
        recorded: Sequence[Recorded] = (),
    ) -> None:
        self.totals.add(seconds, forwards)
        if recorded:
            self._record(recorded)
        for wait in first_chunks:
            self.first_chunk_seconds.observe(wait)
        for wait in later_chunks:
            self.later_chunk_seconds.observe(wait)
        for stage, spent in seconds.items():
            self.stage_seconds[stage].observe(spent)
        for requests, rows, real, cells in forwards:
            self.forward_requests.observe(requests)
            self.forward_rows.observe(rows)
            self.real_cells += real
            self.padding_cells += cells - real
