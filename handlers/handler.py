"""The base class: four hooks, and TorchServe's `initialize` and `handle` built from them."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from v2serve.batching.batch import Batch
from v2serve.batching.continuous import Stepper
from v2serve.common.settings import BatchLimits, retry_setting
from v2serve.envelopes import KServeV2Envelope, Param, Request, Spec
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ActiveRequest, ModelInfo
from v2serve.envelopes.signature import Signature
from v2serve.envelopes.text_model import TextModel
from v2serve.runtime import Engine, placement
from v2serve.runtime.executors import LocalExecutor
from v2serve.runtime.precision import Precision
from v2serve.runtime.settings import RuntimeSettings
from v2serve.runtime.stages import Stages

NO_SESSIONS_HERE = "which only v2serve's embedded engine and v2serve.load can honour: serve it with `v2serve start`"
_CONTINUOUS_HOOKS = ("join", "step", "leave")


class Handler:
    """Subclass it and write `forward`, or for continuous batching `join`, `step` and `leave`.

    The attributes below may also be set in `load`.
    """

    inputs: Mapping[str, Spec] = {}
    outputs: Mapping[str, Spec] = {}
    params: Mapping[str, Param] = {}
    batched = True
    """False if inputs and outputs have no axis of rows: each request then has a forward to itself."""
    retry = True
    """False if `forward` has side effects: it never runs twice on a row, and its failure fails all in that forward."""
    sessions = False
    """True gives `forward` a state for each row's session, in `batch.states`. No request is ever run twice."""
    batching: Mapping[str, Any] = {}
    """Defaults for the YAML's `batching:` section."""
    example: Mapping[str, Any] | None = None
    """Inputs for the warm-up, where ones made up from the signature will not do."""
    example_parameters: Mapping[str, Any] = {}

    model_dir: Path
    device: torch.device
    config: dict[str, Any]

    # These names are v2serve's. It sets `runtime_settings` before `load`, and the next two after it.
    reports_ignored_parameters = False
    """Whether a reply names the parameters that were not declared. A user's hooks may read any."""
    runtime_settings: RuntimeSettings
    runtime_stages: Stages
    runtime_lock: threading.RLock
    runtime_text: TextModel | None = None
    """A ready-made embedding model or reranker sets it in `load`, for the routes `/info` and `/tokenize`."""

    def load(self) -> None:
        """Loads weights, from `self.model_dir` to `self.device`. `self.config` is the YAML's `handler:` section."""

    def prepare(self, request: Request) -> Mapping[str, Any]:
        """One request, on the CPU. Returns named rows, as `Ragged` where their lengths differ."""
        return {name: tensor.data for name, tensor in request.inputs.items()}

    def forward(self, batch: Batch) -> Any:
        """Many requests, on the device. Returns a dict of tensors, arrays, lists or `Ragged`, one entry a row.

        To stream, yield such dicts, and set `batch.done` for the rows that have ended.
        """
        raise NotImplementedError

    def finish(self, request: Request, outputs: dict[str, Any]) -> Any:
        """One request's rows of what `forward` returned, on the CPU. Returns a dict or a `Response`."""
        return outputs

    def initialize(self, context: Any) -> None:
        refuse_async_hooks(type(self))
        yaml = getattr(context, "model_yaml_config", None) or {}
        transfer = placement.transfer_for(context.system_properties.get("gpu_id"), yaml.get("deviceType"))
        self.model_dir = Path(context.system_properties.get("model_dir") or ".")
        self.device = transfer.device
        self.config = dict(yaml.get("handler") or {})
        precision = Precision.choose(yaml.get("precision"), transfer.is_gpu, self.model_dir)
        self.runtime_settings = settings = RuntimeSettings(transfer, precision, stepper=_stepper_of(self))
        yaml_allows_retry = retry_setting(yaml) is not False
        self.retry = self.retry and yaml_allows_retry

        self.load()

        limits = _limits(self.batching, yaml.get("batching") or {})
        if settings.accepted_rows:
            limits = limits.within(settings.accepted_rows)
        self.retry = self.retry and limits.retry and yaml_allows_retry
        has_sessions = self.sessions is True  # a handler may keep something else under that name
        self.runtime_lock = threading.RLock()
        self.runtime_stages = Stages(
            self,
            Signature(self.inputs, self.outputs, self.params, self.batched),
            replace(limits, retry=self.retry and not has_sessions),
            settings,
            has_prepare=overrides(self, "prepare"),
            has_finish=overrides(self, "finish"),
            reports_ignored=self.reports_ignored_parameters,
            has_sessions=has_sessions,
        )

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        """Takes `Request`s from an envelope, or TorchServe's own rows, to which it applies the envelope itself."""
        if data is None:
            return self.initialize(context)
        if data and not isinstance(data[0], Request):
            handle = _refuse_sessions if self.runtime_stages.has_sessions else self.handle
            return KServeV2Envelope(handle, info=describe(self)).handle(data, context)
        batch = [ActiveRequest(number, {}, "") for number in range(len(data))]
        for active, request in zip(batch, data, strict=True):
            # A subclass's own `handle` may have changed the request, which then no longer has its layout.
            active.request = replace(request, layout=None) if overrides(self, "handle") else request
        with self.runtime_lock, torch.inference_mode():
            Engine(LocalExecutor(self.runtime_stages)).run(batch)
        return [active.result for active in batch]


