"""Frees a layer's plain weights once they are packed, and brings them back if the model itself reads them."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__")
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_ATTRIBUTES, "requires_grad", "nbytes")),
    *(getattr(Tensor, name) for name in _METHODS),
}


class ReleasedWeight(Parameter):
    """The same object as the `Parameter` that it was, so that everything which holds it sees the change."""

    read_back: Callable[[], Tensor]
    look_up: Callable[[Tensor], Tensor] | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.embedding and args[1].look_up and kwargs.get("max_norm") is None:
            return args[1].look_up(args[0])
        if func not in _READS_NO_VALUES:
            _restore_within((*args, *kwargs.values()))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def restore(self) -> Parameter:
        read_back = self.read_back
        del self.read_back, self.look_up
        self.__class__ = Parameter  # type: ignore[assignment]
        with torch.inference_mode(False):
            self.data = read_back()
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.restore().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.restore().__reduce_ex__(protocol)


def _restore_within(values: Any) -> None:
    for value in values:
        if type(value) is ReleasedWeight:
            value.restore()
        elif isinstance(value, list | tuple):
            _restore_within(value)


def release(weight: Any, read_back: Callable[[], Tensor], look_up: Callable[[Tensor], Tensor] | None = None) -> None:
    """`look_up` gives rows of the weights to an embedding that is tied to them."""
    with torch.inference_mode(False):
        weight.data = torch.full((), torch.nan).expand(weight.shape)
    weight.__class__ = ReleasedWeight
    weight.read_back, weight.look_up = read_back, look_up


def mapped_files() -> list[range]:
    """The addresses at which this process has mapped files."""
    with suppress(OSError):  # only Linux lists them
        lines = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [range(*(int(edge, 16) for edge in line[0].split(b"-"))) for line in lines if line[4] != b"0"]
    return []


def drop_mapped_pages(weight: Tensor, files: list[range]) -> None:
    """A checkpoint stays mapped for its other tensors, so the pages that were read would stay in memory."""
    start = weight.data_ptr()
    first, end = start + -start % mmap.PAGESIZE, (start + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end and weight.is_contiguous() and any(first in file and end - 1 in file for file in files):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)
