"""The prepared rows that wait for a forward."""

import sys
from dataclasses import replace
from itertools import starmap
from operator import attrgetter, countOf

from v2serve.common.settings import BatchLimits

from .job import Job, Piece, Rows
from .plan import bucket_for, round_width, row_limit, take_packed, take_padded

# Planning looks this many full forwards ahead, so that its cost does not grow with what waits.
_FORWARDS_AHEAD = 4
_KEY = attrgetter("key")


class ReadyRows:
    """Jobs take turns, oldest first. One with rows left goes to the back, so others pass between its parts."""

    def __init__(self, limits: BatchLimits, forward_cost: int) -> None:
        self.max_requests = sys.maxsize
        self.waiting: dict[Job, Rows] = {}
        self.in_parts = False
        """Whether the job that had the last turn needs another."""
        self.forward_cost = limits.forward_cost or forward_cost
        self._limits = limits
        self._row_limit = row_limit(limits)

    def add(self, job: Job) -> None:
        if job.lengths and not job.packed:
            self.waiting[job] = sorted(range(job.rows), key=job.lengths.__getitem__)
        else:
            self.waiting[job] = range(job.rows)

    def take(self, rounded: bool = False, room: int | None = None, first: Job | None = None) -> list[Piece]:
        """The next forward, of at most `room` rows. It holds a row of `first`, by default the job whose turn it is.

        `rounded` says that lengths will be rounded up, for a graph.
        """
        waiting = self.waiting
        first = first or next(iter(waiting))
        if not first.lengths:
            pieces = self._take_even(first, room or self._row_limit)
        else:
            limits = self._limits if room is None else replace(self._limits, max_rows=room, buckets=())
            jobs = [job for job in waiting if job.key == first.key]
            pieces = self._take_packed(jobs, limits) if first.packed else self._take_padded(jobs, rounded, limits)
        self.in_parts = first in waiting
        if self.in_parts:
            waiting[first] = waiting.pop(first)
        return pieces

    def _take_even(self, first: Job, limit: int) -> list[Piece]:
        """Takes rows of one shape. Only a job that is over the limit by itself is run in parts."""
        waiting, key, room, places = self.waiting, first.key, limit, self.max_requests
        all_fit = len(waiting) <= places and sum(map(len, waiting.values())) <= limit
        if all_fit and countOf(map(_KEY, waiting), key) == len(waiting):
            pieces = list(starmap(Piece, waiting.items()))
            waiting.clear()
            return pieces
        pieces = []
        for job, rows in list(waiting.items()):
            if job.key != key:
                continue
            if len(rows) <= room:
                del waiting[job]
            elif job.rows > limit:
                rows, waiting[job] = rows[:room], rows[room:]
            else:
                continue
            pieces.append(Piece(job, rows))
            room -= len(rows)
            if not room or len(pieces) == places:
                break
        return pieces

    def _take_packed(self, jobs: list[Job], limits: BatchLimits) -> list[Piece]:
        lengths = (map(job.lengths.__getitem__, self.waiting[job]) for job in jobs)
        pieces = []
        for index, count in take_packed(lengths, limits, self.max_requests):
            job = jobs[index]
            rows = self.waiting[job]
            if count == len(rows):
                del self.waiting[job]
            else:
                rows, self.waiting[job] = rows[:count], rows[count:]
            pieces.append(Piece(job, rows))
        return pieces

    def _take_padded(self, jobs: list[Job], rounded: bool, limits: BatchLimits) -> list[Piece]:
        room = _FORWARDS_AHEAD * self._row_limit
        offered: list[list[int]] = []
        for job in jobs:
            lengths = [job.lengths[row] for row in self.waiting[job][: min(room, self._row_limit)]]
            if limits.length_buckets:
                lengths = [bucket_for(length, limits.length_buckets) for length in lengths]
            elif rounded:
                lengths = list(map(round_width, lengths))
            offered.append(lengths)
            room -= len(lengths)
            if not room:
                break
        pieces = []
        for index, places in take_padded(offered, limits, self.max_requests, self.forward_cost):
            job = jobs[index]
            rows = self.waiting[job]
            assert isinstance(rows, list)
            pieces.append(Piece(job, sorted(rows[place] for place in places)))
            chosen, end = set(places), places[-1] + 1
            rows[:end] = [row for place, row in enumerate(rows[:end]) if place not in chosen]
            if not rows:
                del self.waiting[job]
        return pieces
