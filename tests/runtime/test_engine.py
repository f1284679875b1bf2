"""The engine with no process: whatever streams, fails or leaves, every finite request is answered in bounded steps."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from v2serve.envelopes import Request, Tensor, V2Error
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.messages import ActiveRequest
from v2serve.envelopes.stats import BatchStats
from v2serve.handlers import Handler, Param, Spec
from v2serve.handlers.testing import Harness
from v2serve.runtime import Engine
from v2serve.runtime.executors import LocalExecutor

ENDLESS = 1 << 60
LEFT = RuntimeError("the caller has left")


class Counter(Handler):
    """Counts up from `start`, `count` times. A row raises at its step `fails_at`. `faults` steps just raise."""

    inputs = {name: Spec("INT64", [-1]) for name in ("start", "count", "fails_at")}
    params = {"group": Param(0)}
    faults = 0

    def rows_of(self, batch):
        return [[*row, 0] for row in zip(*(batch[name].tolist() for name in self.inputs), strict=True)]

    def advance(self, rows):
        if self.faults:
            self.faults -= 1
            raise OSError("a passing fault")
        if len(rows) > self.config.get("most_rows", 999):
            raise IndexError("too many rows")
        for start, _, fails_at, step in rows:
            if step == fails_at:
                raise ValueError(f"row {start}")
        for row in rows:
            row[3] += 1
        return {"n": np.array([start + step - 1 for start, _, _, step in rows])}


class Yielding(Counter):
    def forward(self, batch):
        rows = self.rows_of(batch)
        while True:
            batch.done |= [step >= count for _, count, _, step in rows]
            yield self.advance([[0, 0, -1, 0] if done else row for row, done in zip(rows, batch.done, strict=True)])


class Stepping(Counter):
    def load(self):
        self.rows = {}

    def join(self, batch):
        self.rows.update(zip(batch.row_ids, self.rows_of(batch), strict=True))

    def step(self):
        outputs = self.advance(list(self.rows.values()))
        return list(self.rows), outputs, [step >= count for _, count, _, step in self.rows.values()]

    def leave(self, rows):
        for row in rows:
            del self.rows[row]


class Driven:
    """An engine, and all that each of its requests has been sent."""

    def __init__(self, kind, **yaml):
        self.handler = Harness(kind, settings=yaml).handler
        self.engine = Engine(LocalExecutor(self.handler.runtime_stages))
        self.seen, self.results = {}, {}
        self._ids = itertools.count(1)

    def send(self, count, fails_at=-1, group=0):
        number = next(self._ids)
        values = {"start": 10**6 * number, "count": count, "fails_at": fails_at}
        active = ActiveRequest(number, {}, "")
        inputs = {name: Tensor(name, "INT64", np.array([value])) for name, value in values.items()}
        active.request, active.streams = Request(inputs, parameters={"group": group}), True
        self.seen[number] = []
        self.engine.add(active)
        return number

    def step(self, times=1):
        with self.engine.running(BatchStats(), RequestLimits()):
            for _ in range(times):
                chunks, finished = self.engine.step()
                for active, chunk in chunks:
                    self.seen[active.id] += [n - 10**6 * active.id for n in chunk.outputs["n"].data.tolist()]
                for active in finished:
                    assert active.id not in self.results
                    self.results[active.id] = active.result

    def steps_until(self, condition, most):
        for steps in range(most):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"not within {most} steps: {self.results}")

    def all_move(self, streams, most):
        before = {number: len(self.seen[number]) for number in streams}
        self.steps_until(lambda: all(len(self.seen[number]) > before[number] for number in streams), most)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only when a test says so, which also makes each of the engine's steps a whole one."""
    clock = SimpleNamespace(now=1000.0)
    still = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now, sleep=time.sleep)
    for module in ("batching.steps", "batching.continuous", "batching.generators"):
        monkeypatch.setattr(f"v2serve.{module}.time", still)
    monkeypatch.setattr("v2serve.runtime.engine.perf_counter", still.perf_counter)
    return clock


class AnyOrder(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from([Yielding, Stepping]))
    def load(self, kind):
        self.model = Driven(kind)
        self.plans, self.cancelled, self.had_faults = {}, set(), False

    @rule(count=st.sampled_from([1, 3, 9, ENDLESS, ENDLESS]), fails_at=st.sampled_from([-1, -1, -1, 0, 2, 7]))
    def send(self, count, fails_at):
        self.plans[self.model.send(count, fails_at)] = count, fails_at

    @rule(times=st.integers(1, 12))
    def step(self, times):
        self.model.step(times)

    @rule()
    def fail_one_step(self):
        self.model.handler.faults, self.had_faults = 1, True

    @precondition(lambda self: self.model.engine.requests)
    @rule(data=st.data(), action=st.sampled_from(["cancel", "pause", "resume"]))
    def act_on_one(self, data, action):
        number = data.draw(st.sampled_from(sorted(self.model.engine.requests)))
        if action == "cancel":
            self.cancelled.add(number)
            with torch.inference_mode():
                self.model.engine.cancel(number, LEFT)
        else:
            self.model.engine.pause(number, action == "pause")

    def teardown(self):
        if not hasattr(self, "model"):
            return
        model = self.model
        for number in list(model.engine.requests):
            model.engine.pause(number, False)
        finite = {number for number, (count, fails_at) in self.plans.items() if count < ENDLESS or fails_at >= 0}
        model.steps_until(
            lambda: (
                (finite | self.cancelled <= model.results.keys() and not model.handler.faults)
                or not model.engine.requests
            ),
            5000,
        )
        model.step(20)
        model.all_move(list(model.engine.requests), 5000)
        for number, (count, fails_at) in self.plans.items():
            seen, result = model.seen[number], model.results.get(number)
            assert seen == list(range(len(seen)))
            if number in self.cancelled or (self.had_faults and type(result) is OSError):  # it was alone in that step
                continue
            if 0 <= fails_at < count:
                assert (str(result), len(seen)) == (f"row {10**6 * number}", fails_at)
            else:
                assert not isinstance(result, BaseException) and (count == ENDLESS or len(seen) == count)


