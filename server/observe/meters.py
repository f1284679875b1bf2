"""What is counted for one version of a model.

Only the event loop counts, so the counts are plain numbers that a collector reads at each scrape. prometheus-client's
counters take a lock each time, which costs more than a small model's share of a request.
"""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, repeat
from operator import add, itemgetter, sub
from typing import Any

from v2serve.envelopes.errors import Kind
from v2serve.envelopes.sessions import SessionTable
from v2serve.envelopes.stats import STAGES, TOKEN_KINDS
from v2serve.server.ipc.messages import CANCELLED, Recorded, Stats

from .call_times import CallTimes

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
BUSY_SECONDS = 10
"""The time over which a busy share is taken."""
# Requests are summed up when this many have ended, and before anything is read.
_MAX_UNSUMMED = 256
EndedRequest = tuple[int, str, float, float, int]
"""A request's status, the version that it asked for, its seconds, those in the queue, and its rows."""
_STATUS_AND_VERSION = itemgetter(0, 1)
OUTCOMES = {200: "ok", CANCELLED: "cancelled"} | {kind.http: kind.name.lower() for kind in Kind}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def observe_all(self, values: Sequence[float]) -> None:
        ends = [*map(bisect_right, repeat(sorted(values)), self._bounds), len(values)]
        self._counts = list(map(add, self._counts, map(sub, ends, [0, *ends])))
        self.sum += sum(values)

    @property
    def count(self) -> int:
        return sum(self._counts)

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self._bounds)
        both._counts, both.sum = list(map(add, self._counts, other._counts)), self.sum + other.sum
        return both

    def read(self) -> tuple[list[tuple[str, int]], float]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)), self.sum


@dataclass(slots=True)
class _Stretch:
    start: float
    end: float
    busy_seconds: float


class Busy:
    """The seconds of work that one runner, or all its feeders, have reported."""

    def __init__(self) -> None:
        self.total = 0.0
        self._stretches: deque[_Stretch] = deque(maxlen=4 * BUSY_SECONDS)

    def add(self, seconds: float) -> None:
        now, stretches = time.monotonic(), self._stretches
        self.total += seconds
        if stretches and now - stretches[-1].start < 0.5:
            stretches[-1].end = now
            stretches[-1].busy_seconds += seconds
        elif seconds:
            stretches.append(_Stretch(now - seconds, now, seconds))

    def share(self, processes: int) -> float:
        since, recent = time.monotonic() - BUSY_SECONDS, 0.0
        for stretch in self._stretches:
            if stretch.end > since:
                recent += stretch.busy_seconds * min(1, (stretch.end - since) / (stretch.end - stretch.start or 1))
        return min(1.0, recent / BUSY_SECONDS / processes)


class Totals:
    """The sums for Triton's statistics. Its three computing times are before the forward, in it, and after it."""

    def __init__(self) -> None:
        self.rows = 0
        self.last_at = self.success_seconds = self.queue_seconds = 0.0
        self.compute_seconds = [0.0, 0.0, 0.0]
        """A forward's time counts for each request in it."""
        self.by_rows: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0, 0.0, 0.0])
        """The count of forwards with each number of rows, and their three times."""
        self._unshared = (0.0, 0.0, 0.0)

    def add(self, seconds: Mapping[str, float], forwards: Sequence[Sequence[int]]) -> None:
        """Feeders' work, and the end of a forward on a GPU, are reported apart. They go to the next forwards."""
        input_seconds = seconds.get("decode", 0) + seconds.get("prepare", 0) + seconds.get("fill", 0)
        output_seconds = seconds.get("finish", 0) + seconds.get("encode", 0)
        self.compute_seconds[0] += input_seconds
        self.compute_seconds[2] += output_seconds
        before, inside, after = self._unshared
        before, inside, after = before + input_seconds, inside + seconds.get("forward", 0), after + output_seconds
        self._unshared = before, inside, after
        if forwards:
            self._unshared, all_cells = (0.0, 0.0, 0.0), sum([forward[3] for forward in forwards]) or 1
            for requests, rows, _, cells in forwards:
                share, sums = cells / all_cells, self.by_rows[rows]
                sums[:] = sums[0] + 1, sums[1] + share * before, sums[2] + share * inside, sums[3] + share * after
                self.compute_seconds[1] += share * inside * requests


