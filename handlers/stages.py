"""A loaded handler as its stages: `prepare` and `finish` for one request, and between them the step loop."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from v2serve.batching.batch import Batch
from v2serve.batching.job import Job, make_job
from v2serve.batching.scatter import assemble, pad_ragged
from v2serve.batching.steps import StepLoop
from v2serve.batching.transfer import Transfer
from v2serve.common.settings import Limits
from v2serve.envelopes import InvalidRequest, Request, Response
from v2serve.envelopes.errors import BadOutput, Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS, in_this_process
from v2serve.envelopes.outputs import DEFAULT_OUTPUT, as_response, is_mapping
from v2serve.envelopes.signature import Signature, empty_output
from v2serve.envelopes.stats import current_stats

from .precision import Precision

if TYPE_CHECKING:
    from .handler import Handler


class Stages:
    """All but `run` expect inference mode."""

    def __init__(
        self, handler: "Handler", limits: Limits, transfer: Transfer, precision: Precision, has_finish: bool
    ) -> None:
        self.signature = Signature(handler.inputs, handler.outputs, handler.params, handler.batched)
        self.steps = StepLoop(self._forward, self.signature, limits, transfer, handler.retry, has_finish)
        self._handler = handler
        self._one_caller = threading.RLock()
        self._autocast = None if precision.converted else precision.half
        self._sole_output = next(iter(handler.outputs)) if len(handler.outputs) == 1 else DEFAULT_OUTPUT
        self._splitting = [name for name, param in handler.params.items() if not param.per_row]

    @torch.inference_mode()
    def run(self, requests: Sequence[Request]) -> list[Response | BaseException]:
        """Takes these requests through every stage."""
        stats, started = current_stats(), time.perf_counter()
        jobs = [self.prepare(request) for request in requests]
        stats.add_time("prepare", time.perf_counter() - started)
        with self._one_caller:
            for job in jobs:
                self.steps.add(job)
            self.steps.run_to_end()
        started = time.perf_counter()
        results = [self.finish(job) for job in jobs]
        stats.add_time("finish", time.perf_counter() - started)
        return results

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
                response = as_response(
                    in_this_process(self._handler.finish, job.request, assemble(job)), self._sole_output
                )
                return Response(signature.check_outputs(pad_ragged(response.outputs), job.request), response.parameters)
            except HANDLER_FAULTS as raised:
                error = raised
        no_rows = signature.batched and all(tensor.shape[:1] == (0,) for tensor in job.request.inputs.values())
        if no_rows and signature.outputs and not isinstance(error, InvalidRequest):
            # Few models or tokenizers run on nothing, but the answer is known.
            return Response({name: empty_output(name, spec) for name, spec in signature.outputs.items()})
        return _with_likely_cause(error, job) if isinstance(error, BadOutput) and signature.batched else error

    def _forward(self, batch: Batch) -> Mapping[str, Any]:
        handler = self._handler
        if self._autocast is None:
            result = in_this_process(handler.forward, batch)
        else:
            # The cache of cast weights would be freed under a recorded graph.
            with torch.autocast(handler.device.type, self._autocast, cache_enabled=False):
                result = in_this_process(handler.forward, batch)
        return result if is_mapping(result) else {self._sole_output: result}


def _with_likely_cause(error: BadOutput, job: Job) -> BaseException:
    """Rows that are missing or too many in an output were often so from `prepare` on."""
    sent = {tensor.shape[0] for tensor in job.request.inputs.values() if tensor.shape}
    if len(sent) != 1 or job.rows in sent or not job.rows:
        return error
    cause = f"prepare returned {job.rows} rows for a request of {sent.pop()}: the first axis of each value must be rows"
    blamed = V2Error(Kind.INTERNAL, f"{cause}. It showed in {error.message}")
    blamed.__cause__ = error
    return blamed
