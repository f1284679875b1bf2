"""Undoes what a handler's imports and `load` changed in its host's process, once the model is closed."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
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


@dataclass(eq=False)
class _Change:
    setting: Setting
    before: Any
    after: Any


_changes: list[_Change] = []
"""Those of all the open models, oldest first."""


@contextmanager
def undone_at_exit(resources: ExitStack) -> Iterator[None]:
    """When `resources` closes, each change made inside is undone, unless the host has changed the same thing since."""
    values, handlers, environment = [_read(get) for get, _ in _SETTINGS], _root.handlers[:], dict(os.environ)
    dtype, random_state = torch.get_default_dtype(), torch.get_rng_state()
    try:
        yield
        if torch.get_default_dtype() != dtype:
            raise ValueError(
                "the handler changes torch's default dtype, which would change the answers of all else in this "
                "process: give its tensors their dtype, or run it with v2serve.serve"
            )
    finally:
        torch.set_default_dtype(dtype)
        torch.set_rng_state(random_state)
        changes = [
            _Change(setting, before, _read(setting[0])) for setting, before in zip(_SETTINGS, values, strict=True)
        ]
        changes = [change for change in changes if change.before not in (None, change.after)]
        for name, after in os.environ.items() - environment.items():
            changes.append(_Change(_variable(name), environment.get(name), after))
        for change in changes:
            _changes.append(change)
            resources.callback(_undo, change)
        for handler in set(_root.handlers) - set(handlers):
            resources.callback(_root.removeHandler, handler)
        for handler in set(handlers) - set(_root.handlers):
            resources.callback(_root.addHandler, handler)


def _read(get: Callable[[], Any]) -> Any:
    with suppress(RuntimeError):  # torch refuses to read an old TF32 flag once its newer form has been set
        return get()


@cache
def _variable(name: str) -> Setting:
    def put(value: str | None) -> None:
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value

    return partial(os.environ.get, name), put


def _undo(change: _Change) -> None:
    later = [other for other in _changes[_changes.index(change) + 1 :] if other.setting is change.setting]
    _changes.remove(change)
    get, put = change.setting
    if later and later[0].before == change.after:  # that model is still open, and will put the first value back
        later[0].before = change.before
    elif _read(get) == change.after:
        put(change.before)
