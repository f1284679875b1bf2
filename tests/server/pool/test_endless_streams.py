"""The queue beside streams that never end, with played workers: no process, no event loop, and no real time."""

import random
import time
from concurrent.futures import Future

import pytest

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.server.ipc.culprits import exact_digest
from v2serve.server.ipc.messages import CANCELLED, Cancel, Credit, Digests, Done, Failed, ReplyChunk, Submit
from v2serve.server.limits import SizeLimits
from v2serve.server.pool.backend import ModelPlan
from v2serve.server.pool.dispatch import Consumer, Dispatcher
from v2serve.server.pool.ticket import Ticket

PLACES, BYTES, MAX_WAIT = 4, 100, 30


class Reader:
    unsent_bytes = 0

    def __init__(self):
        self.chunks = []

    def send(self, chunk):
        self.chunks.append(int(chunk.body))


class Feeder(Consumer):
    """A body's first word says what it does. A stream's chunks count from 0."""

    def __init__(self, dispatcher, worker):
        self.inbox, self.open, self.seen = [], {}, 0
        super().__init__(self.inbox.extend, worker)
        self.dispatcher = dispatcher
        dispatcher.add_consumer(self)

    def step(self):
        """Returns "feeder" or "runner" if that process dies."""
        for message in self.inbox:
            if isinstance(message, Submit):
                self.open[message.id], self.seen = [bytes(message.body), 0], self.seen + 1
                if message.on_trial:
                    self.tell(Digests(message.id, exact_digest("rest", {}, [message.body])))
            elif isinstance(message, Cancel) and self.open.pop(message.id, None):
                self.tell(Done(message.id, CANCELLED))
        self.inbox.clear()
        for number, (body, steps) in list(self.open.items()):
            kind = body.split()[0].decode()
            if kind in ("feeder", "runner"):
                return kind
            if kind in ("stream", "joined"):
                self.open[number][1] += 1
                self.tell(ReplyChunk(number, b"%d" % steps if kind == "stream" else b""))
            else:
                del self.open[number]
                self.tell(Failed(number, 400, "refused") if kind == "bad" else Done(number, 200, body))
        self.tell(Credit(self.seen, PLACES - len(self.open), BYTES))
        return None

    def tell(self, message):
        self.dispatcher.handle(self, message)


class Pool:
    """Each step takes a second."""

    def __init__(self, monkeypatch, workers, feeders):
        self.now, self.count, self.feeders_each = 0.0, 0, feeders
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        plan = ModelPlan([None], 0, 1, PLACES, BYTES, 0, 1000, 120, 600, None)
        self.dispatcher = Dispatcher("m", plan, lambda seconds: None)
        self.workers, self.grace_ends = {}, {}
        for number in range(workers):
            self.start(number)

    def start(self, number):
        self.workers[number] = [Feeder(self.dispatcher, number) for _ in range(self.feeders_each)]

    def submit(self, kind, size=0):
        self.count += 1
        body = f"{kind} {self.count}".encode().ljust(size)
        ticket = Ticket("rest", {}, [body], len(body), SizeLimits(1000, 1000), RequestId(), 0, future=Future())
        ticket.outlet = Reader()
        self.dispatcher.submit(ticket)
        return ticket

    def crash(self, feeder, process):
        if process == "runner":
            self.dispatcher.lose_worker(feeder.worker)
        else:
            self.dispatcher.lose(feeder)
        fellows = self.workers[feeder.worker]
        if feeder.worker in self.dispatcher.leaving:
            fellows[:] = [other for other in fellows if other in self.dispatcher.consumers]
        elif process == "runner":
            self.start(feeder.worker)
        else:
            fellows[fellows.index(feeder)] = Feeder(self.dispatcher, feeder.worker)

    def replace(self, number):
        self.dispatcher.dismiss({number})
        self.grace_ends[number] = self.now + 5
        self.start(max(self.workers) + 1)

    @property
    def feeders(self):
        return [feeder for fellows in self.workers.values() for feeder in fellows]

    def run(self, steps):
        for _ in range(steps):
            self.now += 1
            for feeder in self.feeders:
                if feeder in self.dispatcher.consumers and (process := feeder.step()):
                    self.crash(feeder, process)
            for number, moment in self.grace_ends.items():
                self.dispatcher.reassign_suspects(number)
                if self.now >= moment:
                    self.dispatcher.end_lasting_work("it was replaced", [number])
            self.dispatcher.deliver()
            self.dispatcher.refuse_overdue(self.now)


def outcome(ticket):
    reply = ticket.future.result(0)
    return reply.message if isinstance(reply, Failed) else reply.body


