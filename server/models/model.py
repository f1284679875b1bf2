"""One version of a model as the front sees it."""

import asyncio
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.observe.meters import ModelMetrics
from v2serve.server.pool.backend import ModelPlan, Runner
from v2serve.server.transport.limits import Allowance

from .store import Source


@dataclass(eq=False)
class Instance:
    """The result of one load. A reload makes a new one, and retires the old."""

    runner: Runner
    plan: ModelPlan
    scratch: Path
    calls: int = 0

    async def retire(self) -> None:
        try:
            while self.calls:
                await asyncio.sleep(0.02)
        finally:
            await self.runner.close()
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)


@dataclass(eq=False)
class Model:
    name: str
    version: str
    metrics: ModelMetrics
    source: Source
    instance: Instance | None = None
    plan: ModelPlan | None = None
    """Of its last load. It may have no workers."""
    is_parked: bool = False
    """It was asked to have no workers."""
    successor: "Model | None" = None
    """Set when a load leaves it out. A request that is still arriving, and named no version, goes there."""
    loading: bool = True
    failure: str = ""
    allowance: Allowance = field(default_factory=Allowance)

    @property
    def ready(self) -> bool:
        return self.instance is not None and self.instance.runner.ready

    @property
    def is_stock(self) -> bool:
        return self.instance is not None and self.instance.runner.info.is_stock

    @property
    def workers(self) -> int:
        return len(self.instance.runner.workers) if self.instance else 0

    @property
    def processes(self) -> dict[tuple[int, str], int]:
        """How many it has, by worker and role."""
        if self.instance is None:
            return {}
        counts = {"runner": 1, "feeders": self.instance.plan.feeders}
        return {(own.slot, role): n for own in self.instance.runner.workers for role, n in counts.items() if n}

    @property
    def url(self) -> str:
        return self.source.path.name

    @property
    def reason(self) -> str:
        """Why it is not ready."""
        if self.instance is None:
            return "it is loading" if self.loading else self.failure
        return "" if self.ready else "its workers are restarting"

    def loaded(self) -> Instance:
        if self.successor:
            return self.successor.loaded()
        if self.instance is None:
            raise V2Error(Kind.UNAVAILABLE, f"model {self.name!r} is not ready: {self.reason}")
        return self.instance
