"""The queue, credit and crash isolation, with no process and no event loop."""

import math
import random
import time
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress

import pytest

from v2serve.common.request_ids import RequestId
from v2serve.envelopes import V2Error
from v2serve.server.ipc import culprits
from v2serve.server.ipc.culprits import exact_digest
from v2serve.server.ipc.frames import FrameReader, frame
from v2serve.server.ipc.messages import CANCELLED, Cancel, Credit, Digests, Done, Failed, Released, Stats, Submit
from v2serve.server.limits import SizeLimits
from v2serve.server.pool.backend import ModelPlan
from v2serve.server.pool.dispatch import Consumer, Dispatcher
from v2serve.server.pool.ticket import Ticket


class FakeWorker(Consumer):
    """A worker that answers each body with itself. Messages wait on the wire until they are let pass."""

    def __init__(self, dispatcher, worker=0):
        super().__init__(lambda messages: self.down.extend(FrameReader().feed(bytes(frame(messages)))), worker)
        self.dispatcher, self.down, self.up, self.open, self.seen = dispatcher, deque(), deque(), {}, 0
        dispatcher.add_consumer(self)

    def read(self):
        message = self.down.popleft()
        if isinstance(message, Submit):
            self.open[message.id], self.seen = bytes(message.body), self.seen + 1
            if message.on_trial:
                self.up.append(Digests(message.id, exact_digest("rest", {}, [message.body])))
        elif isinstance(message, Cancel) and self.open.pop(message.id, None):
            self.up.append(Done(message.id, CANCELLED))

    def answer(self, number):
        self.up.append(Done(number, 200, body=self.open.pop(number)))

    def ask(self, room, size=100):
        self.up.append(Credit(self.seen, room - len(self.open), size))

    def send_one(self):
        self.dispatcher.handle(self, self.up.popleft())

    def settle(self, room=None, size=100):
        """Returns the bodies that it then holds."""
        for _ in range(2):
            while self.down:
                self.read()
            if room:
                self.ask(room, size)
            while self.up:
                self.send_one()
            self.dispatcher.deliver()
            room = None
        return [*self.open.values()]


@pytest.fixture
def dispatcher():
    return Dispatcher("m", ModelPlan([None], 0, 1, 4, 100, 0, 5, 120, 600, None), lambda seconds: None)


def submit(dispatcher, *bodies, deadline=math.inf, client=0):
    limits, tickets = SizeLimits(1000, 1000), []
    for body in bodies:
        tickets.append(Ticket("rest", {}, [body], len(body), limits, RequestId(), 0, client, future=Future()))
        tickets[-1].deadline = deadline
        dispatcher.submit(tickets[-1])
    return tickets


def test_nothing_is_sent_until_it_is_asked_for_and_credit_is_for_one_delivery(dispatcher):
    worker = FakeWorker(dispatcher)
    submit(dispatcher, b"a")
    assert worker.settle() == []
    assert worker.settle(room=3) == [b"a"]
    submit(dispatcher, b"b", b"c", b"d")
    assert worker.settle() == [b"a"]
    assert (worker.settle(room=3), dispatcher.queue.count) == ([b"a", b"b", b"c"], 1)


def test_credit_that_crossed_a_delivery_is_void(dispatcher):
    worker = FakeWorker(dispatcher)
    worker.settle(room=1)
    worker.ask(2)
    submit(dispatcher, b"a", b"b", b"c")
    dispatcher.deliver()
    assert worker.settle() == [b"a"]


def test_workers_share_what_waits_and_a_full_queue_leaves_out_what_they_ask_for(dispatcher):
    workers = [FakeWorker(dispatcher) for _ in range(2)]
    for worker in workers:
        worker.settle(room=4)
    submit(dispatcher, *[b"a"] * 6)
    dispatcher.deliver()
    assert [len(worker.settle()) for worker in workers] == [3, 3]
    submit(dispatcher, *[b"a"] * 5)
    with pytest.raises(V2Error, match="is full"):
        submit(dispatcher, b"a")


@pytest.mark.parametrize(("delay_ms", "gpus", "shares"), [(1, (), [2, 2]), (9000, (), [0, 4]), (1, (0, 1), [0, 4])])
def test_on_a_cpu_a_delay_shorter_than_a_run_leaves_no_worker_idle(delay_ms, gpus, shares):
    dispatcher = Dispatcher("m", ModelPlan([None], 0, 1, 4, 100, delay_ms, 5, 120, 600, None, gpus), lambda _: None)
    workers = [FakeWorker(dispatcher) for _ in range(2)]
    (first,) = submit(dispatcher, b"a")
    workers[0].settle(room=4)
    workers[0].busy_since -= 1
    workers[0].answer(first.id)
    for worker in workers:
        worker.settle(room=4)
    submit(dispatcher, *[b"a"] * 4)
    dispatcher.deliver()
    assert sorted(len(worker.settle()) for worker in workers) == shares


def test_with_too_few_cores_a_queue_goes_whole_to_one_worker_and_the_other_takes_what_comes_later(dispatcher):
    dispatcher.max_splits = 1
    first, second = FakeWorker(dispatcher), FakeWorker(dispatcher, 1)
    second.settle(room=4)
    first.settle(room=4)
    submit(dispatcher, b"a", b"b", b"c")
    dispatcher.deliver()
    submit(dispatcher, b"d")
    assert (first.settle(), second.settle()) == ([b"a", b"b", b"c"], [b"d"])


