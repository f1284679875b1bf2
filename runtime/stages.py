"""A loaded `Handler` as its stages: `prepare` and `finish` for one request, and between them the step loop."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from v2serve.batching.job import Job, make_job
from v2serve.batching.open_rows import Chunk
from v2serve.batching.scatter import assemble, pad_ragged
from v2serve.batching.sessions import SessionLoop
from v2serve.batching.steps import StepLoop
from v2serve.common.settings import BatchLimits
from v2serve.envelopes.errors import BadOutput, InvalidRequest, Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS, in_this_process
from v2serve.envelopes.messages import ActiveRequest, CheckedResponse, Parameters, Request, Response
from v2serve.envelopes.outputs import DEFAULT_OUTPUT, as_response
from v2serve.envelopes.signature import Signature, empty_output

from .chunks import Chunks, Kept, Streamed
from .hooks import DeviceHooks, Hooks
from .settings import RuntimeSettings
from .truncation import noted_cuts

_MAX_SAMPLE_CHUNKS = 8
_MAX_BINDINGS = 256


@dataclass(slots=True)
class _Binding:
    """What was found for the first request of a layout, and holds for every later one."""

    params: Parameters
    notes: Parameters | None
    """For the reply's parameters."""
    is_as_declared: bool
    """Whether the inputs need no conversion, and their values no check."""
    rows: int
    key: Hashable | None
    """The job's key, if no `prepare` comes between the inputs and the rows."""


