"""Runs one request through a handler as it loads, so that the first client does not pay for it or meet its mistakes."""

import json
import logging
from typing import Any

from v2serve.batching.batch import NotInBatch
from v2serve.envelopes.errors import BadOutput, InvalidRequest
from v2serve.envelopes.messages import Request
from v2serve.envelopes.outputs import to_input
from v2serve.handlers.handler import Handler, overrides

from .finding import explain
from .sample_requests import made_up_pairs

logger = logging.getLogger("v2serve")

# Whatever the input was, these are mistakes in the code.
CODE_FAULTS = (NameError, ImportError, AttributeError)
WARM_UP_NOTE = "(This was the warm-up's request. If it is at fault, give the handler an `example` that works.)"


def warm_up(handler: Handler, context: Any, strict: bool, worked_before: bool) -> Request | None:
    """Returns the request, if it was answered. `worked_before` says that the code before an edit answered it."""
    if handler.example is not None:
        inputs = {name: to_input(name, value) for name, value in handler.example.items()}
    elif handler.inputs and handler.retry:  # a handler with side effects is not run on made-up data
        inputs = handler.runtime_stages.signature.made_up_inputs()
    else:
        return None
    request = Request(inputs, "warm-up", dict(handler.example_parameters))
    error = _failure_of(request, handler, context)
    if error is None:
        return request
    is_new_fault = worked_before and not isinstance(error, InvalidRequest)
    if handler.example is not None or is_new_fault or _fails_real_requests(handler, context, error, strict):
        if not isinstance(error, CODE_FAULTS):
            error.add_note(WARM_UP_NOTE)
        raise error
    logger.warning(
        "model %s was not warmed up, as a made-up request failed with %s. Give the handler an `example`.",
        context.model_name,
        json.dumps(explain(error)),
    )
    return None


def _failure_of(request: Request, handler: Handler, context: Any) -> BaseException | None:
    with handler.runtime_stages.cutting_streams_short():
        (result,) = handler.handle([request], context)
    return result if isinstance(result, BaseException) else None


def _fails_real_requests(handler: Handler, context: Any, error: BaseException, strict: bool) -> bool:
    """Whether the made-up values cannot be the cause. With `strict`, it is enough that they are unlikely to be."""
    if isinstance(error, CODE_FAULTS) or _is_failure_to_compile(error):
        return True
    has_prepare = overrides(handler, "prepare")
    has_one_form = not any(spec.optional for spec in handler.inputs.values())
    if isinstance(error, NotInBatch):
        return (not has_prepare and error.name not in handler.inputs) or (strict and has_one_form)
    # Where every request has the same numeric inputs, only their values are made up, and those rarely decide a type.
    is_fixed = all(spec.datatype != "BYTES" and -1 not in spec.shape[1:] for spec in handler.inputs.values())
    has_defaults = all(param.default is not None for param in handler.params.values())
    if not (strict and has_one_form and is_fixed and has_defaults) or has_prepare:
        return False
    if isinstance(error, BadOutput):
        return not overrides(handler, "finish") and "shape" not in error.message
    if type(error) not in (TypeError, RuntimeError):  # torch raises these for a wrong dtype or shape
        return False
    other_inputs = {name: to_input(name, value) for name, value in next(made_up_pairs(handler))[1].items()}
    return repr(_failure_of(Request(other_inputs, "warm-up"), handler, context)) == repr(error)


def _is_failure_to_compile(error: BaseException) -> bool:
    """`torch.compile` looks for its compiler only at the first forward."""
    return any(kind.__name__ in ("BackendCompilerFailed", "InductorError") for kind in type(error).__mro__)
