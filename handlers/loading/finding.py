"""Finds the class or function that an archive names as its handler."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib.abc import Loader
from pathlib import Path
from types import ModuleType
from typing import Any

from v2serve.common.archive_info import READY_MADE
from v2serve.common.onnx_files import graph_in
from v2serve.common.saved_models import is_image_encoder
from v2serve.handlers.handler import Handler
from v2serve.handlers.pipeline import Pipeline

from .developing import CopyLoader

_READY_MADE_MODULES = {
    "module": "module.handler",
    "embedding": "text.embedding",
    "pipeline": "text.pipeline",
    "generation": "generation.handler",
    "image": "vision.image",
    "detection": "vision.detection",
    "rerank": "text.rerank",
    "speech": "speech.handler",
}
_STOCK_HANDLER_NEEDS = ("captum", "torchvision")
# transformers imports torchvision if it is installed, and words the failure as that of one of its own classes.
_OTHER_TORCHVISION = "operator torchvision::nms does not exist"


def find_handler(reference: str, model_dir: Path, loader: Callable[[str, str], Loader] = CopyLoader) -> Any:
    """`reference` is a ready-made kind, FILE.py, FILE.py:NAME, or the name of one of TorchServe's handlers."""
    if reference in READY_MADE:
        path = _READY_MADE_MODULES[reference]
        if reference == "embedding" and is_image_encoder(model_dir):
            path = "vision.embedding"
        if reference == "module" and graph_in(model_dir):
            path = "onnx.handler"
        return _only_class(importlib.import_module(f"v2serve.handlers.ready_made.{path}"))
    file, _, name = reference.partition(":")
    module = _import(file, model_dir, loader)
    if name:
        if not hasattr(module, name):
            raise ValueError(f"{file} has no class or function named {name!r}")
        return getattr(module, name)
    return module.handle if hasattr(module, "handle") else _only_class(module)


def is_native(handler: object) -> bool:
    """Whether it is a `Handler` or a `Pipeline`, and not one that was written for TorchServe."""
    return isinstance(handler, type) and issubclass(handler, Handler | Pipeline)


def built_in_module(reference: str, model_dir: Path) -> str | None:
    """The module of TorchServe's own that the reference names, unless the archive has a file of that name."""
    name = _module_name(reference.partition(":")[0])
    if (model_dir / f"{name}.py").is_file() or not name.isidentifier():
        return None
    return f"ts.torch_handler.{name}" if importlib.util.find_spec(f"ts.torch_handler.{name}") else None


def explain(error: BaseException) -> str:
    """A failure to load, in one message."""
    text = "".join(traceback.format_exception_only(error)).strip()
    if _OTHER_TORCHVISION in "".join(traceback.format_exception(error)):
        return f"{text}: torchvision was built for another torch, so install the two together, from the same index"
    if isinstance(error, ModuleNotFoundError) and error.name:
        missing = error.name.partition(".")[0]
        text += f": install the package that provides {missing!r} where the model is served"
        if missing in _STOCK_HANDLER_NEEDS:  # an import reports only the first
            absent = [name for name in _STOCK_HANDLER_NEEDS if not importlib.util.find_spec(name)]
            text += f". Of what TorchServe's vision and text handlers need, these are missing: {', '.join(absent)}"
    return text


def _module_name(file: str) -> str:
    return file.removesuffix(".py").rpartition("/")[2]


def _import(file: str, model_dir: Path, loader: Callable[[str, str], Loader]) -> ModuleType:
    name = _module_name(file)
    path = os.fspath(model_dir / f"{name}.py")
    if not os.path.isfile(path):
        return importlib.import_module(built_in_module(file, model_dir) or name)
    if os.fspath(model_dir) not in sys.path:
        sys.path.insert(0, os.fspath(model_dir))
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]
    # It is imported by its path, so that an installed module of the same name cannot take its place.
    if name in sys.modules:
        name = f"archived_{name}"
    spec = importlib.util.spec_from_file_location(name, path, loader=loader(name, path))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _only_class(module: ModuleType) -> type:
    classes = {found for _, found in inspect.getmembers(module, inspect.isclass) if found.__module__ == module.__name__}
    handlers = [candidate for candidate in classes if hasattr(candidate, "handle") or is_native(candidate)]
    leaves = [one for one in handlers if not any(other is not one and issubclass(other, one) for other in handlers)]
    if len(leaves) == 1:
        return leaves[0]
    file = Path(module.__file__ or module.__name__).name
    if not leaves:
        raise ValueError(f"{file} defines no handler: expected a subclass of v2serve.handlers.Handler or Pipeline")
    names = sorted(leaf.__name__ for leaf in leaves)
    raise ValueError(f"{file} defines several handlers, {', '.join(names)}: choose one, as in {file}:{names[0]}")
