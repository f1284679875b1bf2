"""Decides which models are loaded within the memory of each device. It does no I/O and reads no clock."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

RAM = "cpu"
Sizes = Counter[str]
"""Bytes by device: `RAM`, "cuda:0" and so on."""

MIN_TURN_SECONDS = 0.5
"""A model in use stays loaded for this long, or for twice the time of its load, before it must give way."""
MIN_DRAIN_SECONDS, MAX_DRAIN_SECONDS = 2.0, 60.0
# A caller who sends back to back leaves shorter gaps than this.
_GAP_SECONDS = 0.05
# A first load that takes longer no longer holds up the others.
_FIRST_LOAD_SECONDS = 8


class State(Enum):
    COLD = auto()
    WAITING = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Entry:
    """What the budget knows of one model. Its owner keeps the figures up to date."""

    name: str
    is_kept: bool = False
    idle_timeout: float = math.inf
    need: Sizes = field(default_factory=Sizes)
    """The room to set aside for its next load."""
    least: Sizes = field(default_factory=Sizes)
    """It cannot be loaded in less."""
    is_measured: bool = False
    """False while `need` is only an estimate."""
    is_optional: bool = False
    """Whether nobody waits for its load, so that no other model makes room for it."""
    uses: "set[Entry]" = field(default_factory=set)
    """The models that its requests may wait for, directly or through others."""
    reserved: Sizes = field(default_factory=Sizes)
    """The room that is set aside for it now."""
    used: Sizes = field(default_factory=Sizes)
    used_at: float = 0.0

    state: State = State.COLD
    since: float = 0.0
    """When it entered that state."""
    turn_ends_at: float = 0.0
    busy_since: float | None = None
    """When its oldest open request, stream or session began."""
    drain_seconds: float = MIN_DRAIN_SECONDS
    """Work that is older than this may never end, so nothing waits for it."""

    def enter(self, state: State, now: float) -> None:
        if state is State.LOADED:
            self.turn_ends_at, self.used_at = now + max(MIN_TURN_SECONDS, 2 * (now - self.since)), now
        elif state is State.COLD:
            self.reserved, self.used, self.busy_since = Sizes(), Sizes(), None
        self.state, self.since = state, now

    def note_work(self, busy_since: float | None, now: float) -> None:
        """Work that has been seen to end shows how long a drain of this model may take."""
        if self.busy_since not in (None, busy_since):
            took = now - self.busy_since
            if took <= MAX_DRAIN_SECONDS:
                self.drain_seconds = min(MAX_DRAIN_SECONDS, max(self.drain_seconds, 2 * took))
        self.busy_since = busy_since

    @property
    def is_busy(self) -> bool:
        return self.busy_since is not None

    def is_idle(self, now: float) -> bool:
        if self.state is not State.LOADED or self.is_busy:
            return False
        return now >= self.turn_ends_at or now - self.used_at >= _GAP_SECONDS


@dataclass
class Decisions:
    load: list[Entry] = field(default_factory=list)
    evict: dict[Entry, Entry | None] = field(default_factory=dict)
    """Each with the model that needs its room, or with None if the budget is exceeded."""
    expire: list[Entry] = field(default_factory=list)
    """These have reached their idle timeout."""
    drain: set[Entry] = field(default_factory=set)
    """New requests for these must wait, so that they become idle."""
    leave_cold: list[Entry] = field(default_factory=list)
    """These optional loads do not fit."""
    refuse: list[Entry] = field(default_factory=list)
    """These would not fit even if every model that may be unloaded were."""
    is_exceeded: bool = False
    stalled: dict[Entry, list[Entry]] = field(default_factory=dict)
    """Each with the models whose lasting work keeps it out."""


class Budget:
    def __init__(self, parallel_loads: int) -> None:
        self.limits: Mapping[str, int] = {}
        """The room for models on each device. A device that is not here has no limit."""
        self.entries: list[Entry] = []
        self._parallel_loads = parallel_loads
        self._draining: set[Entry] = set()

    def kept(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_kept and entry.state is State.LOADED]

    def lacking(self, need: Sizes, beside: Iterable[Entry] = ()) -> Sizes:
        """Returns the bytes by which `need` is too large, on the devices that it asks for."""
        return _lacking(need, self._room(entry.reserved for entry in beside))

    def decide(self, now: float) -> Decisions:
        """Moves the entries that it names to their next state. Their owner reports when a load or an unload ends."""
        decisions = Decisions()
        for entry in self.entries:
            if entry.is_idle(now) and not entry.is_kept and now - entry.used_at >= entry.idle_timeout:
                entry.enter(State.UNLOADING, now)
                decisions.expire.append(entry)
        self._shed_excess(decisions, now)

        # `free` is the room now. `later` is the room once the unloads have ended, and earlier models have loaded.
        free = self._room(entry.reserved for entry in self.entries)
        later = self._room(entry.reserved for entry in self.entries if entry.state is not State.UNLOADING)
        promised: set[Entry] = set()
        for entry in sorted((e for e in self.entries if e.state is State.WAITING), key=self._place_in_line):
            if self.lacking(entry.least, self.kept()):
                entry.enter(State.COLD, now)
                decisions.refuse.append(entry)
                continue
            # A pipeline's requests may be waiting for this very load, so they will not end before it.
            callers = [other for other in self.entries if entry in other.uses and other.is_busy and not other.is_kept]
            if any(self.lacking(entry.least, [*self.kept(), caller]) for caller in callers):
                decisions.stalled[entry] = callers
                continue
            need = self._capped(entry.need | entry.least, [*self.kept(), *callers])
            lacking = _lacking(need, later)
            if lacking and entry.is_optional:
                if not any(other.state in (State.LOADING, State.UNLOADING) for other in self.entries):
                    entry.enter(State.COLD, now)
                    decisions.leave_cold.append(entry)
                continue
            if lacking:
                victims = self._victims(lacking, lambda other: other.reserved, {*promised, *callers}, now)
                if victims is None and not promised:
                    decisions.stalled[entry] = [other for other in self.entries if other.is_busy and not other.is_kept]
                if victims is None:
                    continue
                self._make_room(victims, entry, decisions, now)
                promised.update(victims)
                for victim in victims:
                    _add(later, victim.reserved, 1)
            elif not _lacking(need, free) and self._may_begin(entry, need, free, now):
                entry.enter(State.LOADING, now)
                entry.reserved = need
                decisions.load.append(entry)
                _add(free, need, -1)
            elif entry.is_optional:
                continue
            _add(later, need, -1)
        self._draining = decisions.drain = {entry for entry in decisions.drain if entry.state is State.LOADED}
        return decisions

    def _place_in_line(self, entry: Entry) -> tuple[bool, bool, float]:
        """A pipeline that is being drained must get its models, or the model ahead of them would wait for ever."""
        is_urgent = any(entry in other.uses and other.is_busy for other in self._draining)
        return not is_urgent, entry.is_optional, entry.since

    def _shed_excess(self, decisions: Decisions, now: float) -> None:
        """A model may grow after its load, or take more than its estimate."""
        room = self._room(entry.used for entry in self.entries if entry.state is State.LOADED)
        excess = Sizes({device: -left for device, left in room.items() if left < 0})
        if excess:
            decisions.is_exceeded = True
            victims = self._victims(excess, lambda entry: entry.used, set(), now)
            if victims is None:
                victims = [e for e in self.entries if e.is_idle(now) and not e.is_kept and e.used & excess]
            self._make_room(victims, None, decisions, now)

    def _may_begin(self, entry: Entry, need: Sizes, free: Mapping[str, int], now: float) -> bool:
        """An estimate may be far too low, so first loads run side by side only while half the room is free."""
        if entry.is_measured:
            return True
        loading = [other for other in self.entries if other.state is State.LOADING and not other.is_measured]
        count = sum(now - other.since < _FIRST_LOAD_SECONDS for other in loading)
        is_roomy = not _lacking(need, {device: free[device] - limit // 2 for device, limit in self.limits.items()})
        return count < (self._parallel_loads if is_roomy else 1)

    def _victims(
        self, lacking: Sizes, size_of: Callable[[Entry], Sizes], spared: set[Entry], now: float
    ) -> list[Entry] | None:
        """Returns the models that are to go, or None if all that may go would not free enough."""

        def may_go(entry: Entry) -> bool:
            if entry.state is not State.LOADED:  # A load sets aside more than the model will keep.
                return entry.state is State.LOADING
            return not entry.is_kept and (entry.busy_since is None or now - entry.busy_since < entry.drain_seconds)

        def order(entry: Entry) -> tuple[bool, bool, bool, float]:
            if entry.is_idle(now):
                return False, False, False, entry.used_at
            return True, not _may_drain(entry, now), entry not in self._draining, entry.since

        victims, freed = [], Sizes()
        for entry in sorted((entry for entry in self.entries if may_go(entry) and entry not in spared), key=order):
            if size_of(entry) & (lacking - freed):
                victims.append(entry)
                freed += size_of(entry)
        if lacking - freed:
            return None
        for entry in reversed(victims[:-1]):  # A large model may have made the smaller ones before it needless.
            if not lacking - (freed - size_of(entry)):
                victims.remove(entry)
                freed -= size_of(entry)
        return victims

    def _make_room(self, victims: list[Entry], entry: Entry | None, decisions: Decisions, now: float) -> None:
        """No model is unloaded until all are idle, as the drain of one of them may yet be given up."""
        if all(victim.is_idle(now) for victim in victims):
            for victim in victims:
                victim.enter(State.UNLOADING, now)
                decisions.evict[victim] = entry
        elif all(victim.is_idle(now) or _may_drain(victim, now) for victim in victims):
            still_needed = {used for victim in victims if victim.is_busy for used in victim.uses}
            decisions.drain |= set(victims) - still_needed

    def _capped(self, need: Sizes, beside: list[Entry]) -> Sizes:
        """A model that may need more than it can ever have is given all of that."""
        return need - self.lacking(need, beside)

    def _room(self, taken: Iterable[Sizes]) -> dict[str, int]:
        room = dict(self.limits)
        for sizes in taken:
            _add(room, sizes, -1)
        return room


def _may_drain(entry: Entry, now: float) -> bool:
    return entry.state is State.LOADED and now >= entry.turn_ends_at


def _lacking(need: Sizes, room: Mapping[str, int]) -> Sizes:
    return +Sizes({device: size - room[device] for device, size in need.items() if size and device in room})


def _add(room: dict[str, int], sizes: Sizes, sign: int) -> None:
    for device, size in sizes.items():
        if device in room:
            room[device] += sign * size
