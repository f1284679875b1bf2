"""Runs a pipeline: each request is a task on an asyncio loop, which the engine steps."""

import asyncio
import inspect
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any

from v2serve.batching.job import Job
from v2serve.batching.scatter import pad_ragged
from v2serve.common.logs import Current
from v2serve.envelopes.codecs.v2.calls import LAST_PARAMETER, STREAM_CODEC_NAME
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.messages import (
    ROWS_PARAMETER,
    STREAM_END,
    ActiveRequest,
    CheckedResponse,
    Request,
    Response,
    Tensor,
)
from v2serve.envelopes.outputs import DEFAULT_OUTPUT, as_response
from v2serve.envelopes.signature import Signature
from v2serve.envelopes.stats import current_stats

from .chunks import Kept
from .engine import SLICE_SECONDS
from .event_loop import SteppedLoop
from .executors import Chunks, Executor
from .runs import Models, Run, active_run, names_for

# In this process, new requests are looked for this often while the open ones wait.
_POLL_SECONDS = 0.002
_TRIAL_REPORT_SECONDS = 0.25


class PipelineExecutor(Executor):
    models: Models
    """The driver sets it before the first request."""

    def __init__(
        self, run: Callable[[Request], Any], signature: Signature, uses: Sequence[str], capacity: int, max_calls: int
    ) -> None:
        self._run_hook = run
        self._yields = inspect.isasyncgenfunction(run)
        self._signature = signature
        self._sole_output = next(iter(signature.outputs)) if len(signature.outputs) == 1 else DEFAULT_OUTPUT
        self._names = names_for(uses)
        self._capacity = capacity
        self._max_calls = max_calls
        self._runs: dict[ActiveRequest, Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: list[ActiveRequest] = []
        self._chunks: Chunks = []

    @cached_property
    def stepped(self) -> SteppedLoop:
        """It is made at its first use, as workers may be forked after the load, and must not share its descriptors."""
        stepped = SteppedLoop()
        weakref.finalize(self, stepped.loop.close).atexit = False  # another thread may still run it at the exit
        return stepped

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def has_work(self) -> bool:
        return bool(self._ended or self._chunks)

    @property
    def is_on_device(self) -> bool:
        """To a driver, runs that wait are like a forward that has been launched."""
        return bool(self._runs)

    def add(self, active: ActiveRequest) -> None:
        self._runs[active] = run = Run(active, self.models, self._names, self._max_calls)
        task = self.stepped.loop.create_task(self._answer(run))
        self._tasks.add(task)
        if active.on_trial:
            self.stepped.loop.call_later(_TRIAL_REPORT_SECONDS, self._report_trial, active)

    def cancel(self, active: ActiveRequest) -> bool:
        """The request keeps its place until its `run` has left its `finally` blocks."""
        run = self._runs.get(active)
        if run:
            run.close()
            if run.task:
                run.task.cancel()
            self.run_loop()
        return False

    def pause(self, active: ActiveRequest, paused: bool) -> None:
        run = self._runs.get(active)
        if run and paused:
            run.resumed = run.resumed or asyncio.Event()
        elif run and run.resumed:
            run.resumed.set()
            run.resumed = None

    def step(self, chunks: Chunks) -> list[ActiveRequest]:
        if not self.has_work:
            self.run_loop()
        chunks += self._chunks
        ended, self._ended, self._chunks = self._ended, [], []
        return ended

    def finish(self, active: ActiveRequest) -> Any:
        return active.result

    def wait_for_device(self) -> None:
        if self._runs:
            self.run_loop(_POLL_SECONDS)

    def run_loop(self, wait_seconds: float = 0.0) -> None:
        """Returns early when a run has ended or made a chunk, or after `stepped.wake`."""
        Current.request = _RUNNING
        try:
            current_stats().add_time("forward", self.stepped.run(SLICE_SECONDS, wait_seconds))
        finally:
            Current.request = None

    def _report_trial(self, active: ActiveRequest) -> None:
        """A run may wait for ever, and its trial keeps others out. So it passes for a stream, whose trial is cut."""
        if active in self._runs:
            self._chunks.append((active, None))
            self.stepped.wake()
            self.stepped.loop.call_later(_TRIAL_REPORT_SECONDS, self._report_trial, active)

    async def _answer(self, run: Run) -> None:
        active, run.task = run.active, asyncio.current_task()
        active_run.set(run)
        active.job = job = Job(active.request, {}, 1, None)
        try:
            if active.cancel_reason is None:
                request = self._signature.bind(active.request)
                job.rows = _rows_of(request.inputs, self._signature)
                if self._yields:
                    active.result = await self._stream(run, request)
                else:
                    active.result = self._result(run, await self._run_hook(request))
        except (*HANDLER_FAULTS, asyncio.CancelledError, BaseExceptionGroup) as error:
            active.result, job.failed_hook = _cause_of(error), "run"
        finally:
            run.close()
            self._tasks.discard(run.task)
            run.task = None  # its context refers to the run, and that cycle would keep the request until a collection
            del self._runs[active]
            self._ended.append(active)
            self.stepped.wake()

    async def _stream(self, run: Run, request: Request) -> Response:
        active = run.active
        joined = None if active.streams else JoinedChunks(active.job, self._signature)
        chunks: AsyncGenerator[Any, None] = self._run_hook(request)
        async with aclosing(chunks):
            async for value in chunks:
                if active.cancel_reason is not None:  # the run has swallowed its cancellation
                    break
                chunk = self._checked(run, value)
                # The run may write to its arrays again before the chunk is sent.
                chunk.outputs = {name: replace(each, data=each.data.copy()) for name, each in chunk.outputs.items()}
                if joined:
                    joined.add_chunk(chunk)
                elif active.codec != STREAM_CODEC_NAME and chunk.parameters:  # only another pipeline needs this one
                    chunk.parameters = {key: value for key, value in chunk.parameters.items() if key != LAST_PARAMETER}
                self._chunks.append((active, None if joined else chunk))
                self.stepped.wake()
                await (run.resumed.wait() if run.resumed else asyncio.sleep(0))
        return joined.result() if joined else STREAM_END

    def _result(self, run: Run, value: Any) -> Response:
        if value is None:
            raise V2Error(Kind.INTERNAL, "the pipeline's `run` returned nothing: return a dict of outputs")
        if type(value) is dict and not (run.notes or run.active.request.outputs):
            checked = self._signature.check_batch(value)
            if checked and checked.keys() >= self._signature.required_outputs:
                return CheckedResponse(checked)
        return self._checked(run, value)

    def _checked(self, run: Run, value: Any) -> Response:
        response = as_response(value, self._sole_output)
        outputs = self._signature.check_outputs(pad_ragged(response.outputs), run.active.request)
        return Response(outputs, {**run.notes, **(response.parameters or {})})


def _rows_of(tensors: Mapping[str, Tensor], signature: Signature) -> int:
    for tensor in tensors.values():
        return len(tensor.data) if tensor.data.ndim and signature.batched else 1
    return 1


class JoinedChunks(Kept):
    """Joins a run's chunks by row. They may have more rows than the request, as with several samples of a prompt."""

    def __init__(self, job: Job, signature: Signature) -> None:
        super().__init__(job, signature, lambda request, outputs: Response(outputs))
        self._joins_last: set[str] = set()

    def add_chunk(self, chunk: Response) -> None:
        parameters = dict(chunk.parameters or {})
        self._joins_last.update(parameters.pop(LAST_PARAMETER, ()))
        named = parameters.pop(ROWS_PARAMETER, None)
        rows = list(map(int, named.split(",")) if named else range(_rows_of(chunk.outputs, self._signature)))
        if rows:
            self._rows = max(max(rows) + 1, self._rows if self.count else 0)
            self.add(rows, dict(chunk.outputs))
        self._parameters |= parameters

    def _join(self, name: str, form: Tensor, only_last: bool) -> Any:
        is_declared = name in self._signature.outputs
        return super()._join(name, form, only_last if is_declared else name in self._joins_last)


class _Running:
    """Names the request in a line that a run logs. Many are open, so it is found by the task's context."""

    @property
    def log_id(self) -> str:
        run = active_run.get()
        return run.active.log_id if run else ""


_RUNNING = _Running()


def _cause_of(error: BaseException) -> BaseException:
    """A `TaskGroup` wraps its failures, of which the first has cancelled the rest."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, asyncio.CancelledError):  # it is shown only if the caller has not left
        return V2Error(Kind.INTERNAL, "the pipeline's `run` awaited something that had been cancelled")
    return error
