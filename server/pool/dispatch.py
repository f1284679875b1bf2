"""One model's queue, the credit of its workers, and the delivery of requests to them. No I/O."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from v2serve.common import shared_memory
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer
from v2serve.server.ipc.messages import (
    NO_BODY,
    Cancel,
    Credit,
    Digests,
    Done,
    Failed,
    Message,
    Pause,
    Refuse,
    Released,
    ReplyChunk,
    Submit,
)

from .backend import ModelPlan, deadline_passed, queue_full
from .crash_isolation import CrashIsolation
from .fair_queue import FairQueue, PriorityQueue
from .relay import OutletClosed, Relay
from .ticket import Ticket

# A delivery looks this far past a request that does not fit for one that does.
_MAX_PASSED = 64


class Send(Protocol):
    def __call__(self, messages: Sequence[Message], attachment: Sequence[Buffer] = (), /) -> None:
        """Writes one frame. The attachment is the body of the last message."""


class Consumer:
    """A process that asks for requests and answers them: a feeder, or a worker that has none."""

    def __init__(self, send: Send, worker: int) -> None:
        self.send = send
        self.worker = worker
        """The number of the worker that it is, or feeds."""
        self.held: dict[int, Ticket] = {}
        """The requests that it has not answered, oldest first."""
        self.lent: dict[int, Buffer] = {}
        """The shared slots that it may still read. A slot is not used again while it is referred to here."""
        self.sent = 0
        self.busy_since = 0.0


class Dispatcher:
    def __init__(self, name: str, plan: ModelPlan, observe_wait: Callable[[float], None]) -> None:
        self.queue = PriorityQueue() if plan.priority_levels else FairQueue()
        self.isolation = CrashIsolation(name)
        self.consumers: set[Consumer] = set()
        self.credits: dict[Consumer, Credit] = {}
        self.leaving: set[int] = set()
        """The workers that are given nothing more."""
        self.last_delivery = 0
        """How many requests the last delivery had."""
        self._last_run_seconds = 0.0
        self._name = name
        self._plan = plan
        self._observe_wait = observe_wait
        self._ids = itertools.count()

    @property
    def held(self) -> int:
        return sum([len(consumer.held) for consumer in self.consumers])

    @property
    def wants_full_batches(self) -> bool:
        """A maxBatchDelay asks for them. On a CPU, a delay shorter than a batch's run is not worth an idle worker."""
        delay = self._plan.front_delay_ms / 1000
        return bool(delay and (self._plan.gpus or delay > self._last_run_seconds))

    def add_consumer(self, consumer: Consumer) -> None:
        self.consumers.add(consumer)
        if self.isolation.culprits.exact:
            self._name_culprits(consumer)

    def submit(self, ticket: Ticket) -> None:
        """Queues the request, or raises if it is refused. The pool calls `deliver` once a batch has gathered."""
        if self.isolation.culprits.sizes:
            self.isolation.refuse_if_culprit(ticket)
        if self.queue.count >= self._plan.queue_size:
            # What the consumers are about to be given does not count as waiting.
            asked_for = sum(credit.requests for credit in self.credits.values())
            if self.queue.count - asked_for >= self._plan.queue_size and not self.displace(ticket.caller):
                raise queue_full(self._name)
        ticket.id = next(self._ids)
        ticket.queued_at = time.monotonic()
        self.queue.add(ticket)

    def displace(self, caller: int, size: int | None = None, lacking: int = 1) -> bool:
        """Frees a place, or bytes for a request of a `size`, at the cost of a caller that has more than its share."""
        while lacking > 0:
            ticket = self.queue.over_its_share(caller, size)
            if ticket is None:
                return False
            self.queue.remove(ticket)
            ticket.fail(queue_full(self._name))
            lacking -= 1 if size is None else ticket.size
        return True

    def cancel(self, ticket: Ticket) -> None:
        """A suspect still gets its trial, as a request that hangs a worker often outlasts its caller."""
        if ticket.consumer is None:
            self.queue.remove(ticket)
        elif not ticket.losses:
            ticket.consumer.send([Cancel(ticket.id)])

    def expire(self, ticket: Ticket) -> None:
        """As in Triton, a request's `timeout` parameter bounds only its wait."""
        if ticket.consumer is None and not ticket.losses:
            self.queue.remove(ticket)
            ticket.fail(V2Error(Kind.DEADLINE, "the request's timeout expired while it waited in the queue"))

    def handle(self, consumer: Consumer, message: Message) -> None:
        if type(message) is Done or type(message) is Failed:
            ticket = consumer.held.pop(message.id, None)
            if ticket is None:
                return
            ticket.consumer = None
            if not consumer.held:
                self._last_run_seconds = time.monotonic() - consumer.busy_since
            if ticket.losses:
                self.isolation.end_trial(consumer.worker, ticket)
            if not ticket.future.done():
                ticket.future.set_result(message)
        elif type(message) is ReplyChunk:
            if message.id in consumer.held:
                self._pass_on(consumer, consumer.held[message.id], message)
        elif consumer not in self.consumers:
            return
        elif type(message) is Credit:
            self.credits.pop(consumer, None)
            if message.seen == consumer.sent and message.requests > 0 and consumer.worker not in self.leaving:
                self.credits[consumer] = message
        elif type(message) is Released:
            for slot in message.slots:
                consumer.lent.pop(slot, None)
        elif type(message) is Digests:
            ticket = consumer.held.get(message.id)
            if ticket and ticket.losses:
                ticket.digests = message
                ticket.request_id.id = message.request_id or ticket.request_id.id

    def lose(self, consumer: Consumer, hung: bool = False) -> None:
        """Takes back what a process held, as it is ending."""
        self.consumers.discard(consumer)
        self.credits.pop(consumer, None)
        held, consumer.held = consumer.held, {}
        for ticket in held.values():
            ticket.consumer = None
            if self.isolation.recover(ticket, consumer.worker, hung):
                for other in self.consumers:
                    self._name_culprits(other)

    def reassign_suspects(self, worker: int) -> None:
        """Gives another worker the suspects of one that is leaving, or whose replacement does not load."""
        others = {consumer.worker for consumer in self.consumers} - self.leaving - {worker}
        if others or worker in self.leaving:
            self.isolation.move_suspects(worker, min(others, default=0))

    def dismiss(self, workers: set[int]) -> None:
        self.leaving |= workers
        self.credits = {consumer: credit for consumer, credit in self.credits.items() if consumer.worker not in workers}

    def refuse_waiting(self, error: V2Error) -> None:
        for ticket in [*self.queue, *itertools.chain(*self.isolation.suspects.values())]:
            self.queue.remove(ticket)
            ticket.fail(error)
        self.isolation.suspects.clear()

    def deliver(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        """Serves the consumers that have credit: the least busy first, then the last to ask, whose caches are warm."""
        asking, isolation, queue = list(reversed(self.credits)), self.isolation, self.queue
        if isolation.suspects or isolation.trials:
            for consumer in asking:
                self._try_next_suspect(consumer)
            asking = [consumer for consumer in asking if not isolation.is_isolating(consumer.worker)]
        if len(asking) > 1:
            asking.sort(key=lambda consumer: len(consumer.held))
        for consumer in asking:
            waiting = None
            while consumer in self.credits and waiting != queue.count:  # again, if all that it took had expired
                waiting = queue.count
                if not (waiting and may_go_on()):
                    return
                tickets = self._take(consumer)
                if tickets:
                    self._send(consumer, tickets)

    def _pass_on(self, consumer: Consumer, ticket: Ticket, chunk: ReplyChunk) -> None:
        is_wanted = not ticket.future.done()
        # A stream may never end, so its trial ends with its first chunk, or once its caller has left.
        if ticket.losses and (chunk.body or not is_wanted):
            self.isolation.end_trial(consumer.worker, ticket)
            if not is_wanted:
                self.cancel(ticket)
        if not (chunk.body and ticket.outlet and is_wanted):
            return
        if ticket.relay is None:
            ticket.relay = Relay(ticket.outlet, _pauser(consumer, ticket.id))
            ticket.request_id.id = chunk.request_id or ticket.request_id.id
        try:
            if ticket.make_room:
                ticket.make_room(len(chunk.body), ticket.limits.queue_bytes)
            ticket.relay.send(chunk)
        except OutletClosed:
            ticket.future.set_result(Done(ticket.id, chunk.status))
            self.cancel(ticket)
        except V2Error as error:
            ticket.fail(error)
            self.cancel(ticket)

    def _try_next_suspect(self, consumer: Consumer) -> None:
        worker = consumer.worker
        is_empty = not any(other.held for other in self.consumers if other.worker == worker)
        if is_empty and worker in self.isolation.suspects:
            self._send(consumer, [self.isolation.begin_trial(worker)])

    def _name_culprits(self, consumer: Consumer) -> None:
        culprits = self.isolation.culprits
        consumer.send([Refuse(culprits.exact, culprits.sizes, culprits.any_id)])

    def _fair_share(self, consumer: Consumer) -> int:
        """A consumer that took every open request would leave the others, and then the front, idle in turn."""
        waiting = self.queue.count
        if waiting == 1 or len(self.consumers) == 1 or self.wants_full_batches:
            return waiting
        return max(1, math.ceil((waiting + self.held) / len(self.consumers)) - len(consumer.held))

    def _take(self, consumer: Consumer) -> list[Ticket]:
        """Takes what the consumer's credit allows out of the queue, and drops what has expired on the way."""
        credit, now = self.credits[consumer], time.monotonic()
        most, room = min(credit.requests, self._fair_share(consumer)), credit.size
        taken: list[Ticket] = []
        dropped: list[Ticket] = []
        for ticket in self.queue.next_in_turn(most + _MAX_PASSED if consumer.held else most):
            if ticket.size > room and (taken or consumer.held):
                # Smaller requests may pass while the consumer is busy with an older one. After that it must make room.
                if consumer.held and min(consumer.held) < ticket.id:
                    continue
                break
            if ticket.deadline <= now or ticket.future.done():
                ticket.fail(deadline_passed())
                dropped.append(ticket)
                continue
            ticket.waited = now - ticket.queued_at
            self._observe_wait(ticket.waited)
            taken.append(ticket)
            room -= ticket.size
            if len(taken) == most:
                break
        self.queue.end_turns(taken + dropped)
        return taken

    def _send(self, consumer: Consumer, tickets: list[Ticket]) -> None:
        del self.credits[consumer]
        if not consumer.held:
            consumer.busy_since = time.monotonic()
        consumer.sent += len(tickets)
        self.last_delivery = len(tickets)
        messages: list[Submit] = []
        for ticket in tickets:
            ticket.consumer = consumer
            consumer.held[ticket.id] = ticket
            submit = Submit(
                ticket.id,
                ticket.codec,
                ticket.headers,
                ticket.size,
                ticket.arrived_at,
                ticket.request_id.id,
                ticket.request_id.is_given,
                ticket.is_traced,
                NO_BODY,
            )
            if ticket.losses:
                submit.on_trial = True
            messages.append(submit)
            if ticket.size < shared_memory.MIN_BYTES:
                submit.body = memoryview(b"".join(ticket.pieces))
                continue
            submit.slot = shared_memory.slot_of(ticket.pieces)
            if submit.slot is None:
                consumer.send(messages, ticket.pieces)
                messages = []
            else:
                consumer.lent[submit.slot] = ticket.pieces[0]
        if messages:
            consumer.send(messages)


def _pauser(consumer: Consumer, number: int) -> Callable[[bool], None]:
    return lambda paused: consumer.send([Pause(number, paused)])