def test_small_requests_pass_a_large_one_only_until_it_is_the_oldest(dispatcher):
    worker, large = FakeWorker(dispatcher), b"L" * 500
    first, *_ = submit(dispatcher, b"F" * 500, large, b"a")
    assert worker.settle(room=4) == [b"F" * 500]
    assert worker.settle(room=4)[1:] == [b"a"]
    worker.answer(first.id)
    submit(dispatcher, b"b")
    assert worker.settle(room=4) == [b"a"]
    worker.answer(*worker.open)
    assert worker.settle(room=4) == [large]


def test_the_expired_and_the_cancelled_never_leave_the_queue(dispatcher):
    worker = FakeWorker(dispatcher)
    late = submit(dispatcher, b"a", b"b", b"c", deadline=time.monotonic())
    left, _ = submit(dispatcher, b"d", b"e")
    dispatcher.cancel(left)
    assert worker.settle(room=1) == [b"e"]
    assert [ticket.future.result(0).error().kind.http for ticket in late] == [504] * 3


def test_connections_take_turns_and_a_full_queue_costs_the_one_that_floods_it(dispatcher):
    flood = submit(dispatcher, *(b"f%d" % n for n in range(5)), client=1)
    submit(dispatcher, b"a", b"b", client=2)
    with pytest.raises(V2Error, match="is full"):
        submit(dispatcher, b"c", client=2)
    assert [ticket.future.done() for ticket in flood] == [False] * 3 + [True] * 2
    assert FakeWorker(dispatcher).settle(room=4) == [b"f0", b"a", b"f1", b"b"]


def test_a_lack_of_bytes_costs_the_connection_that_holds_most(dispatcher):
    flood = submit(dispatcher, *[b"f" * 10] * 5, client=1)
    assert [dispatcher.displace(*asked) for asked in ((1, 10, 10), (2, 45, 1), (2, 15, 15))] == [False, False, True]
    assert [ticket.future.done() for ticket in flood] == [False] * 3 + [True] * 2


def test_what_a_lost_worker_held_runs_alone_on_its_replacement_and_the_culprit_is_remembered(dispatcher, monkeypatch):
    worker = FakeWorker(dispatcher)
    first, bad, last = submit(dispatcher, b"a", b"bad", b"c")
    worker.settle(room=4)
    dispatcher.lose(worker)
    worker, other = FakeWorker(dispatcher), FakeWorker(dispatcher, 1)
    submit(dispatcher, b"d")
    assert (worker.settle(room=4), worker.settle(room=4), other.settle(room=4)) == ([b"a"], [b"a"], [b"d"])
    worker.answer(first.id)
    assert worker.settle(room=4) == [b"bad"]
    dispatcher.lose(worker)
    assert "killed the model's worker" in bad.future.result(0).message
    assert FakeWorker(dispatcher).settle(room=4) == [b"c"] and not last.future.done()
    with pytest.raises(V2Error, match="was not run"):
        submit(dispatcher, b"bad")
    submit(dispatcher, b"bed")
    later = time.monotonic() + culprits.REMEMBERED_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    submit(dispatcher, b"bad")


def test_only_so_many_culprits_are_remembered():
    known = culprits.Culprits()
    for size in range(2 * culprits.MAX_CULPRITS):
        known.add(exact_digest("rest", {}, [bytes(size)]), size, b"%d" % size)
    assert len(known.exact) == len(known.sizes) == culprits.MAX_CULPRITS
    assert [known.has_body("rest", {"X-Request-Id": "1"}, [bytes(n)], n) for n in (5, size)] == [False, True]


@pytest.mark.parametrize("seed", range(200))
def test_under_any_order_of_events_each_caller_gets_one_answer_and_its_own(dispatcher, seed):
    chance = random.Random(seed)
    workers, dead, tickets, left, lost = [FakeWorker(dispatcher, n // 2) for n in range(3)], [], [], set(), Counter()
    dispatcher.isolation.retries = seed % 4 > 0
    for step in range(400):
        worker, event = chance.choice(workers + dead[-1:]), chance.random()
        if event < 0.2:
            with suppress(V2Error):
                sent = b"%d" % step + b"." * chance.choice([0, 0, 0, 60, 200])
                tickets += submit(dispatcher, sent, client=chance.randrange(3))
        elif event < 0.25 and tickets:
            if (ticket := chance.choice(tickets[-10:])).future.cancel():
                left.add(ticket)
            dispatcher.cancel(ticket)
        elif event < 0.26 and worker in workers:
            lost.update(worker.held.values())
            dispatcher.lose(worker)
            dead.append(worker)
            workers[workers.index(worker)] = FakeWorker(dispatcher, worker.worker)
        elif event < 0.31:  # for a request that is answered, queued, another's or yet to come
            number = chance.choice([n for n in range(step + 5) if n not in worker.held])
            for stray in (Done(number, 200, body=b"stray"), Released([7]), Cancel(number), Stats({}, [])):
                dispatcher.handle(worker, stray)
        elif event < 0.45:
            worker.ask(chance.randint(1, 4))
        elif event < 0.55 and worker.open:
            worker.answer(chance.choice(list(worker.open)))
        elif event < 0.7 and worker.down:
            worker.read()
        elif event < 0.9 and worker.up:
            worker.send_one()
        else:
            dispatcher.deliver()
        assert all(len(other.held) <= 4 for other in workers)
    for _ in range(len(tickets) + 2):
        for worker in workers:
            worker.settle(room=4)
            for number in list(worker.open):
                worker.answer(number)
    assert not dispatcher.queue.count and not dispatcher.held
    for ticket in set(tickets) - left:  # a future raises if it is answered twice
        reply = ticket.future.result(0)
        if isinstance(reply, Failed):  # with retries, no single loss fails a request
            assert "is full" in reply.message or lost[ticket] > dispatcher.isolation.retries
        else:
            assert reply.body == ticket.pieces[0]
