"""The base class of the ready-made handlers: their options, their settings of torch, and their precision."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from v2serve.common.settings import refuse_unknown_keys, truth, whole_number
from v2serve.handlers.handler import Handler
from v2serve.runtime.torch_settings import TorchSettings, drop_broken_native_jit

IMAGE_LIMITS = {"max_pixels": 50_000_000, "max_images": 256}
"""The default settings of a handler that reads images."""
_READERS: dict[type, Callable[[Any], Any]] = {int: whole_number, bool: truth}


class ReadyMadeHandler(Handler):
    reports_ignored_parameters = True

    def initialize(self, context: Any) -> None:
        gpu_id = context.system_properties.get("gpu_id")
        if gpu_id is None:
            super().initialize(context)
            return
        if torch.cuda.is_available():
            drop_broken_native_jit(torch.device("cuda", gpu_id))
        # The checks of fast paths run during the load. TF32 would round more than they allow.
        with TorchSettings(cudnn_attention=False).applied():
            super().initialize(context)
        self.runtime_settings.precision.torch_settings.cudnn_attention = False

    def weights_dtype(self) -> torch.dtype:
        """The dtype in which to load the weights. The runtime then leaves autocast off."""
        precision = self.runtime_settings.precision
        precision.converted = True
        return precision.half or torch.float32


def read_options(config: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The YAML's `handler:` section, checked against the keys and the types of the defaults."""
    refuse_unknown_keys("handler", config, defaults)
    options = dict(defaults)
    for key, given in config.items():
        if given is None:
            continue
        kind = type(defaults[key])
        options[key] = _READERS[kind](given) if kind in _READERS else given
        if defaults[key] is not None and type(options[key]) is not kind:
            raise ValueError(f"handler.{key}: expected a {kind.__name__}, like {defaults[key]!r}, got {given!r}")
        if kind is int and options[key] < 1:
            raise ValueError(f"handler.{key}: expected at least 1, got {options[key]}")
    return options