def overrides(handler: Handler, method: str, base: type = Handler) -> bool:
    return getattr(getattr(handler, method), "__func__", None) is not getattr(base, method)


def is_async(hook: object) -> bool:
    return inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook)


def refuse_async_hooks(handler: type[Handler]) -> None:
    hooks = ["initialize", "load", "prepare", "forward", "finish", "handle"]
    if handler.forward is Handler.forward:
        hooks += [*_CONTINUOUS_HOOKS, "run"]
    for name in hooks:
        if is_async(getattr(handler, name, None)):
            raise TypeError(
                f"{handler.__name__}.{name} is `async def`, but a Handler's hooks are plain functions. To await "
                "other models or services, subclass v2serve.handlers.Pipeline and write `async def run`"
            )


def describe(handler: Handler) -> ModelInfo:
    """The metadata of a handler that has loaded."""
    stages = handler.runtime_stages
    return replace(
        stages.signature.describe(),
        device=str(handler.device),
        precision=stages.precision.name,
        equal_to_the_bit=handler.runtime_settings.equal_to_the_bit,
        retry=stages.limits.retry,
        sessions=stages.has_sessions,
        max_rows=stages.limits.max_rows,
        text=handler.runtime_text.facts(stages.limits.max_tokens) if handler.runtime_text else None,
    )


def _refuse_sessions(requests: Sequence[Request], context: Any) -> list[V2Error]:
    return [V2Error(Kind.INTERNAL, f"the handler has `sessions = True`, {NO_SESSIONS_HERE}") for _ in requests]


def _stepper_of(handler: Handler) -> Stepper | None:
    if overrides(handler, "forward"):
        return None
    missing = [name for name in _CONTINUOUS_HOOKS if not callable(getattr(handler, name, None))]
    if missing:
        detail = f" ({missing[0]} is missing)" if len(missing) < len(_CONTINUOUS_HOOKS) else ""
        raise TypeError(
            f"{type(handler).__name__} must define forward(self, batch), or else join, step and leave{detail}"
        )
    return cast(Stepper, handler)


def _limits(defaults: Mapping[str, Any], section: Mapping[str, Any]) -> BatchLimits:
    if section.get("buckets"):  # the user's buckets outrank the handler's own row limit
        defaults = {key: value for key, value in defaults.items() if key != "max_rows"}
    return BatchLimits.parse({**defaults, **section})
