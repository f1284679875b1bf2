"""The step loop: launches the next forward before it collects the last, and keeps one job's failure from the others."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import torch

from v2serve.common.settings import BatchLimits
from v2serve.envelopes.isolation import HANDLER_FAULTS, Search, shared_fault
from v2serve.envelopes.signature import Signature
from v2serve.envelopes.stats import current_stats

from .batch import Batch, cells
from .continuous import Continuous, Stepper
from .generators import Generators
from .graphs import Forward, Graphs
from .job import Job, Piece, exactly
from .open_rows import Chunk, OpenRows, Row, Stepped, pieces_of
from .plan import bucket_for
from .ragged import Ragged
from .ready import ReadyRows
from .scatter import PendingOutputs, check_rows, only_wanted, pick, scatter
from .transfer import Transfer


@dataclass(slots=True)
class _Step:
    pieces: list[Piece]
    search: Search | None = None
    """Set once these rows have been in a forward that failed."""
    graphed: bool = False
    landing: PendingOutputs = None  # type: ignore[assignment]


class StepLoop:
    """A plain forward is one step, one that yields is many, and with a `stepper` rows join and leave between steps.

    With `has_finish` every output is fetched, as tensors; without, only those asked for, as arrays.
    """

    def __init__(
        self,
        forward: Forward,
        signature: Signature,
        limits: BatchLimits,
        transfer: Transfer,
        retry: bool,
        has_finish: bool,
        stepper: Stepper | None = None,
    ) -> None:
        self.ready = ReadyRows(limits, transfer.forward_cost)
        self.depth = transfer.depth
        self.launched: deque[_Step] = deque()
        self.chunks: list[Chunk] = []
        """Whoever turns the loop takes these, before the jobs that the turn returned."""
        self.shares_forwards = True
        """False gives each request forwards of its own."""
        self._forward = forward
        self._signature = signature
        self._limits = limits
        self._transfer = transfer
        self._retry = retry
        self._has_finish = has_finish
        is_graphed = limits.cuda_graphs and transfer.is_gpu and not stepper
        self._graphs = Graphs(forward, transfer, retry) if is_graphed else None
        self._generators = Generators(limits.interleave)
        self._continuous = Continuous(stepper, limits.max_rows, self._shared_params) if stepper else None
        self.open: OpenRows = self._continuous or self._generators
        self._again: deque[_Step] = deque()
        self._ended: list[Job] = []

    @property
    def has_work(self) -> bool:
        """Whether a turn would do more than look for the end of what is launched."""
        return bool(self.ready.waiting or self._again or self._ended) or (self.open.is_open and self.open.can_step())

    def add(self, job: Job) -> None:
        if job.error is not None:
            self._ended.append(job)
            return
        if not self.shares_forwards:
            job.key = object()
        self.ready.add(job)

    def drop(self, job: Job) -> None:
        """No further forward takes its rows, and no turn returns it."""
        job.closed = True
        self.ready.waiting.pop(job, None)
        if job in self._ended:
            self._ended.remove(job)
        self.open.release()

    def turn(self) -> list[Job]:
        """Returns the jobs that now have all their parts, or an error."""
        launched = self.launched
        if not (launched and launched[0].landing.has_arrived()) and (step := self._next()):
            self._launch(step)
            if self._continuous:  # all that can join does so before the next step
                while step := self._next():
                    self._launch(step)
        if self.open.is_open and self.has_work:
            self._advance()
        elif launched and (len(launched) == self.depth or launched[0].landing.has_arrived()):
            self._collect(launched.popleft())
        ended, self._ended = self._ended, []
        return ended

    def _shared_params(self, job: Job) -> object:
        if not self.shares_forwards:
            return job
        return [exactly(job.request.params[name]) for name, own in self._signature.params.items() if not own.per_row]

    def _next(self) -> _Step | None:
        if self._continuous:
            self._begin_again(self._continuous.go_on_searching())
        elif self._generators.is_open:
            waiting = len(self.ready.waiting)
            if not (self._again and self._limits.interleave) and not (waiting and self._generators.takes(waiting)):
                return None
        while self._again:
            step = self._again.popleft()
            if pieces := [piece for piece in step.pieces if not piece.job.closed]:
                return _Step(pieces, step.search)
        if self._continuous:
            return self._next_to_join(self._continuous)
        if not self.ready.waiting:
            return None
        graphed = self._graphs is not None and self._graphs.usable
        pieces = self.ready.take(graphed)
        if graphed and self._limits.length_buckets and pieces[0].job.lengths:
            graphed = max(p.job.lengths[row] for p in pieces for row in p.rows) <= self._limits.length_buckets[-1]
        return _Step(pieces, None, graphed)

    def _next_to_join(self, running: Continuous) -> _Step | None:
        if piece := running.next_to_return():
            return _Step([piece])
        room = running.room_for(next(iter(self.ready.waiting))) if self.ready.waiting else 0
        return _Step(self.ready.take(False, room)) if room > 0 else None

    def _launch(self, step: _Step) -> None:
        try:
            self._start(step)
        except HANDLER_FAULTS as error:
            out_of_memory = self._failed(step, error)
        else:
            return self.launched.append(step) if step.landing else None
        # Out here the traceback is gone, and with it the tensors that its frames held.
        return self._transfer.recover(out_of_memory)

    def _start(self, step: _Step) -> None:
        pieces, signature, stats = step.pieces, self._signature, current_stats()
        started = time.perf_counter()
        rows = 0
        for piece in pieces:
            rows += len(piece.rows)
            piece.job.began_at = piece.job.began_at or started
        size = bucket_for(rows, self._limits.buckets) if signature.batched and not self._continuous else rows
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
        try:
            if self._continuous:
                self._continuous.join(batch, pieces) if rows else self._count_done(pieces[0].job, 0)
                return self._settle()
            stats.forwards.append((len(pieces), rows, *cells(batch)))
            outputs = self._graphs.run(batch) if self._graphs and step.graphed else self._forward(batch)
            if type(outputs) is GeneratorType:
                stats.forwards.pop()  # each of its steps is counted
                self._generators.open(outputs, batch, pieces) if rows else self._count_done(pieces[0].job, 0)
                return self._settle()
            if signature.batched:
                check_rows(outputs, size)
            if not self._has_finish and pieces[0].job.request.outputs and all(p.job.request.outputs for p in pieces):
                outputs = only_wanted(outputs, {name for piece in pieces for name in piece.job.request.outputs})
            step.landing = PendingOutputs(outputs, self._transfer)
        finally:
            stats.add_time("forward", time.perf_counter() - filled)

    def _settle(self) -> None:
        """Rows that stay are stepped one step at a time, so nothing else may be under way in the buffers."""
        while self.launched:
            self._collect(self.launched.popleft())
        PendingOutputs({}, self._transfer).on_host(False)

    def _advance(self) -> None:
        started = time.perf_counter()
        while self.launched:  # a forward may yield for some batches, and return for others
            self._collect(self.launched.popleft())
        try:
            self._hand_out(self.open.step())
        except HANDLER_FAULTS as error:
            out_of_memory = self._step_failed(error)
        else:
            return None
        finally:
            current_stats().add_time("forward", time.perf_counter() - started)
        return self._transfer.recover(out_of_memory)

    def _hand_out(self, stepped: Stepped) -> None:
        places: dict[Job, list[tuple[int, int]]] = {}
        for place, row in enumerate(stepped.rows):
            if row:
                places.setdefault(row.job, []).append((row.index, place))
        batched, outputs = self._signature.batched, stepped.outputs
        if places:
            if batched or self._continuous:
                check_rows(outputs, len(stepped.rows))
            outputs = PendingOutputs(outputs, self._transfer, ends_launch=False).on_host(self._has_finish)
            live = sum(map(len, places.values()))
            current_stats().forwards.append((len(places), live, live, len(stepped.rows)))
        elif stepped.blank and not self._has_finish:
            outputs = PendingOutputs(outputs, self._transfer, ends_launch=False).on_host(False)
        for row in filter(None, stepped.rows):
            row.chunks += 1
        for job, own in places.items():
            own.sort()
            self._add_chunk(job, [index for index, _ in own], outputs, [place for _, place in own])
        for place, row in () if self._has_finish else stepped.blank:
            with suppress(*HANDLER_FAULTS):  # what is yielded for a row that has ended need not make sense
                self._add_chunk(row.job, [], outputs, [place])
        for row, error in stepped.failed:
            self._fail(row.job, error, "step")
        for row in stepped.ended:
            self._count_done(row.job, 1)
        if stepped.ended:
            self.open.release(stepped.ended)

    def _add_chunk(self, job: Job, rows: list[int], outputs: Mapping[str, Any], places: list[int]) -> None:
        if job.request.outputs and not self._has_finish:
            outputs = only_wanted(outputs, job.request.outputs)
        if self._signature.batched:
            outputs = {name: own for name, own in pick(outputs, places).items() if not _is_absent(own)}
        elif self._continuous:
            outputs = {name: value[places[0]] for name, value in outputs.items()}
        self.chunks.append(Chunk(job, rows, dict(outputs)))

    def _step_failed(self, error: BaseException) -> bool:
        was_shared = not self._continuous and self._generators.last_was_shared
        rows = self.open.abandon()
        pieces = pieces_of(rows)
        self._begin_again(rows)
        if not self._continuous:
            return self._failed(_Step(pieces), error, was_shared)
        if self._retry and len(pieces) > 1:
            self._continuous.search_among(rows)
        else:
            self._continuous.found_culprit()
            for piece in pieces:
                self._fail(piece.job, error if len(pieces) == 1 else shared_fault(error), "step")
        return _is_out_of_memory(error)

    def _begin_again(self, rows: list[Row]) -> None:
        self.chunks += [Chunk(own.job, list(own.rows), None) for own in pieces_of(row for row in rows if row.chunks)]

    def _count_done(self, job: Job, rows: int) -> None:
        job.rows_done += rows
        if job.rows_done == job.rows and not job.closed:
            job.closed = True
            self._ended.append(job)

    def _fail(self, job: Job, error: BaseException, hook: str) -> None:
        if not job.closed:
            self.drop(job)
            job.fail(error, hook)
            self._ended.append(job)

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
            scatter(outputs, step.pieces, self._has_finish, self._signature)
        else:
            step.pieces[0].job.parts.append((range(1), outputs))
        for piece in step.pieces:
            self._count_done(piece.job, len(piece.rows))

    def _failed(self, step: _Step, error: BaseException, was_shared: bool = False) -> bool:
        """Runs the rows again in smaller company, with no graph. Returns whether memory had run out."""
        pieces, search = step.pieces, step.search or Search()
        rows = sum(len(piece.rows) for piece in pieces)
        out_of_memory = _is_out_of_memory(error)
        if self._retry and out_of_memory and rows > 1:
            groups = _halves(pieces, rows // 2)
        elif self._retry and len(pieces) > 1:
            groups = search.split(pieces)
        elif step.graphed or (was_shared and self._retry):  # it may be the padding, or a row that has ended
            groups = [pieces]
        else:
            groups = []
            for piece in pieces:
                shown = shared_fault(error) if was_shared or len(pieces) > 1 else error
                self._fail(piece.job, shown, "join" if self._continuous else "forward")
        self._again.extendleft(_Step(group, search) for group in reversed(groups))
        return out_of_memory


def _is_absent(rows: Any) -> bool:
    """An optional output that only other requests in the step have."""
    return isinstance(rows, list | Ragged) and all(row is None for row in rows)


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
