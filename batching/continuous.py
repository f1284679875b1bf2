"""Continuous batching: rows join and leave one running batch between its steps."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Protocol

from v2serve.common.settings import BatchLimits
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS, shared_fault

from .batch import Batch
from .job import Job
from .open_rows import Recovery, Row, StepResult, pieces_of, rows_of, waited_too_long
from .ready import ReadyRows
from .retries import Launch, Retries, is_out_of_memory
from .step_failures import FailureSearch

logger = logging.getLogger("v2serve")

# A job that needs the batch to itself holds back newer ones for this many steps, in case the batch is about to end.
_DRAINING_STEPS = 16
# A batch that had to shrink tries its full size again after this many steps, and after twice as many the next time.
_FIRST_REGROWTH_STEPS = 64


class Stepper(Protocol):
    def join(self, batch: Batch) -> None: ...

    def step(self) -> tuple[Sequence[int], Mapping[str, Any], Sequence[Any]]: ...

    def leave(self, rows: list[int]) -> None: ...


class Continuous:
    """Rows go by ids that are never used again, so that no mistake in a handler can give one row another's chunk."""

    start_hook, step_hook = "join", "step"
    starts_all = True

    def __init__(
        self, stepper: Stepper, limits: BatchLimits, retries: Retries, group_of: Callable[[Job], object]
    ) -> None:
        """Only jobs for which `group_of` gives the same may be in the batch together."""
        self.is_open = False
        self.set_aside = 0
        self._stepper = stepper
        self._limits = limits
        self._retries = retries
        self._group_of = group_of
        self._ids = count()
        self._rows: dict[int, Row] = {}
        self._search = FailureSearch()
        self._max_rows = limits.max_rows
        self._steps = self._regrow_at = self._drain_until = 0
        self._regrowth_steps = _FIRST_REGROWTH_STEPS
        self._freed_at = self._emptied_at = 0.0

    def next_launch(self, ready: ReadyRows) -> Launch | None:
        retry = self._retries.next_launch()
        if retry or self._search.trial:
            return retry
        room = self._max_rows - len(self._rows)
        if self._search.is_waiting:
            piece = self._search.next_to_join(room, is_empty=not self._rows)
            if piece:
                return Launch([piece])
            # The rows that have yet to return keep their places.
            room -= sum(len(piece.rows) for piece in self._search.returning)
            if self._search.suspects or not self._rows:
                return None
        job = self._next_job(ready)
        return Launch(ready.take(room=room, first=job)) if job and room > 0 else None

    def start(self, batch: Batch, launch: Launch) -> None:
        rows = rows_of(launch.pieces)
        if not rows:
            return
        batch.row_ids = [next(self._ids) for _ in range(batch.rows)]
        try:
            self._stepper.join(batch)
        except HANDLER_FAULTS:
            for row in batch.row_ids:  # it may have taken some
                self._leave([row], quietly=True)
            raise
        self._rows.update(zip(batch.row_ids, rows, strict=True))
        self.is_open = True

    def can_step(self) -> bool:
        is_searching = self._search.trial is not None or self._search.is_waiting
        return is_searching or not all(row.job.paused for row in self._rows.values())

    def step(self) -> StepResult:
        self._steps += 1
        if self._steps == self._regrow_at:
            self._max_rows = self._limits.max_rows
        search = self._search
        search.count_step(self._rows.values())
        if search.suspects and not search.trial:  # the last suspect has passed, and makes way for the next
            cleared = self._remove_all()
            search.returning += pieces_of(cleared)
            return StepResult([], {}, [], restarted=cleared)
        if not self._rows:
            return StepResult([], {}, [])
        ids, outputs, done = self._stepper.step()
        if len(ids) != len(done) or len(set(ids)) != len(ids):
            raise V2Error(Kind.INTERNAL, "expected step to return each row once, and one `done` for each of them")
        rows = [self._rows.get(number) for number in ids]
        result = StepResult(rows, outputs, [])
        for place, (row, flag) in enumerate(zip(rows, done, strict=True)):
            if row and isinstance(flag, BaseException):
                result.failed.append((row, flag))
                rows[place] = None
            elif row and flag:
                result.ended.append(row)
        return result

    def recover(self, error: BaseException) -> Recovery:
        rows = self._remove_all()
        jobs = list({row.job: None for row in rows})
        if not self._retries.is_allowed and len(jobs) > 1:
            return Recovery(rows, [(job, shared_fault(error)) for job in jobs])
        failed = self._search.record(rows, error)
        if not failed and (is_out_of_memory(error) or self._search.is_unexplained):
            self._max_rows = max(1, len(rows) // 2)
            self._regrow_at = self._steps + self._regrowth_steps
            self._regrowth_steps *= 2
            self._search.forget_failures()
        return Recovery(rows, failed)

    def release(self, ended: Iterable[Row] = ()) -> None:
        gone = set(ended)
        ids = [number for number, row in self._rows.items() if row.job.closed or row in gone]
        for number in ids:
            del self._rows[number]
        self._leave(ids)
        self._search.forget_closed_jobs()
        if ids:
            self._freed_at = time.monotonic()
        if not self._rows:
            self._emptied_at, self._drain_until, self.set_aside = self._freed_at, 0, 0
            self._search.trial = None
        if not self._rows and not self._search.is_waiting:
            self.is_open, self._max_rows, self._regrowth_steps = False, self._limits.max_rows, _FIRST_REGROWTH_STEPS

    def overdue(self, ready: ReadyRows) -> list[tuple[Job, BaseException]]:
        now, seconds = time.monotonic(), self._limits.max_wait
        failed: list[tuple[Job, BaseException]] = []
        for job in [*ready.waiting, *(piece.job for piece in self._search.returning)]:
            if self._may_join(job):
                since, cause = self._freed_at, f"open streams fill the batch, of {self._max_rows} rows"
            else:
                since, cause = self._emptied_at, "open streams have other parameters, and cannot share a step with it"
            if job.waited(now, since) > seconds:
                failed.append((job, waited_too_long(seconds, cause)))
        return failed

    def _next_job(self, ready: ReadyRows) -> Job | None:
        """The oldest job that may join. It passes older ones that may not, once the batch has had time to end."""
        joinable = [job for job in ready.waiting if self._may_join(job)]
        self.set_aside = len(ready.waiting) - len(joinable)
        if self.set_aside and not self._drain_until:
            self._drain_until = self._steps + _DRAINING_STEPS
        if not joinable or (joinable[0] is not next(iter(ready.waiting)) and self._steps < self._drain_until):
            return None
        return joinable[0]

    def _may_join(self, job: Job) -> bool:
        return not self._rows or self._group_of(job) == self._group_of(next(iter(self._rows.values())).job)

    def _remove_all(self) -> list[Row]:
        rows, self._rows = self._rows, {}
        self._leave(list(rows))
        return list(rows.values())

    def _leave(self, ids: list[int], quietly: bool = False) -> None:
        try:
            if ids:
                self._stepper.leave(ids)
        except HANDLER_FAULTS:
            if not quietly:  # what the handler still says of these rows is dropped
                logger.exception("leave failed")
