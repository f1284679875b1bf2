"""The base class: four hooks, and TorchServe's `initialize` and `handle` built from them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from v2serve.batching.batch import Batch
from v2serve.batching.continuous import Stepper
from v2serve.batching.transfer import Transfer
from v2serve.common.settings import Limits, retry_setting
from v2serve.envelopes import KServeV2Envelope, Param, Request, Spec

from . import placement
from .precision import Precision
from .stages import Stages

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
        """Many requests, on the device. Returns a dict of tensors, arrays, lists or `Ragged`, one entry a row.

        To stream, yield such dicts, and set `batch.done` for the rows that have ended.
        """
        raise NotImplementedError

    def finish(self, request: Request, outputs: dict[str, Any]) -> Any:
        """One request's rows of what `forward` returned, on the CPU. Returns a dict or a `Response`."""
        return outputs

    def initialize(self, context: Any) -> None:
        if not overrides(self, "forward"):
            if missing := [name for name in _CONTINUOUS_HOOKS if not callable(getattr(self, name, None))]:
                other = "join, step and leave" + (f" ({missing[0]} is missing)" if len(missing) < 3 else "")
                raise TypeError(f"{type(self).__name__} must define forward(self, batch), or else {other}")
            step_with(self, cast(Stepper, self))
        settings = getattr(context, "model_yaml_config", None) or {}
        transfer = placement.transfer_for(context.system_properties.get("gpu_id"), settings.get("deviceType"))
        self.model_dir = Path(context.system_properties.get("model_dir") or ".")
        self.device = transfer.device
        self.config = dict(settings.get("handler") or {})
        self.__precision = Precision.choose(settings.get("precision"), transfer.is_gpu, self.model_dir)
        self.__transfer = transfer
        self.retry = self.retry and retry_setting(settings) is not False
        self.load()

        limits = _limits(self.batching, settings.get("batching") or {})
        if accepted := vars(self).get("_Handler__accepted_rows"):
            limits = limits.within(accepted)
        self.retry = self.retry and limits.retry and retry_setting(settings) is not False
        self.__stages = Stages(
            self, limits, transfer, self.__precision, overrides(self, "finish"), vars(self).get("_Handler__stepper")
        )

    def handle(self, data: Sequence[Any] | None, context: Any) -> Any:
        """Takes `Request`s from an envelope, or TorchServe's own rows, to which it applies the envelope itself."""
        if data is None:
            return self.initialize(context)
        if data and not isinstance(data[0], Request):
            return KServeV2Envelope(self.handle, describe=self.__stages.signature.describe).handle(data, context)
        return self.__stages.run(data)


def overrides(handler: Handler, method: str, base: type = Handler) -> bool:
    return getattr(getattr(handler, method), "__func__", None) is not getattr(base, method)


# These are functions so that a subclass has every name to itself.
def stages_of(handler: Handler) -> Stages:
    stages: Stages = vars(handler)["_Handler__stages"]
    return stages


def accept_only(handler: Handler, row_counts: Sequence[int]) -> None:
    """For `load`, whatever the YAML's limits say: other counts are filled up to one of these."""
    vars(handler)["_Handler__accepted_rows"] = row_counts


def transfer_of(handler: Handler) -> Transfer:
    """Known from the start of `load`."""
    transfer: Transfer = vars(handler).get("_Handler__transfer") or Transfer(handler.device)
    return transfer


def step_with(handler: Handler, stepper: Stepper) -> None:
    """For `load`: it takes the place of `forward`."""
    vars(handler)["_Handler__stepper"] = stepper


def precision_of(handler: Handler) -> Precision:
    """Known from the start of `load`."""
    precision: Precision = vars(handler).get("_Handler__precision") or Precision("fp32")
    return precision


def _limits(defaults: Mapping[str, Any], section: Mapping[str, Any]) -> Limits:
    if section.get("buckets"):  # the user's buckets outrank the handler's own row limit
        defaults = {key: value for key, value in defaults.items() if key != "max_rows"}
    return Limits.parse({**defaults, **section})
