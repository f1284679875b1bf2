"""torch's switches for a GPU. They belong to the whole process, so they are set only while a model's code runs."""

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.backends import cuda, cudnn

from v2serve.batching.fast_paths import passes_check

# From 2.9 on, torch has a second form of the TF32 switches, and raises wherever the two forms disagree.
_CUDNN_SWITCHES: tuple[Any, ...] = ()
_TF32_SWITCHES: tuple[Any, ...] = ()
if hasattr(torch._C, "_set_fp32_precision_setter"):
    _CUDNN_SWITCHES = attrgetter("conv", "rnn")(cudnn)
    _TF32_SWITCHES = (*_CUDNN_SWITCHES, *attrgetter("cuda.matmul", "mkldnn.matmul")(torch.backends))


@dataclass(eq=False)
class TorchSettings:
    tf32: bool = False
    cudnn_attention: bool = True
    """False turns it off, as it builds a plan for each new shape. True leaves torch's switch as it is."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """No model waits for another. While calls of several overlap, a switch is on only if all of them allow it."""
        try:
            with _lock:
                _running.append(self)
                _apply_running()
            yield
        finally:
            with _lock:
                _running.remove(self)
                _apply_running()


_lock = threading.Lock()
_running: list[TorchSettings] = []
_undo = ExitStack()
_applied: tuple[bool, bool] | None = None
_is_native_jit_broken = False


def _apply_running() -> None:
    global _applied
    wanted = None
    if _running:
        wanted = all(model.tf32 for model in _running), all(model.cudnn_attention for model in _running)
    if wanted == _applied:
        return
    if _applied is None:
        _undo.callback(_tf32_restorer())
        _undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    _applied = wanted
    if wanted is None:
        _undo.close()
        return
    tf32, cudnn_attention = wanted
    _set_tf32(tf32)
    if _is_native_jit_broken:  # closing another model may have turned it on again
        enable_native_jit(False)
    if not cudnn_attention:
        cuda.enable_cudnn_sdp(False)


def _set_tf32(is_on: bool) -> None:
    torch.set_float32_matmul_precision("highest")  # "high" would also lower the precision of a CPU
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = is_on
    for switch in _CUDNN_SWITCHES:  # they would otherwise inherit `torch.backends.fp32_precision`
        switch.fp32_precision = "tf32" if is_on else "ieee"


def _tf32_restorer() -> Callable[[], None]:
    matmul, convolution = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolution = cudnn.allow_tf32
    values = [switch.fp32_precision for switch in _TF32_SWITCHES]

    def restore() -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = convolution
        for switch, value in zip(_TF32_SWITCHES, values, strict=True):
            switch.fp32_precision = value

    return restore


def native_jit_enabled() -> bool:
    """Whether torch may replace an operator with a Triton kernel, which it builds with a C compiler when first used."""
    switch = _native_jit()
    return bool(switch and switch.enabled)


def enable_native_jit(is_on: bool) -> None:
    """TORCH_DISABLE_NATIVE_JIT turns it off too, but only before torch is imported."""
    switch = _native_jit()
    if switch and switch.enabled != is_on:
        switch.enabled = is_on


def drop_broken_native_jit(device: torch.device) -> None:
    """A user's process keeps the kernels if they can be built. The probe is the product in a rotary embedding."""
    global _is_native_jit_broken
    if native_jit_enabled():
        column = torch.ones(2, 4, 1, device=device)
        _is_native_jit_broken = not passes_check("torch's Triton kernels", lambda: torch.bmm(column, column.mT))
        enable_native_jit(not _is_native_jit_broken)


def _native_jit() -> Any:
    try:
        return importlib.import_module("torch.backends.python_native").triton
    except ImportError:  # an older torch has no such kernels
        return None
