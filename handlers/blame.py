"""Tells from a failure which hook it began in, and whether any request could have avoided it."""

import re
import traceback

from v2serve.batching.batch import NotInBatch, was_read
from v2serve.envelopes.errors import BadOutput

from .handler import Handler, overrides
from .hooks import DeviceHooks
from .stages import Stages

_HOOKS = {
    Stages.prepare.__code__: "prepare",
    DeviceHooks.forward.__code__: "forward",
    DeviceHooks._yielded.__code__: "forward",
    DeviceHooks.join.__code__: "join",
    DeviceHooks.step.__code__: "step",
    Stages.take.__code__: "finish",
    Stages.finish.__code__: "finish",
}
# What torch says of shapes and dtypes, which no value can change.
_MISFIT = re.compile(
    "cannot be multiplied|size of tensor|same dtype|scalar type|invalid for input of size|Dimension out of range"
)


def failed_hook(error: BaseException) -> str | None:
    hooks = [_HOOKS[frame.f_code] for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code in _HOOKS]
    return hooks[-1] if hooks else None


def fails_every_request(handler: Handler, error: BaseException) -> bool:
    """Certainly so: `forward` asks for an input that no request can have."""
    return isinstance(error, NotInBatch) and not overrides(handler, "prepare") and error.name not in handler.inputs


def is_no_fault_of_the_input(handler: Handler, error: BaseException) -> bool:
    """Of a made-up request's failure: whether a real request of the same form would have failed too."""
    has_one_form = not any(spec.optional for spec in handler.inputs.values())
    if isinstance(error, NotInBatch):
        return has_one_form or fails_every_request(handler, error)
    batches = [
        frame.f_locals["batch"]
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if _HOOKS.get(frame.f_code) == "forward"
    ]
    if batches and not was_read(batches[0]):
        return True
    has_one_shape = not overrides(handler, "prepare") and not any(
        -1 in own.shape[1:] for own in handler.inputs.values()
    )
    is_fixed = has_one_form and has_one_shape and all(own.default is not None for own in handler.params.values())
    # A text's content, or a lookup that gives None, can decide what fails and how.
    if not is_fixed or "NoneType" in str(error) or any(own.datatype == "BYTES" for own in handler.inputs.values()):
        return False
    if isinstance(error, BadOutput):
        return not overrides(handler, "finish") and "shape" not in error.message
    return bool(batches) and (isinstance(error, TypeError) or bool(_MISFIT.search(str(error))))
