"""Calls the hooks that run on the device: under the model's settings of torch, and with their results in one form."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import nullcontext
from types import GeneratorType
from typing import Any, Protocol

import torch

from v2serve.batching.batch import Batch, as_list
from v2serve.batching.cuda import check_context, has_context
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS, in_this_process
from v2serve.envelopes.messages import Request
from v2serve.envelopes.outputs import is_mapping

from .settings import RuntimeSettings
from .torch_settings import drop_broken_native_jit

Handle = Callable[[Any, Any], Any]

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
        self._torch_settings = settings.precision.torch_settings if settings.precision.on_gpu else None
        if self._torch_settings:
            drop_broken_native_jit(settings.transfer.device)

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
                if self._torch_settings is None:
                    return in_this_process(hook, *arguments)
                with self._torch_settings.applied():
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
        if self._torch_settings is None:
            if self._half is None:
                return in_this_process(hook, *arguments)
            with torch.autocast(self._device, self._half):
                return in_this_process(hook, *arguments)
        # The cache of cast weights would be freed under a recorded graph.
        autocast = torch.autocast(self._device, self._half, cache_enabled=False) if self._half else nullcontext()
        with self._torch_settings.applied(), autocast:
            return in_this_process(hook, *arguments)

    def _named(self, result: Any) -> Mapping[str, Any]:
        return result if is_mapping(result) else {self._sole_output: result}


def guarded(handle: Handle, context: Any, settings: RuntimeSettings | None = None) -> Handle:
    """Wraps a `handle` that takes whole batches, so that the call which breaks the CUDA context ends the worker.

    The device is asked after each call, as the handler may have swallowed the error, or not have seen it yet.
    A `Handler` gives its `settings`. A stock handler has none, and finds torch's switches as it left them.
    """
    gpu_id = context.system_properties.get("gpu_id")
    if gpu_id is None and not has_context():
        return handle
    applied = settings.precision.torch_settings.applied if settings and settings.precision.on_gpu else nullcontext

    def call(data: Any, context: Any) -> Any:
        try:
            with applied():
                results = in_this_process(handle, data, context)
        except HANDLER_FAULTS:
            check_context(gpu_id)
            raise
        check_context(gpu_id)
        return results

    return call


def _autocast_of(device: str) -> tuple[bool, torch.dtype, bool]:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled()


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype, caches: bool) -> None:
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(caches)
