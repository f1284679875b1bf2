"""Serves PyTorch models in batches. `load` runs one in this process, and `serve` starts a server for one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .in_process import Model, load
    from .local_server import Server, serve

__all__ = ["Model", "Server", "load", "serve"]

# Each is imported at its first use: the commands and the front import this package, and must not wait for torch.
_MODULES = {"Model": "in_process", "load": "in_process", "Server": "local_server", "serve": "local_server"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
