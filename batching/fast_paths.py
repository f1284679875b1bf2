"""A fast path is used only once it has given what the plain path gives."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .ragged import Ragged

logger = logging.getLogger("v2serve")


class Differs(Exception):
    """A fast path's result is not the plain one."""


def passes_check(name: str, check: Callable[[], object]) -> bool:
    """`check` raises if the path fails or differs. That is one line in the log, and the caller does without it."""
    try:
        with torch.inference_mode():
            check()
    except Exception as error:
        give_up(name, error)
        return False
    return True


def give_up(name: str, cause: object) -> None:
    reason = cause if isinstance(cause, str | Differs) else f"{type(cause).__name__}: {cause}"
    logger.warning("running without %s: %s", name, str(reason).strip().partition("\n")[0])


def require_same(fast: Any, plain: Any, tolerance: float = 0.0) -> None:
    """Compares tensors, or dicts and lists of them. Floats may differ by `tolerance` times the largest plain value."""
    if isinstance(plain, Mapping):
        require_same(list(fast), list(plain))
        require_same(list(fast.values()), list(plain.values()), tolerance)
    elif isinstance(plain, list | tuple | Ragged) and len(fast) == len(plain):
        for pair in zip(fast, plain, strict=True):
            require_same(*pair, tolerance)
    elif not isinstance(plain, torch.Tensor):
        if fast != plain:
            raise Differs("its result is not that of the plain path")
    elif fast.shape != plain.shape:
        raise Differs(f"its result has shape {list(fast.shape)}, and the plain path's {list(plain.shape)}")
    elif plain.numel():
        allowed = tolerance * float(plain.nan_to_num(0, 0, 0).abs().max()) if plain.is_floating_point() else 0
        if not torch.allclose(fast.double(), plain.double(), rtol=0, atol=allowed, equal_nan=True):
            gap = float((fast.double() - plain.double()).abs().max())
            raise Differs(f"its result differs from the plain path's by {gap:.3g}")
