"""A loaded handler as its stages: `prepare` and `finish` for one request, and between them the step loop."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from v2serve.batching.continuous import Stepper
from v2serve.batching.job import Job, make_job
from v2serve.batching.open_rows import Chunk
from v2serve.batching.scatter import assemble, pad_ragged
from v2serve.batching.steps import StepLoop
from v2serve.batching.transfer import Transfer
from v2serve.common.settings import Limits
from v2serve.envelopes import InvalidRequest, Request, Response
from v2serve.envelopes.errors import BadOutput, Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS, in_this_process
from v2serve.envelopes.outputs import DEFAULT_OUTPUT, as_response
from v2serve.envelopes.signature import Signature, empty_output
from v2serve.envelopes.stats import current_stats

from .chunks import Chunks, Kept, Streamed
from .hooks import DeviceHooks
from .precision import Precision
from .truncation import noted_cuts

if TYPE_CHECKING:
    from .handler import Handler

_CHUNKS_OF_A_TRIAL = 8


class Stages:
    """All but `run` expect inference mode."""

    def __init__(
        self,
        handler: "Handler",
        limits: Limits,
        transfer: Transfer,
        precision: Precision,
        has_finish: bool,
        stepper: Stepper | None = None,
    ) -> None:
        self.signature = Signature(handler.inputs, handler.outputs, handler.params, handler.batched)
        self._sole_output = next(iter(handler.outputs)) if len(handler.outputs) == 1 else DEFAULT_OUTPUT
        hooks = DeviceHooks(handler, stepper, None if precision.converted else precision.half, self._sole_output)
        self.steps = StepLoop(
            hooks.forward, self.signature, limits, transfer, handler.retry, has_finish, hooks if stepper else None
        )
        self.limits = limits
        self._handler = handler
        self._one_caller = threading.RLock()
        self._most_chunks = sys.maxsize
        self._splitting = [name for name, param in handler.params.items() if not param.per_row]
        # A user's hooks may read any parameter, declared or not.
        self._names_unused = type(handler).__module__.startswith(f"{__package__}.ready_made.")

    @torch.inference_mode()
    def run(self, requests: Sequence[Request]) -> list[Response | BaseException]:
        """Takes these requests through every stage."""
        stats, started = current_stats(), time.perf_counter()
        jobs = [self.prepare(request) for request in requests]
        stats.add_time("prepare", time.perf_counter() - started)
        with self._one_caller:
            for job in jobs:
                self.steps.add(job)
            pending = set(jobs)
            while pending or self.steps.launched:
                pending.difference_update(self.turn())
        started = time.perf_counter()
        results = [self.finish(job) for job in jobs]
        stats.add_time("finish", time.perf_counter() - started)
        return results

    def turn(self) -> list[Job]:
        """One turn of the loop, with its chunks taken in. Returns the jobs that `finish` can take."""
        ended, chunks = self.steps.turn(wait=True), self.steps.chunks
        self.steps.chunks = []
        for chunk in chunks:
            self.take(chunk)
            if chunk.job.error or chunk.job.chunks.count >= self._most_chunks:
                self.steps.drop(chunk.job)
                ended.append(chunk.job)
        return ended

    @contextmanager
    def cutting_streams_short(self) -> Iterator[None]:
        """For made-up requests: a stream need never end."""
        self._most_chunks = _CHUNKS_OF_A_TRIAL
        try:
            yield
        finally:
            self._most_chunks = sys.maxsize

    def take(self, chunk: Chunk) -> None:
        """Into the job's `chunks`. If that fails, the job has its error, and should be dropped."""
        job = chunk.job
        if job.chunks is None:
            job.chunks = (Streamed if job.streams else Kept)(job, self.signature, self._finished)
        elif job.chunks.has_failed:
            return
        try:
            job.chunks.begin_again(chunk.rows) if chunk.outputs is None else job.chunks.add(chunk.rows, chunk.outputs)
        except HANDLER_FAULTS as error:
            job.error, job.chunks.has_failed = error, True

    def prepare(self, request: Request) -> Job:
        try:
            request = self.signature.bind(request)
            return make_job(
                request, in_this_process(self._handler.prepare, request), self._splitting, self.signature.batched
            )
        except HANDLER_FAULTS as error:
            return Job(request, {}, 0, None, error=error)

    def finish(self, job: Job) -> Response | BaseException:
        signature, error = self.signature, job.error
        if error is None:
            try:
                if job.parts:
                    return self._finished(job.request, assemble(job))
                chunks: Chunks = job.chunks or (Streamed if job.streams else Kept)(job, signature, self._finished)
                return chunks.result()
            except HANDLER_FAULTS as raised:
                error = raised
        no_rows = signature.batched and all(tensor.shape[:1] == (0,) for tensor in job.request.inputs.values())
        if no_rows and signature.outputs and not isinstance(error, InvalidRequest):
            # Few models or tokenizers run on nothing, but the answer is known.
            return Response({name: empty_output(name, spec) for name, spec in signature.outputs.items()})
        return _with_likely_cause(error, job) if isinstance(error, BadOutput) and signature.batched else error

    def _finished(self, request: Request, outputs: dict[str, Any]) -> Response:
        response = as_response(in_this_process(self._handler.finish, request, outputs), self._sole_output)
        parameters = response.parameters
        if cuts := noted_cuts(request):
            parameters = {**(parameters or {}), **cuts}
        if self._names_unused and (unused := self.signature.unused_parameters(request)):
            names = ",".join(unused).encode(errors="backslashreplace").decode()  # JSON lets a lone surrogate in
            parameters = {**(parameters or {}), "ignored_parameters": names}
        return Response(self.signature.check_outputs(pad_ragged(response.outputs), request), parameters)


def _with_likely_cause(error: BadOutput, job: Job) -> BaseException:
    """Rows that are missing or too many in an output were often so from `prepare` on."""
    sent = {tensor.shape[0] for tensor in job.request.inputs.values() if tensor.shape}
    if len(sent) != 1 or job.rows in sent or not job.rows:
        return error
    cause = f"prepare returned {job.rows} rows for a request of {sent.pop()}: the first axis of each value must be rows"
    blamed = V2Error(Kind.INTERNAL, f"{cause}. It showed in {error.message}")
    blamed.__cause__ = error
    return blamed
