"""A CUDA device played by the CPU, under the real `CudaTransfer`. It is as late as CUDA is allowed to be.

An operation on a device tensor only joins its stream's queue, and leaves junk in its result. It runs when the host
waits for it. So a buffer that is reused too early, or a wait that is missing, gives a wrong answer. A graph is the
operations that were queued while it was recorded, on the same tensors: a replay runs none of the handler's Python.
"""

from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from v2serve.batching import cuda as under_test
from v2serve.runtime import placement

SHAPED_BY_VALUES = ("nonzero", "masked_select", "repeat_interleave", "unique")


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


class Stream:
    def __init__(self, cuda, device=None):
        self.cuda, self.queue, self.added = cuda, deque(), 0

    def synchronize(self):
        self.cuda.check()
        self.run_until(self.added)

    def add(self, work):
        self.queue.append(work)
        self.added += 1

    def run_until(self, count):
        with _disable_current_modes(), torch._C._DisableAutocast(), torch.inference_mode():
            while self.added - len(self.queue) < count:
                self.queue.popleft()()

    def wait_stream(self, other):
        self.add(partial(other.run_until, other.added))


class Event:
    def __init__(self, cuda):
        self.cuda, self.looks = cuda, 0

    def record(self, stream):
        self.stream, self.count = stream, stream.added
        self.cuda.log.append("launch")

    def query(self):
        """The event completes only after the host has polled it several times."""
        self.looks += 1
        if self.looks > 8:
            self.cuda.check()
            self.stream.run_until(self.count)
        return self.looks > 8

    def synchronize(self):
        self.cuda.check()
        self.cuda.log.append("collect")
        self.stream.run_until(self.count)


class Graph:
    def __init__(self, cuda):
        self.cuda, self.operations, self.spoilt = cuda, [], False

    def capture_begin(self, pool=None, **options):
        if pool is not None:
            assert self.cuda.is_cache_empty, "the allocator cannot free its cache while a graph is recorded"
            assert self.cuda.pools.get(pool, True), "use_count > 0: the pool's last graph is gone"
            self.cuda.pools.setdefault(pool, WeakSet()).add(self)
        assert self.cuda.current is not self.cuda.default, "CUDA cannot record on the default stream"
        self.cuda.recording = self

    def capture_end(self):
        self.cuda.recording, self.cuda.generator_stuck = None, self.spoilt
        if self.spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.counts["graphs"] += bool(self.operations)

    def replay(self):
        self.cuda.counts["replays"] += 1
        for operation in self.operations:
            self.cuda.current.add(operation)


class StandIn:
    """Replaces `torch.cuda` for `CudaTransfer`."""

    def __init__(self):
        self.current = self.default = Stream(self)
        self.streams = {self.default}
        self.on_device, self.pinned = WeakSet(), WeakSet()
        self.recording, self.generator_stuck, self.broken, self.debug_mode = None, False, False, 0
        self.counts, self.log = Counter(), []
        self.Stream, self.Event, self.CUDAGraph = partial(Stream, self), partial(Event, self), partial(Graph, self)
        self.graph_pool_handle, self.is_initialized = object, lambda: True
        self.pools = {}
        self.is_cache_empty = False

    def __enter__(self):
        self._stack = stack = ExitStack()
        stack.enter_context(patch.object(under_test, "cuda", self))
        stack.enter_context(patch.object(placement, "transfer_for", self._transfer_for(placement.transfer_for)))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None))
        stack.enter_context(_Operations(self))
        stack.enter_context(_HostReads(self))
        return self

    def __exit__(self, *error):
        self._stack.close()

    @staticmethod
    def _transfer_for(real):
        return lambda gpu_id, kind: real(None, kind) if gpu_id is None else under_test.CudaTransfer(torch.device("cpu"))

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        self.streams.add(stream)
        try:
            yield
        finally:
            self.current = before

    def current_stream(self, device):
        return self.current

    def empty_cache(self):
        self.is_cache_empty = True

    def get_sync_debug_mode(self):
        return self.debug_mode

    def set_sync_debug_mode(self, mode):
        self.debug_mode = mode

    def check(self):
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def synchronize(self, device=None):
        """As on CUDA, the debug mode does not catch this wait."""
        self.check()
        if self.recording:
            self.recording.spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")
        for stream in self.streams:
            stream.run_until(stream.added)

    def wait_to_read(self):
        if self.debug_mode:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.recording:
            self.synchronize()
        else:
            self.current.run_until(self.current.added)

    def holds(self, values):
        return any(tensor.untyped_storage() in self.on_device for tensor in tensors_in(values))

    def queue(self, work):
        assert not self.generator_stuck, "a failed capture was not cleared up"
        if self.recording:
            self.recording.operations.append(work)
        else:
            self.current.add(work)

    def adopt(self, tensors, with_junk):
        self.is_cache_empty = False
        for tensor in tensors:
            self.on_device.add(tensor.untyped_storage())
            if with_junk:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


class _Operations(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        cuda, kwargs = self.cuda, kwargs or {}
        name, run = operator.__name__.partition(".")[0], partial(operator, *args, **kwargs)
        if name == "empty_like" and cuda.current is not cuda.default:
            result = run()
            cuda.adopt([result], with_junk=True)
            return result
        if not cuda.holds((args, kwargs)):
            return run()
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            target = kwargs.get("out", args[0])
            if name == "copy_":
                cuda.counts["sent"] += not cuda.holds(args[1])
                cuda.counts["fetched"] += target.untyped_storage() in cuda.pinned
            if target.untyped_storage() not in cuda.pinned:
                cuda.adopt([target], with_junk=False)
            cuda.queue(run)
            return target
        is_masked = name == "index" and any(tensor.dtype == torch.bool for tensor in tensors_in(args[1:]))
        # This first run reads junk, and only gives the shape of the result.
        result = None if is_masked or name in SHAPED_BY_VALUES else run()
        if not tensors_in(result):
            cuda.wait_to_read()
            result = run()
            cuda.adopt(tensors_in(result), with_junk=False)
            return result
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        if not any(tensor.untyped_storage() in given for tensor in tensors_in(result)):  # A view needs no work.
            made = tensors_in(result)
            cuda.adopt(made, with_junk=True)
            cuda.queue(lambda: [tensor.copy_(value) for tensor, value in zip(made, tensors_in(run()), strict=True)])
        return result


class _HostReads(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        cuda, kwargs, name = self.cuda, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "empty" and kwargs.pop("pin_memory", False):
            result = function(*args, **kwargs)
            cuda.pinned.add(result.untyped_storage())
            cuda.counts["pinned"] += 1
            return result
        if name in ("tolist", "numpy", "cpu", "__array__") and cuda.holds(args):
            cuda.wait_to_read()
            with _disable_current_modes():
                return function(args[0].clone(), *args[1:], **kwargs)
        return function(*args, **kwargs)
