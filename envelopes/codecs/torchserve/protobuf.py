"""Reads TorchServe's PredictionsRequest, in work that the limits bound."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from v2serve.envelopes.codecs.descriptors import TORCHSERVE_PACKAGE, message_class
from v2serve.envelopes.codecs.v2.protobuf_fields import top_fields
from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.limits import RequestLimits, active_limits
from v2serve.envelopes.messages import Buffer

_Request = message_class("PredictionsRequest", TORCHSERVE_PACKAGE)
_INPUT = 3


def read_head(body: Buffer, limits: RequestLimits) -> Any:
    """The request without its input."""
    return _parse(body, limits, with_input=False)


def read_fields(body: Buffer) -> dict[str, bytes]:
    """The fields are sorted by name, as a protobuf map has no order."""
    return dict(sorted(_parse(body, active_limits.get(), with_input=True).input.items()))


def read_flags(body: Buffer, limits: RequestLimits, names: Sequence[str]) -> list[bool]:
    """Whether each of these fields of the input says "true", as those that mark a session's start and end do."""
    fields = _parse(body, limits, with_input=True).input
    return [name in fields and fields[name].lower() == b"true" for name in names]


def _parse(body: Buffer, limits: RequestLimits, with_input: bool) -> Any:
    try:
        view = memoryview(body)
        kept = (
            view[field.start : field.end] for field in top_fields(view, limits) if with_input or field.number != _INPUT
        )
        return _Request.FromString(b"".join(kept))
    except (DecodeError, IndexError, UnicodeDecodeError):
        raise InvalidRequest("the message is not a PredictionsRequest") from None
