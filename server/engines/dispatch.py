"""One model's queue, and who holds each request that has left it. No I/O and no event loop."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from v2serve.common import shared_memory
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Buffer, Reply
from v2serve.server.worker.messages import Cancel, Credit, Done, Message, Released, Submit

from .engine import ModelPlan, Payload, deadline_passed

# How far past a request that does not fit it looks for one that does.
_MAX_PASSED = 64


class Caller(Protocol):
    """A future."""

    def done(self) -> bool: ...

    def set_result(self, result: Reply, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


@dataclass(slots=True, eq=False)
class Ticket:
    id: int
    payload: Payload
    caller: Caller
    queued_at: float
    taker: "Taker | None" = None


class Taker:
    """A process that asks for requests and answers them: a feeder, or a worker that has none."""

    def __init__(self, send: Callable[[Sequence[Message]], None]) -> None:
        self.send = send
        self.held: dict[int, Ticket | None] = {}
        """What it has not answered, oldest first. None was cancelled."""
        self.lent: dict[int, Buffer] = {}
        """The shared slots that it may still read, kept from being used again."""
        self.sent = 0
        self.busy_since = 0.0


class Dispatcher:
    def __init__(self, plan: ModelPlan, observe_wait: Callable[[float], None]) -> None:
        self.queue: dict[int, Ticket] = {}
        self.takers: set[Taker] = set()
        self.asking: dict[Taker, Credit] = {}
        self.last_delivery = 0
        self._plan = plan
        self._observe_wait = observe_wait
        self._ids = itertools.count()

    @property
    def is_full(self) -> bool:
        """What a taker is about to be given does not count as waiting."""
        over = len(self.queue) - self._plan.queue_size
        return over >= 0 and over >= sum(credit.requests for credit in self.asking.values())

    @property
    def held(self) -> int:
        return sum([len(taker.held) for taker in self.takers])

    def submit(self, payload: Payload, caller: Caller) -> Ticket:
        ticket = Ticket(next(self._ids), payload, caller, time.monotonic())
        self.queue[ticket.id] = ticket
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Nothing happens to one that has been answered."""
        if taker := ticket.taker:
            taker.held[ticket.id] = ticket.taker = None
            taker.send([Cancel(ticket.id)])
        else:
            self.queue.pop(ticket.id, None)

    def hear(self, taker: Taker, message: Message) -> None:
        if taker not in self.takers:
            return
        if type(message) is Done:
            if ticket := taker.held.pop(message.id, None):
                ticket.taker = None
                if not ticket.caller.done():
                    ticket.caller.set_result(Reply(message.status, b"".join(message.body), message.json_length))
        elif type(message) is Credit:
            self.asking.pop(taker, None)
            if message.seen == taker.sent and message.requests > 0:
                self.asking[taker] = message
        elif type(message) is Released:
            for slot in message.slots:
                taker.lent.pop(slot, None)

    def lose(self, taker: Taker, error: Callable[[], V2Error]) -> None:
        """Its process is ending. What it has not asked for is still in the queue."""
        self.takers.discard(taker)
        self.asking.pop(taker, None)
        held, taker.held = taker.held, {}
        for ticket in filter(None, held.values()):
            _fail(ticket, error())

    def refuse_waiting(self, error: Callable[[], V2Error]) -> None:
        while self.queue:
            _fail(self.queue.popitem()[1], error())

    def deliver(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        """To those that ask, the least busy first; of equals the last to ask, whose caches are warm."""
        asking = list(reversed(self.asking))
        if len(asking) > 1:
            asking.sort(key=lambda taker: len(taker.held))
        for taker in asking:
            waiting = None
            while taker in self.asking and waiting != len(self.queue):  # again, if all that it met had expired
                if not ((waiting := len(self.queue)) and may_go_on()):
                    return
                credit = self.asking[taker]
                if tickets := self._take(taker, min(credit.requests, self._fair_share(taker)), credit.size):
                    self._send(taker, tickets)

    def _fair_share(self, taker: Taker) -> int:
        """A taker that took every open request would leave its fellows, and then the front, idle in turn."""
        if len(self.queue) == 1 or self._plan.front_delay_ms:  # there is no choice, or the model asks for full windows
            return len(self.queue)
        return max(1, -(-(len(self.queue) + self.held) // len(self.takers)) - len(taker.held))

    def _take(self, taker: Taker, most: int, room: int) -> list[Ticket]:
        taken: list[Ticket] = []
        now = time.monotonic()
        for ticket in list(itertools.islice(self.queue.values(), most + (_MAX_PASSED if taker.held else 0))):
            payload = ticket.payload
            if payload.size > room and (taken or taker.held):
                # Smaller ones may pass while the taker is busy with an older one. After that it must make room.
                if taker.held and min(taker.held) < ticket.id:
                    continue
                break
            del self.queue[ticket.id]
            if payload.deadline is not None and payload.deadline <= now:
                _fail(ticket, deadline_passed())
            elif not ticket.caller.done():
                self._observe_wait(now - ticket.queued_at)
                taken.append(ticket)
                room -= payload.size
                if len(taken) == most:
                    break
        return taken

    def _send(self, taker: Taker, tickets: list[Ticket]) -> None:
        del self.asking[taker]
        if not taker.held:
            taker.busy_since = time.monotonic()
        taker.sent += len(tickets)
        self.last_delivery = len(tickets)
        messages = []
        for ticket in tickets:
            ticket.taker, taker.held[ticket.id], payload = taker, ticket, ticket.payload
            if (slot := shared_memory.slot_of(payload.chunks)) is None:
                messages.append(Submit(ticket.id, payload.codec, payload.headers, None, payload.size, payload.chunks))
            else:
                taker.lent[slot] = body = payload.chunks[0]
                messages.append(Submit(ticket.id, payload.codec, payload.headers, slot, len(body)))
        taker.send(messages)


def _fail(ticket: Ticket, error: V2Error) -> None:
    ticket.taker = None
    if not ticket.caller.done():
        ticket.caller.set_exception(error)
