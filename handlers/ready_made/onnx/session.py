"""One graph in ONNX Runtime, on the worker's device and threads."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from v2serve.common.onnx_files import read_graph
from v2serve.envelopes.datatypes import Array
from v2serve.handlers import InvalidRequest
from v2serve.handlers.ready_made.pretrained import require

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ONLY_FATAL = 4
_NAMES = {"float": "FP32", "double": "FP64", "float16": "FP16", "string": "BYTES", "bool": "BOOL"}
_NAMES |= {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}
DATATYPES = {f"tensor({name})": datatype for name, datatype in _NAMES.items()}


class Session:
    def __init__(self, file: Path, device: torch.device) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read at the import
        runtime = require("onnxruntime", "onnx")
        runtime.disable_telemetry_events()
        self.graph = read_graph(file)
        for name in self.graph.external_data:
            if not (file.parent / name).is_file():
                raise ValueError(f"{file.name} keeps its weights in {name}, which is missing: put that file beside it")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ONLY_FATAL  # an error is raised too, and a client's must not fill the log
        # Between forwards its threads would spin, on cores that the front and other models need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = [_CPU]
        if device.type == "cuda":
            # Under TF32 the batch would affect the answer.
            providers.insert(0, (_CUDA, {"device_id": device.index or 0, "use_tf32": 0}))
            _require_cuda(runtime.get_available_providers())
        try:
            self._session = runtime.InferenceSession(str(file), options, providers, enable_fallback=False)
        except Exception as error:  # its errors have no common class
            raise ValueError(f"ONNX Runtime cannot load {file.name}: {error}") from None
        if device.type == "cuda":
            _require_cuda(self._session.get_providers())
        self._bad_input = runtime.capi.onnxruntime_pybind11_state.InvalidArgument
        self.inputs = {value.name: value for value in self._session.get_inputs()}
        self.outputs = {value.name: value for value in self._session.get_outputs()}

    def run(self, inputs: Mapping[str, Any], outputs: list[str]) -> dict[str, Any]:
        try:
            results = self._session.run(outputs, {name: _to_array(value) for name, value in inputs.items()})
        except self._bad_input as error:  # such as an id beyond a table
            raise InvalidRequest(f"the model refuses the input: {error}") from None
        return dict(zip(outputs, results, strict=True))


def _require_cuda(providers: list[str]) -> None:
    if _CUDA not in providers:
        raise ValueError(
            "ONNX Runtime cannot use the GPU: replace it with its CUDA build (pip uninstall onnxruntime, then "
            "pip install onnxruntime-gpu), or set `deviceType: cpu` in the model's YAML"
        )


def _to_array(value: Any) -> Array:
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value, object)
