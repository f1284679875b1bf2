"""The base class: four hooks, and TorchServe's `initialize` and `handle` built from them."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from v2serve.batching.batch import Batch
from v2serve.batching.batcher import Batcher
from v2serve.batching.graphs import WIDTH_STEP, CudaRecorder, Forward, GraphedForward
from v2serve.batching.job import Job, make_job
from v2serve.batching.scatter import assemble, pad_ragged
from v2serve.batching.transfer import transfer_for
from v2serve.common.settings import PRECISIONS, Limits
from v2serve.envelopes import InvalidRequest, KServeV2Envelope, Param, Request, Response, Spec
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.outputs import DEFAULT_OUTPUT, as_response, is_mapping
from v2serve.envelopes.signature import Signature, empty_output
from v2serve.envelopes.stats import current_stats

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Handler:
    """Subclass it and write `forward`. The attributes below may also be set in `load`."""

    inputs: Mapping[str, Spec] = {}
    outputs: Mapping[str, Spec] = {}
    params: Mapping[str, Param] = {}
    batched = True
    """False if inputs and outputs have no axis of rows: each request then has a forward to itself."""
    retry = True
    """False if `forward` has side effects: it never runs twice on a row, and its failure fails all in that forward."""
    batching: Mapping[str, Any] = {}
    """Defaults for the YAML's `batching:` section."""
    example: Mapping[str, Any] | None = None
    """Inputs for the warm-up, where ones made up from the signature will not do."""
    example_parameters: Mapping[str, Any] = {}

    model_dir: Path
    device: torch.device
    config: dict[str, Any]

    def load(self) -> None:
        """Loads weights, from `self.model_dir` to `self.device`. `self.config` is the YAML's `handler:` section."""

    def prepare(self, request: Request) -> Mapping[str, Any]:
        """One request, on the CPU. Returns named rows, as `Ragged` where their lengths differ."""
        return {name: tensor.data for name, tensor in request.inputs.items()}

    def forward(self, batch: Batch) -> Any:
        """Many requests, on the device. Returns a dict of tensors, arrays, lists or `Ragged`, one entry a row."""
        raise NotImplementedError

    def finish(self, request: Request, outputs: dict[str, Any]) -> Any:
        """One request's rows of what `forward` returned, on the CPU. Returns a dict or a `Response`."""
        return outputs

    def initialize(self, context: Any) -> None:
        if not self.__overrides("forward"):
            raise TypeError(f"{type(self).__name__} must define forward(self, batch)")
        settings = getattr(context, "model_yaml_config", None) or {}
        self.model_dir = Path(context.system_properties.get("model_dir") or ".")
        self.device = _assigned_device(context.system_properties.get("gpu_id"))
        self.config = dict(settings.get("handler") or {})
        self.load()

        precision = settings.get("precision") or "fp32"
        if precision not in PRECISIONS:
            raise ValueError(f"precision: expected one of {', '.join(PRECISIONS)}, got {precision!r}")
        on_cuda = self.device.type == "cuda"
        self.__half = _HALF_DTYPES.get(precision) if on_cuda else None
        self.__signature = signature_of(self)
        self.__sole_output = next(iter(self.outputs)) if len(self.outputs) == 1 else DEFAULT_OUTPUT
        self.__splitting = [name for name, param in self.params.items() if not param.per_row]
        limits = _limits(self.batching, settings.get("batching") or {})
        self.retry = self.retry and limits.retry
        graphed = limits.cuda_graphs and on_cuda
        forward: Forward = GraphedForward(self.__forward, CudaRecorder()) if graphed else self.__forward
        self.__batcher = Batcher(
            forward,
            self.__signature,
            limits,
            transfer_for(self.device),
            self.retry,
            self.__overrides("finish"),
            WIDTH_STEP if graphed else 1,
        )

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        """Takes `Request`s from an envelope, or TorchServe's own rows, to which it applies the envelope itself."""
        if data is None:
            return self.initialize(context)
        if data and not isinstance(data[0], Request):
            return KServeV2Envelope(self.handle, describe=self.__signature.describe).handle(data, context)
        stats = current_stats()
        with torch.inference_mode():
            started = time.perf_counter()
            prepared = [self.__prepare(request) for request in data]
            stats.add_time("prepare", time.perf_counter() - started)
            self.__batcher.run([job for job in prepared if isinstance(job, Job) and job.error is None])
            started = time.perf_counter()
            results = [self.__finish(job) if isinstance(job, Job) else job for job in prepared]
            stats.add_time("finish", time.perf_counter() - started)
        return results

    def __prepare(self, request: Request) -> Job | BaseException:
        try:
            request = self.__signature.bind(request)
        except HANDLER_FAULTS as error:
            return error
        try:
            return make_job(request, self.prepare(request), self.__splitting, self.batched)
        except HANDLER_FAULTS as error:
            return Job(request, {}, 0, None, error=error)

    def __forward(self, batch: Batch) -> Mapping[str, Any]:
        if self.__half is None:
            result = self.forward(batch)
        else:
            # The cache of cast weights would be freed under a recorded graph.
            with torch.autocast("cuda", self.__half, cache_enabled=False):
                result = self.forward(batch)
        return result if is_mapping(result) else {self.__sole_output: result}

    def __finish(self, job: Job) -> Response | BaseException:
        error = job.error
        if error is None:
            try:
                response = as_response(self.finish(job.request, assemble(job)), self.__sole_output)
                outputs = self.__signature.check_outputs(pad_ragged(response.outputs), job.request)
                return Response(outputs, response.parameters)
            except HANDLER_FAULTS as raised:
                error = raised
        no_rows = self.batched and all(tensor.shape[:1] == (0,) for tensor in job.request.inputs.values())
        if no_rows and self.outputs and not isinstance(error, InvalidRequest):
            # Few models or tokenizers run on nothing, but the answer is known.
            return Response({name: empty_output(name, spec) for name, spec in self.outputs.items()})
        return error

    def __overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Handler, hook)


def signature_of(handler: Handler) -> Signature:
    return Signature(handler.inputs, handler.outputs, handler.params, handler.batched)


def _limits(defaults: Mapping[str, Any], section: Mapping[str, Any]) -> Limits:
    if section.get("buckets"):  # the user's buckets outrank the handler's own row limit
        defaults = {key: value for key, value in defaults.items() if key != "max_rows"}
    return Limits.parse({**defaults, **section})


def _assigned_device(gpu_id: int | None) -> torch.device:
    if gpu_id is None or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(gpu_id)
    return torch.device("cuda", gpu_id)
