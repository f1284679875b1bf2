"""Refuses a model's file that would run code of its author's choice, unless `--trust-remote-code` was given.

`torch.export.load` has no `weights_only`. It unpickles, loads compiled libraries, evaluates shape expressions and
guards, and pastes names into the Python that it generates. So a `.pt2` is inspected before torch opens it.
"""

import ast
import importlib
import io
import json
import math
import os
import re
import zipfile
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from v2serve.common.archive_info import INFO_FILE, ArchiveInfo

_NAMESPACES = (
    *("aten", "prims", "export", "profiler", "mkldnn", "onednn", "torchao", "torchvision"),
    *("quantized", "_quantized", "quantized_decomposed"),
)
_FILE_OPERATORS = ("save", "from_file")
_CONTROL_FLOW = (
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "invoke_subgraph", "flex_attention", "out_dtype"),
    *("wrap", "wrap_with_set_grad_enabled", "wrap_with_autocast", "hints_wrapper", "strict_mode", "with_effects"),
    *("auto_functionalized", "auto_functionalized_v2"),
)
_PLAIN_FUNCTION = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|[lg][te]|and_|or_|not_|[lr]shift)"
    r"|math\.[a-z]\w*|torch\._?sym_\w+"
    r"|torch\._functorch\.predispatch\.\w+"
)
_GUARD_FUNCTIONS = (
    *("min", "max", "abs", "round", "int", "float", "bool"),
    *("IsNonOverlappingAndDenseIndicator", "cast_symbool_to_symint_guardless"),
)
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List, ast.keyword),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)


class _NeedsTrust(Exception):
    """The message says what in the file would be run."""


def is_trusted(model_dir: Path) -> bool:
    file = model_dir / INFO_FILE
    return file.is_file() and ArchiveInfo.parse(file.read_text(encoding="utf-8")).trust_remote_code


def refusal(file: Path, reason: object) -> ValueError:
    return ValueError(
        f"{file.name} cannot be loaded weights-only, as {reason}. "
        "If you trust its author with this machine, give `pack` or `serve` --trust-remote-code"
    )


def load_checkpoint(file: Path, trusted: bool, mmap: bool = False) -> Any:
    """Loads what `torch.save` wrote. With `mmap` the tensors stay in the file, if its format allows that."""
    mmap = mmap and zipfile.is_zipfile(file)
    if trusted:
        return torch.load(file, map_location="cpu", weights_only=False, mmap=mmap)
    try:
        return _unpickle("it", file, mmap)
    except _NeedsTrust as reason:
        raise refusal(file, f"{reason} (torch.save(model.state_dict(), ...) writes a file that can)") from None


