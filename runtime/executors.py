"""The ways in which an engine runs its requests: through a `Handler`'s hooks, or in one call of a `handle`."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from v2serve.batching.job import Job
from v2serve.batching.sessions import SessionLoop
from v2serve.envelopes.envelope import KServeV2Envelope
from v2serve.envelopes.messages import ActiveRequest, Response, in_lower_case
from v2serve.envelopes.stats import current_stats
from v2serve.envelopes.stock.continuous import ContinuousEnvelope

from .stages import Stages

Chunks = list[tuple[ActiveRequest, Response | None]]

# The device's event has no descriptor to wait on, so it is polled this often.
_POLL_SECONDS = 1e-4
_MAX_SET_ASIDE = 1024


class Executor(ABC):
    is_remote = False
    """Whether the forwards run in another process. Each request then leaves as soon as it is prepared."""
    uses_inference_mode = True

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many requests the engine should hold at once."""

    @property
    @abstractmethod
    def has_work(self) -> bool:
        """Whether a step would do more than wait."""

    @property
    def is_on_device(self) -> bool:
        """Whether a forward has been launched and not yet collected."""
        return False

    @abstractmethod
    def add(self, active: ActiveRequest) -> None:
        """Runs the handler's `prepare`, if it has one, and queues the request for a forward."""

    @abstractmethod
    def cancel(self, active: ActiveRequest) -> bool:
        """Returns False if the request cannot be dropped at once. A later step then returns it."""

    def pause(self, active: ActiveRequest, paused: bool) -> None:
        if active.job:
            active.job.paused = paused

    @abstractmethod
    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        """Adds the new chunks to `chunks`, and returns the requests that `finish` can take."""

    @abstractmethod
    def finish(self, active: ActiveRequest) -> Any:
        """Returns the request's result."""

    def forget(self, sessions: list[int]) -> None:  # noqa: B027
        """Frees the states of sessions that have closed. A stock handler keeps its own."""

    def wait_for_device(self) -> None:
        if self.is_on_device:
            let_the_device_work()


class LocalExecutor(Executor):
    """Runs a `Handler`'s hooks and its step loop in this process."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._step_loop = stages.steps
        self._owners: dict[Job, ActiveRequest] = {}

    @property
    def capacity(self) -> int:
        loop = self._step_loop
        one_batch_for_each_launch = loop.ready.max_requests * loop.depth
        # Requests that must let others pass take no place: a large one between its parts, and those set aside.
        passed_by = int(loop.ready.in_parts) + min(loop.open.set_aside, _MAX_SET_ASIDE)
        return one_batch_for_each_launch + passed_by

    @property
    def has_work(self) -> bool:
        return self._step_loop.has_work

    @property
    def is_on_device(self) -> bool:
        return bool(self._step_loop.launched)

    def add(self, active: ActiveRequest) -> None:
        active.job = job = self._stages.prepare(active.request)
        if active.session:
            job.session = active.session
        self._owners[job] = active
        self._step_loop.add(job)

    def cancel(self, active: ActiveRequest) -> bool:
        del self._owners[active.job]
        self._step_loop.drop(active.job)
        return True

    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        steps = self._step_loop
        ended = steps.turn()
        if steps.chunks:
            new_chunks, steps.chunks = steps.chunks, []
            for chunk in new_chunks:
                is_over = self._stages.take_chunk(self._owners[chunk.job], chunk, chunks)
                if is_over and not chunk.job.closed:
                    steps.drop(chunk.job)
                    ended.append(chunk.job)
        return list(map(self._owners.pop, ended))

    def finish(self, active: ActiveRequest) -> Response | BaseException:
        return self._stages.finish(active)

    def forget(self, sessions: list[int]) -> None:
        if isinstance(self._step_loop, SessionLoop):
            self._step_loop.forget(sessions)


class StockExecutor(Executor):
    """Gives a whole batch to one call: of a stock TorchServe handler, or of a `Handler`'s own `handle`."""

    uses_inference_mode = False

    def __init__(self, envelope: KServeV2Envelope, context: Any, batch_size: int) -> None:
        self._envelope = envelope
        self._context = context
        self._batch_size = batch_size
        self._waiting: list[ActiveRequest] = []

    @property
    def capacity(self) -> int:
        return self._batch_size

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def add(self, active: ActiveRequest) -> None:
        self._waiting.append(active)

    def cancel(self, active: ActiveRequest) -> bool:
        if active not in self._waiting:  # it is in the call that is running
            return False
        self._waiting.remove(active)
        return True

    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        batch, self._waiting = self._waiting[: self._batch_size], self._waiting[self._batch_size :]
        if batch and self._envelope.info.is_stock:
            self._fill_context(batch)
        self._envelope.run(batch, self._context)
        return batch

    def finish(self, active: ActiveRequest) -> Any:
        return active.result

    def _fill_context(self, batch: list[ActiveRequest]) -> None:
        """Gives the context the batch's headers and ids, as TorchServe does."""
        from ts.context import RequestProcessor  # a `Handler` must work where TorchServe is not installed

        context, known = self._context, list(map(self._introduce, batch))
        context.request_processor = [RequestProcessor(headers) for _, headers in known]
        context.request_ids = context.metrics.request_ids = dict(enumerate(request_id for request_id, _ in known))
        for index, active in enumerate(batch):
            active.index = index

    def _introduce(self, active: ActiveRequest) -> tuple[str, dict[str, str]]:
        """The id and the headers by which the handler knows the request."""
        headers, active.headers, active.was_called = active.headers, in_lower_case(active.headers), True
        # A handler may keep state by these ids, so they are never of a client's choosing.
        return str(uuid.uuid4()) if active.is_id_given or not active.request_id else active.request_id, headers


class ContinuousExecutor(StockExecutor):
    """Calls a stock handler that has `continuousBatching` once for each step, until each request has its result."""

    def __init__(self, envelope: ContinuousEnvelope, context: Any, batch_size: int) -> None:
        super().__init__(envelope, context, batch_size)
        self._open: dict[ActiveRequest, tuple[str, dict[str, str]]] = {}
        self._paused: set[ActiveRequest] = set()
        self._is_calling = False

    @property
    def has_work(self) -> bool:
        """The requests share each call, so a stream can pause only while all do."""
        can_join = bool(self._waiting) and len(self._open) < self._batch_size
        return can_join or not self._paused.issuperset(self._open)

    def cancel(self, active: ActiveRequest) -> bool:
        if active not in self._open or self._is_calling:
            return super().cancel(active)
        self._close(active)
        return True

    def pause(self, active: ActiveRequest, paused: bool) -> None:
        if paused:
            self._paused.add(active)
        else:
            self._paused.discard(active)

    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        if not self.has_work:
            return []
        room = self._batch_size - len(self._open)
        batch, self._waiting = [*self._open, *self._waiting[:room]], self._waiting[room:]
        self._fill_context(batch)
        self._is_calling = True
        self._envelope.run(batch, self._context)
        self._is_calling = False
        ended = [active for active in batch if active.result is not None or active.cancel_reason is not None]
        for active in ended:
            self._close(active)
        return ended

    def _introduce(self, active: ActiveRequest) -> tuple[str, dict[str, str]]:
        if active not in self._open:
            self._open[active] = super()._introduce(active)
        return self._open[active]

    def _close(self, active: ActiveRequest) -> None:
        del self._open[active]
        self._paused.discard(active)


def let_the_device_work() -> None:
    started = time.perf_counter()
    time.sleep(_POLL_SECONDS)
    current_stats().add_time("forward", time.perf_counter() - started)
