"""The `module` handler: a `torch.export` program, TorchScript, or a model file with its weights."""

import importlib
import inspect
import json
import sys
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from v2serve.batching.transfer import to_torch
from v2serve.common.settings import truth
from v2serve.handlers import Batch, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler
from v2serve.handlers.ready_made.half_precision import convert_weights
from v2serve.handlers.ready_made.prepack import prepack
from v2serve.handlers.ready_made.pretrained import read_options
from v2serve.runtime.precision import Precision, saved_precision

from .exported import Exported, name_outputs, spec_of
from .row_counts import accepted_rows
from .weights_only import check_script, is_trusted, load_checkpoint

_WEIGHTS = (".pt2", ".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".jit", ".ts")
_MOST_ROWS = 1 << 16
_HOW_TO_DECLARE = "give --config a YAML like  handler: {inputs: {x: {datatype: FP32, shape: [-1, 4]}}}"


class ModuleHandler(ReadyMadeHandler):
    _may_try = True

    def initialize(self, context: Any) -> None:
        batching = (getattr(context, "model_yaml_config", None) or {}).get("batching")
        self._may_try = not isinstance(batching, Mapping) or batching.get("retry") is not False
        super().initialize(context)

    def load(self) -> None:
        options = read_options(
            self.config, inputs={}, outputs=None, batched=True, init={}, model_class="", compile=None, prepack=True
        )
        weights, model_file = _find_files(self.model_dir)
        declared = _specs("inputs", options["inputs"])
        outputs = options["outputs"] or {}
        self.output_names = list(outputs)
        precision = self.runtime_settings.precision
        trusted = is_trusted(self.model_dir)
        self.exported = Exported(weights, self.device, trusted) if weights.suffix == ".pt2" else None
        if self.exported:
            self.model: Any = self.exported.module
            self._adopt_signature(self.exported, declared, options["batched"])
        else:
            if model_file:
                module = _load_eager(model_file, weights, options, precision, trusted)
            else:
                module = _load_whole(weights, self.device, trusted)
            self.model = module.to(self.device).eval()
            if not declared:
                raise ValueError(f"only a .pt2 file carries its signature: {_HOW_TO_DECLARE}")
            self.inputs, self.batched = declared, options["batched"]
            self._check_names()
        if isinstance(outputs, Mapping) and outputs:
            self.outputs = _specs("outputs", outputs)
        self._rows = self._accepted_rows() if self.batched else range(1, 4)
        if precision.follows_checkpoint and (self.exported or not model_file):
            precision.name = "fp32"  # a program runs in the dtypes that it was saved with
        if precision.half:
            self._halve()
        if options["compile"] and truth(options["compile"]) is not False:
            self.model = torch.compile(
                self.model, **(options["compile"] if isinstance(options["compile"], dict) else {})
            )
        elif options["prepack"] and not isinstance(self.model, torch.jit.ScriptModule):
            prepack(self.model)
        if not self.outputs:
            self.outputs = self._probe_outputs()

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if self.check_lengths and self.exported:
            for name, tensor in request.inputs.items():
                self.exported.check_lengths(name, tensor.shape, first_axis=int(self.batched))
        return super().prepare(request)

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return self._run(batch)

    def _accepted_rows(self) -> Sequence[int]:
        least, most = (self.exported.min_rows, self.exported.max_rows) if self.exported else (1, None)
        most = min(most or _MOST_ROWS, _MOST_ROWS)
        accepted: Sequence[int] = range(least, most + 1)
        if self._may_try:  # a model with side effects is not run on made-up data
            accepted = accepted_rows(lambda rows: self._run(self._trial(rows)), least, most)
        self.runtime_settings.accepted_rows = accepted
        return accepted

    def _halve(self) -> None:
        if not self.outputs:  # first, so that clients get the datatypes that the model was made with
            self.outputs = self._probe_outputs()
        convert_weights(self, self.model, lambda: self._run(self._trial(self._rows[:2][-1])))

    def _trial(self, rows: int) -> dict[str, torch.Tensor]:
        if not (self.exported and self.example):
            return self._made_up(rows, 32)
        example = {name: value.to(self.device, copy=True) for name, value in self.example.items()}
        return (
            {name: value[:1].repeat_interleave(rows, 0) for name, value in example.items()} if self.batched else example
        )

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self.exported:
            positional, keywords = self.exported.arrange(inputs)
        else:
            positional, keywords = (
                ((), dict(inputs)) if self.by_keyword else (tuple(map(inputs.__getitem__, inputs)), {})
            )
        named = name_outputs(self.model(*positional, **keywords), self.output_names)
        return {name: named[name] for name in self.output_names if name in named} if self.output_names else named

    def _adopt_signature(self, exported: Exported, declared: dict[str, Spec], batched: bool) -> None:
        if unknown := declared.keys() - exported.inputs.keys():
            raise ValueError(f"handler.inputs names {sorted(unknown)}, but the program takes {list(exported.inputs)}")
        self.inputs = exported.inputs | declared
        traced = exported.outputs(self.output_names)
        if unknown := set(self.output_names) - traced.keys():
            raise ValueError(f"handler.outputs names {sorted(unknown)}, but the program returns {list(traced)}")
        self.outputs = {name: traced[name] for name in self.output_names or traced}
        self.batched = batched and exported.batched
        self.check_lengths = exported.bounded_lengths
        if self.batched and exported.max_rows:
            self.batching = {"max_rows": min(exported.max_rows, 512)}
        if self.check_lengths and not declared:
            self.example = exported.example()

    def _check_names(self) -> None:
        if isinstance(self.model, torch.jit.ScriptModule):
            names = [argument.name for argument in self.model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
            takes_any = False
        else:
            parameters = inspect.signature(self.model.forward).parameters
            names = list(parameters)
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.check_lengths = False
        self.by_keyword = takes_any or set(self.inputs) <= set(names)
        if not self.by_keyword and len(self.inputs) > 1:  # a sole input may have any name
            raise ValueError(f"handler.inputs names {list(self.inputs)}, but the model's forward takes {names}")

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
            shape = [n if n >= 0 else length if axis or not self.batched else rows for axis, n in enumerate(spec.shape)]
            inputs[name] = to_torch(spec.sample(shape)).to(self.device)
        return inputs


def _specs(role: str, section: Mapping[str, Any]) -> dict[str, Spec]:
    specs = {}
    for name, fields in section.items():
        try:
            specs[name] = Spec(**fields)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"handler.{role}.{name}: expected a datatype and a shape, got {fields!r} ({error})"
            ) from None
    return specs


def _find_files(folder: Path) -> tuple[Path, Path | None]:
    manifest = folder / "MAR-INF" / "MANIFEST.json"
    named = json.loads(manifest.read_bytes())["model"] if manifest.is_file() else {}
    model_file = folder / named["modelFile"] if "modelFile" in named else None
    if model_file is None and (folder / "model.py").is_file():
        model_file = folder / "model.py"
    if "serializedFile" in named:
        return folder / named["serializedFile"], model_file
    found = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS)
    if len(found) != 1:
        raise ValueError(f"expected --model to be one file of weights, found {[path.name for path in found]}")
    return found[0], model_file


