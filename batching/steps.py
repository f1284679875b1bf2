"""The step loop: launches the next forward before it collects the last, and keeps one job's failure from the others."""

import time
from collections import deque
from dataclasses import dataclass

import torch

from v2serve.common.settings import Limits
from v2serve.envelopes.isolation import HANDLER_FAULTS, Search, shared_fault
from v2serve.envelopes.signature import Signature
from v2serve.envelopes.stats import current_stats

from .batch import Batch, cells
from .graphs import Forward, Graphs
from .job import Job, Piece
from .plan import bucket_for
from .ready import ReadyRows
from .scatter import Landing, check_rows, only_wanted, scatter
from .transfer import Transfer


@dataclass(slots=True)
class _Step:
    pieces: list[Piece]
    search: Search | None = None
    """Set once these rows have been in a forward that failed."""
    graphed: bool = False
    landing: Landing = None  # type: ignore[assignment]


class StepLoop:
    """With `has_finish` every output is fetched, as tensors; without, only those asked for, as arrays."""

    def __init__(
        self, forward: Forward, signature: Signature, limits: Limits, transfer: Transfer, retry: bool, has_finish: bool
    ) -> None:
        self.ready = ReadyRows(limits, transfer.forward_cost)
        self.depth = transfer.depth
        self.launched: deque[_Step] = deque()
        self._forward = forward
        self._signature = signature
        self._limits = limits
        self._transfer = transfer
        self._retry = retry
        self._has_finish = has_finish
        self._graphs = Graphs(forward, transfer, retry) if limits.cuda_graphs and transfer.is_gpu else None
        self._again: deque[_Step] = deque()
        self._ended: list[Job] = []

    @property
    def has_work(self) -> bool:
        """Whether a turn would do more than look for the end of what is launched."""
        return bool(self.ready.waiting or self._again or self._ended)

    def add(self, job: Job) -> None:
        self.ready.add(job) if job.error is None else self._ended.append(job)

    def drop(self, job: Job) -> None:
        """No further forward takes its rows, and no turn returns it."""
        job.closed = True
        self.ready.waiting.pop(job, None)
        if job in self._ended:
            self._ended.remove(job)

    def turn(self, wait: bool = False) -> list[Job]:
        """Returns the jobs that now have all their parts, or an error. With `wait`, it launches or collects."""
        launched = self.launched
        if not (launched and launched[0].landing.has_arrived()) and (step := self._next()):
            self._launch(step)
            wait = False
        if launched and (wait or len(launched) == self.depth or launched[0].landing.has_arrived()):
            self._collect(launched.popleft())
        ended, self._ended = self._ended, []
        return ended

    def run_to_end(self) -> None:
        while self.has_work or self.launched:
            self.turn(wait=True)

    def _next(self) -> _Step | None:
        while self._again:
            step = self._again.popleft()
            if pieces := [piece for piece in step.pieces if not piece.job.closed]:
                return _Step(pieces, step.search)
        if not self.ready.waiting:
            return None
        graphed = self._graphs is not None and self._graphs.usable
        pieces = self.ready.take(graphed)
        if graphed and self._limits.length_buckets and pieces[0].job.lengths:
            graphed = max(p.job.lengths[row] for p in pieces for row in p.rows) <= self._limits.length_buckets[-1]
        return _Step(pieces, None, graphed)

    def _launch(self, step: _Step) -> None:
        try:
            self._start(step)
        except HANDLER_FAULTS as error:
            out_of_memory = self._failed(step, error)
        else:
            return self.launched.append(step)
        # Out here the traceback is gone, and with it the tensors that its frames held.
        return self._transfer.recover(out_of_memory)

    def _start(self, step: _Step) -> None:
        pieces, signature, stats = step.pieces, self._signature, current_stats()
        started = time.perf_counter()
        rows = sum([len(piece.rows) for piece in pieces])
        size = bucket_for(rows, self._limits.buckets) if signature.batched else rows
        batch = Batch(
            pieces,
            size,
            signature.params,
            self._transfer,
            batched=signature.batched,
            length_buckets=self._limits.length_buckets,
            graphed=step.graphed,
        )
        filled = time.perf_counter()
        stats.add_time("fill", filled - started)
        stats.forwards.append((len(pieces), rows, *cells(batch)))
        try:
            outputs = self._graphs.run(batch) if self._graphs and step.graphed else self._forward(batch)
            if signature.batched:
                check_rows(outputs, size)
            if not self._has_finish and pieces[0].job.request.outputs and all(p.job.request.outputs for p in pieces):
                outputs = only_wanted(outputs, {name for piece in pieces for name in piece.job.request.outputs})
            step.landing = Landing(outputs, self._transfer)
        finally:
            stats.add_time("forward", time.perf_counter() - filled)

    def _collect(self, step: _Step) -> None:
        started = time.perf_counter()
        try:
            outputs = step.landing.on_host(self._has_finish)
        except HANDLER_FAULTS as error:
            self._transfer.recover(out_of_memory=False)
            self._failed(step, error)
            return
        finally:
            current_stats().add_time("forward", time.perf_counter() - started)
        if self._signature.batched:
            scatter(outputs, step.pieces, self._has_finish)
        else:
            step.pieces[0].job.parts.append((range(1), outputs))
        for piece in step.pieces:
            job = piece.job
            job.rows_done += len(piece.rows)
            if job.rows_done == job.rows and not job.closed:
                job.closed = True
                self._ended.append(job)

    def _failed(self, step: _Step, error: BaseException) -> bool:
        """Runs the rows again in smaller company, with no graph. Returns whether memory had run out."""
        pieces, search = step.pieces, step.search or Search()
        rows = sum(len(piece.rows) for piece in pieces)
        out_of_memory = _is_out_of_memory(error)
        if self._retry and out_of_memory and rows > 1:
            groups = _halves(pieces, rows // 2)
        elif self._retry and len(pieces) > 1:
            groups = search.split(pieces)
        elif step.graphed:  # the graph's padding may be what the model could not take
            groups = [pieces]
        else:
            groups = []
            for job in [piece.job for piece in pieces if not piece.job.closed]:
                self.drop(job)
                job.error = error if len(pieces) == 1 else shared_fault(error)
                self._ended.append(job)
        self._again.extendleft(_Step(group, search) for group in reversed(groups))
        return out_of_memory


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def _halves(pieces: list[Piece], first_rows: int) -> list[list[Piece]]:
    first, second = [], []
    for piece in pieces:
        if taken := piece.rows[:first_rows]:
            first.append(Piece(piece.job, taken))
        if left := piece.rows[first_rows:]:
            second.append(Piece(piece.job, left))
        first_rows -= len(taken)
    return [first, second]
