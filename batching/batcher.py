"""Runs a window of jobs in as few forwards as pay, and keeps one request's failure from the others."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from v2serve.common.settings import Limits
from v2serve.envelopes.isolation import HANDLER_FAULTS, run_isolating
from v2serve.envelopes.signature import LENGTHS_SUFFIX, Signature
from v2serve.envelopes.stats import current_stats

from .batch import Batch, cells
from .graphs import Forward
from .job import Job, Piece
from .plan import bucket_for, cut_even, cut_ragged, row_limit
from .ragged import Ragged
from .scatter import check_rows, fetch, scatter
from .transfer import Transfer


@dataclass(frozen=True)
class Batcher:
    forward: Forward
    signature: Signature
    limits: Limits
    transfer: Transfer
    retry: bool
    has_finish: bool
    """With a `finish` hook every output is fetched, as tensors; without, only those asked for, as arrays."""
    width_step: int = 1

    def run(self, jobs: list[Job]) -> None:
        """Leaves each job with all its parts, or with an error."""
        groups: dict[Hashable, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job.key, []).append(job)
        for group in groups.values():
            for pieces in self._plan(group):
                if alive := [piece for piece in pieces if piece.job.error is None]:
                    run_isolating(alive, self._attempt, _fail, retry=self.retry)

    def _plan(self, jobs: list[Job]) -> list[list[Piece]]:
        ragged = [name for name, rows in jobs[0].inputs.items() if isinstance(rows, Ragged)]
        if not (ragged and self.signature.batched and jobs[0].rows):
            forwards = cut_even([job.rows for job in jobs], row_limit(self.limits))
            return [[Piece(jobs[index], rows) for index, rows in forward] for forward in forwards]
        places = [(job, row) for job in jobs for row in range(job.rows)]
        lengths = [max(len(job.inputs[name][row]) for name in ragged) for job, row in places]
        lengths = [-(-length // self.width_step) * self.width_step for length in lengths]
        planned = []
        for indices in cut_ragged(lengths, self.limits, self.limits.forward_cost or self.transfer.forward_cost):
            rows_by_job: dict[Job, list[int]] = {}
            for job, row in map(places.__getitem__, sorted(indices)):
                rows_by_job.setdefault(job, []).append(row)
            planned.append([Piece(job, rows) for job, rows in rows_by_job.items()])
        return planned

    def _attempt(self, pieces: list[Piece]) -> None:
        """Runs all the pieces, or raises and leaves no part behind."""
        marks = [len(piece.job.parts) for piece in pieces]
        try:
            self._run_halving(pieces)
        except HANDLER_FAULTS:
            for piece, mark in zip(pieces, marks, strict=True):
                del piece.job.parts[mark:]
            self.transfer.recover(out_of_memory=False)
            raise

    def _run_halving(self, pieces: list[Piece]) -> None:
        rows = sum(len(piece.rows) for piece in pieces)
        try:
            return self._run_once(pieces, rows)
        except (MemoryError, RuntimeError) as error:
            if rows < 2 or not self.retry or not _is_out_of_memory(error):
                raise
        # Out here the traceback is gone, and with it the tensors that its frames held.
        self.transfer.recover(out_of_memory=True)
        for half in _halves(pieces, rows // 2):
            self._run_halving(half)
        return None

    def _run_once(self, pieces: list[Piece], rows: int) -> None:
        stats = current_stats()
        started = time.perf_counter()
        batched = self.signature.batched
        size = bucket_for(rows, self.limits.buckets) if batched else rows
        batch = Batch(pieces, size, self.signature.params, self.transfer, batched=batched, width_step=self.width_step)
        filled = time.perf_counter()
        stats.add_time("fill", filled - started)
        stats.forwards.append((len(pieces), rows, *cells(batch)))
        try:
            outputs = self.forward(batch)
            if batched:
                check_rows(outputs, size)
            if not self.has_finish and pieces[0].job.request.outputs and all(p.job.request.outputs for p in pieces):
                wanted = {name for piece in pieces for name in piece.job.request.outputs}
                outputs = {n: v for n, v in outputs.items() if n in wanted or f"{n}{LENGTHS_SUFFIX}" in wanted}
            on_host = fetch(outputs, self.transfer, as_tensors=self.has_finish)
        finally:
            stats.add_time("forward", time.perf_counter() - filled)
        if batched:
            scatter(on_host, pieces)
        else:
            pieces[0].job.parts.append((range(1), on_host))


def _fail(piece: Piece, error: BaseException) -> None:
    piece.job.error = error


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _halves(pieces: list[Piece], first_rows: int) -> tuple[list[Piece], list[Piece]]:
    first, second = [], []
    for piece in pieces:
        if taken := piece.rows[:first_rows]:
            first.append(Piece(piece.job, taken))
        if left := piece.rows[first_rows:]:
            second.append(Piece(piece.job, left))
        first_rows -= len(taken)
    return first, second
