"""What a handler's author imports."""

from v2serve.batching import Batch, Ragged
from v2serve.envelopes import InvalidRequest, Param, Request, Response, Spec

from .handler import Handler

__all__ = ["Batch", "Handler", "InvalidRequest", "Param", "Ragged", "Request", "Response", "Spec"]
