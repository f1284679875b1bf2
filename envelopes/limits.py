"""How much one request may hold. A few bytes can stand for an object that costs a hundred times as much."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property

from .compression import DEFAULT_MAX_REQUEST_BYTES
from .errors import Kind, V2Error

DEFAULT_MAX_STRINGS = 1 << 17
DEFAULT_MAX_TENSORS = 1024
# Enough for the densest nesting that is in use, an image as lists of three, at the default size.
_LISTS_FOR_EACH_STRING = 64
# A tensor's name, datatype, shape and a few parameters.
_FIELDS_FOR_EACH_TENSOR = 16


@dataclass(frozen=True)
class RequestLimits:
    request_bytes: int = DEFAULT_MAX_REQUEST_BYTES
    strings: int = DEFAULT_MAX_STRINGS
    tensors: int = DEFAULT_MAX_TENSORS
    reply_bytes: int = sys.maxsize

    @cached_property
    def fields(self) -> int:
        """Strings and objects of any kind: the data, and what describes it."""
        return self.strings + _FIELDS_FOR_EACH_TENSOR * self.tensors

    @cached_property
    def lists(self) -> int:
        return _LISTS_FOR_EACH_STRING * self.strings

    def check_strings(self, count: int) -> None:
        if count > self.strings:
            raise self.too_many_strings()

    def check_tensors(self, count: int) -> None:
        if count > self.tensors:
            raise self.too_many_tensors()

    def too_many_strings(self) -> V2Error:
        return _over(f"{self.strings} strings or fields", "strings")

    def too_many_lists(self, most: int) -> V2Error:
        return _over(f"{most} lists", "strings")

    def too_many_tensors(self) -> V2Error:
        return _over(f"{self.tensors} tensors", "tensors")


def _over(limit: str, flag: str) -> V2Error:
    return V2Error(Kind.TOO_LARGE, f"the request holds more than the limit of {limit} (--max-request-{flag})")


_NO_LIMITS = RequestLimits(sys.maxsize, sys.maxsize, sys.maxsize)
active_limits: ContextVar[RequestLimits] = ContextVar("active_limits", default=_NO_LIMITS)
"""The envelope sets these while it works. A client that reads a reply has none."""