def _load_whole(weights: Path, device: torch.device, trusted: bool) -> Any:
    """TorchScript, or a module that was pickled whole."""
    if zipfile.is_zipfile(weights):
        with zipfile.ZipFile(weights) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                if not trusted:
                    check_script(weights)
                with warnings.catch_warnings(action="ignore"):  # deprecated, but it is what the user has
                    return torch.jit.load(weights, map_location=device)
    if weights.suffix != ".safetensors" and isinstance(saved := load_checkpoint(weights, trusted), torch.nn.Module):
        return saved
    raise ValueError(
        f"{weights.name} is neither a .pt2 program nor TorchScript: if it holds weights, "
        "add --model-file with the Python file that defines the module"
    )


def _load_eager(
    model_file: Path, weights: Path, options: Mapping[str, Any], precision: Precision, trusted: bool
) -> torch.nn.Module:
    if str(model_file.parent) not in sys.path:  # a server has put it there; `pack` and a test have not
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
    model: torch.nn.Module = getattr(code, chosen)(**options["init"])
    if weights.suffix == ".safetensors":
        importlib.import_module("safetensors.torch").load_model(model, weights)
        return model
    state = load_checkpoint(weights, trusted)
    if isinstance(state, torch.nn.Module):
        state = state.state_dict()
    state = state.get("state_dict", state.get("model_state_dict", state))
    model.load_state_dict(state)
    if precision.follows_checkpoint and (saved := [own for own in state.values() if torch.is_tensor(own)]):
        precision.name = saved_precision(max(saved, key=torch.numel).dtype)
    return model
