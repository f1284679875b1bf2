"""What a model did between two readings of the server's status."""

from dataclasses import dataclass
from typing import Any

from v2serve.envelopes.errors import Kind
from v2serve.envelopes.stats import STAGES


@dataclass(frozen=True)
class Work:
    model: dict[str, Any]
    """Its entry in the later reading."""
    counts: dict[str, float]
    seconds: float
    front_share: float
    """Of one core, for all models."""

    @classmethod
    def between(cls, before: dict[str, Any] | None, after: dict[str, Any], model: dict[str, Any]) -> "Work":
        """With no `before`, since the server's start."""
        before = before or {"models": [], "seconds": 0, "front_seconds": 0}
        same = [own for own in before["models"] if (own["name"], own["version"]) == (model["name"], model["version"])]
        earlier, seconds = same[0].get("counts", {}) if same else {}, after["seconds"] - before["seconds"]
        counts = {name: count - earlier.get(name, 0) for name, count in model["counts"].items()}
        return cls(model, counts, seconds, (after["front_seconds"] - before["front_seconds"]) / seconds)

    @property
    def failed(self) -> float:
        return sum(self.counts[kind.name.lower()] for kind in Kind)

    @property
    def requests(self) -> float:
        return self.counts["ok"] + self.counts["cancelled"] + self.failed

    @property
    def stage_shares(self) -> dict[str, float]:
        """Of the workers' time, the largest first."""
        total = sum(self.counts[stage] for stage in STAGES) or 1
        return {stage: self.counts[stage] / total for stage in sorted(STAGES, key=lambda own: -self.counts[own])}

    def per_forward(self, what: str) -> float:
        return self.counts[f"forward_{what}"] / (self.counts["forwards"] or 1)

    def milliseconds(self, what: str) -> float:
        """For each request."""
        return 1000 * self.counts[what] / (self.requests or 1)

    def busy(self, role: str) -> float:
        processes = len(self.model["devices"]) * (self.model["feeders"] if role == "feeders" else 1)
        # TorchServe's workers report only their stages.
        seconds = self.counts[role] or (sum(map(self.counts.__getitem__, STAGES)) if not self.model["feeders"] else 0)
        return min(1.0, seconds / self.seconds / processes) if processes else 0.0
