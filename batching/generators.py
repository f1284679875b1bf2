"""Runs a handler's `forward`. The forwards that yield stay open, and take turns, a step each."""

import logging
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from v2serve.common.settings import BatchLimits
from v2serve.envelopes.isolation import HANDLER_FAULTS

from .batch import Batch
from .graphs import Forward, Graphs
from .job import Job
from .open_rows import Recovery, Row, StepResult, pieces_of, rows_of, waited_too_long
from .ready import ReadyRows
from .retries import Launch, Retries

logger = logging.getLogger("v2serve")

# New requests that would make a small batch wait this many steps for more to join them.
_GATHERING_STEPS = 8


@dataclass(slots=True, eq=False)
class _OpenForward:
    generator: Generator[Mapping[str, Any], None, None]
    batch: Batch
    rows: dict[int, Row]
    """The rows that have not ended, by their place in the batch."""
    is_shared: bool

    @property
    def is_paused(self) -> bool:
        return all(row.job.paused for row in self.rows.values())


class Generators:
    start_hook = step_hook = "forward"
    starts_all = False
    set_aside = 0

    def __init__(self, forward: Forward, graphs: Graphs | None, limits: BatchLimits, retries: Retries) -> None:
        self.is_open = False
        self._forward = forward
        self._graphs = graphs
        self._limits = limits
        self._retries = retries
        self._open: deque[_OpenForward] = deque()
        self._steps_waited = 0
        self._opened_at = 0.0

    def next_launch(self, ready: ReadyRows) -> Launch | None:
        if self.is_open and not self._may_open_another(len(ready.waiting)):
            return None
        retry = self._retries.next_launch() if self._retries.pending else None
        if retry or not ready.waiting:
            return retry
        if self._graphs is None or not self._graphs.usable:
            return Launch(ready.take())
        pieces, widths = ready.take(rounded=True), self._limits.length_buckets
        if widths and pieces[0].job.lengths:
            return Launch(pieces, max(piece.job.lengths[row] for piece in pieces for row in piece.rows) <= widths[-1])
        return Launch(pieces, graphed=True)

    def start(self, batch: Batch, launch: Launch) -> Mapping[str, Any] | None:
        outputs = self._graphs.run(batch) if self._graphs and launch.graphed else self._forward(batch)
        if type(outputs) is not GeneratorType:
            return outputs  # type: ignore[no-any-return]
        rows = dict(enumerate(rows_of(launch.pieces)))
        if rows:
            batch.done[len(rows) :] = True  # filler
            self._open.appendleft(_OpenForward(outputs, batch, rows, len(launch.pieces) > 1))
            self.is_open, self._steps_waited, self._opened_at = True, 0, time.monotonic()
        return None

    def can_step(self) -> bool:
        return not all(forward.is_paused for forward in self._open)

    def step(self) -> StepResult:
        """The forward that takes the step goes to the back."""
        first_unpaused = next((place for place, forward in enumerate(self._open) if not forward.is_paused), 0)
        self._open.rotate(-1 - first_unpaused)
        forward = self._open[-1]
        outputs = next(forward.generator, None)
        done = forward.batch.done.tolist()
        ended = {place: row for place, row in forward.rows.items() if outputs is None or done[place]}
        rows = [None if place in ended else forward.rows.get(place) for place in range(len(done))]
        blank = [(place, row) for place, row in ended.items() if outputs and not row.chunks]
        return StepResult(rows, outputs or {}, list(ended.values()), blank=blank)

    def recover(self, error: BaseException) -> Recovery:
        forward = self._open[-1]
        self._close(forward)
        rows = list(forward.rows.values())
        # Rows that have ended are still computed, and so can still be the cause.
        return Recovery(rows, self._retries.split(Launch(pieces_of(rows)), error, forward.is_shared))

    def release(self, ended: Iterable[Row] = ()) -> None:
        gone = set(ended)
        for forward in list(self._open):
            for place, row in list(forward.rows.items()):
                if row.job.closed or row in gone:
                    forward.batch.done[place] = True
                    del forward.rows[place]
            if not forward.rows:
                self._close(forward)

    def overdue(self, ready: ReadyRows) -> list[tuple[Job, BaseException]]:
        if self._limits.interleave:
            return []
        now, seconds = time.monotonic(), self._limits.max_wait
        jobs = [*ready.waiting, *(piece.job for launch in self._retries.pending for piece in launch.pieces)]
        cause = "another stream is open, and this handler runs one at a time (batching.interleave is false)"
        return [(job, waited_too_long(seconds, cause)) for job in jobs if job.waited(now, self._opened_at) > seconds]

    def _may_open_another(self, waiting: int) -> bool:
        """A forward for each new request would be the end of batching, so a few wait for more."""
        if not self._limits.interleave:
            return False
        if self._retries.pending or not waiting:
            return bool(self._retries.pending)
        running = {row.job for forward in self._open if not forward.is_paused for row in forward.rows.values()}
        self._steps_waited += 1
        return 2 * waiting >= len(running) or self._steps_waited > _GATHERING_STEPS

    def _close(self, forward: _OpenForward) -> None:
        self._open.remove(forward)
        self.is_open = bool(self._open)
        try:
            forward.generator.close()
        except HANDLER_FAULTS:  # its rows have all that they will get
            logger.exception("forward failed as it was closed")
