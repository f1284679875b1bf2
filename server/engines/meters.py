"""What is counted for one version of a model.

Only the event loop counts, so the counts are plain numbers that a collector reads at each scrape. prometheus-client's
own take a lock for each, which costs more than a small model's share of a request.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import add

from v2serve.envelopes.errors import Kind
from v2serve.server.worker.messages import CANCELLED, Recorded

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_STAGES = ("decode", "prepare", "fill", "forward", "finish", "encode")
OUTCOMES = {200: "ok", CANCELLED: "cancelled"} | {kind.http: kind.name.lower() for kind in Kind}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self._bounds)
        both._counts, both._sum = list(map(add, self._counts, other._counts)), self._sum + other._sum
        return both

    def read(self) -> tuple[list[tuple[str, int]], float]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)), self._sum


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
        self.stage_seconds = {stage: Histogram(_SECONDS) for stage in _STAGES}
        self.first_chunk_seconds = Histogram(_SECONDS)
        self.later_chunk_seconds = Histogram(_SECONDS)
        self.forward_rows = Histogram(_COUNTS)
        self.forward_requests = Histogram(_COUNTS)
        self.real_cells = self.padding_cells = self.restarts = self.feeder_restarts = self.in_flight = 0
        self.queued: Callable[[], int] = lambda: 0

    def count_request(self, status: int, seconds: float, waited: float, version: str) -> None:
        self.outcomes[status if status in OUTCOMES else 200 if status < 400 else Kind.from_http(status).http] += 1
        totals, self.last_wait = self.as_asked[version], waited
        totals[0] += 1
        totals[1] += seconds
        totals[2] += waited
        self.request_seconds.observe(seconds)

    def count_window(
        self,
        seconds: Mapping[str, float],
        forwards: Iterable[Sequence[int]],
        first_chunks: Iterable[float] = (),
        later_chunks: Iterable[float] = (),
        recorded: Sequence[Recorded] = (),
    ) -> None:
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
