"""Activations whose bits do not depend on where a value lies in its tensor.

torch computes a sigmoid with vector code, but the last few values of each thread's share with scalar code, which rounds
otherwise. Its `exp` and `tanh` have no such tail, so these are built from them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def sigmoid(values: Tensor) -> Tensor:
    return values.neg().exp_().add_(1).reciprocal_()


def silu(values: Tensor) -> Tensor:
    return values / values.neg().exp_().add_(1)


def gelu_tanh(values: Tensor) -> Tensor:
    inner = (values * values).mul_(0.044715).add_(1).mul_(values).mul_(math.sqrt(2 / math.pi))
    return inner.tanh_().add_(1).mul_(values).mul_(0.5)


def _quick_gelu(values: Tensor) -> Tensor:
    return sigmoid(1.702 * values).mul_(values)


_BY_CLASS: dict[str, Callable[[Tensor], Tensor]] = {
    "Sigmoid": sigmoid,
    "SiLU": silu,
    "SiLUActivation": silu,
    "GELUTanh": gelu_tanh,
    "QuickGELUActivation": _quick_gelu,
}


def fix_activations(model: torch.nn.Module) -> None:
    """Replaces those of torch and transformers, in an FP32 model on a CPU."""
    parts: list[Any] = list(model.modules())
    for part in parts:
        kind = type(part)
        is_tanh = kind is torch.nn.GELU and part.approximate == "tanh"
        fixed = gelu_tanh if is_tanh else _BY_CLASS.get(kind.__name__)
        if fixed and kind.__module__.startswith(("torch.nn.", "transformers.")):
            part.forward = fixed
