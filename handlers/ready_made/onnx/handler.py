"""The `module` handler for an ONNX file, whose signature is its graph's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from v2serve.batching.transfer import to_torch
from v2serve.common.onnx_files import graph_in
from v2serve.handlers import Batch, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.module.declared import read_specs

from .session import DATATYPES, Session

# scikit-learn's classifiers give a map of class to probability for each row.
_CLASS_MAPS = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")
_TRIAL_LENGTH = 32


class OnnxHandler(ReadyMadeHandler):
    def load(self) -> None:
        options = read_options(self.config, inputs={}, outputs=None, batched=True)
        file, precision = graph_in(self.model_dir), self.runtime_settings.precision
        if file is None:
            raise ValueError("expected --model to be a .onnx file")
        if precision.is_reduced and not precision.follows_checkpoint:
            raise ValueError(
                f"an ONNX graph runs in the types that it was saved with: remove `precision: {precision.name}`"
            )
        self._session = session = Session(file, self.device)
        precision.name, precision.converted = "fp16" if session.graph.is_half else "fp32", True

        declared, chosen = read_specs("inputs", options["inputs"]), options["outputs"] or list(session.outputs)
        for role, names, known in (("inputs", declared, session.inputs), ("outputs", chosen, session.outputs)):
            if unknown := sorted(set(names) - known.keys()):
                raise ValueError(f"handler.{role} names {unknown}, but the graph has {list(known)}")
        self._names = list(chosen)
        self.inputs = {name: declared.get(name) or _spec_of(value, "input") for name, value in session.inputs.items()}
        outputs = {name: _spec_of(session.outputs[name], "output") for name in self._names}

        trials = [self._try_rows([count] * len(self.inputs)) for count in (2, 3)]
        self.batched = options["batched"] and not session.graph.scales_by_batch and self._has_rows(trials)
        self.outputs = {name: self._settled(name, spec, trials[0]) for name, spec in outputs.items()}
        if isinstance(chosen, Mapping):
            self.outputs = read_specs("outputs", chosen)

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return self._run({name: batch[name] for name in self.inputs})

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        results = self._session.run(inputs, self._names)
        for name, result in results.items():
            if isinstance(result, list):
                results[name] = np.array([list(row.values()) for row in result], np.float32)
        return results

    def _try_rows(self, counts: Sequence[int]) -> dict[str, Any] | None:
        """Runs made-up inputs, each with its count of rows if its first axis is free. None if the graph fails."""
        inputs = {}
        for (name, spec), count in zip(self.inputs.items(), counts, strict=True):
            free = [count, *[_TRIAL_LENGTH] * len(spec.shape)]
            array = spec.sample([size if size >= 0 else free[axis] for axis, size in enumerate(spec.shape)])
            inputs[name] = array if spec.datatype == "BYTES" else to_torch(array)
        with suppress(Exception), torch.inference_mode():
            return self._run(inputs)
        return None

    def _has_rows(self, trials: list[dict[str, Any] | None]) -> bool:
        """Whether the first axis of every input and output is the same free one. Exporters name axes carelessly."""
        session = self._session
        if not self.inputs or any(spec.shape[:1] != [-1] for spec in self.inputs.values()):
            return False
        axes = {tuple(value.shape[:1]) for value in session.inputs.values()}
        if None in trials:
            return len(axes | {tuple(session.outputs[name].shape[:1]) for name in self._names}) == 1
        is_one_axis = len(self.inputs) == 1 or (len(axes) == 1 and axes != {(None,)})
        if not is_one_axis and self._try_rows(range(2, 2 + len(self.inputs))) is not None:
            return False  # the inputs may have different counts of rows, as queries and candidates do
        sizes = [{result.shape[:1] for result in (trial or {}).values()} for trial in trials]
        return sizes == [{(2,)}, {(3,)}]

    def _settled(self, name: str, spec: Spec, trial: dict[str, Any] | None) -> Spec:
        """A graph may leave out an output's shape, or state the one that it had when it was exported."""
        shape = list(spec.shape)
        if trial:
            found = trial[name].shape
            stated = shape if len(shape) == len(found) else [-1] * len(found)
            shape = [size if size == true_size else -1 for size, true_size in zip(stated, found, strict=True)]
        return Spec(spec.datatype, [-1, *shape[1:]] if self.batched else shape)


def _spec_of(value: Any, role: str) -> Spec:
    if role == "output" and value.type in _CLASS_MAPS:
        return Spec("FP32", [-1, -1])
    if value.type not in DATATYPES:
        cure = "list the others in handler.outputs" if role == "output" else "export the model with plain tensors"
        raise ValueError(f"the graph's {role} {value.name!r} is a {value.type}, which cannot be served: {cure}")
    datatype = DATATYPES[value.type]
    shape = [size if isinstance(size, int) else -1 for size in value.shape]
    return Spec(datatype, shape, encoding="utf-8" if datatype == "BYTES" and role == "input" else None)
