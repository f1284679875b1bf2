"""Replays a recorded forward for each bucket of rows and lengths, which saves launching its kernels one by one."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from .batch import Batch, device_values, shape_key, was_read_on_host
from .fast_paths import give_up, passes_check, require_same
from .ragged import Cut, Ragged
from .transfer import Transfer

Forward = Callable[[Batch], Any]

MAX_GRAPHS = 128
_NAME = "CUDA graphs"
_TOLERANCE = 2e-3


@dataclass(slots=True)
class _Graph:
    inputs: dict[Hashable, torch.Tensor]
    replay: Callable[[], None]
    outputs: Mapping[str, Any]
    is_proven: bool = False

    def take(self, values: dict[Hashable, Any]) -> None:
        for name, static in self.inputs.items():
            static.copy_(values[name])

    def run(self, batch: Batch) -> Mapping[str, Any]:
        self.replay()
        return _each_tensor(self.outputs, batch, lambda tensor: tensor)


class Graphs:
    """Each graph is compared with the eager forward twice: on the rows that it was recorded with, and on the next.

    The second shows a value that was read on the host while recording, which every replay would repeat.
    """

    def __init__(self, forward: Forward, transfer: Transfer, may_run_twice: bool) -> None:
        self.usable = may_run_twice
        self._forward = forward
        self._transfer = transfer
        self._graphs: dict[Hashable, _Graph] = {}
        if not may_run_twice:
            give_up(_NAME, "recording runs a forward twice, and this handler has retry off")

    def run(self, batch: Batch) -> Any:
        values = device_values(batch)
        if not all(isinstance(value, torch.Tensor) for value in values.values()):
            self._give_up("an input is not a tensor")
            return self._forward(batch)
        key = shape_key(batch)
        graph = self._graphs.get(key)
        if graph:
            graph.take(values)
            if graph.is_proven:
                return graph.run(batch)
        elif len(self._graphs) == MAX_GRAPHS:
            return self._forward(batch)
        statics = {} if graph else {name: value.clone() for name, value in values.items()}
        outputs = self._forward(batch)  # also the warm-up that recording needs
        if not isinstance(outputs, Mapping):
            self._give_up("forward yields")
            return outputs
        if was_read_on_host(batch) or not all(map(_is_on_device, outputs.values())):
            self._give_up("forward reads requests or lengths, or returns something other than tensors")
            return outputs
        eager = _each_tensor(outputs, batch, torch.clone)  # a replay may write to the same memory

        def check() -> None:
            if graph:
                graph.is_proven = True
            else:
                values.update(statics)
                self._graphs[key] = _Graph(statics, *self._transfer.record(lambda: self._forward(batch)))
            require_same(self._graphs[key].run(batch), eager, _TOLERANCE)

        self.usable = passes_check(_NAME, check)
        return eager

    def _give_up(self, reason: str) -> None:
        self.usable = False
        give_up(_NAME, reason)


def _is_on_device(output: object) -> bool:
    return isinstance(output, torch.Tensor) or (isinstance(output, Ragged) and isinstance(output.rows, Cut))


def _each_tensor(
    outputs: Mapping[str, Any], batch: Batch, change: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    """What `unpad` returned is cut anew, to this batch's lengths."""
    return {
        name: replace(value, rows=batch.unpad(value.rows.input, change(value.rows.whole)).rows)
        if isinstance(value, Ragged) and isinstance(value.rows, Cut)
        else change(value)
        for name, value in outputs.items()
    }
