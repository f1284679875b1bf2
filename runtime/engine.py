"""The engine that every driver runs: a server's worker, `v2serve.load`, `Harness` and TorchServe's `handle`."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from time import monotonic, perf_counter
from typing import NamedTuple

import torch

from v2serve.common.logs import Current
from v2serve.envelopes.limits import RequestLimits, active_limits
from v2serve.envelopes.messages import ActiveRequest, Response
from v2serve.envelopes.stats import BatchStats, active_stats, current_stats

from .executors import Executor

# A step returns after about this long, so that its driver can cancel requests between their hooks.
SLICE_SECONDS = 0.002


class Progress(NamedTuple):
    """What one step brought. A request's chunks come before its end."""

    chunks: list[tuple[ActiveRequest, Response | None]]
    """None stands for a chunk that is kept, to be joined into the request's result."""
    finished: list[ActiveRequest]
    """Each has its `result`: a response, or the error that failed or cancelled it."""


class Engine:
    """Takes each request through prepare, forward and finish. Every request that is added finishes exactly once.

    The engine decides when each stage runs, and its `Executor` where. For a `Handler`, `Stages` calls `prepare` and
    `finish`, and checks like requests once. Between them `StepLoop` gathers rows into batches, and calls `forward`.

    One thread at a time may use an engine, inside `running()`.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.requests: dict[int, ActiveRequest] = {}
        """Those that have been added and have not finished, by id."""
        self._to_prepare: deque[ActiveRequest] = deque()
        self._to_finish: deque[ActiveRequest] = deque()
        self._is_forward_due = False
        self._forward_ended_at = 0.0

    @contextmanager
    def running(self, stats: BatchStats, limits: RequestLimits) -> Iterator[None]:
        """The steps inside count their work in `stats`."""
        stats_token, limits_token = active_stats.set(stats), active_limits.set(limits)
        try:
            with torch.inference_mode() if self.executor.uses_inference_mode else nullcontext():
                yield
        finally:
            active_stats.reset(stats_token)
            active_limits.reset(limits_token)

    @property
    def is_mid_batch(self) -> bool:
        """Whether the last step stopped short of a forward that is due, or of finishing the requests of one."""
        return bool(self._to_prepare or self._to_finish or self._is_forward_due)

    @property
    def has_work(self) -> bool:
        """False while the engine is empty, or only waits: for the device, another process or a paused stream."""
        return self.is_mid_batch or self.executor.has_work

    def add(self, active: ActiveRequest) -> None:
        self.requests[active.id] = active
        self._to_prepare.append(active)

    def cancel(self, request_id: int, reason: BaseException) -> None:
        """No further hook runs for the request, and a later step returns it with `reason` as its result."""
        active = self.requests.get(request_id)
        if active is None or active.cancel_reason is not None:
            return
        active.cancel_reason = reason
        if active in self._to_prepare:
            self._to_prepare.remove(active)
            self._to_finish.append(active)
        elif active not in self._to_finish and self.executor.cancel(active):
            self._to_finish.append(active)

    def pause(self, request_id: int, paused: bool) -> None:
        """Holds back a stream whose caller is behind with reading, as long as that holds up no other request."""
        active = self.requests.get(request_id)
        if active:
            self.executor.pause(active, paused)

    def step(self) -> Progress:
        """Prepares new requests, runs at most one forward, and finishes the requests that it completed."""
        progress = Progress([], [])
        slice_end = perf_counter() + SLICE_SECONDS
        if not self._to_finish:  # replies that are nearly ready go first
            # A local forward waits until all that has arrived is prepared, so that the requests share it.
            # A remote one does not, so that the other process stays busy.
            if self._to_prepare and not (self._is_forward_due and self.executor.is_remote):
                self._prepare(slice_end)
                if self._to_prepare or perf_counter() > slice_end:  # callers may have left, so the driver gets a turn
                    self._is_forward_due = True
                    return progress
            self._forward(progress)
            if self._forward_ended_at > slice_end:  # callers may have left meanwhile, so the next step finishes
                return progress
        if self._to_finish:
            self._finish(progress, slice_end)
        return progress

    def run(self, requests: Sequence[ActiveRequest]) -> None:
        """Steps until these requests have finished, for a driver that has no others."""
        for active in requests:
            self.add(active)
        while self.requests or self.executor.is_on_device:
            self.step()
            if not self.has_work:
                self.executor.wait_for_device()

    def _prepare(self, slice_end: float) -> None:
        waiting, prepare = self._to_prepare, self.executor.add
        now = started = perf_counter()
        while waiting and now <= slice_end:
            Current.request = active = waiting.popleft()
            prepare(active)
            before, now = now, perf_counter()
            if active.spans:
                active.spans.append(("prepare", before, now))
        Current.request = None
        current_stats().add_time("prepare", now - started)

    def _forward(self, progress: Progress) -> None:
        self._to_finish += self.executor.step(progress.chunks)
        self._is_forward_due, self._forward_ended_at = False, perf_counter()
        if progress.chunks:
            _time_chunks(progress)

    def _finish(self, progress: Progress, slice_end: float) -> None:
        waiting, finish, finished = self._to_finish, self.executor.finish, progress.finished
        now = started = perf_counter()
        while waiting and now <= slice_end:
            Current.request = active = waiting.popleft()
            del self.requests[active.id]
            finished.append(active)
            active.result = finish(active) if active.cancel_reason is None else active.cancel_reason
            before, now = now, perf_counter()
            if active.spans:
                began_at = active.job.began_at if active.job and active.job.began_at else active.spans[-1][2]
                active.spans += [("forward", began_at, self._forward_ended_at), ("finish", before, now)]
        Current.request = None
        current_stats().add_time("finish", now - started)


def _time_chunks(progress: Progress) -> None:
    stats, now = current_stats(), monotonic()
    for active, _ in progress.chunks:
        if active.last_chunk_at:
            stats.later_chunks.append(now - active.last_chunk_at)
        else:
            stats.first_chunks.append(now - active.arrived_at)
        active.last_chunk_at = now
