"""The ways in which an engine runs its requests: through a `Handler`'s hooks, or in one call of a `handle`."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from v2serve.batching.job import Job
from v2serve.envelopes.envelope import KServeV2Envelope
from v2serve.envelopes.messages import ActiveRequest, Response, in_lower_case
from v2serve.envelopes.stats import current_stats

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
        active.job.paused = paused

    @abstractmethod
    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        """Adds the new chunks to `chunks`, and returns the requests that `finish` can take."""

    @abstractmethod
    def finish(self, active: ActiveRequest) -> Any:
        """Returns the request's result."""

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

        context = self._context
        context.request_processor = [RequestProcessor(active.headers) for active in batch]
        # A handler may keep state by these ids, so they are never of a client's choosing.
        ids = [
            str(uuid.uuid4()) if active.is_id_given or not active.request_id else active.request_id for active in batch
        ]
        context.request_ids = context.metrics.request_ids = dict(enumerate(ids))
        for index, active in enumerate(batch):
            active.index, active.headers = index, in_lower_case(active.headers)


def let_the_device_work() -> None:
    started = time.perf_counter()
    time.sleep(_POLL_SECONDS)
    current_stats().add_time("forward", time.perf_counter() - started)
