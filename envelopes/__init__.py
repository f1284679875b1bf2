"""V2 messages, signatures, codecs and the envelope classes. No torch, no I/O."""

from v2serve.common.moved import keep_old_names

from .envelope import KServeV2Envelope
from .errors import InvalidRequest, V2Error
from .messages import Request, Response, Tensor
from .params import Param
from .signature import Spec
from .stock import StockHandlerEnvelope

__all__ = [
    "InvalidRequest",
    "KServeV2Envelope",
    "Param",
    "Request",
    "Response",
    "Spec",
    "StockHandlerEnvelope",
    "Tensor",
    "V2Error",
]

keep_old_names()
