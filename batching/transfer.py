"""Moves whole buffers to the device and back."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import BF16, Array
from v2serve.envelopes.outputs import from_torch


class DeviceBroken(BaseException):
    """Every later CUDA call would fail too. Not an Exception, so that it ends the worker, which is then restarted."""


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Transfer:
    """Plain buffers. On the CPU the filled buffer is the tensor."""

    # What one more forward costs, in tokens of a small transformer.
    forward_cost = 24

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_host = device.type == "cpu"

    def buffer(self, slot: Hashable, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def send(self, buffer: Array) -> torch.Tensor:
        return to_torch(buffer) if self._on_host else to_torch(buffer).to(self.device, non_blocking=True)

    def fetch(self, tensors: dict[str, torch.Tensor]) -> dict[str, Array]:
        """Copies: a model may write its next result over the tensor that it returned."""
        return {name: from_torch(tensor).copy() for name, tensor in tensors.items()}

    def recover(self, out_of_memory: bool) -> None:
        """Called after a failed forward."""


class PinnedTransfer(Transfer):
    """For CUDA: page-locked buffers that are kept, asynchronous copies, and one wait for each forward."""

    forward_cost = 4096

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pinned: dict[Hashable, torch.Tensor] = {}

    def buffer(self, slot: Hashable, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return self._reserve(slot, math.prod(shape) * dtype.itemsize).numpy().view(dtype).reshape(shape)

    def send(self, buffer: Array) -> torch.Tensor:
        return to_torch(buffer).to(self.device, non_blocking=True, copy=True)

    def fetch(self, tensors: dict[str, torch.Tensor]) -> dict[str, Array]:
        landed = {}
        for position, (name, tensor) in enumerate(tensors.items()):
            host = self._reserve(position, tensor.numel() * tensor.element_size())
            landed[name] = host.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        # Also with nothing to fetch: the input buffers must not be refilled while they are being read.
        self._wait()
        return super().fetch(landed)

    def recover(self, out_of_memory: bool) -> None:
        try:
            self._wait()
        except RuntimeError as error:
            raise DeviceBroken(f"the CUDA context is broken: {error}") from error
        if out_of_memory:
            torch.cuda.empty_cache()

    def _reserve(self, slot: Hashable, size: int) -> torch.Tensor:
        if slot not in self._pinned or len(self._pinned[slot]) < size:
            self._pinned[slot] = self._allocate(1 << max(size - 1, 63).bit_length())
        return self._pinned[slot][:size]

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def _wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()


def transfer_for(device: torch.device) -> Transfer:
    return PinnedTransfer(device) if device.type == "cuda" else Transfer(device)
