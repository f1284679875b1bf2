"""Lays a convolutional model's weights out with the channels last, which oneDNN runs with fewer copies."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch

from v2serve.batching.fast_paths import Differs, give_up, passes_check, require_same

from .released_weights import drop_mapped_pages, mapped_files

_NAME = "channels_last"
# One timing is noisy, so the layout stays unless it is clearly slower.
_MOST_SLOWDOWN = 1.25
_LEAST_SECONDS_LOST = 2e-3


def with_channels_last(
    model: torch.nn.Module, run: Callable[[Any], Any], trials: Sequence[Any]
) -> Callable[[Any], Any]:
    """Changes a model on a CPU if `run`, which calls it, then answers the trials as before. Returns what to call.

    The activations follow the weights' layout, so the inputs need no change.
    """
    kernels = [weight for weight in model.parameters() if weight.ndim == 4 and weight.is_cpu and weight.is_contiguous()]
    if not kernels:
        return run
    tolerance = 1e-4 if kernels[0].dtype == torch.float32 else 5e-2
    is_changed = False

    def lay_out(layout: torch.memory_format) -> None:
        nonlocal is_changed
        files, is_changed = mapped_files(), layout == torch.channels_last
        with torch.inference_mode(False):
            for kernel in kernels:
                copy = kernel.data.clone(memory_format=layout)
                drop_mapped_pages(kernel, files)
                kernel.data = copy

    def measure() -> tuple[list[Any], float]:
        results = [deepcopy(run(deepcopy(trial))) for trial in trials]  # a model may change its inputs or outputs
        started = time.thread_time()
        run(deepcopy(trials[0]))
        return results, time.thread_time() - started

    def check() -> None:
        expected, plain_seconds = measure()
        lay_out(torch.channels_last)
        results, seconds = measure()
        require_same(results, expected, tolerance)
        if seconds > max(plain_seconds * _MOST_SLOWDOWN, plain_seconds + _LEAST_SECONDS_LOST):
            raise Differs(f"it takes {seconds / plain_seconds:.1f} times as long")

    def run_or_change_back(inputs: Any) -> Any:
        try:
            return run(inputs)
        except RuntimeError as error:
            # A `view` may fail only at a size that was not tried.
            if not (is_changed and "view size is not compatible" in str(error)):
                raise
            give_up(_NAME, error)
        lay_out(torch.contiguous_format)
        return run(inputs)

    if passes_check(_NAME, check):
        return run_or_change_back
    if is_changed:
        lay_out(torch.contiguous_format)
    return run
