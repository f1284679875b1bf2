"""Reads the server's status, and works out what a model did between two readings."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from v2serve.envelopes.errors import Kind
from v2serve.envelopes.stats import STAGES
from v2serve.server.observe.call_times import CallTimes
from v2serve.server.options import STATUS_PATH

from .remote import Remote


class ModelStatus(Struct, frozen=True):
    """One version's row. The fields from `is_default` on are sent only while it has workers, or loads on demand."""

    name: str
    version: str
    state: str
    reason: str
    is_default: bool = False
    is_loaded: bool = True
    memory: dict[str, int] = {}
    loads: int = 0
    evictions: int = 0
    devices: list[str] = []
    precision: str | None = None
    feeders: int = 0
    takes_feeders: bool = False
    batch_size: int = 0
    delay_ms: int = 0
    unbatched_reason: str | None = None
    inputs: list[dict[str, Any]] = []
    optional: list[str] = []
    example: str | None = None
    counts: dict[str, float] = {}
    uses: list[str] = []
    calls: dict[str, CallTimes] = {}


class Reading(Struct, frozen=True):
    ready: bool = False
    seconds: float = 0
    front_seconds: float = 0
    models: list[ModelStatus] = []
    pinned: dict[str, Any] = {}
    memory: dict[str, dict[str, int]] = {}


def read_status(server: Remote) -> Reading:
    return msgspec.convert(server.ask(STATUS_PATH), Reading)


@dataclass(frozen=True)
class Activity:
    model: ModelStatus
    counts: dict[str, float]
    seconds: float
    front_share: float
    """The share of one core that the front used, for all models together."""

    @classmethod
    def between(cls, before: Reading, after: Reading, model: ModelStatus) -> "Activity":
        """`model` is a row of `after`. An empty `before` stands for the server's start."""
        same = (row.counts for row in before.models if (row.name, row.version) == (model.name, model.version))
        earlier = next(same, {})
        seconds = after.seconds - before.seconds
        counts = {name: count - earlier.get(name, 0) for name, count in model.counts.items()}
        return cls(model, counts, seconds, (after.front_seconds - before.front_seconds) / seconds)

    @property
    def failed(self) -> float:
        return sum(self.counts[kind.name.lower()] for kind in Kind)

    @property
    def requests(self) -> float:
        return self.counts["ok"] + self.counts["cancelled"] + self.failed

    @property
    def stage_shares(self) -> dict[str, float]:
        """Each stage's share of the workers' time, the largest first."""
        total = sum(self.counts[stage] for stage in STAGES) or 1
        return {
            stage: self.counts[stage] / total for stage in sorted(STAGES, key=self.counts.__getitem__, reverse=True)
        }

    def per_forward(self, what: str) -> float:
        return self.counts[f"forward_{what}"] / (self.counts["forwards"] or 1)

    def milliseconds_per_request(self, what: str) -> float:
        return 1000 * self.counts[what] / (self.requests or 1)

    def busy(self, role: str) -> float:
        processes = len(self.model.devices) * (self.model.feeders if role == "feeders" else 1)
        seconds = self.counts[role]
        if not seconds and not self.model.feeders:  # TorchServe's workers report only their stages.
            seconds = sum(self.counts[stage] for stage in STAGES)
        return min(1.0, seconds / self.seconds / processes) if processes else 0.0
