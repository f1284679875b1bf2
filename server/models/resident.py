"""Joins an instance to its entry in the memory budget: its settings, its work, its size and its waiting callers."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import cast

import psutil

from v2serve.common.settings import Unloading, max_wait_in
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ModelInfo
from v2serve.server.pool.backend import ModelPlan, Pool

from .budget import RAM, Entry, Sizes, State
from .instance import ColdPool, Instance
from .loader import Prepared
from .memory_use import ModelUse, resident_bytes
from .model_sizes import CUDA_CONTEXT_BYTES, ModelSizes, gpu_name
from .sessions import ModelSessions

# A model is measured again once its processes have grown or shrunk by this much.
_BYTES_NOTICED = 2 << 20


class Resident:
    def __init__(
        self, prepared: Prepared, sessions: ModelSessions, sizes: ModelSizes, on_waiter: Callable[[], None]
    ) -> None:
        self.deployment, self._sessions = prepared.deployment, sessions
        settings = self.deployment.model.settings
        self.instance = Instance(
            cast(Pool, ColdPool(ModelInfo())),
            self.deployment.plan,
            prepared.scratch,
            self.deployment.model.version,
            handler=self.deployment.model.info.handler,
            has_info=False,
            is_closed=True,
            on_waiter=on_waiter,
        )
        unloading = Unloading.parse(settings)
        self.entry = Entry(self.deployment.name, unloading.is_kept, unloading.idle_seconds)
        self.max_wait = max_wait_in(settings)
        self.is_retired = False
        self.change: asyncio.Task[None] | None = None
        """Its last load or unload."""
        self.holds = 0
        """How many operators' changes keep it loaded."""
        self.extra: Entry | None = None
        """The workers that scaling is about to add."""
        self.stalled_since = math.inf
        self.failure, self.failures, self.retry_at = "", 0, 0.0
        self._processes: list[psutil.Process] = []
        self._resident_bytes, self.measured_at = 0, 0.0
        self._files, self._sizes = prepared.files, sizes
        self._expected, self._most = Sizes(), Sizes()
        self._at_load: tuple[Sizes, Sizes, int] | None = None
        """Its size, its peak and the server's size, once all its workers have loaded."""

    def forecast(self, server_bytes: int) -> None:
        forecast = self._sizes.forecast(self._files, self.deployment.plan, server_bytes)
        self.entry.need, self.entry.least, self._expected = forecast
        self.entry.is_measured = bool(self._expected)

    def note_work(self, now: float) -> None:
        instance, began = self.instance, []
        first = next(iter(instance.requests), None)
        if first is not None:
            began.append(max(first.queued_at, first.arrived_at))
        if instance.pool.has_lasting_work:
            sessions = (session.began_at for session in self._sessions.table.open.values() if session.home is instance)
            began.append(next(sessions, now))
        if self.holds or (instance.waiters and not instance.is_closed):  # Those callers are about to send.
            began.append(now)
        self.entry.note_work(min(began, default=None), now)
        answered_at = now - max(0, time.time() - self.deployment.metrics.totals.last_at)
        self.entry.used_at = now if began else max(self.entry.used_at, answered_at)

    def room_for(self, plan: ModelPlan) -> tuple[Sizes, Sizes]:
        """Returns how much more it will probably take with this plan's workers, and how much more at least."""
        now, then = (self._sizes.estimate(self._files, each) for each in (self.deployment.plan, plan))
        return then.need - now.need, then.least - now.least

    def may_have_changed(self) -> bool:
        if self._at_load is None or (self.deployment.plan.gpus and self._on_gpus() - self.entry.used):
            return True
        return abs(resident_bytes(self._processes) - self._resident_bytes) > _BYTES_NOTICED

    def start_counting(self) -> None:
        """Is called when its workers are new, or their number has changed."""
        self._most, self._at_load = Sizes(), None

    def count(self, use: ModelUse, server_bytes: int) -> None:
        """What it once took stays set aside, as a cache or a large batch will probably take it again."""
        entry, workers = self.entry, self.instance.pool.workers
        entry.used = self.instance.memory = Sizes({RAM: max(1, use.size)}) + self._on_gpus()
        self._processes, self._resident_bytes, self.measured_at = use.processes, use.resident, time.monotonic()
        self._most |= entry.used
        if self._at_load is None and all(worker.is_ready for worker in workers):
            self._at_load = entry.used, entry.used | Sizes({RAM: use.peak}), server_bytes
        if self._at_load:
            entry.reserved = self._most | (self._expected & entry.reserved)
            self._sizes.remember(self._files, self.deployment.plan, *self._at_load, self._most)
        else:
            entry.reserved |= self._most

    def _on_gpus(self) -> Sizes:
        sizes = Sizes()
        for worker in self.instance.pool.workers:
            reported = self.deployment.metrics.gpu_bytes.get(worker.slot)
            if worker.gpu is not None and reported:
                sizes[gpu_name(worker.gpu)] += CUDA_CONTEXT_BYTES + reported["reserved"]
        return sizes

    def open(self) -> None:
        """Is called when its workers have loaded."""
        instance = self.instance
        instance.has_info, instance.is_closed, instance.problem, self.failures, self.retry_at = True, False, "", 0, 0.0
        if instance.pool.info.sessions:
            self._sessions.is_used = True
        self.let_in()

    def go_cold(self) -> Pool:
        """Returns the pool, which the caller closes."""
        instance, pool = self.instance, self.instance.pool
        instance.pool, instance.is_closed = cast(Pool, ColdPool(pool.info)), True
        instance.memory = Sizes()
        return pool

    def let_in(self) -> None:
        for opened in self.instance.waiters:
            if not opened.done():
                opened.set_result(None)

    def turn_away(self, problem: str, came_before: float = math.inf) -> None:
        for opened, came_at in self.instance.waiters.items():
            if came_at <= came_before and not opened.done():
                opened.set_exception(V2Error(Kind.UNAVAILABLE, f"model {self.entry.name!r} is not ready: {problem}"))

    @property
    def is_loaded(self) -> bool:
        return self.entry.state is State.LOADED

    @property
    def has_callers(self) -> bool:
        return any(not opened.done() for opened in self.instance.waiters)

    @property
    def has_timer(self) -> bool:
        return bool(self.instance.problem) or (self.is_loaded and self.entry.idle_timeout < math.inf)
