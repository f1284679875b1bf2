"""The limits on bytes, and their counting."""

from collections.abc import Callable
from dataclasses import dataclass

from v2serve.envelopes.compression import too_large
from v2serve.envelopes.errors import Kind, V2Error


@dataclass(frozen=True)
class SizeLimits:
    request_bytes: int
    queue_bytes: int


@dataclass(slots=True)
class Allowance:
    """The bytes that some requests hold together."""

    held: int = 0


class Claim:
    """One request's part of an allowance. Bytes count as they arrive, so an idle upload holds nothing."""

    __slots__ = ("_allowance", "_held", "_limits", "_refusal")

    def __init__(self, allowance: Allowance, limits: SizeLimits, refusal: Callable[[], V2Error]) -> None:
        self._allowance = allowance
        self._limits = limits
        self._refusal = refusal
        self._held = 0

    def hold(self, total: int) -> None:
        """The request has grown to `total` bytes."""
        if total > self._limits.request_bytes:
            raise too_large(self._limits.request_bytes)
        others = self._allowance.held - self._held
        if others and others + total > self._limits.queue_bytes:
            raise self._refusal()
        self._held, self._allowance.held = total, others + total

    def release(self) -> None:
        self._allowance.held -= self._held
        self._held = 0


def too_much_arriving() -> V2Error:
    return V2Error(Kind.UNAVAILABLE, "too many bytes are arriving at once: try again later")
