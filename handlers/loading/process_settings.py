"""Undoes what a handler's imports and `load` changed in its host's process, once the model is closed."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from v2serve.runtime.torch_settings import enable_native_jit, native_jit_enabled

Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""Its getter and its setter."""


def _attribute(holder: object, name: str) -> Setting:
    return lambda: getattr(holder, name), lambda value: setattr(holder, name, value)


_root, _transformers = logging.getLogger(), logging.getLogger("transformers")
_SETTINGS: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    (native_jit_enabled, enable_native_jit),
    *(_attribute(torch.backends.cudnn, name) for name in ("allow_tf32", "benchmark", "deterministic")),
    _attribute(torch.backends.mkldnn, "enabled"),
    (lambda: _root.level, _root.setLevel),
    (lambda: _transformers.level or logging.WARNING, _transformers.setLevel),  # its import sets WARNING
    (lambda: _root.manager.disable, logging.disable),
]


@contextmanager
def undone_at_exit(resources: ExitStack) -> Iterator[None]:
    """When `resources` closes, each change made inside is undone, unless the host has changed the same thing since."""
    values, handlers, environment = [_read(get) for get, _ in _SETTINGS], _root.handlers[:], dict(os.environ)
    try:
        yield
    finally:
        for setting, before in zip(_SETTINGS, values, strict=True):
            resources.callback(_restore, setting, before, _read(setting[0]))
        for handler in set(_root.handlers) - set(handlers):
            resources.callback(_root.removeHandler, handler)
        for name, after in os.environ.items() - environment.items():
            resources.callback(_restore_variable, name, environment.get(name), after)


def _read(get: Callable[[], Any]) -> Any:
    with suppress(RuntimeError):  # torch refuses to read an old TF32 flag once its newer form has been set
        return get()


def _restore(setting: Setting, before: Any, after: Any) -> None:
    get, put = setting
    if before is not None and before != after and _read(get) == after:
        put(before)


def _restore_variable(name: str, before: str | None, after: str) -> None:
    if os.environ.get(name) != after:
        return
    if before is None:
        del os.environ[name]
    else:
        os.environ[name] = before
