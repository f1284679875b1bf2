"""What a handler's author imports."""

from v2serve.batching import Batch, Ragged
from v2serve.envelopes import InvalidRequest, Param, Request, Response, Spec
from v2serve.runtime.runs import CallError

from .handler import Handler
from .pipeline import Pipeline

__all__ = [
    "Batch",
    "CallError",
    "Handler",
    "InvalidRequest",
    "Param",
    "Pipeline",
    "Ragged",
    "Request",
    "Response",
    "Spec",
]
