"""The prepared rows that wait for a forward."""

import sys
from dataclasses import replace

from v2serve.common.settings import BatchLimits

from .job import Job, Piece, Rows
from .plan import bucket_for, round_width, row_limit, take_even, take_packed, take_padded

# Planning looks this many full forwards ahead, so that its cost does not grow with what waits.
_FORWARDS_AHEAD = 4


class ReadyRows:
    """Jobs take turns, oldest first. One with rows left goes to the back, so others pass between its parts."""

    def __init__(self, limits: BatchLimits, forward_cost: int) -> None:
        self.max_requests = sys.maxsize
        self.waiting: dict[Job, Rows] = {}
        self.in_parts = False
        """Whether the job that had the last turn needs another."""
        self._limits = limits
        self._row_limit = row_limit(limits)
        self.forward_cost = limits.forward_cost or forward_cost

    def add(self, job: Job) -> None:
        rows = range(job.rows)
        self.waiting[job] = sorted(rows, key=job.lengths.__getitem__) if job.lengths and not job.packed else rows

    def take(self, rounded: bool, room: int | None = None) -> list[Piece]:
        """The next forward, of at most `room` rows. `rounded` says that lengths will be rounded up, for a graph."""
        waiting = self.waiting
        limits = self._limits if room is None else replace(self._limits, max_rows=room, buckets=())
        first = next(iter(waiting))
        jobs = [job for job in waiting if job is first or job.key == first.key]
        if not first.lengths:
            sizes = ((len(waiting[job]), job.rows) for job in jobs)
            pieces = self._from_the_front(jobs, take_even(sizes, room or self._row_limit, self.max_requests))
        elif first.packed:
            lengths = (map(job.lengths.__getitem__, waiting[job]) for job in jobs)
            pieces = self._from_the_front(jobs, take_packed(lengths, limits, self.max_requests))
        else:
            pieces = self._of_like_length(jobs, rounded, limits)
        self.in_parts = first in waiting
        if self.in_parts:
            waiting[first] = waiting.pop(first)
        return pieces

    def _from_the_front(self, jobs: list[Job], taken: list[tuple[int, int]]) -> list[Piece]:
        pieces = []
        for index, count in taken:
            job = jobs[index]
            rows = self.waiting[job]
            if count == len(rows):
                del self.waiting[job]
            else:
                rows, self.waiting[job] = rows[:count], rows[count:]
            pieces.append(Piece(job, rows))
        return pieces

    def _of_like_length(self, jobs: list[Job], rounded: bool, limits: BatchLimits) -> list[Piece]:
        room = _FORWARDS_AHEAD * self._row_limit
        offered: list[list[int]] = []
        for job in jobs:
            lengths = [job.lengths[row] for row in self.waiting[job][: min(room, self._row_limit)]]
            if limits.length_buckets:
                lengths = [bucket_for(length, limits.length_buckets) for length in lengths]
            elif rounded:
                lengths = list(map(round_width, lengths))
            offered.append(lengths)
            if not (room := room - len(lengths)):
                break
        pieces = []
        for index, places in take_padded(offered, limits, self.max_requests, self.forward_cost):
            rows = self.waiting[job := jobs[index]]
            assert isinstance(rows, list)
            pieces.append(Piece(job, sorted(rows[place] for place in places)))
            chosen, end = set(places), places[-1] + 1
            rows[:end] = [row for place, row in enumerate(rows[:end]) if place not in chosen]
            if not rows:
                del self.waiting[job]
        return pieces
