"""What one batch of requests cost. Each stage adds its part."""

from contextvars import ContextVar
from dataclasses import dataclass, field

STAGES = ("decode", "prepare", "fill", "forward", "finish", "encode")
TOKEN_KINDS = ("prompt", "cached", "generated")


@dataclass(slots=True)
class BatchStats:
    seconds: dict[str, float] = field(default_factory=dict)
    """Time by stage."""
    forwards: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Each forward's requests, rows, real cells, and cells with padding and filler."""
    first_chunks: list[float] = field(default_factory=list)
    """Seconds from a request's arrival."""
    later_chunks: list[float] = field(default_factory=list)
    """Seconds from the chunk before."""
    tokens: dict[str, int] = field(default_factory=dict)
    """Counts of generation's tokens, by their kind in TOKEN_KINDS."""

    def add_tokens(self, kind: str, count: int) -> None:
        self.tokens[kind] = self.tokens.get(kind, 0) + count

    def add_time(self, stage: str, seconds: float) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0.0) + seconds


active_stats: ContextVar[BatchStats | None] = ContextVar("active_stats", default=None)


def current_stats() -> BatchStats:
    return active_stats.get() or BatchStats()
