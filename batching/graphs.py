"""Replays a recorded forward for each bucket, which saves launching its kernels one by one."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .batch import Batch, device_values, was_read_on_host

logger = logging.getLogger("v2serve")

Forward = Callable[[Batch], Mapping[str, Any]]
Recorder = Callable[[Callable[[], Mapping[str, Any]]], tuple[Callable[[], None], Mapping[str, Any]]]

# Ragged inputs are padded to a multiple of this, so that a few graphs cover every length.
WIDTH_STEP = 16
MAX_GRAPHS = 128


@dataclass(frozen=True)
class _Graph:
    inputs: dict[Hashable, torch.Tensor]
    replay: Callable[[], None]
    outputs: Mapping[str, Any]


class CudaRecorder:
    """All graphs share one memory pool. That is safe because each replay's outputs are fetched before the next."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Mapping[str, Any]]) -> tuple[Callable[[], None], Mapping[str, Any]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = run()
        return graph.replay, outputs


class GraphedForward:
    """A forward that reads anything on the host would replay stale values, so that one is never recorded."""

    def __init__(self, forward: Forward, record: Recorder) -> None:
        self._forward = forward
        self._record = record
        self._graphs: dict[Hashable, _Graph] = {}
        self._usable = True

    def __call__(self, batch: Batch) -> Mapping[str, Any]:
        if not self._usable:
            return self._forward(batch)
        values = device_values(batch)
        if not all(isinstance(value, torch.Tensor) for value in values.values()):
            self._give_up("an input is not a tensor")
            return self._forward(batch)
        key = (frozenset((name, v.dtype, v.shape) for name, v in values.items()), *batch.params.values())
        if graph := self._graphs.get(key):
            for name, static in graph.inputs.items():
                static.copy_(values[name])
            graph.replay()
            return graph.outputs
        statics = {name: value.clone() for name, value in values.items()}
        outputs = self._forward(batch)  # also the warm-up that recording needs
        if was_read_on_host(batch) or not all(isinstance(value, torch.Tensor) for value in outputs.values()):
            self._give_up("forward reads requests or lengths, or returns something other than tensors")
        elif len(self._graphs) < MAX_GRAPHS:
            values.update(statics)
            try:
                self._graphs[key] = _Graph(statics, *self._record(lambda: self._forward(batch)))
            except RuntimeError as error:
                self._give_up(f"recording failed: {error}")
        return outputs

    def _give_up(self, reason: str) -> None:
        self._usable = False
        logger.warning("running without CUDA graphs: %s", reason)