class Stages:
    """Its methods expect inference mode."""

    def __init__(
        self,
        handler: Hooks,
        signature: Signature,
        limits: BatchLimits,
        settings: RuntimeSettings,
        *,
        has_prepare: bool,
        has_finish: bool,
        reports_ignored: bool,
        has_sessions: bool = False,
    ) -> None:
        self.signature = signature
        self.limits = limits
        self.has_sessions = has_sessions
        self.precision = settings.precision
        self._sole_output = next(iter(signature.outputs)) if len(signature.outputs) == 1 else DEFAULT_OUTPUT
        hooks = DeviceHooks(handler, settings, self._sole_output)
        stepper = hooks if settings.stepper else None
        loop = SessionLoop if has_sessions else StepLoop
        self.steps: StepLoop = loop(hooks.forward, stepper, signature, limits, settings.transfer, has_finish)
        self._handler = handler
        self._has_prepare = has_prepare
        self._reports_ignored = reports_ignored
        self._max_chunks = sys.maxsize
        self._splitting = [name for name, param in signature.params.items() if not param.per_row]
        self._bindings: dict[Hashable, _Binding] = {}

    @contextmanager
    def cutting_streams_short(self) -> Iterator[None]:
        """Made-up requests run inside this, as a stream need never end."""
        self._max_chunks = _MAX_SAMPLE_CHUNKS
        try:
            yield
        finally:
            self._max_chunks = sys.maxsize

    def prepare(self, request: Request) -> Job:
        """Requests of one layout are checked once. A failure becomes the job's error."""
        binding = self._bindings.get(request.layout)
        try:
            if binding is None:
                return self._prepare_first(request)
            if not binding.is_as_declared:
                inputs = self.signature.bind_inputs(request.inputs)
                request = Request(inputs, request.id, request.parameters, request.outputs, caller=request.caller)
            request.params = binding.params.copy()
            if binding.key is None:
                job = self._make_job(request)
            else:
                rows: dict[str, Any] = {}
                for name, tensor in request.inputs.items():
                    rows[name] = tensor.data
                job = Job(request, rows, binding.rows, binding.key)
            job.notes = binding.notes
            return job
        except HANDLER_FAULTS as error:
            return _failed_job(request, error)

    def take_chunk(
        self, active: ActiveRequest, chunk: Chunk, events: list[tuple[ActiveRequest, Response | None]]
    ) -> bool:
        """Finishes a chunk, and adds it to `events`. Returns whether the request should get no more."""
        job: Job = active.job
        chunks = self._chunks_of(active)
        if chunks.has_failed:
            return True
        if chunk.outputs is None:
            chunks.begin_again(chunk.rows)
            return False
        count = chunks.count
        try:
            response = chunks.add(chunk.rows, chunk.outputs)
        except HANDLER_FAULTS as error:
            job.fail(error, "finish")
            chunks.has_failed = True
            return True
        if chunks.count > count:
            events.append((active, response))
        return chunks.count >= self._max_chunks

    def finish(self, active: ActiveRequest) -> Response | BaseException:
        job: Job = active.job
        if job.error is None:
            try:
                if job.checked_outputs is not None:
                    return CheckedResponse(
                        job.checked_outputs, _all_notes(job, job.request) if self._reports_ignored else None
                    )
                if job.parts:
                    return self._finish_rows(job, job.request, assemble(job))
                return self._chunks_of(active).result()
            except HANDLER_FAULTS as error:
                job.fail(error, "finish")
        return self._failure(job)

    def _prepare_first(self, sent: Request) -> Job:
        signature = self.signature
        request = signature.bind(sent)
        params, notes = request.params.copy(), self._notes(request)
        is_as_declared = signature.is_as_declared(sent, request)
        try:
            job = self._make_job(request)
        except HANDLER_FAULTS as error:
            return _failed_job(request, error)
        job.notes = notes
        # Each request needs its own copy of a dict, and a lone tensor's values may decide which input it is.
        has_choices = dict in map(type, params.values()) or (len(sent.inputs) == 1 < len(signature.inputs))
        if sent.layout is not None and not has_choices:
            if len(self._bindings) == _MAX_BINDINGS:
                self._bindings.clear()
            shares_key = not self._has_prepare and signature.batched and job.rows > 0
            key = job.key if shares_key else None
            self._bindings[sent.layout] = _Binding(params, notes, is_as_declared, job.rows, key)
        return job

    def _make_job(self, request: Request) -> Job:
        prepared = in_this_process(self._handler.prepare, request)
        return make_job(request, prepared, self._splitting, self.signature.batched)

    def _notes(self, request: Request) -> Parameters | None:
        unused = self.signature.unused_parameters(request) if self._reports_ignored else ()
        if not unused:
            return None
        # JSON lets a lone surrogate into a name.
        return {"ignored_parameters": ",".join(unused).encode(errors="backslashreplace").decode()}

    def _chunks_of(self, active: ActiveRequest) -> Chunks:
        if active.chunks is None:
            job = active.job
            kind = Streamed if active.streams else Kept
            active.chunks = kind(job, self.signature, lambda request, outputs: self._finish_rows(job, request, outputs))
        chunks: Chunks = active.chunks
        return chunks

    def _finish_rows(self, job: Job, request: Request, outputs: dict[str, Any]) -> Response:
        response = as_response(in_this_process(self._handler.finish, request, outputs), self._sole_output)
        parameters = response.parameters
        if self._reports_ignored:
            parameters = {**(parameters or {}), **_all_notes(job, request)}
        return Response(self.signature.check_outputs(pad_ragged(response.outputs), request), parameters)

    def _failure(self, job: Job) -> Response | BaseException:
        signature, error = self.signature, job.error
        assert error is not None
        has_no_rows = signature.batched and all(tensor.shape[:1] == (0,) for tensor in job.request.inputs.values())
        if has_no_rows and signature.outputs and not isinstance(error, InvalidRequest):
            # Few models or tokenizers run on nothing, but the answer is known.
            return Response({name: empty_output(name, spec) for name, spec in signature.outputs.items()})
        if isinstance(error, BadOutput) and signature.batched:
            return _with_likely_cause(error, job)
        return error


def _all_notes(job: Job, request: Request) -> Parameters:
    cuts = noted_cuts(request)
    return cuts | job.notes if job.notes else cuts


def _failed_job(request: Request, error: BaseException) -> Job:
    job = Job(request, {}, 0, None)
    job.fail(error, "prepare")
    return job


def _with_likely_cause(error: BadOutput, job: Job) -> BaseException:
    """When an output has too many or too few rows, `prepare` has often returned the wrong number."""
    sent = {tensor.shape[0] for tensor in job.request.inputs.values() if tensor.shape}
    if len(sent) != 1 or job.rows in sent or not job.rows:
        return error
    cause = f"prepare returned {job.rows} rows for a request of {sent.pop()}: the first axis of each value must be rows"
    explained = V2Error(Kind.INTERNAL, f"{cause}. It showed in {error.message}")
    explained.__cause__ = error
    return explained