@dataclass
class RequestSums:
    requests: int = 0
    seconds: float = 0.0
    queue_seconds: float = 0.0


class ModelMetrics:
    """Call `sum_up` before reading the counts of requests."""

    def __init__(self, record: Callable[[Sequence[Recorded]], None] = lambda values: None) -> None:
        """`record` takes the values of the handler's metrics."""
        self._record = record
        self.as_asked: defaultdict[str, RequestSums] = defaultdict(RequestSums)
        """The requests by the version that they asked for, which is how TorchServe counts."""
        self._ended: list[EndedRequest] = []
        self._waits: list[float] = []
        self.count_wait = self._waits.append
        """Takes the seconds that a request waited, as it leaves the queue."""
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
        self.tokens: dict[str, int] = {}
        """Generation's tokens by kind. Other models have none."""
        self.totals = Totals()
        self.calls: defaultdict[str, CallTimes] = defaultdict(CallTimes)
        """A pipeline's calls, by the entry in its `uses`."""
        self.busy: defaultdict[tuple[int, str], Busy] = defaultdict(Busy)
        """The work of each worker and role."""
        self.gpu_bytes: dict[int, dict[str, int]] = {}
        """The GPU memory of each worker, by kind."""
        self.loads, self.load_seconds = 0, 0.0
        self.evictions = {"memory": 0, "idle": 0}
        self.is_listed = True
        """A version that has gone still counts in its model's sums, so that they never fall."""
        self.memory: Callable[[], Mapping[str, int]] = dict
        """Returns the bytes that it takes on each device. It has none while it is not loaded."""
        self.sessions: Callable[[], SessionTable[Any] | None] = lambda: None
        """Returns the table of a model that has kept sessions. All its versions share that."""
        self.queued: Callable[[], int] = lambda: 0
        self.processes: Callable[[], dict[tuple[int, str], int]] = dict
        """Returns how many processes there are now, by worker and role."""

    def count_request(self, request: EndedRequest) -> None:
        self._ended.append(request)
        self.totals.last_at = time.time()
        if len(self._ended) >= _MAX_UNSUMMED:
            self.sum_up()

    def sum_up(self) -> None:
        self.queue_wait.observe_all(self._waits)
        self._waits.clear()
        ended, self._ended = self._ended, []
        if ended:
            _, _, _, self.last_wait, _ = ended[-1]
        for (status, version), requests in groupby(sorted(ended, key=_STATUS_AND_VERSION), _STATUS_AND_VERSION):
            _, _, seconds, waits, rows = zip(*requests, strict=True)
            self.outcomes[_outcome(status)] += len(seconds)
            self.request_seconds.observe_all(seconds)
            sums = self.as_asked[version]
            sums.requests += len(seconds)
            sums.seconds += sum(seconds)
            sums.queue_seconds += sum(waits)
            if status < 400:
                self.totals.rows += sum(rows)
                self.totals.success_seconds += sum(seconds)
                self.totals.queue_seconds += sum(waits)

    def count_work(self, stats: Stats) -> None:
        self.totals.add(stats.seconds, stats.forwards)
        if stats.recorded:
            self._record(stats.recorded)
        if stats.tokens:
            self.tokens = {kind: self.tokens.get(kind, 0) + stats.tokens.get(kind, 0) for kind in TOKEN_KINDS}
        if stats.first_chunks:
            self.first_chunk_seconds.observe_all(stats.first_chunks)
        if stats.later_chunks:
            self.later_chunk_seconds.observe_all(stats.later_chunks)
        for stage, spent in stats.seconds.items():
            self.stage_seconds[stage].observe(spent)
        for requests, rows, real, cells in stats.forwards:
            self.forward_requests.observe(requests)
            self.forward_rows.observe(rows)
            self.real_cells += real
            self.padding_cells += cells - real


def _outcome(status: int) -> int:
    """Returns the key in OUTCOMES under which a status counts. A stock handler may set any status."""
    if status in OUTCOMES:
        return status
    return 200 if status < 400 else Kind.from_http(status).http
