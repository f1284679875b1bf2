"""The `module` handler: a `torch.export` program, TorchScript, or a model file with its weights."""

import importlib
import inspect
import json
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from v2serve.batching.fast_paths import give_up, passes_check, require_same
from v2serve.batching.transfer import to_torch
from v2serve.common.onnx_files import PYTORCH_WEIGHTS
from v2serve.common.settings import truth
from v2serve.handlers import Batch, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.channels_last import with_channels_last
from v2serve.handlers.ready_made.prepack import prepack
from v2serve.handlers.ready_made.weights_only import check_script, is_trusted, load_checkpoint
from v2serve.runtime.precision import Precision, saved_precision

from .declared import read_specs
from .exported import Exported, Run, name_outputs, spec_of
from .row_counts import accepted_rows

_MAX_ROWS = 1 << 16
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_HOW_TO_DECLARE = "give --config a YAML like  handler: {inputs: {x: {datatype: FP32, shape: [-1, 4]}}}"


class ModuleHandler(ReadyMadeHandler):
    model: Any
    _exported: Exported | None

    def load(self) -> None:
        speed: dict[str, Any] = {"compile": None, "prepack": True, "channels_last": True}
        options = read_options(self.config, inputs={}, outputs=None, batched=True, init={}, model_class="", **speed)
        weights, model_file = _find_files(self.model_dir)
        declared, outputs = read_specs("inputs", options["inputs"]), options["outputs"] or {}
        self._output_names = list(outputs)
        precision = self.runtime_settings.precision
        load_model = partial(self._load_model, weights, model_file, options)
        load_model()
        if self._exported:
            self._adopt_signature(self._exported, declared, options["batched"])
        else:
            if not declared:
                raise ValueError(f"only a .pt2 file carries its signature: {_HOW_TO_DECLARE}")
            self.inputs, self.batched = declared, options["batched"]
            self._by_keyword = _takes_by_keyword(self.model, list(declared))
        if isinstance(outputs, Mapping) and outputs:
            self.outputs = read_specs("outputs", outputs)
        self._rows = self._accepted_rows() if self.batched else range(1, 4)
        if precision.half:
            # The outputs are probed first, so that clients get the datatypes that the model was made with.
            self.outputs = self.outputs or self._probe_outputs()
            self._prove_precision(precision.half, load_model)
        if options["compile"] and truth(options["compile"]) is not False:
            arguments = options["compile"] if isinstance(options["compile"], dict) else {}
            self.model = torch.compile(self.model, **arguments)
            self._run = self._bind()
        else:
            if options["channels_last"] and self.retry and not precision.half:
                self._try_channels_last()
            if options["prepack"] and not isinstance(self.model, torch.jit.ScriptModule):
                prepack(self.model)
        self.outputs = self.outputs or self._probe_outputs()

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return self._run(batch)

    def _load_model(self, weights: Path, model_file: Path | None, options: Mapping[str, Any]) -> None:
        precision, trusted = self.runtime_settings.precision, is_trusted(self.model_dir)
        is_program = weights.suffix == ".pt2"
        if precision.follows_checkpoint and (is_program or not model_file):
            precision.name = "fp32"  # a program runs in the dtypes that it was saved with
        self.model = None  # an earlier load's weights must leave the device first
        self._exported = Exported(weights, self.device, trusted, bool(precision.half)) if is_program else None
        if self._exported:
            self.model = self._exported.module
        elif model_file:
            self.model = _load_eager(model_file, weights, options, precision, trusted, self.device).eval()
        else:
            self.model = _load_whole(weights, self.device, trusted).to(self.device).eval()
        self._run = self._bind()

    def _prove_precision(self, half: torch.dtype, load_again: Callable[[], None]) -> None:
        """Uses the first that gives FP32's results: half weights, the saved weights under autocast, or FP32.

        Autocast is on with half weights too, as the model may do FP32 arithmetic on inputs that no half float holds.
        """
        precision, rows = self.runtime_settings.precision, self._rows[:2][-1]
        expected: dict[str, Any] = {}

        def run_as_saved() -> None:
            expected.update(tree_map_only(torch.Tensor, torch.clone, self._run(self._trial(rows))))

        def check() -> None:
            with torch.autocast(self.device.type, half, cache_enabled=False):
                require_same(self._run(self._trial(rows)), expected, _TOLERANCES[half])

        if passes_check(precision.name, run_as_saved):
            _halve_weights(self.model, half)
            if passes_check(f"weights in {precision.name}", check):
                return
            del self._run  # it holds the half weights
            load_again()  # a copy kept for this case would fill the host's memory
            if passes_check(precision.name, check):
                return
        elif any(weight.dtype == half for weight in self.model.parameters()):
            return  # it was saved in this precision, and takes FP32 inputs only under autocast
        precision.name = "fp32"

    def _try_channels_last(self) -> None:
        if self.device.type != "cpu" or not any(weight.ndim == 4 for weight in self.model.parameters()):
            return
        generator = torch.Generator().manual_seed(0)
        trials = [self._trial(rows) for rows in self._rows[:2]]
        for inputs in trials:
            for value in filter(torch.is_floating_point, inputs.values()):
                value.mul_(torch.rand(value.shape, generator=generator))  # equal values would hide a wrong order
        self._run = with_channels_last(self.model, self._run, trials)

    def _bind(self) -> Run:
        return self._exported.bind(self.model, self._output_names) if self._exported else self._run_module

    def _run_module(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        result = self.model(**inputs) if self._by_keyword else self.model(*map(inputs.__getitem__, inputs))
        names = self._output_names
        named = name_outputs(result, names)
        return {name: named[name] for name in names if name in named} if names else named

    def _adopt_signature(self, exported: Exported, declared: dict[str, Spec], batched: bool) -> None:
        if unknown := declared.keys() - exported.inputs.keys():
            raise ValueError(f"handler.inputs names {sorted(unknown)}, but the program takes {list(exported.inputs)}")
        self.inputs = exported.inputs | declared
        self.outputs = exported.outputs(self._output_names)
        self.batched = batched and exported.batched
        if self.batched and exported.max_rows:
            self.batching = {"max_rows": min(exported.max_rows, 512)}
        if exported.has_free_lengths:
            # Only this case gets a `prepare`: without one, requests that are alike are handled as one.
            self.prepare = partial(self._check_lengths, exported)  # type: ignore[method-assign]
            self.example = None if declared else exported.example()

    def _check_lengths(self, exported: Exported, request: Request) -> Mapping[str, Any]:
        for name, tensor in request.inputs.items():
            exported.check_lengths(name, tensor.shape, first_axis=int(self.batched))
        return super().prepare(request)

    def _accepted_rows(self) -> Sequence[int]:
        least, most = (self._exported.min_rows, self._exported.max_rows) if self._exported else (1, None)
        most = min(most or _MAX_ROWS, _MAX_ROWS)
        accepted: Sequence[int] = range(least, most + 1)
        if self.retry:  # a model with side effects is not run on made-up data
            accepted = accepted_rows(lambda rows: self._run(self._trial(rows)), least, most)
        self.runtime_settings.accepted_rows = accepted
        return accepted

    def _trial(self, rows: int) -> dict[str, torch.Tensor]:
        if not self.example:
            return self._made_up(rows, 32)
        example = {name: value.to(self.device, copy=True) for name, value in self.example.items()}
        if not self.batched:
            return example
        return {name: value[:1].repeat_interleave(rows, 0) for name, value in example.items()}

    def _probe_outputs(self) -> dict[str, Spec]:
        """Runs made-up inputs of two sizes: an axis that differs between the two is free."""
        try:
            with torch.inference_mode():
                counts = self._rows[:3]
                sizes = (counts[-2:][0], 32), (counts[-1], 64)
                small, large = (self._run(self._made_up(*size)) for size in sizes)
            specs = {}
            for name, value in small.items():
                shape = [a if a == b else -1 for a, b in zip(value.shape, large[name].shape, strict=True)]
                specs[name] = spec_of(value, [-1, *shape[1:]] if self.batched and len(counts) == 1 else shape)
            return specs
        except Exception as error:
            raise ValueError(
                f"the model failed on made-up inputs ({type(error).__name__}: {error}): "
                "correct handler.inputs, or declare handler.outputs so that none are made up"
            ) from error

    def _made_up(self, rows: int, length: int) -> dict[str, torch.Tensor]:
        inputs = {}
        for name, spec in self.inputs.items():
            free = [rows if self.batched else length, *[length] * len(spec.shape)]
            shape = [size if size >= 0 else free[axis] for axis, size in enumerate(spec.shape)]
            inputs[name] = to_torch(spec.sample(shape)).to(self.device)
        return inputs


def _halve_weights(model: torch.nn.Module, half: torch.dtype) -> None:
    """Buffers such as rotary frequencies keep their precision, unless they stand beside weights, as in a batch norm."""
    for part in model.modules():
        weights = list(part.parameters(recurse=False))
        if weights:
            for tensor in (*weights, *part.buffers(recurse=False)):
                if tensor.dtype == torch.float32:
                    tensor.data = tensor.data.to(half)


def _takes_by_keyword(model: Any, inputs: list[str]) -> bool:
    """Whether the model's forward knows the inputs by name. A sole input may have any name, and goes by position."""
    if isinstance(model, torch.jit.ScriptModule):
        names = [argument.name for argument in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    else:
        parameters = inspect.signature(model.forward).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return True
        names = list(parameters)
    if set(inputs) <= set(names):
        return True
    if len(inputs) > 1:
        raise ValueError(f"handler.inputs names {inputs}, but the model's forward takes {names}")
    return False


def _find_files(folder: Path) -> tuple[Path, Path | None]:
    manifest = folder / "MAR-INF" / "MANIFEST.json"
    named = json.loads(manifest.read_bytes())["model"] if manifest.is_file() else {}
    model_file = folder / named["modelFile"] if "modelFile" in named else None
    if model_file is None and (folder / "model.py").is_file():
        model_file = folder / "model.py"
    if "serializedFile" in named:
        return folder / named["serializedFile"], model_file
    found = sorted(path for path in folder.iterdir() if path.suffix in PYTORCH_WEIGHTS)
    if len(found) != 1:
        raise ValueError(f"expected --model to be one file of weights, found {[path.name for path in found]}")
    return found[0], model_file


def _load_whole(weights: Path, device: torch.device, trusted: bool) -> Any:
    """Loads TorchScript, or a module that was pickled whole."""
    if zipfile.is_zipfile(weights):
        with zipfile.ZipFile(weights) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                if not trusted:
                    check_script(weights)
                with warnings.catch_warnings(action="ignore"):  # deprecated, but it is what the user has
                    return torch.jit.load(weights, map_location=device)
    saved = None if weights.suffix == ".safetensors" else load_checkpoint(weights, trusted, mmap=device.type != "cpu")
    if isinstance(saved, torch.nn.Module):
        return saved
    raise ValueError(
        f"{weights.name} is neither a .pt2 program nor TorchScript: if it holds weights, "
        "add --model-file with the Python file that defines the module"
    )


def _build(make: Callable[[], torch.nn.Module], folder: Path, device: torch.device) -> torch.nn.Module:
    """Builds the model on the device, so that its weights never fill the host's memory."""
    # Code that sets a seed may count on the numbers that follow, and a GPU draws other ones.
    if device.type != "cpu" and not any(b"seed" in file.read_bytes() for file in folder.glob("*.py")):
        try:
            with device:
                return make().to(device)
        except Exception as error:  # as when a constructor hands a tensor to numpy
            give_up("building the model on the GPU", error)
    return make().to(device)


def _load_eager(
    model_file: Path,
    weights: Path,
    options: Mapping[str, Any],
    precision: Precision,
    trusted: bool,
    device: torch.device,
) -> torch.nn.Module:
    if str(model_file.parent) not in sys.path:  # only a Harness has not put the folder there already
        sys.path.insert(0, str(model_file.parent))
    code = importlib.import_module(model_file.stem)
    classes = {
        name: found
        for name, found in inspect.getmembers(code, inspect.isclass)
        if issubclass(found, torch.nn.Module) and found.__module__ == code.__name__
    }
    chosen = options["model_class"] or (next(iter(classes)) if len(classes) == 1 else "")
    if not callable(getattr(code, chosen, None)):
        raise ValueError(f"{model_file.name} defines the modules {list(classes)}: name one as handler.model_class")
    model = _build(partial(getattr(code, chosen), **options["init"]), model_file.parent, device)
    if weights.suffix == ".safetensors":
        importlib.import_module("safetensors.torch").load_model(model, weights)
        return model
    state = load_checkpoint(weights, trusted, mmap=device.type != "cpu")
    if isinstance(state, torch.nn.Module):
        state = state.state_dict()
    state = state.get("state_dict", state.get("model_state_dict", state))
    model.load_state_dict(state)
    saved = list(filter(torch.is_tensor, state.values()))
    if precision.follows_checkpoint and saved:
        precision.name = saved_precision(max(saved, key=torch.numel).dtype)
    return model
