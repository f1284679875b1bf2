"""Keeps a model's Python modules apart from its host's and other models', which may have the same names."""

import builtins
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from .developing import CopyLoader

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_lock = threading.RLock()
_this_thread = threading.local()


def is_loading_here() -> bool:
    """Whether this thread is inside `visible`, where another model's load would wait for it forever."""
    return bool(getattr(_this_thread, "is_loading", False))


class PrivateModules:
    """The modules of one model's folder. They are in `sys.modules` only while it loads, or imports one of them."""

    def __init__(self, folder: Path, origins: Mapping[str, str]) -> None:
        """`origins` has the user's own path of each file, which tracebacks then show."""
        self._folder = os.fspath(folder)
        self._origins = {os.fspath(folder / name): origin for name, origin in origins.items()}
        names = {path.stem for path in folder.iterdir() if path.suffix == ".py" or path.is_dir()}
        self._names = names - sys.stdlib_module_names
        self._modules: dict[str, ModuleType] = {}
        self._is_visible = False
        # An import in a hook runs long after the load, so the model's code gets an import function of its own.
        self._builtins = {**vars(builtins), "__import__": self._import}

    def loader(self, name: str, path: str) -> CopyLoader:
        return _PrivateLoader(name, path, self._origins, self._builtins)

    @contextmanager
    def visible(self) -> Iterator[None]:
        with _lock:
            if self._is_visible:
                yield
                return
            path_before = sys.path[:]
            hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if self._is_in_the_way(name)}
            sys.modules.update(self._modules)
            sys.path.insert(0, self._folder)
            sys.path_hooks.insert(0, self._finder)
            self._is_visible = _this_thread.is_loading = True
            try:
                yield
            finally:
                self._is_visible = _this_thread.is_loading = False
                sys.path_hooks.remove(self._finder)
                sys.path[:] = path_before
                for folder in [folder for folder in sys.path_importer_cache if self._holds(folder)]:
                    del sys.path_importer_cache[folder]
                self._modules = {name: sys.modules.pop(name) for name in list(sys.modules) if self._is_ours(name)}
                sys.modules.update(hidden)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and name.partition(".")[0] not in self._names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.visible():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _finder(self, folder: str) -> machinery.FileFinder:
        if not self._holds(folder):
            raise ImportError
        sources: Any = (self.loader, machinery.SOURCE_SUFFIXES)
        return machinery.FileFinder(folder, (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), sources)

    def _holds(self, path: str) -> bool:
        return path == self._folder or path.startswith(self._folder + os.sep)

    def _is_in_the_way(self, name: str) -> bool:
        """An installed package that is imported already keeps its name, as it does in a worker."""
        top = name.partition(".")[0]
        return top in self._names and not _location(sys.modules.get(top)).startswith(_INSTALLED)

    def _is_ours(self, name: str) -> bool:
        top = name.partition(".")[0]
        return top.removeprefix("archived_") in self._names and self._holds(_location(sys.modules[name]))


class _PrivateLoader(CopyLoader):
    def __init__(self, name: str, path: str, origins: Mapping[str, str], private_builtins: dict[str, Any]) -> None:
        super().__init__(name, path, origins)
        self._builtins = private_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _location(module: ModuleType | None) -> str:
    """Its file, or for a package with no `__init__.py` its first folder."""
    fields = vars(module) if module else {}
    return str(fields.get("__file__") or next(iter(getattr(fields.get("__path__"), "_path", ())), ""))
