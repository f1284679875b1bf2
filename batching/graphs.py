"""Replays a recorded forward for each bucket of rows and lengths, which saves launching its kernels one by one."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from .batch import Batch, device_values, shape_key, was_read_on_host
from .fast_paths import Differs, give_up, require_same
from .ragged import Cut, Ragged
from .retries import is_out_of_memory
from .transfer import Transfer

Forward = Callable[[Batch], Any]

MAX_GRAPHS = 128
_NAME = "CUDA graphs"
_TOLERANCE = 2e-3
_FIRST_WAIT = 16


class Recorder:
    """Decides which shapes are recorded, and what a failure costs.

    A shape that ran out of memory is tried again, after twice as many eager forwards each time. Another error costs
    that shape its graph. A graph that gives a wrong result, or an error before any has worked, turns them all off.
    """

    def __init__(self, transfer: Transfer, usable: bool) -> None:
        self.usable = usable
        self._transfer = transfer
        self._has_worked = False
        self._waits: dict[Hashable, float] = {}
        """For each shape that has been tried, the eager forwards that are left before its next try."""
        self._next_waits: dict[Hashable, int] = {}

    def is_due(self, shape: Hashable) -> bool:
        """Each call counts as one eager forward of a shape that has no graph."""
        if shape not in self._waits:
            return self.usable and len(self._waits) < MAX_GRAPHS
        self._waits[shape] -= 1
        return self.usable and self._waits[shape] < 0

    def passes(self, shape: Hashable, check: Callable[[], None]) -> bool:
        """`check` records or replays the shape's graph, and raises if that fails or differs."""
        self._waits[shape] = 0
        try:
            with torch.inference_mode():
                check()
            self._has_worked = True
            return True
        except Exception as error:
            out_of_memory = is_out_of_memory(error)
            if out_of_memory:
                self._waits[shape] = wait = self._next_waits.get(shape, _FIRST_WAIT)
                self._next_waits[shape] = 2 * wait
                give_up(f"a CUDA graph for the next {wait} forwards of one shape", error)
            elif self._has_worked and not isinstance(error, Differs):
                self._waits[shape] = math.inf
                give_up("a CUDA graph for one shape", error)
            else:
                self.turn_off(error)
        self._transfer.recover(out_of_memory)  # out here the traceback no longer holds the recording's tensors
        return False

    def turn_off(self, cause: object) -> None:
        self.usable = False
        give_up(_NAME, cause)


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
        self._recorder = Recorder(transfer, may_run_twice)
        self._forward = forward
        self._transfer = transfer
        self._graphs: dict[Hashable, _Graph] = {}
        if not may_run_twice:
            give_up(_NAME, "recording runs a forward twice, and this handler has retry off")

    @property
    def usable(self) -> bool:
        return self._recorder.usable

    def run(self, batch: Batch) -> Any:
        values = device_values(batch)
        if not all(isinstance(value, torch.Tensor) for value in values.values()):
            self._recorder.turn_off("an input is not a tensor")
            return self._forward(batch)
        key = shape_key(batch)
        graph = self._graphs.get(key)
        if graph:
            graph.take(values)
            if graph.is_proven:
                return graph.run(batch)
        elif not self._recorder.is_due(key):
            return self._forward(batch)
        statics = {} if graph else {name: value.clone() for name, value in values.items()}
        outputs = self._forward(batch)  # also the warm-up that recording needs
        if not isinstance(outputs, Mapping):
            self._recorder.turn_off("forward yields")
            return outputs
        if was_read_on_host(batch) or not all(map(_is_on_device, outputs.values())):
            self._recorder.turn_off("forward reads requests or lengths, or returns something other than tensors")
            return outputs
        eager = _each_tensor(outputs, batch, torch.clone)  # a replay may write to the same memory

        def check() -> None:
            if graph:
                graph.is_proven = True
            else:
                values.update(statics)
                self._graphs[key] = _Graph(statics, *self._transfer.record(lambda: self._forward(batch)))
            require_same(self._graphs[key].run(batch), eager, _TOLERANCE)

        if not self._recorder.passes(key, check):
            self._graphs.pop(key, None)
        return eager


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
