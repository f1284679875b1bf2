"""V2 messages, signatures, codecs and the envelope classes. No torch, no I/O."""

from .envelope import KServeV2Envelope
from .errors import InvalidRequest, V2Error
from .messages import Request, Response, Tensor
from .params import Param
from .signature import Spec
from .stock.envelope import StockHandlerEnvelope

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