def test_any_order_of_streams_failures_pauses_and_cancels():
    run_state_machine_as_test(AnyOrder, settings=settings(max_examples=150, stateful_step_count=25))


def test_after_a_passing_fault_a_new_request_does_not_wait_for_the_streams_to_catch_up():
    model = Driven(Stepping)
    streams = [model.send(ENDLESS) for _ in range(8)]
    model.step(500)
    model.handler.faults = 1
    model.step()
    newcomer = model.send(2)
    model.steps_until(lambda: newcomer in model.results, 5)
    model.all_move(streams, 520)


def test_a_stream_that_fails_late_is_found_without_holding_up_new_requests():
    model = Driven(Stepping)
    streams, late = [model.send(ENDLESS) for _ in range(4)], model.send(ENDLESS, fails_at=200)
    while late not in model.results:
        newcomer = model.send(1)
        model.steps_until(lambda newcomer=newcomer: newcomer in model.results, 8)
    assert model.results.keys().isdisjoint(streams) and str(model.results[late].__cause__) == f"row {10**6 * late}"
    model.all_move(streams, 300)


def test_a_batch_that_fails_for_its_size_shrinks_and_later_grows_back():
    model = Driven(Stepping, handler={"most_rows": 4})
    finite = [model.send(10) for _ in range(8)]
    model.steps_until(lambda: len(model.results) == 8, 500)
    assert [model.seen[number] for number in finite] == [list(range(10))] * 8
    streams = [model.send(ENDLESS) for _ in range(8)]
    model.step(40)
    model.handler.config["most_rows"] = 8
    model.all_move(streams, 200)


def test_a_request_passes_one_that_cannot_join_which_gets_a_503_in_time(clock):
    model = Driven(Stepping)
    stream = model.send(ENDLESS)
    model.step()
    other, same = model.send(2, group=1), model.send(2)
    model.steps_until(lambda: same in model.results, 25)
    clock.now += 31
    model.step()
    assert model.results[other].kind.http == 503 and "30 s" in str(model.results[other])
    assert "other parameters" in str(model.results[other]) and stream not in model.results


@pytest.mark.parametrize(
    ("kind", "batching", "cause"),
    [(Stepping, {"max_rows": 1}, "fill the batch"), (Yielding, {"interleave": False}, "one at a time")],
)
def test_a_request_waits_for_room_while_streams_end_and_not_behind_an_endless_one(clock, kind, batching, cause):
    model = Driven(kind, batching=batching)
    finite = [model.send(2, group=group * (kind is Yielding)) for group in range(5)]
    while len(model.results) < 5:
        clock.now += 8
        model.step()
    assert [model.seen[number] for number in finite] == [[0, 1]] * 5
    model.send(ENDLESS)
    model.step()
    behind = model.send(1)
    model.step()
    clock.now += 31
    model.step()
    assert cause in str(model.results[behind])


@pytest.mark.parametrize("kind", [Yielding, Stepping])
def test_a_stream_that_is_too_old_to_run_again_is_told_so(clock, kind):
    model = Driven(kind)
    streams = [model.send(ENDLESS), model.send(ENDLESS)]
    model.step(3)
    clock.now += 301
    model.handler.faults = 1
    model.step()
    assert ["is not run again" in str(model.results[number]) for number in streams] == [True, True]


@pytest.mark.parametrize(
    "draw",
    [lambda n: torch.eye(50)[n % 50], lambda n: 1 + 1e-6 * n, lambda n: -1 - n, lambda n: {"k": n}, lambda n: {n}],
)
def test_a_stream_that_repeats_its_chunks_only_nearly_is_not_spliced(draw):
    class Drawing(Stepping):
        runs = itertools.count()

        def step(self):
            rows, _, done = super().step()
            return rows, {"value": [self.value] * len(rows)}, done

        def join(self, batch):
            super().join(batch)
            self.value = draw(next(self.runs) > 1)

        def finish(self, request, outputs):
            return {"value": [repr(outputs["value"][0])]}

    harness = Harness(Drawing)
    stream = harness.stream({"start": [0], "count": [9], "fails_at": [-1]})
    next(stream)
    with pytest.raises(V2Error, match="ValueError"):
        harness.infer({"start": [0], "count": [9], "fails_at": [0]})
    with pytest.raises(V2Error, match="did not give the same chunks"):
        list(stream)


def test_like_requests_are_checked_once_and_each_still_gets_its_own_error():
    class Bounded(Handler):
        inputs = {"x": Spec("FP32", [-1], maximum=10)}
        outputs = {"y": Spec("INT8", [-1])}
        params = {"by": Param(1, per_row=True)}

        def forward(self, batch):
            return {"y": (batch["x"] * batch.column("by")).long()}

    harness = Harness(Bounded)
    results = harness.infer_batch([{"inputs": {"x": [x]}, "parameters": {"by": 20}} for x in (1.0, 11.0, 2.0, 9.0)])
    assert [results[0].outputs["y"].tolist(), results[2].outputs["y"].tolist()] == [[20], [40]]
    assert (results[1].kind.http, results[3].kind.http, results[0].outputs["y"].dtype) == (400, 500, np.int8)
