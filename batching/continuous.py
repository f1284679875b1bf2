"""Continuous batching: rows join and leave one running batch between its steps."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, Protocol

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS, Search

from .batch import Batch
from .job import Job, Piece
from .open_rows import Row, Stepped, pieces_of, rows_of

logger = logging.getLogger("v2serve")


class Stepper(Protocol):
    def join(self, batch: Batch) -> None: ...

    def step(self) -> tuple[Sequence[int], Mapping[str, Any], Sequence[Any]]: ...

    def leave(self, rows: list[int]) -> None: ...


class Continuous:
    """Rows go by ids that are never used again, so that no mistake in a handler can give one row another's chunk.

    After a failed step all rows leave. They join again in ever smaller groups, each alone until it is past that step.
    """

    def __init__(self, stepper: Stepper, max_rows: int, shared: Callable[[Job], object]) -> None:
        """Only jobs that agree in what `shared` gives may be in it together."""
        self._stepper = stepper
        self._max_rows = self._most_rows = max_rows
        self._shared = shared
        self._ids = count()
        self._rows: dict[int, Row] = {}
        self._returning: deque[Piece] = deque()
        self._search: Search | None = None
        self._suspects: deque[list[Piece]] = deque()
        self._cleared: list[Piece] = []
        self._failed_at: dict[tuple[Job, int], int] = {}
        self._has_culprit = False

    @property
    def is_open(self) -> bool:
        return bool(self._rows or self._returning or self._search)

    def can_step(self) -> bool:
        return bool(self._returning or self._search) or not all(row.job.paused for row in self._rows.values())

    def room_for(self, job: Job) -> int:
        if self._search or self._returning:
            return 0
        if not self._rows:
            self._max_rows = self._most_rows
        elif self._shared(job) != self._shared(next(iter(self._rows.values())).job):
            return 0
        return self._max_rows - len(self._rows)

    def join(self, batch: Batch, pieces: list[Piece]) -> None:
        rows = rows_of(pieces)
        batch.row_ids = [next(self._ids) for _ in range(batch.rows)]
        try:
            self._stepper.join(batch)
        except HANDLER_FAULTS:
            for row in batch.row_ids:  # it may have taken some
                self._leave([row], quietly=True)
            raise
        self._rows.update(zip(batch.row_ids, rows, strict=False))
        self._leave(batch.row_ids[len(rows) :])  # filler

    def step(self) -> Stepped:
        ids, outputs, done = self._stepper.step() if self._rows else ((), {}, ())
        if len(ids) != len(done) or len(set(ids)) != len(ids):
            raise V2Error(Kind.INTERNAL, "expected step to return each row once, and one `done` for each of them")
        stepped = Stepped(rows := [self._rows.get(number) for number in ids], outputs, [])
        for place, (row, flag) in enumerate(zip(rows, done, strict=True)):
            if row and isinstance(flag, BaseException):
                stepped.failed.append((row, flag))
                rows[place] = None
            elif row and flag:
                stepped.ended.append(row)
        return stepped

    def abandon(self) -> list[Row]:
        rows, self._rows = self._rows, {}
        self._leave(list(rows))
        return list(rows.values())

    def release(self, ended: list[Row] | None = None) -> None:
        gone = set(ended or ())
        ids = [number for number, row in self._rows.items() if row.job.closed or row in gone]
        for number in ids:
            del self._rows[number]
        self._leave(ids)

    def search_among(self, rows: list[Row]) -> None:
        """`rows` are of several jobs, and were in a step that failed."""
        for row in rows:
            self._failed_at[row.job, row.index] = max(row.chunks, self._failed_at.get((row.job, row.index), 0))
        if self._search is None:
            self._search, self._has_culprit = Search(), False
        self._suspects.extendleft(reversed(self._search.split(pieces_of(rows))))

    def found_culprit(self) -> None:
        self._has_culprit = True

    def go_on_searching(self) -> list[Row]:
        """Returns the rows that have shown that they are not the cause, and have left to let the next group in."""
        rows = self._rows.values()
        is_trying = self._returning or any(row.chunks <= self._failed_at.get((row.job, row.index), -1) for row in rows)
        if self._search is None or is_trying:
            return []
        if self._suspects:
            self._returning += self._suspects.popleft()
            self._cleared += pieces_of(cleared := self.abandon())
            return cleared
        if not self._has_culprit:  # it was their number, as when memory runs out
            self._max_rows = max(1, len(self._failed_at) // 2)
        self._returning += self._cleared
        self._search, self._cleared, self._failed_at = None, [], {}
        return []

    def next_to_return(self) -> Piece | None:
        while self._returning and self._returning[0].job.closed:
            self._returning.popleft()
        if not self._returning or (self._rows and len(self._rows) + len(self._returning[0].rows) > self._max_rows):
            return None
        return self._returning.popleft()

    def _leave(self, ids: list[int], quietly: bool = False) -> None:
        try:
            if ids:
                self._stepper.leave(ids)
        except HANDLER_FAULTS:
            if not quietly:  # what it still says of them is dropped
                logger.exception("leave failed")
