"""Which worker gets a prompt, where each has a prefix cache. No process runs."""

import json
import random
import struct
import time
from concurrent.futures import Future

import pytest

from devtools.made_up import WORDS
from v2serve.common.request_ids import RequestId
from v2serve.envelopes.messages import CALLER_HEADER
from v2serve.server.ipc.messages import Credit, Done
from v2serve.server.limits import SizeLimits
from v2serve.server.pool.affinity import MAX_WAIT_SECONDS
from v2serve.server.pool.backend import ModelPlan
from v2serve.server.pool.dispatch import Consumer, Dispatcher
from v2serve.server.pool.ticket import Ticket

PLACES = 32


class Pool:
    def __init__(self, workers, caches_prefixes=True):
        self.dispatcher = Dispatcher("m", ModelPlan([None], 0, 1, PLACES, 100, 0, 1024, 120, 600, None), lambda _: None)
        self.workers = [Consumer(lambda messages: None, number) for number in range(workers)]
        self.silent = set()
        for worker in self.workers:
            self.dispatcher.add_consumer(worker)
        if caches_prefixes:
            self.dispatcher.follow_prefixes()

    def send(self, *bodies, key=b"", headers=None):
        limits = SizeLimits(1 << 20, 1 << 20)
        tickets = [
            Ticket("chat", headers or {}, [body], len(body), limits, RequestId(), 0, caller_key=key, future=Future())
            for body in bodies
        ]
        for ticket in tickets:
            self.dispatcher.submit(ticket)
        for _ in range(3):
            for worker in set(self.workers) - self.silent:
                self.dispatcher.handle(worker, Credit(worker.sent, PLACES - len(worker.held), 1 << 20))
            self.dispatcher.deliver()
        return tickets

    def answer(self, ticket):
        """Returns the worker that had it."""
        worker = ticket.consumer
        self.dispatcher.handle(worker, Done(ticket.id, 200))
        return worker


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def as_chat(turns, **fields):
    messages = [{"role": "user", "content": turn} for turn in turns]
    return json.dumps({"seed": len(turns) ** 5, "messages": messages, "model": "m", **fields}).encode()


def as_text(turns):
    return json.dumps({"id": "x" * len(turns), "text_input": " ".join(turns)}).encode()


def as_binary(turns):
    text = " ".join(turns).encode()
    return json.dumps({"binary_data_size": len(text) + 4}).encode() + struct.pack("<I", len(text)) + text


@pytest.mark.parametrize("form", [as_chat, as_text, as_binary])
@pytest.mark.parametrize("workers", [2, 5])
def test_each_chat_stays_with_its_worker_and_the_chats_spread_out(form, workers):
    pool, pick = Pool(workers), random.Random(0)
    chats = [[words("system", 400), words(chat, 40)] for chat in range(24)]
    tickets = pool.send(*map(form, chats))
    homes = [ticket.consumer for ticket in tickets]
    assert set(homes) == set(pool.workers) and max(map(homes.count, homes)) <= 24 // workers + 4
    for turn in range(100):
        chat = pick.randrange(len(chats))
        assert pool.answer(tickets[chat]) is homes[chat]
        chats[chat].append(words(100 + turn, pick.randint(1, 30)))
        (tickets[chat],) = pool.send(form(chats[chat]))


def test_a_later_message_that_another_worker_has_seen_does_not_draw_a_chat_away():
    pool, question = Pool(2), words("question", 200)
    first, second = pool.send(as_chat([words(1, 20)]), as_chat([words(2, 20), question]))
    homes = pool.answer(first), pool.answer(second)
    assert pool.send(as_chat([words(1, 20), question]))[0].consumer is homes[0] is not homes[1]


def test_a_request_waits_only_so_long_for_its_worker_and_holds_up_no_other():
    pool = Pool(2)
    home = pool.answer(*pool.send(as_chat([words(1, 50)])))
    pool.silent.add(home)
    pool.dispatcher.credits.pop(home)
    waiting, other = pool.send(as_chat([words(1, 50), "more"]), as_text([words(2, 50)]))
    pool.dispatcher.refuse_overdue(time.monotonic())
    assert waiting.consumer is None and other.consumer not in (None, home)
    waiting.queued_at -= MAX_WAIT_SECONDS
    pool.dispatcher.refuse_overdue(time.monotonic())
    assert waiting.consumer is other.consumer


@pytest.mark.parametrize("cause", ["another key", "another salt", "lost", "dismissed"])
def test_no_request_waits_for_a_worker_that_cannot_have_its_prefix(cause):
    pool = Pool(3)
    home = pool.answer(*pool.send(as_chat([words(1, 50)], cache_salt="a")))
    pool.silent.add(home)
    pool.dispatcher.credits.pop(home)
    if cause == "lost":
        pool.dispatcher.lose_worker(home.worker)
    elif cause == "dismissed":
        pool.dispatcher.dismiss({home.worker})
    body = as_chat([words(1, 50)], cache_salt="b" if cause == "another salt" else "a")
    (ticket,) = pool.send(body, key=b"other" if cause == "another key" else b"")
    assert ticket.consumer not in (None, home)


def test_the_caller_is_named_by_its_key_and_not_by_its_headers():
    pool = Pool(1)
    first, again, other = (pool.send(b"{}", key=key)[0].headers for key in (b"first", b"first", b"other"))
    assert first == again != other and "first" not in first[CALLER_HEADER]
    for name in (CALLER_HEADER, CALLER_HEADER.upper()):
        assert pool.send(b"{}", key=b"other", headers={name: first[CALLER_HEADER]})[0].headers == other


def test_other_models_bodies_are_not_scanned():
    (ticket,) = Pool(2, caches_prefixes=False).send(as_chat(["a text"]), key=b"key")
    assert ticket.consumer and (ticket.fragments, ticket.headers) == (None, {})