def test_a_feeders_death_holds_up_nobody_and_spares_the_stream_beside_it(monkeypatch):
    pool = Pool(monkeypatch, 1, 2)
    stream = pool.submit("stream")
    pool.run(3)
    killer = pool.submit("feeder")
    pool.run(2)
    plain = pool.submit("plain")
    pool.run(4)
    assert outcome(plain) == plain.pieces[0] and "killed the model's worker" in outcome(killer)
    assert not stream.future.done() and stream.outlet.chunks == list(range(8))


@pytest.mark.parametrize("feeders", [1, 2])
def test_streams_that_had_not_begun_survive_the_search_for_the_killer(monkeypatch, feeders):
    pool = Pool(monkeypatch, 1, feeders)
    pool.run(1)
    tickets = [pool.submit(kind) for kind in ("stream", "joined", "runner", "stream")]
    pool.dispatcher.deliver()
    pool.crash(pool.feeders[0], "runner")
    pool.run(20)
    assert "killed the model's worker" in outcome(tickets.pop(2))
    assert [(ticket.future.done(), ticket.losses, ticket.is_stream) for ticket in tickets] == [(False, 1, True)] * 3
    assert tickets[0].outlet.chunks[:3] == [0, 1, 2]


def test_a_suspect_is_not_blamed_for_a_runners_death_while_others_ran(monkeypatch):
    pool = Pool(monkeypatch, 1, 2)
    pool.submit("stream")
    pool.run(3)
    innocent = pool.submit("plain")
    pool.dispatcher.deliver()
    pool.crash(innocent.consumer, "feeder")
    pool.run(1)
    innocent.consumer.tell(Digests(innocent.id, b"digest"))
    pool.crash(innocent.consumer, "runner")
    pool.run(3)
    assert outcome(innocent) == innocent.pieces[0] and not pool.dispatcher.isolation.culprits.exact


@pytest.mark.parametrize("kind", ["stream", "joined"])
def test_a_large_request_runs_beside_streams(monkeypatch, kind):
    pool = Pool(monkeypatch, 1, 1)
    pool.submit(kind, 5 * BYTES)
    pool.run(3)
    large = pool.submit("plain", 5 * BYTES)
    pool.run(2)
    assert outcome(large) == large.pieces[0]


def test_only_a_queue_that_streams_have_stopped_refuses_what_waits(monkeypatch):
    pool = Pool(monkeypatch, 1, 1)
    for _ in range(PLACES - 1):
        pool.submit("stream")
    backlog = [pool.submit("plain") for _ in range(3 * MAX_WAIT)]
    pool.run(3 * MAX_WAIT + 2)
    assert [outcome(ticket) for ticket in backlog] == [ticket.pieces[0] for ticket in backlog]
    pool.submit("joined")
    pool.run(2)
    late = pool.submit("plain")
    pool.run(MAX_WAIT - 1)
    assert not late.future.done()
    pool.run(2)
    assert "open streams hold every place" in outcome(late) and late.future.result().error().kind is Kind.UNAVAILABLE


@pytest.mark.parametrize("seed", range(100))
def test_whatever_happens_each_finite_request_is_answered_in_a_bounded_number_of_steps(monkeypatch, seed):
    chance = random.Random(seed)
    pool = Pool(monkeypatch, chance.randint(1, 2), chance.randint(1, 3))
    finite, streams, has_killed = {}, [], False
    for _ in range(300):
        event, size = chance.random(), chance.choice([0, 0, 60, 300])
        if event < 0.3:
            finite[pool.submit(chance.choices(["plain", "bad", "feeder", "runner"], [30, 5, 1, 1])[0], size)] = pool.now
        elif event < 0.38:
            streams.append(pool.submit(chance.choice(["stream", "joined"]), size))
        elif event < 0.42 and streams:
            ticket = chance.choice([*streams, *finite])
            ticket.fail(V2Error(Kind.DEADLINE, "its caller left"))
            pool.dispatcher.cancel(ticket)
        elif event < 0.43:
            pool.crash(chance.choice(pool.feeders), chance.choice(["feeder", "runner"]))
            has_killed = True
        elif event < 0.44:
            pool.replace(chance.choice(sorted(pool.workers.keys() - pool.dispatcher.leaving)))
        pool.run(1)
        assert all(ticket.future.done() or pool.now - since < 5 * MAX_WAIT for ticket, since in finite.items())
    pool.run(5 * MAX_WAIT)
    for ticket in finite:
        answer, kind = outcome(ticket), ticket.pieces[0].split()[0]
        if "killed" in str(answer):
            assert kind in (b"feeder", b"runner") or has_killed
        elif answer != (ticket.pieces[0] if kind == b"plain" else "refused"):
            assert "caller left" in answer or "every place" in answer or ("died" in answer and ticket.losses)
    for stream in streams:
        assert stream.outlet.chunks == list(range(len(stream.outlet.chunks)))
        assert stream.future.done() or (stream.is_stream and stream.consumer.worker not in pool.grace_ends)
