"""The base class of the ready-made handlers: their settings, and their weights in half precision."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.common.settings import refuse_unknown_keys, truth, whole_number
from v2serve.handlers.handler import Handler

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_READERS: dict[type, Callable[[Any], Any]] = {int: whole_number, bool: truth}


class ReadyMadeHandler(Handler):
    reports_ignored_parameters = True

    def weights_dtype(self) -> torch.dtype:
        """The dtype in which to load the weights. The runtime then leaves autocast off."""
        precision = self.runtime_settings.precision
        precision.converted = True
        return precision.half or torch.float32

    def convert_weights(self, model: torch.nn.Module, run: Callable[[], Any]) -> None:
        """Converts any model's weights to half precision, provided that `run` then gives what it gave before.

        Autocast stays on, as the model's code may do FP32 arithmetic on inputs that a half float cannot hold.
        """
        precision = self.runtime_settings.precision
        half = precision.half
        if half is None:
            return
        # Buffers such as rotary frequencies need their precision, unless they stand beside weights, as in a batch norm.
        weighted = [part for part in model.modules() if next(part.parameters(recurse=False), None) is not None]
        tensors = [*model.parameters(), *(buffer for part in weighted for buffer in part.buffers(recurse=False))]
        originals = [(tensor, tensor.data.cpu()) for tensor in tensors if tensor.dtype == torch.float32]

        def check() -> None:
            expected = run()
            with torch.inference_mode(False):
                for tensor, _ in originals:
                    tensor.data = tensor.data.to(half)
            require_same(run(), expected, _TOLERANCES[half])

        with torch.autocast(self.device.type, half, cache_enabled=False):
            if passes_check(f"weights in {precision.name}", check):
                return
        for tensor, original in originals:
            tensor.data = original.to(tensor.device)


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
