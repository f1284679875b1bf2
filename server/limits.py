"""The limits on bytes, and their counting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from v2serve.envelopes.compression import too_large
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.limits import DEFAULT_MAX_STRINGS, DEFAULT_MAX_TENSORS, RequestLimits

# A request of up to this many bytes is always admitted, so that no upload shuts out probes and small requests.
ALWAYS_ADMITTED = 16 << 10


@dataclass(frozen=True)
class SizeLimits:
    request_bytes: int
    queue_bytes: int
    strings: int = DEFAULT_MAX_STRINGS
    tensors: int = DEFAULT_MAX_TENSORS

    @property
    def small_message_bytes(self) -> int:
        """The limit for gRPC calls other than inference, which the front parses itself."""
        return min(self.request_bytes, max(256 << 10, self.request_bytes >> 8))

    @cached_property
    def of_a_request(self) -> RequestLimits:
        return RequestLimits(self.request_bytes, self.strings, self.tensors)


@dataclass(slots=True)
class Allowance:
    """The bytes that some requests hold together."""

    held: int = 0


class Claim:
    """One request's part of an allowance. Bytes count as they arrive, so an idle upload holds nothing."""

    __slots__ = ("_allowance", "_held", "_limits", "_when_full")

    def __init__(self, allowance: Allowance, limits: SizeLimits, when_full: Callable[[int, int], None]) -> None:
        """`when_full` is told the request's size, and how many bytes are lacking. It frees them, or raises."""
        self._allowance = allowance
        self._limits = limits
        self._when_full = when_full
        self._held = 0

    def hold(self, total: int) -> None:
        """Counts the request as `total` bytes, or raises if there is no room."""
        if total > self._limits.request_bytes:
            raise too_large(self._limits.request_bytes)
        others = self._allowance.held - self._held
        if others and total > ALWAYS_ADMITTED and others + total > self._limits.queue_bytes:
            self._when_full(total, min(total - self._held, others + total - self._limits.queue_bytes))
        self._held, self._allowance.held = total, others + total

    def release(self) -> None:
        self._allowance.held -= self._held
        self._held = 0


def refuse_arrival(size: int, lacking: int) -> None:
    raise too_much_arriving()


def too_much_arriving() -> V2Error:
    return V2Error(Kind.UNAVAILABLE, "too many bytes are arriving at once: try again later")