def check_program(file: Path) -> None:
    """Checks both layouts of a `.pt2`, each with the reader that torch uses for it: one file can be both."""
    importlib.import_module("torch._export.serde.serialize")  # it registers operators
    try:
        _check_current_layout(file)
        _check_old_layout(file)
    except _NeedsTrust as reason:
        raise refusal(file, reason) from None
    except (zipfile.BadZipFile, RuntimeError, SyntaxError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{file.name} is damaged, or is not from torch.export.save: {error}") from None


def check_script(file: Path) -> None:
    """TorchScript runs no Python, but it has operators for files, and its `__setstate__` runs during the load."""
    names = "|".join(_FILE_OPERATORS)
    reader: Any = torch._C.PyTorchFileReader(os.fspath(file))
    for record in reader.get_all_records():
        if record.lower().endswith(".py"):
            code = reader.get_record(record).decode(errors="replace")
            if found := re.search(rf"(?<!\bself)\.\s*({names})\b|\b({names})\s*\(", code):
                raise refusal(file, f"its TorchScript calls {found[1] or found[2]}, which opens files")


def _check_current_layout(file: Path) -> None:
    try:
        reader: Any = torch._C.PyTorchFileReader(os.fspath(file))
    except RuntimeError:
        return
    records = reader.get_all_records()
    for record in records:
        if record.startswith("data/aotinductor/"):
            raise _NeedsTrust(f"it holds code compiled by AOTInductor ({record})")
        if record.startswith("models/"):
            name = record.removeprefix("models/")[: -len(".json")]
            _check_graph(json.loads(reader.get_record(record)))
            _check_sample_inputs(reader.get_record(f"data/sample_inputs/{name}.pt"))
            for kind in ("weights", "constants"):
                if (whole := f"data/{kind}/{name}.pt") in records:
                    _unpickle(whole, reader.get_record(whole))
                else:
                    _check_payloads(reader.get_record, kind, name)


def _check_payloads(read: Callable[[str], bytes], kind: str, model: str) -> None:
    for name, payload in json.loads(read(f"data/{kind}/{model}_{kind}_config.json"))["config"].items():
        if kind == "constants" and not payload["path_name"].startswith("tensor_"):
            raise _NeedsTrust(f"its constant {name!r} is a pickled object")
        if payload["use_pickle"]:
            _unpickle(f"its tensor {name!r}", read(os.path.join(f"data/{kind}/", payload["path_name"])))


def _check_old_layout(file: Path) -> None:
    """torch wrote this layout up to 2.7."""
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name == "serialized_exported_program.json":
                _check_graph(json.loads(archive.read(name)))
            elif name == "serialized_example_inputs.pt":
                _check_sample_inputs(archive.read(name))
            elif name.startswith(("serialized_state_dict.", "serialized_constants.")):
                _unpickle(name, archive.read(name))


def _unpickle(what: str, saved: bytes | Path, mmap: bool = False) -> Any:
    if saved == b"":
        return None
    try:
        return torch.load(io.BytesIO(saved) if isinstance(saved, bytes) else saved, "cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # the unpickler raises many kinds
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise _NeedsTrust(f"{what} holds a pickle that calls {needed[1]}") from None
        raise _NeedsTrust(f"{what} is damaged or holds more than tensors ({type(error).__name__})") from None


def _check_sample_inputs(saved: bytes) -> None:
    for path, _ in pytree.tree_leaves_with_path(_unpickle("its sample input", saved)):
        for step in path:
            if isinstance(step, pytree.MappingKey):
                _check_text(str(step.key))
                if not isinstance(step.key, str | int):
                    raise _NeedsTrust(f"its sample input has the key {step.key!r}")


def _check_graph(value: Any, field: str = "", in_node: bool = False) -> None:
    """Checks each string of the program's JSON, by what torch does with the field that holds it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            is_note = field == "metadata" and isinstance(inner, str)
            if not is_note:
                _check_graph(inner, key, in_node or key == "nodes")
    elif isinstance(value, list):
        for inner in value:
            _check_graph(inner, field, in_node)
    elif not isinstance(value, str) or (in_node and field in ("as_string", "as_strings")):
        return  # torch quotes an operator's arguments properly
    elif field in ("target", "as_operator"):
        _check_operator(value)
    elif field in ("in_spec", "out_spec"):
        _check_nesting(json.loads(value))
    elif field == "expr_str":
        _require(_is_shape(ast.parse(value, mode="eval")), "the shape", value)
    elif field == "guards_code":
        _require(not re.search(r'["\\#\r\n]', value) and _is_guard(ast.parse(value, mode="eval")), "the guard", value)
    elif field in ("name", "as_name", "forward_arg_names"):
        _require(not value or value.isidentifier(), "the name", value)
    else:
        _check_text(value)


def _require(is_harmless: object, what: str, text: str) -> None:
    if not is_harmless:
        raise _NeedsTrust(f"torch would run {what} {text[:200]!r} as Python")


def _check_text(text: str) -> None:
    """torch puts such text between quotes without escaping it, or follows it as a path of attributes."""
    _require(not re.search(r"""['"\\\r\n]|(^|\.)__\w+__(\.|$)""", text), "the text", text)


def _check_operator(name: str) -> None:
    parts = name.split(".")
    if _PLAIN_FUNCTION.fullmatch(name) and not parts[-1].startswith("__"):
        return
    if parts[:3] == ["torch", "ops", "higher_order"] and len(parts) == 4 and parts[3] in _CONTROL_FLOW:
        return
    if parts[:2] == ["torch", "ops"] and len(parts) == 5 and parts[2] in _NAMESPACES:
        try:
            found = attrgetter(name.removeprefix("torch."))(torch)
        except AttributeError:
            raise ValueError(f"the program calls {name}, which this torch does not have") from None
        if isinstance(found, torch._ops.OpOverload) and parts[3] not in _FILE_OPERATORS:
            return
    raise _NeedsTrust(f"it calls {name[:200]!r}, which is not one of torch's operators on tensors")


def _check_nesting(value: Any) -> None:
    """Checks how arguments or results are nested. torch imports the module that an enum or a defaultdict names."""
    if isinstance(value, dict):
        if value.keys() & {"__enum__", "default_factory_module"}:
            raise _NeedsTrust("its inputs or outputs name a Python module to import")
        for key, inner in value.items():
            is_json = key == "context" and isinstance(inner, str) and inner.lstrip().startswith(("[", "{", '"'))
            _check_nesting(json.loads(inner) if is_json else inner)
    elif isinstance(value, list):
        for inner in value:
            _check_nesting(inner)
    elif isinstance(value, str):
        _check_text(value)


def _is_shape(node: ast.AST) -> bool:
    """Whether the code only builds a sympy expression. sympy evaluates text, except for a symbol's name or a number."""
    match node:
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], keywords):
            return bool(re.fullmatch(r"[a-z]+\d+|[-+.\de]+", text)) and all(map(_is_shape, keywords))
        case ast.Call(ast.Name(name), arguments, keywords):
            return _is_sympy_class(name) and all(map(_is_shape, [*arguments, *keywords]))
        case ast.Name(name):
            return bool(re.fullmatch(r"[a-z]{1,3}\d+|oo|zoo|int_oo|nan|true|false", name))
        case ast.Constant(value):
            return isinstance(value, int | float)
    return isinstance(node, _ARITHMETIC) and all(map(_is_shape, ast.iter_child_nodes(node)))


def _is_sympy_class(name: str) -> bool:
    sympy, of_torch = map(importlib.import_module, ("sympy", "torch.utils._sympy.functions"))
    found = getattr(of_torch, name, None) or getattr(sympy, name, None)
    is_class = isinstance(found, type) and issubclass(found, sympy.Basic)
    return is_class or name == "ExprCondPair" or name.startswith(("OpaqueUnaryFn_", "BitwiseFn_"))


def _is_guard(node: ast.AST) -> bool:
    """Whether the code is only arithmetic on the inputs' sizes."""
    match node:
        case ast.Call(ast.Attribute(source, "size" | "stride" | "storage_offset"), [], []):
            return _is_guard(source)
        case ast.Call(function, arguments, []):
            name = ast.unparse(function)
            is_plain = name in _GUARD_FUNCTIONS or re.fullmatch(r"math\.[a-z]\w*|torch\._?sym_\w+", name)
            return bool(is_plain) and all(map(_is_guard, arguments))
        case ast.Attribute(ast.Name("math"), name):
            return isinstance(getattr(math, name, None), float)
        case ast.Attribute(source, name):
            return not name.startswith("_") and _is_guard(source)
        case ast.Subscript(source, ast.Constant(str() | int())):
            return _is_guard(source)
        case ast.Name(name):
            return name in ("L", "inf")
        case ast.Constant(value):
            return isinstance(value, int | float)
    return isinstance(node, _ARITHMETIC) and all(map(_is_guard, ast.iter_child_nodes(node)))
