"""The memory budget's policy, on a made-up clock."""

import random

import pytest

from v2serve.server.models.budget import RAM, Budget, Entry, Sizes, State

STEP = 0.05


class World:
    """Plays the budget's owner: it loads and unloads, and runs the requests that may run."""

    def __init__(self, limits, entries):
        self.budget, self.now = Budget(parallel_loads=2), 0.0
        self.budget.limits, self.budget.entries = limits, entries
        self.waiting = {entry: [] for entry in entries}
        self.running = {entry: [] for entry in entries}
        self.answered, self.evicted, self.longest_wait = dict.fromkeys(entries, 0), [], 0

    def send(self, entry, seconds=0.1):
        self.waiting[entry].append((self.now, seconds))

    def step(self):
        self.now = now = self.now + STEP
        for entry in self.budget.entries:
            if entry.state is State.LOADING and now - entry.since > 0.3:
                entry.used = entry.reserved = entry.least
                entry.enter(State.LOADED, now)
                self._let_in(entry)
            elif entry.state is State.UNLOADING:
                entry.enter(State.COLD, now)
            if entry.state is State.COLD and self.waiting[entry]:
                entry.enter(State.WAITING, now)
            going_on = [(began, ends) for began, ends in self.running[entry] if ends > now]
            self.answered[entry] += len(self.running[entry]) - len(going_on)
            if self.running[entry]:
                entry.used_at = now
            self.running[entry] = going_on
            entry.note_work(going_on[0][0] if going_on else None, now)
        decisions = self.budget.decide(now)
        for entry in [*decisions.evict, *decisions.expire]:
            assert not self.running[entry] and not entry.is_kept
            self.evicted.append(entry.name)
        for device, limit in self.budget.limits.items():
            assert sum(entry.reserved[device] for entry in self.budget.entries) <= limit
        for entry in self.budget.entries:
            if entry.state is State.LOADED and entry not in decisions.drain:
                self._let_in(entry)
        return decisions

    def run(self, seconds):
        return [self.step() for _ in range(round(seconds / STEP))]

    def _let_in(self, entry):
        for came_at, seconds in self.waiting[entry]:
            self.running[entry].append((self.now, self.now + seconds))
            self.longest_wait = max(self.longest_wait, self.now - came_at)
        self.waiting[entry] = []


def model(name, size, on_gpu=None, **fields):
    sizes = Sizes({RAM: size, **(on_gpu or {})})
    return Entry(name, need=sizes, least=sizes, is_measured=True, **fields)


def loaded(limit, *entries):
    """Calls each model in turn."""
    world = World({RAM: limit}, list(entries))
    for entry in entries:
        world.send(entry)
        world.run(1)
    return world


@pytest.mark.parametrize("seed", range(12))
def test_under_any_load_the_budget_holds_and_every_request_is_answered(seed):
    draw = random.Random(seed)
    entries = [
        model(str(n), draw.randint(5, 70), draw.choice([None, {"cuda:0": draw.randint(1, 50)}, {"cuda:1": 30}]))
        for n in range(draw.randint(2, 9))
    ]
    for entry in entries:
        entry.need = entry.least + Sizes({RAM: draw.choice([0, 10, 500])})
        entry.is_measured, entry.idle_timeout = draw.random() < 0.5, draw.choice([0.5, 1e9])
    entries.append(model("kept", 20, is_kept=True))
    world, sent = World({RAM: 100, "cuda:0": 50, "cuda:1": 50}, entries), 0
    rates = {entry: draw.choice([0.01, 0.1, 1]) for entry in entries}
    for _ in range(600):
        for entry in entries:
            if draw.random() < rates[entry]:
                world.send(entry, draw.choice([0.1, 0.3, 1.5]))
                sent += 1
        assert not world.step().refuse
    world.run(30)
    assert sum(world.answered.values()) == sent
    assert world.longest_wait < 3 * len(entries)  # Each waits for at most one turn of every other.


def test_the_least_recently_used_goes_first_and_no_more_than_is_needed():
    a, b, c, d = (model(name, 30) for name in "abcd")
    world = loaded(100, a, b, c, d)
    for entry in (b, a):
        world.send(entry)
        world.run(1)
    assert world.evicted == ["a", "c"]
    assert loaded(100, model("tiny", 5), model("large", 80), model("next", 80)).evicted == ["large"]


def test_a_full_gpu_evicts_only_the_models_on_it():
    entries = [model("cpu", 1), *(model(name, 1, {gpu: 6}) for name, gpu in zip("abc", "100", strict=True))]
    world = World({RAM: 100, "0": 10, "1": 10}, entries)
    for entry in entries:
        world.send(entry)
        world.run(1)
    assert world.evicted == ["b"]


@pytest.mark.parametrize("seconds", [0.1, 20])
def test_two_that_do_not_fit_together_take_turns_under_steady_load(seconds):
    a, b = model("a", 60), model("b", 60)
    world = World({RAM: 100}, [a, b])
    for _ in range(round(max(10, 8 * seconds) / STEP)):
        world.send(a, seconds)
        world.send(b, seconds)
        world.step()
    assert world.evicted[:4] == ["a", "b", "a", "b"]


def test_an_endless_stream_holds_up_neither_its_own_model_nor_a_load_that_fits():
    a, b, c = model("a", 60), model("b", 60), model("c", 30)
    world = World({RAM: 100}, [a, b, c])
    world.send(a, 1e9)
    world.run(5)
    for entry in (b, a, c):
        world.send(entry)
    decisions = world.run(1)[-1]
    assert (world.answered, world.evicted) == ({a: 1, b: 0, c: 1}, [])
    assert decisions.stalled == {b: [a]} and not decisions.drain


def test_a_model_that_cannot_fit_beside_the_kept_ones_is_refused():
    kept, other = model("kept", 60, is_kept=True), model("other", 50)
    world = World({RAM: 100}, [kept, other])
    world.send(kept)
    world.run(1)
    world.send(other)
    assert world.step().refuse == [other]


def test_growth_past_the_budget_evicts_an_idle_model():
    a, b = model("a", 40), model("b", 40)
    world = loaded(100, a, b)
    b.used = Sizes({RAM: 70})
    assert world.budget.decide(world.now).evict == {a: None}


def test_first_loads_go_one_at_a_time_once_half_the_room_is_taken():
    entries = [Entry(name, need=Sizes({RAM: 30}), state=State.WAITING) for name in "abc"]
    assert [len(World({RAM: limit}, entries).budget.decide(0).load) for limit in (100, 1000)] == [1, 1]
    assert [entry.state for entry in entries] == [State.LOADING, State.LOADING, State.WAITING]
