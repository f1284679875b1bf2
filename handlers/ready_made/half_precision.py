"""Half precision for the ready-made handlers: the weights themselves are converted."""

from collections.abc import Callable
from typing import Any

import torch

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.handlers.handler import Handler

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


def weights_dtype(handler: Handler) -> torch.dtype:
    """For a handler that loads its weights in it."""
    precision = handler.runtime_settings.precision
    precision.converted = True
    return precision.half if precision.converted and precision.half else torch.float32


def convert_weights(handler: Handler, model: torch.nn.Module, run: Callable[[], Any]) -> None:
    """For any model. Autocast stays on, as its code may do FP32 arithmetic on inputs that a half float cannot hold.

    Unless `run` then gives what it gave before, the weights stay as they were.
    """
    half, precision = weights_dtype(handler), handler.runtime_settings.precision
    precision.converted = False
    if half is torch.float32:
        return
    # Buffers such as rotary frequencies need their precision, unless they stand beside weights, as in a batch norm.
    weighted = [part for part in model.modules() if next(part.parameters(recurse=False), None) is not None]
    tensors = [*model.parameters(), *(buffer for part in weighted for buffer in part.buffers(recurse=False))]
    kept = [(tensor, tensor.data.cpu()) for tensor in tensors if tensor.dtype == torch.float32]

    def check() -> None:
        expected = run()
        with torch.inference_mode(False):
            for tensor, _ in kept:
                tensor.data = tensor.data.to(half)
        require_same(run(), expected, _TOLERANCES[half])

    with torch.autocast(handler.device.type, half, cache_enabled=False):
        is_proven = passes_check(f"weights in {precision.name}", check)
    for tensor, original in () if is_proven else kept:
        tensor.data = original.to(tensor.device)
