"""Starts and ends models' workers as the memory budget decides, and measures them for it."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from v2serve.common.sizes import megabytes
from v2serve.server.observe.metrics import Metrics
from v2serve.server.pool.backend import SERVER_STOPPING, LoadError, ModelPlan
from v2serve.server.pool.children import back_off

from .budget import RAM, Budget, Entry, Sizes, State
from .instance import Instance
from .loader import Loader, Prepared
from .model_sizes import SERVER_BYTES, ModelSizes
from .resident import Resident
from .sessions import ModelSessions

logger = logging.getLogger("v2serve")

_BUSY_POLL_SECONDS, _POLL_SECONDS = 0.01, 0.25
# How often to look for growth, and how often while most of the budget is free.
_WATCH_SECONDS, _RELAXED_WATCH_SECONDS = 0.25, 2
_MOST_TIME_MEASURING = 0.02
_SAVE_SECONDS, _REFRESH_SECONDS = 5, 5
_SETTLE_SECONDS = 3
_A_DAY = 24 * 3600


class Residency:
    def __init__(self, loader: Loader, metrics: Metrics, uses_of: Callable[[Instance], list[Instance]]) -> None:
        """`uses_of` returns the instances that a pipeline's requests may wait for."""
        self.limits = loader.memory_limits
        self.sizes = ModelSizes()
        self.server_bytes = 0
        self._loader, self._uses_of = loader, uses_of
        self._budget = Budget(loader.parallel_loads)
        self._residents: dict[Entry, Resident] = {}
        self._of_instance: dict[Instance, Resident] = {}
        self._outcomes: dict[Entry, asyncio.Future[None]] = {}
        """What the start, or an operator's change, waits for."""
        self._has_loaded, self._watch_seconds = False, _WATCH_SECONDS
        self._changed, self._measuring = asyncio.Event(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._keep_deciding())
        self._spawn(self._keep_measuring())
        metrics.memory = self.figures

    def figures(self) -> dict[str, dict[str, int]]:
        """Returns the budget of each device, and how much of it is used."""
        used = sum((entry.used for entry in self._budget.entries), Sizes({RAM: self.server_bytes}))
        return {device: {"budget": limit, "used": used[device]} for device, limit in self.limits.items()}

    async def add(self, prepared: Prepared, sessions: ModelSessions, is_optional: bool) -> Instance:
        """Loads a model, or raises LoadError. An optional one that does not fit is left for its first request."""
        resident = Resident(prepared, sessions, self.sizes, self._changed.set)
        entry, instance = resident.entry, resident.instance
        self._residents[entry] = self._of_instance[instance] = resident
        self._budget.entries.append(entry)
        entry.is_optional = is_optional and not entry.is_kept
        try:
            await self._loaded(resident)
        except LoadError:
            await self.retire(instance, "it did not load")
            raise
        entry.is_optional = False
        return instance

    async def retire(self, instance: Instance, cause: str) -> None:
        """Its waiting callers go on to whatever has taken its place. Its memory counts until its workers have ended."""
        resident = self._of_instance[instance]
        resident.is_retired, resident.entry.is_kept = True, False
        resident.let_in()
        if resident.entry.state is State.WAITING:
            resident.entry.enter(State.COLD, time.monotonic())
        try:
            if resident.entry.state is State.LOADING and resident.change:
                resident.change.cancel()
            if resident.change:
                await asyncio.wait([resident.change])
            await instance.retire(cause)
        finally:
            self._budget.entries.remove(resident.entry)
            del self._residents[resident.entry], self._of_instance[instance]
            self._changed.set()

    async def scale(self, instance: Instance, count: int) -> None:
        """Raises LoadError, and changes nothing, if the new workers do not fit or do not load."""
        resident = self._of_instance[instance]
        entry, before = resident.entry, resident.deployment
        after = replace(before, plan=before.plan.with_workers(count))
        resident.holds += 1
        try:
            while entry.state in (State.LOADING, State.UNLOADING):
                await asyncio.sleep(_BUSY_POLL_SECONDS)
            if resident.is_loaded:
                async with self._room_for_workers(resident, after.plan):
                    await instance.pool.scale(count)
                    resident.deployment, instance.plan = after, after.plan
                    resident.forecast(self.server_bytes)
                    resident.start_counting()
                    await self._measure([resident])
            else:
                resident.deployment, instance.plan = after, after.plan
                await self._loaded(resident)
        except LoadError:
            resident.deployment, instance.plan = before, before.plan
            raise
        finally:
            resident.holds -= 1

    async def settle(self) -> None:
        """Waits a moment for the unloads that follow if loads have taken more than their estimates."""
        give_up = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < give_up and any(each["used"] > each["budget"] for each in self.figures().values()):
            await asyncio.sleep(_BUSY_POLL_SECONDS)

    async def close(self) -> None:
        for resident in self._residents.values():
            resident.turn_away(SERVER_STOPPING)
        for task in self._tasks:
            task.cancel()
        closing = [instance.pool.close() for instance in self._of_instance]
        await asyncio.gather(*self._tasks, *closing, return_exceptions=True)
        self.sizes.save()

    async def _loaded(self, resident: Resident) -> None:
        self._outcomes[resident.entry] = outcome = asyncio.get_running_loop().create_future()
        self._changed.set()
        try:
            await outcome
        finally:
            del self._outcomes[resident.entry]

    @asynccontextmanager
    async def _room_for_workers(self, resident: Resident, plan: ModelPlan) -> AsyncIterator[None]:
        """The model uses the new workers as a pipeline uses a model, so it is not the one that makes room."""
        need, least = resident.room_for(plan)
        resident.extra = extra = Entry(resident.entry.name, need=need, least=least, is_measured=True)
        extra.enter(State.WAITING, time.monotonic())
        self._budget.entries.append(extra)
        try:
            while extra.state is State.WAITING and time.monotonic() - extra.since < resident.max_wait:
                if self._budget.lacking(least, {*self._budget.kept(), resident.entry}):
                    break
                self._changed.set()
                await asyncio.sleep(_BUSY_POLL_SECONDS)
            if extra.state is not State.LOADING:
                busy = [e for e in self._budget.entries if e.is_kept or e.is_busy or e is resident.entry]
                raise LoadError(f"for the new workers {self._shortage(need, busy, is_estimate=True)}")
            yield
        finally:
            resident.extra = None
            self._budget.entries.remove(extra)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_deciding(self) -> None:
        """It would cost requests time to announce their end. So this looks often while a model waits for room."""
        loop = asyncio.get_running_loop()
        while True:
            self._changed.clear()
            timer = loop.call_later(self._decide(time.monotonic()), self._changed.set)
            await self._changed.wait()
            timer.cancel()

    def _decide(self, now: float) -> float:
        """Returns the seconds after which it must be called again, if nothing changes."""
        server_bytes = self.server_bytes if self._has_loaded else min(SERVER_BYTES, self.limits[RAM] // 2)
        self._budget.limits = self.limits | {RAM: self.limits[RAM] - server_bytes}
        for resident in self._residents.values():
            self._update(resident, now)
        decisions = self._budget.decide(now)
        for entry, resident in self._residents.items():
            if resident.is_retired:  # Its workers end by themselves, once they are idle.
                continue
            if entry in decisions.load:
                resident.change = self._spawn(self._load(resident))
            elif entry in decisions.evict:
                other = decisions.evict[entry]
                cause = f"to make room for {other.name}" if other else "as the models had outgrown the memory budget"
                self._unload(resident, "memory", cause)
            elif entry in decisions.expire:
                self._unload(resident, "idle", f"as nobody called it for {entry.idle_timeout:g} s (idleTimeout)")
            elif entry in decisions.leave_cold:
                self._conclude(resident)
            elif entry in decisions.refuse:
                self._conclude(resident, self._never_fits(resident))
            elif resident.is_loaded:
                resident.instance.is_closed = entry in decisions.drain
                if not resident.instance.is_closed:
                    resident.let_in()
            self._limit_stall(resident, decisions.stalled.get(entry), now)
        if decisions.drain or any(entry.state is State.WAITING for entry in self._budget.entries):
            return _BUSY_POLL_SECONDS
        if decisions.is_exceeded or any(resident.has_timer for resident in self._residents.values()):
            return _POLL_SECONDS
        for entry in self._budget.entries:  # The end of this work will not be seen, so it must not be timed.
            entry.busy_since = None
        return _A_DAY

    def _update(self, resident: Resident, now: float) -> None:
        entry, instance = resident.entry, resident.instance
        if resident.is_loaded:
            resident.note_work(now)
            used = self._uses_of(instance) if entry.is_busy else []
            entry.uses = {self._of_instance[other].entry for other in used} - {entry}
            if resident.extra:
                entry.uses.add(resident.extra)
        elif entry.state in (State.COLD, State.WAITING):
            is_asked_for = entry in self._outcomes and not self._outcomes[entry].done()
            is_wanted = is_asked_for or (resident.has_callers and not resident.is_retired)
            if is_wanted or instance.problem:
                resident.forecast(self.limits[RAM] - self._budget.limits[RAM])
                instance.problem = resident.failure if now < resident.retry_at else self._never_fits(resident)
            if is_wanted and now < resident.retry_at and not is_asked_for:
                resident.turn_away(resident.failure)
                is_wanted = False
            if is_wanted != (entry.state is State.WAITING):
                entry.enter(State.WAITING if is_wanted else State.COLD, now)

    def _limit_stall(self, resident: Resident, blockers: list[Entry] | None, now: float) -> None:
        """Streams and sessions may never end, so nobody waits for them for ever."""
        if blockers is None:
            resident.stalled_since = math.inf
            return
        resident.stalled_since = min(resident.stalled_since, now)
        if now - resident.stalled_since >= resident.max_wait:
            entry = resident.entry
            shortage = self._shortage(entry.need, [*self._budget.kept(), *blockers], not entry.is_measured)
            problem = f"it found no room for {resident.max_wait} s (batching.max_wait): {shortage}"
            resident.turn_away(problem, came_before=now - resident.max_wait)
            if entry in self._outcomes:
                self._conclude(resident, problem)

    def _conclude(self, resident: Resident, problem: str = "") -> None:
        outcome = self._outcomes.get(resident.entry)
        if outcome and not outcome.done():
            if problem:
                outcome.set_exception(LoadError(problem))
            else:
                outcome.set_result(None)
        if problem:
            resident.turn_away(problem)
        self._changed.set()

    async def _load(self, resident: Resident) -> None:
        entry, instance, deployment = resident.entry, resident.instance, resident.deployment
        is_on_demand = entry not in self._outcomes
        is_known_to_fit = is_on_demand and entry.is_measured  # Its callers then need not wait for the measuring.
        try:
            instance.pool = await self._loader.start(deployment)
            resident.start_counting()
            if is_known_to_fit:
                entry.used = instance.memory = entry.least
            else:
                await self._measure([resident])
            if self._budget.lacking(entry.used, self._budget.kept()):
                raise LoadError(self._shortage(entry.used, self._budget.kept(), is_estimate=False))
        except Exception as error:  # Whatever it was, the callers must be told.
            await resident.go_cold().close()
            resident.failures += 1
            resident.failure = instance.problem = f"it did not load: {error}"
            resident.retry_at = time.monotonic() + back_off(resident.failures + 3)
            entry.enter(State.COLD, time.monotonic())
            if is_on_demand:
                logger.error("model %s did not load: %s", entry.name, error, extra=deployment.in_log)
            self._conclude(resident, resident.failure if is_on_demand else str(error))
            return
        seconds = time.monotonic() - entry.since
        entry.enter(State.LOADED, time.monotonic())
        deployment.metrics.loads += 1
        deployment.metrics.load_seconds += seconds
        resident.open()
        if is_on_demand:
            _log(resident, f"loaded in {seconds:.1f} s, for a request")
        self._conclude(resident)
        if is_known_to_fit:
            await self._measure([resident])

    def _unload(self, resident: Resident, kind: str, cause: str) -> None:
        pool = resident.go_cold()
        pool.end_lasting_work(f"it was unloaded {cause}")  # These are a stock handler's expired sessions.

        async def close() -> None:
            await pool.close()
            resident.entry.enter(State.COLD, time.monotonic())
            self._changed.set()

        resident.deployment.metrics.evictions[kind] += 1
        _log(resident, f"unloaded {cause}")
        resident.change = self._spawn(close())

    async def _keep_measuring(self) -> None:
        saved_at = refreshed_at = -math.inf
        while True:
            started = time.monotonic()
            loaded = [resident for resident in self._residents.values() if resident.is_loaded]
            due, cost = [resident for resident in loaded if resident.may_have_changed()], 0.0
            # That misses the server's own growth, new processes, and writes to shared pages.
            if started - refreshed_at > _REFRESH_SECONDS:
                stalest = sorted(loaded, key=lambda resident: resident.measured_at)[:1]
                refreshed_at, cost = started, await self._measure(list({*due, *stalest}))
            elif due:
                cost = await self._measure(due)
            if not self.sizes.is_saved and started - saved_at > _SAVE_SECONDS:
                saved_at = started
                await asyncio.to_thread(self.sizes.save)
            await asyncio.sleep(max(self._watch_seconds, min(_RELAXED_WATCH_SECONDS, cost / _MOST_TIME_MEASURING)))

    async def _measure(self, residents: list[Resident]) -> float:
        """Returns the seconds of CPU that it took."""
        async with self._measuring:
            pools = [resident.instance.pool for resident in residents]
            self.server_bytes, uses, cost = await self._loader.measure(pools)
        for resident, pool, use in zip(residents, pools, uses, strict=True):
            if resident.instance.pool is pool and not (resident.instance.is_cold or resident.is_retired):
                resident.count(use, self.server_bytes)
                self._has_loaded = True
        if self._has_loaded:
            self._budget.limits = self.limits | {RAM: self.limits[RAM] - self.server_bytes}
        is_roomy = all(4 * figures["used"] < figures["budget"] for figures in self.figures().values())
        self._watch_seconds = _RELAXED_WATCH_SECONDS if is_roomy else _WATCH_SECONDS
        self._changed.set()
        return cost

    def _never_fits(self, resident: Resident) -> str:
        entry, kept = resident.entry, self._budget.kept()
        if not self._budget.lacking(entry.least, kept):
            return ""
        return self._shortage(entry.least, kept, not entry.is_measured)

    def _shortage(self, need: Sizes, beside: list[Entry], is_estimate: bool) -> str:
        device = next(iter(self._budget.lacking(need, beside)), RAM)
        flag, place = ("--max-memory", "") if device == RAM else ("--max-gpu-memory", f" on {device}")
        source = " by its files" if is_estimate else ""
        text = f"it needs {megabytes(need[device])}{source}{place}, but the budget is {megabytes(self.limits[device])}"
        takers = {"the server itself": self.limits[device] - self._budget.limits[device]}
        for entry in beside:
            takers[f"{entry.name} ({'keepLoaded' if entry.is_kept else 'in use'})"] = entry.reserved[device]
        taken = [f"{name} takes {megabytes(size)}" for name, size in takers.items() if size]
        if taken:
            text += f", of which {', and '.join(taken)}"
        return f"{text}: raise {flag}"


def _log(resident: Resident, event: str) -> None:
    deployment = resident.deployment
    logger.info("model %s %s: %s", deployment.name, deployment.model.version, event, extra=deployment.in_log)
