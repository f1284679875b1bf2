"""Sessions through the real front logic and played workers, with failures, cancels and crashes in any order."""

import asyncio
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.messages import ModelInfo
from v2serve.envelopes.sessions import Mark
from v2serve.server.ipc.messages import CANCELLED, Cancel, Credit, Done, Failed, Forget, Submit
from v2serve.server.models.instance import Instance
from v2serve.server.models.sessions import ModelSessions
from v2serve.server.pool.backend import ModelPlan
from v2serve.server.pool.dispatch import Consumer, Dispatcher
from v2serve.server.pool.ticket import Ticket


class PlayedWorker:
    """A session's state is the list of the requests that were applied to it, and that is each reply."""

    def __init__(self, dispatcher, number):
        self.dispatcher, self.number, self.held, self.states, self.seen = dispatcher, number, {}, {}, 0
        self.consumer, self.cancelled = Consumer(self.receive, number), set()
        dispatcher.keep_sessions(number, self.receive)
        dispatcher.add_consumer(self.consumer)
        self.ask()

    def receive(self, messages, attachment=()):
        for message in messages:
            if type(message) is Submit:
                assert message.session not in [other.session for other in self.held.values()]
                self.held[message.id], self.seen = message, self.seen + 1
            elif type(message) is Cancel:
                self.cancelled.add(message.id)
            elif type(message) is Forget:
                self.states.pop(*message.sessions, None)

    def ask(self):
        self.dispatcher.handle(self.consumer, Credit(self.seen, 3 - len(self.held), 1 << 20))

    def answer(self, outcome):
        for submit in [self.held.pop(number) for number in list(self.held)]:
            reply = Failed(submit.id, 400, "refused", left_state_alone=True)
            if outcome != "refuse":
                state = self.states[submit.session] = self.states.get(submit.session, b"") + bytes(submit.body)
                reply = Done(submit.id, 200, state) if outcome == "answer" else Failed(submit.id, 500, "failed")
            self.dispatcher.handle(self.consumer, Done(submit.id, CANCELLED) if submit.id in self.cancelled else reply)
        self.ask()


class Played:
    def __init__(self, workers):
        plan = ModelPlan([None] * workers, 0, 1, 3, 1 << 20, 0, 1000, 1, 1, None)
        self.dispatcher = dispatcher = Dispatcher("m", plan, lambda seconds: None)
        dispatcher.isolation.retries = False
        self.workers = [PlayedWorker(dispatcher, number) for number in range(workers)]
        pool = SimpleNamespace(
            info=ModelInfo(sessions=True),
            submit=dispatcher.submit,
            cancel=dispatcher.cancel,
            forget=dispatcher.sessions.forget,
        )
        self.instance, self.sessions = Instance(pool, plan, Path()), ModelSessions("m")

    def loaded(self):
        return self.instance

    async def opened(self, arrived_at, deadline):
        return self.instance

    def send(self, mark, text=b"x"):
        ticket = Ticket("rest", {}, [text], len(text), None, RequestId(), 0.0, mark=mark)
        return asyncio.create_task(self.sessions.run(ticket, self))

    def crash(self, number):
        self.dispatcher.lose_worker(number)
        self.workers[number] = PlayedWorker(self.dispatcher, number)

    async def settle(self):
        for _ in range(3):
            await asyncio.sleep(0)
        self.dispatcher.deliver()

    async def drain(self, tasks):
        for _ in range(len(tasks) + 3):
            await self.settle()
            for worker in self.workers:
                worker.answer("answer")
        assert all(task.done() for task in tasks)


@pytest.mark.parametrize("seed", range(30))
def test_each_reply_holds_exactly_the_requests_that_were_answered_before_it(seed):
    async def play():
        chance, played, sent = random.Random(seed), Played(workers=2), []
        for step in range(400):
            action = chance.choices(["send", "answer", "refuse", "fail", "cancel", "crash"], [40, 40, 4, 1, 3, 1])[0]
            if action == "send":
                mark = Mark(chance.choice("abcde"), chance.random() < 0.25, chance.random() < 0.1)
                sent.append((mark, b"%d " % step, played.send(mark, b"%d " % step)))
            elif action == "cancel" and sent:
                chance.choice(sent[-8:])[2].cancel()
            elif action == "crash":
                played.crash(chance.randrange(2))
            elif action != "cancel":
                chance.choice(played.workers).answer(action)
            if chance.random() < 0.8:
                await played.settle()
        await played.drain([task for _, _, task in sent])
        return played, sent

    played, sent = asyncio.run(play())
    histories, answered = {}, 0
    for mark, text, task in sent:
        if not task.cancelled() and not task.exception() and type(task.result()) is Done:
            histories[mark.id] = (b"" if mark.starts else histories[mark.id]) + text
            assert task.result().body == histories[mark.id]
            answered += 1
            if mark.ends:
                del histories[mark.id]
    assert answered > 20
    kept = sorted(number for worker in played.workers for number in worker.states)
    assert kept == sorted(session.number for session in played.sessions.table.open.values())
    assert (played.dispatcher.queue.count, played.sessions.waiting) == (0, 0)


def test_sessions_are_spread_and_a_dismissed_worker_gets_only_its_own():
    async def play():
        played = Played(workers=2)
        await played.drain([played.send(Mark(name, True, False)) for name in "abcd"])
        assert [len(worker.states) for worker in played.workers] == [2, 2]
        played.dispatcher.dismiss({1})
        later = [played.send(Mark(name, name in "ef", False)) for name in "abcdef"]
        await played.drain(later)
        assert [task.result().body for task in later] == [b"xx"] * 4 + [b"x"] * 2
        assert [len(worker.states) for worker in played.workers] == [4, 2]
        assert played.dispatcher.has_lasting_work([1])
        played.dispatcher.end_lasting_work("it was scaled down", [1])
        assert not played.dispatcher.has_lasting_work([1]) and len(played.sessions.table.open) == 4

    asyncio.run(play())
