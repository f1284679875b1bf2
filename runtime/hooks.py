"""Calls the hooks that run on the device: under the handler's autocast, and with their results in one form."""

from collections.abc import Callable, Generator, Mapping, Sequence
from types import GeneratorType
from typing import Any, Protocol

import torch

from v2serve.batching.batch import Batch, as_list
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.messages import Request
from v2serve.envelopes.outputs import is_mapping

from .settings import RuntimeSettings

_ENDED = object()


class Hooks(Protocol):
    """What the runtime calls of a `Handler`."""

    def prepare(self, request: Request) -> Mapping[str, Any]: ...

    def forward(self, batch: Batch) -> Any: ...

    def finish(self, request: Request, outputs: dict[str, Any]) -> Any: ...


class DeviceHooks:
    def __init__(self, handler: Hooks, settings: RuntimeSettings, sole_output: str) -> None:
        self._handler = handler
        self._stepper: Any = settings.stepper
        self._device = settings.transfer.device.type
        self._half = None if settings.precision.converted else settings.precision.half
        self._sole_output = sole_output

    def forward(self, batch: Batch) -> Any:
        result = self._call(self._handler.forward, batch)
        return self._yielded(result, batch) if type(result) is GeneratorType else self._named(result)

    def join(self, batch: Batch) -> None:
        self._call(self._stepper.join, batch)

    def step(self) -> tuple[Sequence[int], Mapping[str, Any], Sequence[Any]]:
        result = self._call(self._stepper.step)
        if not isinstance(result, tuple) or len(result) != 3:
            raise V2Error(Kind.INTERNAL, f"expected step to return (rows, outputs, done), got {type(result).__name__}")
        return as_list(result[0]), self._named(result[1]), as_list(result[2])

    def leave(self, rows: list[int]) -> None:
        self._call(self._stepper.leave, rows)

    def _yielded(self, generator: Generator[Any, None, None], batch: Batch) -> Generator[Mapping[str, Any], None, None]:
        """An autocast that one generator holds open across a `yield` must not reach the others."""
        device = self._device
        outside = _autocast_of(device)
        inside = (True, self._half, False) if self._half else outside

        def resume(hook: Callable[..., Any], *arguments: Any) -> Any:
            nonlocal inside
            _set_autocast(device, *inside)
            try:
                return in_this_process(hook, *arguments)
            finally:
                inside = _autocast_of(device)
                _set_autocast(device, *outside)

        try:
            while (result := resume(next, generator, _ENDED)) is not _ENDED:
                yield self._named(result)
        finally:
            resume(generator.close)

    def _call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        if self._half is None:
            return in_this_process(hook, *arguments)
        # The cache of cast weights would be freed under a recorded graph.
        with torch.autocast(self._device, self._half, cache_enabled=False):
            return in_this_process(hook, *arguments)

    def _named(self, result: Any) -> Mapping[str, Any]:
        return result if is_mapping(result) else {self._sole_output: result}


def _autocast_of(device: str) -> tuple[bool, torch.dtype, bool]:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled()


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype, caches: bool) -> None:
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(caches)
