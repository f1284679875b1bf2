"""All that only CUDA needs: two sets of pinned buffers, a copy stream, events, and the recording of graphs."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import cuda

from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.outputs import from_torch

from .transfer import Event, Result, Transfer, to_torch

# One core copies large rows more slowly than the bus carries them.
_FILL_THREADS = 4
_MIN_BYTES_FOR_THREADS = 4 << 20


class DeviceBroken(BaseException):
    """Every later CUDA call would fail too. Not an Exception, so that it ends the worker, which is then restarted."""


def has_context() -> bool:
    return bool(cuda.is_initialized())


def check_context(gpu_id: int | None) -> None:
    """Raises DeviceBroken after a sticky error, such as a device-side assert. It never creates a context."""
    if has_context():
        with _as_broken_device():
            cuda.current_stream(gpu_id).synchronize()


@contextmanager
def _as_broken_device() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceBroken(f"the CUDA context is broken: {error}") from error


class CudaTransfer(Transfer):
    """While the device computes from one set of buffers, the other is filled and sent."""

    is_gpu = True
    depth = 2
    forward_cost = 4096

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._filling: dict[Hashable, torch.Tensor] = {}
        self._in_use: dict[Hashable, torch.Tensor] = {}
        self._copying = cuda.Stream(device)
        self._recording = cuda.Stream(device)
        # One pool serves all graphs, as each replay's outputs are copied out before the next begins.
        self._pool = cuda.graph_pool_handle()
        self._graphs: WeakSet[Any] = WeakSet()
        self._fillers = ThreadPoolExecutor(_FILL_THREADS)

    def buffer(self, slot: Hashable, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return self._reserve(slot, math.prod(shape) * dtype.itemsize).numpy().view(dtype).reshape(shape)

    def gather(self, parts: list[Array], buffer: Array) -> None:
        if buffer.nbytes < _MIN_BYTES_FOR_THREADS:
            return super().gather(parts, buffer)
        starts, share = [0, *accumulate(map(len, parts))], -(-len(parts) // _FILL_THREADS)

        def fill(first: int) -> None:
            end = min(first + share, len(parts))
            np.concatenate(parts[first:end], out=buffer[starts[first] : starts[end]])

        list(self._fillers.map(fill, range(0, len(parts), share)))
        return None

    def send(self, buffer: Array) -> torch.Tensor:
        host, computing = to_torch(buffer), cuda.current_stream(self.device)
        with cuda.stream(self._copying):
            tensor = torch.empty_like(host, device=self.device).copy_(host, non_blocking=True)
        computing.wait_stream(self._copying)
        tensor.record_stream(computing)  # else its memory could go to the next copy while it is still read
        return tensor

    def fetch(self, tensors: list[torch.Tensor]) -> tuple[list[Array], Event | None]:
        arrays = []
        # On the computing stream, so that they are copied before the next forward can write over them.
        for position, tensor in enumerate(tensors):
            host = self._reserve(position, tensor.numel() * tensor.element_size()).view(tensor.dtype).view(tensor.shape)
            arrays.append(from_torch(host))
            host.copy_(tensor.detach(), non_blocking=True)
        landed = cuda.Event()
        landed.record(cuda.current_stream(self.device))
        self._filling, self._in_use = self._in_use, self._filling
        return arrays, landed

    def record(self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """This avoids `torch.cuda.graph`, which after a failure leaves its own stream as the current one."""
        cuda.synchronize(self.device)
        cuda.empty_cache()  # a graph cannot use the cached memory, and the allocator cannot free it while recording
        if not self._graphs:  # torch refuses to use a pool again once its last graph is gone
            self._pool = cuda.graph_pool_handle()
        graph = cuda.CUDAGraph()
        with cuda.stream(self._recording):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                with _refusing_waits():
                    result = run()
            finally:
                self._end_capture(graph)
        self._graphs.add(graph)
        return graph.replay, result

    def recover(self, out_of_memory: bool) -> None:
        with _as_broken_device():
            cuda.synchronize(self.device)  # also so that nothing still reads the buffers that are filled next
        if out_of_memory:
            cuda.empty_cache()

    def _end_capture(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator and the random generator still take it to be under way. A capture that ends well frees both.
            with suppress(AttributeError, RuntimeError):
                vars(torch._C).get("_cuda_endAllocateToPool", lambda *_: None)(self.device.index, self._pool)
            with warnings.catch_warnings(action="ignore"):  # that it is empty
                empty = cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
            raise

    def _reserve(self, slot: Hashable, size: int) -> torch.Tensor:
        if slot not in self._filling or len(self._filling[slot]) < size:
            self._filling[slot] = torch.empty(1 << max(size - 1, 63).bit_length(), dtype=torch.uint8, pin_memory=True)
        return self._filling[slot][:size]


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait for the device is the usual reason why a capture fails. This makes it raise before it does harm."""
    before = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it does not catch every wait
        cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        cuda.set_sync_debug_mode(before)
