"""The step loop: launches the next forward before it collects the last, and keeps one job's failure from the others."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from v2serve.common.settings import BatchLimits
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.signature import Signature
from v2serve.envelopes.stats import current_stats

from .batch import Batch, cells
from .continuous import Continuous, Stepper
from .generators import Generators
from .graphs import Forward, Graphs
from .job import Job, exactly
from .open_rows import Chunk, OpenRows, Row, StepResult, pieces_of
from .plan import bucket_for
from .ragged import Ragged
from .ready import ReadyRows
from .retries import Launch, Retries, is_out_of_memory
from .scatter import PendingOutputs, check_rows, only_wanted, pick, scatter
from .transfer import Transfer

# A stream is silent while it is run again, so one that has run for longer than this is not.
MAX_REPLAY_SECONDS = 300
_JOB, _ROWS = attrgetter("job"), attrgetter("rows")


class StepLoop:
    """A plain forward is one step, one that yields is many, and with a `stepper` rows join and leave between steps.

    With `has_finish` every output is fetched, as tensors. Without, only those asked for are, as arrays.
    """

    def __init__(
        self,
        forward: Forward,
        stepper: Stepper | None,
        signature: Signature,
        limits: BatchLimits,
        transfer: Transfer,
        has_finish: bool,
    ) -> None:
        self.ready = ReadyRows(limits, transfer.forward_cost)
        self.depth = transfer.depth
        self.launched: deque[tuple[Launch, PendingOutputs]] = deque()
        self.chunks: list[Chunk] = []
        """Whoever turns the loop takes these, before the jobs that the turn returned."""
        self.shares_forwards = True
        """False gives each request forwards of its own."""
        self.begun_count: list[int] | memoryview = [0]
        """Holds how many jobs have begun and not ended. A worker puts memory here that the front can read."""
        self._begun: set[Job] = set()
        self._signature = signature
        self._length_buckets = limits.length_buckets
        self._row_buckets = limits.buckets if signature.batched and not stepper else ()
        self._outputs_have_rows = signature.batched or stepper is not None
        self._transfer = transfer
        self._has_finish = has_finish
        self._retries = Retries(limits.retry)
        self._ended: list[Job] = []
        self.open: OpenRows
        if stepper:
            self.open = Continuous(stepper, limits, self._retries, self._group_of)
        else:
            graphs = Graphs(forward, transfer, limits.retry) if limits.cuda_graphs and transfer.is_gpu else None
            self.open = Generators(forward, graphs, limits, self._retries)

    @property
    def has_work(self) -> bool:
        """Whether a turn would do more than look for the end of what is launched."""
        if self.ready.waiting or self._retries.pending or self._ended:
            return True
        return self.open.is_open and self.open.can_step()

    def add(self, job: Job) -> None:
        if job.error is not None:
            self._ended.append(job)
            return
        if not self.shares_forwards:
            job.key = object()
        self.ready.add(job)

    def drop(self, job: Job) -> None:
        """No further forward takes the job's rows, and no turn returns it."""
        job.closed = True
        self.ready.waiting.pop(job, None)
        self._begun.discard(job)
        if job in self._ended:
            self._ended.remove(job)
        self.open.release()

    def turn(self) -> list[Job]:
        """Returns the jobs that now have all their parts, or an error."""
        launched, open_rows = self.launched, self.open
        self.begun_count[0] = len(self._begun)
        if not (launched and launched[0][1].has_arrived()):
            while launch := open_rows.next_launch(self.ready):
                self._launch(launch)
                if not open_rows.starts_all:
                    break
        if open_rows.is_open and self.has_work:
            self._fail_all(open_rows.overdue(self.ready), "")
            self._step_open_rows()
        elif launched and (len(launched) == self.depth or launched[0][1].has_arrived()):
            self._collect(*launched.popleft())
        ended, self._ended = self._ended, []
        self._begun.difference_update(ended)
        return ended

    def _group_of(self, job: Job) -> object:
        if not self.shares_forwards:
            return job
        return [
            exactly(job.request.params[name]) for name, param in self._signature.params.items() if not param.per_row
        ]

    def _launch(self, launch: Launch) -> None:
        try:
            self._start(launch)
            return
        except HANDLER_FAULTS as error:
            out_of_memory = is_out_of_memory(error)
            self._fail_all(self._retries.split(launch, error), self.open.start_hook)
        # Out here the traceback is gone, and with it the tensors that its frames held.
        self._transfer.recover(out_of_memory)

    def _start(self, launch: Launch) -> None:
        pieces, signature, stats = launch.pieces, self._signature, current_stats()
        started = time.perf_counter()
        rows = sum(map(len, map(_ROWS, pieces)))
        for job in map(_JOB, pieces):
            job.began_at = job.began_at or started
        self._begun.update(map(_JOB, pieces))
        self.begun_count[0] = len(self._begun)
        size = bucket_for(rows, self._row_buckets) if self._row_buckets else rows
        batch = Batch(pieces, rows, size, signature, self._transfer, self._length_buckets, launch.graphed)
        filled = time.perf_counter()
        stats.add_time("fill", filled - started)
        outputs: Mapping[str, Any] | None = {}
        try:
            outputs = self.open.start(batch, launch)
            if outputs is None:
                self._after_opening(launch, rows)
                return
            if signature.batched:
                check_rows(outputs, size)
            if not self._has_finish and pieces[0].job.request.outputs and all(p.job.request.outputs for p in pieces):
                outputs = only_wanted(outputs, {name for piece in pieces for name in piece.job.request.outputs})
            self.launched.append((launch, PendingOutputs(outputs, self._transfer)))
        finally:
            stats.add_time("forward", time.perf_counter() - filled)
            if outputs is not None and self.open.start_hook == "forward":  # rows that stay are counted at each step
                stats.forwards.append((len(pieces), rows, *cells(batch)))

    def _after_opening(self, launch: Launch, rows: int) -> None:
        if not rows:
            self._count_done(launch.pieces[0].job, 0)
        # Open rows are collected at each step, so nothing else may be under way in the buffers.
        self._collect_all()
        PendingOutputs({}, self._transfer).on_host(False)

    def _collect_all(self) -> None:
        while self.launched:
            self._collect(*self.launched.popleft())

    def _collect(self, launch: Launch, pending: PendingOutputs) -> None:
        started = time.perf_counter()
        try:
            outputs = pending.on_host(self._has_finish)
        except HANDLER_FAULTS as error:
            self._transfer.recover(out_of_memory=False)
            self._fail_all(self._retries.split(launch, error), "forward")
            return
        finally:
            current_stats().add_time("forward", time.perf_counter() - started)
        if self._signature.batched:
            self._ended += scatter(outputs, launch.pieces, self._has_finish, self._signature)
        else:
            job = launch.pieces[0].job
            job.parts = [(range(1), outputs)]
            self._count_done(job, 1)

    def _step_open_rows(self) -> None:
        started = time.perf_counter()
        self._collect_all()  # a forward may yield for some batches, and return for others
        try:
            if self.open.is_open:
                self._hand_out(self.open.step())
            return
        except HANDLER_FAULTS as error:
            out_of_memory = is_out_of_memory(error)
            restarted, failed = self.open.recover(error)
            self._fail_all(failed, self.open.step_hook)
            self._begin_again(restarted)
        finally:
            current_stats().add_time("forward", time.perf_counter() - started)
        self._transfer.recover(out_of_memory)

    def _hand_out(self, result: StepResult) -> None:
        """Turns a step's outputs into chunks, and ends the rows that it ended."""
        places: dict[Job, list[tuple[int, int]]] = {}
        for place, row in enumerate(result.rows):
            if row:
                places.setdefault(row.job, []).append((row.index, place))
        blank = [] if self._has_finish else result.blank
        outputs = result.outputs
        if places and self._outputs_have_rows:
            check_rows(outputs, len(result.rows))
        if places or blank:
            outputs = PendingOutputs(outputs, self._transfer, ends_launch=False).on_host(self._has_finish)
        if places:
            live = sum(map(len, places.values()))
            current_stats().forwards.append((len(places), live, live, len(result.rows)))
        for row in filter(None, result.rows):
            row.chunks += 1
        for job, pairs in places.items():
            pairs.sort()
            self._add_chunk(job, [index for index, _ in pairs], outputs, [place for _, place in pairs])
        for place, row in blank:
            with suppress(*HANDLER_FAULTS):  # what is yielded for a row that has ended need not make sense
                self._add_chunk(row.job, [], outputs, [place])
        if result.failed:
            self._fail_all([(row.job, error) for row, error in result.failed], "step")
        if result.restarted:
            self._begin_again(result.restarted)
        if result.ended:
            for row in result.ended:
                self._count_done(row.job, 1)
            self.open.release(result.ended)

    def _add_chunk(self, job: Job, rows: list[int], outputs: Mapping[str, Any], places: list[int]) -> None:
        if job.request.outputs and not self._has_finish:
            outputs = only_wanted(outputs, job.request.outputs)
        if self._signature.batched:
            outputs = {name: value for name, value in pick(outputs, places).items() if not _is_absent(value)}
        elif self._outputs_have_rows:
            outputs = {name: value[places[0]] for name, value in outputs.items()}
        self.chunks.append(Chunk(job, rows, dict(outputs)))

    def _begin_again(self, rows: list[Row]) -> None:
        now = time.perf_counter()
        for piece in pieces_of(row for row in rows if row.chunks and not row.job.closed):
            piece.job.waiting_since = 0
            if now - piece.job.began_at > MAX_REPLAY_SECONDS:
                problem = (
                    f"a step that this stream shared has failed, and after {MAX_REPLAY_SECONDS} s it is not run again"
                )
                self._fail_all([(piece.job, V2Error(Kind.UNAVAILABLE, f"{problem}: send it anew"))], "")
            else:
                self.chunks.append(Chunk(piece.job, list(piece.rows), None))

    def _count_done(self, job: Job, rows: int) -> None:
        if job.count_done(rows):
            self._ended.append(job)

    def _fail_all(self, failures: Iterable[tuple[Job, BaseException]], hook: str) -> None:
        for job, error in failures:
            if not job.closed:
                self.drop(job)
                job.fail(error, hook)
                self._ended.append(job)


def _is_absent(rows: Any) -> bool:
    """Whether this is an optional output that only other requests in the step have."""
    return isinstance(rows, list | Ragged) and all(row is None for row in rows)
