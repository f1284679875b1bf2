"""Moves whole buffers to the device and back. This is the CPU's form; `cuda.py` has the other."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from v2serve.envelopes.datatypes import BF16, Array
from v2serve.envelopes.outputs import from_torch

Result = TypeVar("Result")


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Transfer:
    """Plain buffers. On the CPU the filled buffer is the tensor."""

    is_gpu = False
    depth = 1
    """How many forwards may be launched and not yet collected."""
    forward_cost = 24
    """What one more forward costs, in tokens of a small transformer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_host = device.type == "cpu"

    def buffer(self, slot: Hashable, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def gather(self, parts: list[Array], buffer: Array) -> None:
        np.concatenate(parts, out=buffer)

    def send(self, buffer: Array) -> torch.Tensor:
        return to_torch(buffer) if self._on_host else to_torch(buffer).to(self.device)

    def fetch(self, tensors: list[torch.Tensor]) -> tuple[list[Array], Event | None]:
        """Ends a launch. With an event, the arrays hold their values from then until the launch after next.

        They are copies: a model may write its next result over the tensor that it returned.
        """
        return [from_torch(tensor).copy() for tensor in tensors], None

    def record(self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Returns a replay of the work that `run` gives the device, and the result that each replay fills."""
        raise NotImplementedError

    def recover(self, out_of_memory: bool) -> None:
        """Called after a failed forward."""
