"""Where a pipeline's time goes."""

from dataclasses import dataclass


@dataclass(slots=True)
class CallTimes:
    """The sums over a pipeline's calls to one model."""

    calls: int = 0
    failed: int = 0
    seconds: float = 0.0
    queue_seconds: float = 0.0
    """The part of `seconds` that the calls spent in that model's queue."""
    waited_seconds: float = 0.0
    """How long the pipeline's requests waited for the model. Calls that one request has open together count once."""
