"""A feeder's executor: it prepares and finishes, and the worker's runner computes the forwards."""

import time
from collections import deque

from v2serve.batching.job import Job
from v2serve.batching.open_rows import Chunk
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.messages import ActiveRequest, Response
from v2serve.runtime.engine import SLICE_SECONDS
from v2serve.runtime.executors import Chunks, Executor
from v2serve.runtime.stages import Stages
from v2serve.server.ipc.channel import Channel, readable
from v2serve.server.ipc.messages import BEAT_SECONDS, Cancel, Message, Pause, RowsMessage, SetAside

from .link import Link


class RemoteExecutor(Executor):
    is_remote = True

    def __init__(self, stages: Stages, runner: Link, capacity: int) -> None:
        self._capacity = capacity
        self._set_aside = 0
        self._stages = stages
        self._runner = runner
        self._at_runner: dict[int, ActiveRequest] = {}
        self._dropping: set[int] = set()
        """Requests that the runner has been told to drop. What it still sends for them is discarded."""
        self._ended: list[ActiveRequest] = []
        self._unread: deque[Message] = deque()

    @property
    def capacity(self) -> int:
        return self._capacity + self._set_aside

    @property
    def has_work(self) -> bool:
        return bool(self._ended or self._unread)

    def add(self, active: ActiveRequest) -> None:
        active.job = job = self._stages.prepare(active.request)
        if job.error is None:
            request, rows = job.request, (job.inputs, job.rows, job.key, job.lengths, job.packed, active.session)
            try:
                self._runner.put_rows(active.id, (request.outputs, request.params, rows), request)
            except HANDLER_FAULTS as error:
                job.fail(cannot_cross("prepare", error), "prepare")
            else:
                self._at_runner[active.id], job.inputs = active, {}
                return
        self._ended.append(active)

    def pause(self, active: ActiveRequest, paused: bool) -> None:
        self._runner.put(Pause(active.id, paused))

    def cancel(self, active: ActiveRequest) -> bool:
        """The request stays until the runner has dropped it: if it hangs the runner, it must count as a suspect."""
        if active.id in self._at_runner and active.id not in self._dropping:
            self._dropping.add(active.id)
            self._runner.put(Cancel(active.id))
        return False

    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        """Takes chunks for one slice only: `finish` may make each large, and the front may have paused its stream."""
        runner, unread = self._runner, self._unread
        runner.flush()
        if readable([runner.channel], 0):
            unread += runner.receive()
        slice_end = time.perf_counter() + SLICE_SECONDS
        while unread and not (chunks and time.perf_counter() > slice_end):
            message = unread.popleft()
            if type(message) is RowsMessage and message.is_chunk:
                runner.acknowledge_chunk()
            if type(message) is RowsMessage and message.id in self._dropping:
                runner.discard(message)
            elif type(message) is RowsMessage and message.is_chunk:
                self._take_chunk(self._at_runner[message.id], message, chunks)
            elif type(message) is RowsMessage:
                self._take_outputs(self._at_runner[message.id].job, message)
            elif type(message) is SetAside:
                self._set_aside = message.count
            if type(message) is Cancel or (type(message) is RowsMessage and not message.is_chunk):
                self._dropping.discard(message.id)
                self._ended.append(self._at_runner.pop(message.id))
        ended, self._ended = self._ended, []
        return ended

    def finish(self, active: ActiveRequest) -> Response | BaseException:
        return self._stages.finish(active)

    def wait(self, front: Channel) -> None:
        """Returns when the front or the runner has sent something, or it is time to show that this is not hung."""
        self._runner.flush()
        readable([front, self._runner.channel], BEAT_SECONDS if self._at_runner else None)

    def _take_chunk(self, active: ActiveRequest, message: RowsMessage, chunks: Chunks) -> None:
        active.job.began_at = active.job.began_at or time.perf_counter()  # the runner says when only at the end
        try:
            rows, outputs = self._runner.open(message)()
        except HANDLER_FAULTS as error:
            active.job.fail(cannot_cross("forward", error), "forward")
            self.cancel(active)
            return
        if self._stages.take_chunk(active, Chunk(active.job, rows, outputs), chunks):
            self.cancel(active)

    def _take_outputs(self, job: Job, message: RowsMessage) -> None:
        try:
            outputs, changed, failure, job.began_at = self._runner.open(message)()
        except HANDLER_FAULTS as error:
            job.began_at = time.perf_counter()
            job.fail(cannot_cross("forward", error), "forward")
            return
        if outputs is not None:
            job.parts = [(range(job.rows), outputs)]
        if changed:
            job.request.params, job.request.parameters = changed
        if failure and job.error is None:
            status, text, trace = failure
            failed = InvalidRequest(text) if status == 400 else V2Error(Kind.from_http(status), text)
            failed.add_note(trace)
            job.fail(failed, "forward")


def cannot_cross(hook: str, error: BaseException) -> V2Error:
    name = type(error).__name__
    problem = V2Error(Kind.INTERNAL, f"with feeders, all that {hook} returns must be picklable ({name})")
    problem.__cause__ = error
    return problem
