"""One model's queue, the credit of its workers, and the delivery of requests to them. No I/O."""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from v2serve.common import shared_memory
from v2serve.common.settings import BatchLimits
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

from .affinity import MAX_WAIT_SECONDS, Affinity
from .backend import ModelPlan, deadline_passed, queue_full
from .crash_isolation import CrashIsolation
from .fair_queue import FairQueue, PriorityQueue
from .relay import OutletClosed, Relay
from .sessions import SessionQueue
from .ticket import NO_WORKER, Ticket

logger = logging.getLogger("v2serve")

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

    @property
    def streams(self) -> list[Ticket]:
        return [ticket for ticket in self.held.values() if ticket.is_stream]


class Dispatcher:
    def __init__(self, name: str, plan: ModelPlan, observe_wait: Callable[[float], None]) -> None:
        self.queue: FairQueue = PriorityQueue() if plan.priority_levels else FairQueue()
        self.sessions: SessionQueue | None = None
        """Is the queue, if the model keeps sessions."""
        self.affinity: Affinity | None = None
        """Is set if the model caches prefixes."""
        self.isolation = CrashIsolation(name)
        self.consumers: set[Consumer] = set()
        self.credits: dict[Consumer, Credit] = {}
        self.leaving: set[int] = set()
        """The workers that are given nothing more."""
        self.last_delivery = 0
        """How many requests the last delivery had."""
        self.deliveries = 0
        self.max_splits: int | None = None
        """Among how many consumers the queue is split, if other models leave too few cores for all of them."""
        self.max_wait = BatchLimits.max_wait
        self.on_call: Callable[[Consumer, Message], None] = lambda consumer, message: None
        """Takes a pipeline's messages about its calls to other models."""
        self._moved: dict[int, tuple[float, int]] = {}
        """When each worker's queue was last seen to move, or to be able to, and how many had been sent by then."""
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

    @property
    def _has_several_workers(self) -> bool:
        return len({consumer.worker for consumer in self.consumers}) > 1

    def keep_sessions(self, worker: int, send: Send) -> None:
        """Is called for each worker that loads, if the model keeps sessions. `send` reaches the states' process."""
        if self.sessions is None:
            self.queue = self.sessions = SessionQueue(type(self.queue))
        self.sessions.senders[worker] = send

    def follow_prefixes(self) -> None:
        """Is called for each worker that loads, if the model caches prefixes."""
        self.affinity = self.affinity or Affinity()

    def add_consumer(self, consumer: Consumer) -> None:
        self.consumers.add(consumer)
        if self.isolation.culprits.exact:
            self._name_culprits(consumer)

    def submit(self, ticket: Ticket) -> None:
        """Queues the request, or raises if it is refused. The pool calls `deliver` once a batch has gathered."""
        if self.affinity:
            ticket.name_caller()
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
        elif not ticket.is_suspect:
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
            if ticket.is_suspect:
                self._end_trial(consumer, ticket, message)
            elif not ticket.future.done():
                ticket.future.set_result(message)
            elif self.sessions and ticket.session and ticket.session.farewell and not ticket.session.running:
                self.sessions.forget(ticket.session)  # again, as the request may have made a new state since
        elif type(message) is ReplyChunk:
            if message.id in consumer.held:
                self._pass_on(consumer, consumer.held[message.id], message)
        elif consumer not in self.consumers:
            return
        elif type(message) is Credit:
            self.credits.pop(consumer, None)
            may_take = consumer.worker not in self.leaving or self.sessions  # its open sessions go on
            if message.seen == consumer.sent and message.requests > 0 and may_take:
                self.credits[consumer] = message
        elif type(message) is Released:
            for slot in message.slots:
                consumer.lent.pop(slot, None)
        elif type(message) is Digests:
            ticket = consumer.held.get(message.id)
            if ticket and ticket.is_suspect:
                ticket.digests = message
                ticket.request_id.id = message.request_id or ticket.request_id.id
        else:
            self.on_call(consumer, message)

    def lose(self, consumer: Consumer, hung: bool = False) -> None:
        """Takes back what a process held, as it is ending."""
        self._take_back([consumer], hung)

    def lose_worker(self, worker: int, hung: bool = False) -> None:
        """Takes back all that a worker and its feeders held, as one loss: any of it may have ended the runner."""
        if self.sessions:
            self.sessions.lose_worker(worker, "its worker hung" if hung else "its worker died")
        if self.affinity:
            self.affinity.forget(worker)
        self._take_back(self._consumers_of([worker]), hung)
        self.isolation.reserve(worker)

    def reassign_suspects(self, worker: int) -> None:
        """Gives another worker the suspects of one that is leaving, or whose replacement does not load."""
        others = {consumer.worker for consumer in self.consumers} - self.leaving - {worker}
        if others or worker in self.leaving:
            chosen = min(others, key=lambda other: (self.has_lasting_work([other]), other), default=0)
            self.isolation.move_suspects(worker, chosen)

    def has_lasting_work(self, workers: Collection[int] | None = None) -> bool:
        """Whether these workers, or any, have work that may never end. Old workers stay for it, until their grace ends.

        This and `end_lasting_work` are all that a reload, an unload, scaling and shutdown know of such work.
        """
        if self.sessions and self.sessions.has_sessions(workers, time.monotonic()):
            return True
        return any(consumer.streams for consumer in self._consumers_of(workers))

    def end_lasting_work(self, cause: str, workers: Collection[int] | None = None) -> None:
        if self.sessions:
            self.sessions.lose_sessions(workers, f"model {self._name!r} closed it: {cause}")
        for consumer in self._consumers_of(workers):
            for ticket in consumer.streams:
                if not ticket.future.done():
                    logger.warning("model %s: ended a stream, as %s", self._name, cause, extra=ticket.request_id.in_log)
                    ticket.fail(V2Error(Kind.UNAVAILABLE, f"model {self._name!r} ended this stream, as {cause}"))
                    self.cancel(ticket)

    def has_callers(self, workers: Collection[int] | None = None) -> bool:
        """Whether someone waits for what these workers, or any, hold."""
        held = itertools.chain(*(consumer.held.values() for consumer in self._consumers_of(workers)))
        return not all(ticket.future.done() for ticket in held)

    def refuse_overdue(self, now: float) -> bool:
        """Refuses what has waited too long while streams held every place. Returns whether they hold up a request.

        The pool calls this a few times a second, so that requests need no timers.
        """
        if self.affinity and any(now - ticket.queued_at >= MAX_WAIT_SECONDS for ticket in self.queue):
            self.deliver()  # a request has waited long enough for the worker that has its prefix
        serving = [consumer for consumer in self.consumers if consumer.worker not in self.leaving]
        if not self.sessions:
            return self._refuse_overdue(NO_WORKER, self.queue, serving, now)
        is_held_up = False
        for worker, queue in self.sessions.queues.items():
            consumers = serving if worker == NO_WORKER else self._consumers_of([worker])
            is_held_up |= self._refuse_overdue(worker, queue, consumers, now)
        return is_held_up

    def resume_streams(self) -> None:
        for consumer in self.consumers:
            if consumer.worker not in self.leaving:
                consumer.send([Pause(ticket.id, False) for ticket in consumer.streams])

    def dismiss(self, workers: set[int]) -> None:
        self.leaving |= workers
        for consumer in self._consumers_of(workers):
            if not self.sessions:
                self.credits.pop(consumer, None)

    def refuse_waiting(self, error: V2Error) -> None:
        for ticket in [*self.queue, *itertools.chain(*self.isolation.suspects.values())]:
            self.queue.remove(ticket)
            ticket.fail(error)
        self.isolation.suspects.clear()

    def refuse_held(self, error: V2Error) -> None:
        for consumer in self.consumers:
            for ticket in consumer.held.values():
                ticket.fail(error)

    def deliver(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        """Serves the consumers that have credit: the least busy first, then the last to ask, whose caches are warm."""
        asking, isolation, queue = list(reversed(self.credits)), self.isolation, self.queue
        if isolation.suspects or isolation.trials:
            for worker in isolation.reserved:
                if self.has_lasting_work([worker]):  # another worker's suspects must not end the streams of this one
                    isolation.fail_suspects(worker)
            for consumer in asking:
                self._try_next_suspect(consumer)
            isolation.release_finished()
            asking = [consumer for consumer in asking if not self._is_kept_for_trials(consumer)]
        if self.sessions and self.sessions.queues[NO_WORKER].count:
            self._place_sessions(self.sessions)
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

    def _consumers_of(self, workers: Collection[int] | None) -> list[Consumer]:
        return [consumer for consumer in self.consumers if workers is None or consumer.worker in workers]

    def _refuse_overdue(self, worker: int, queue: FairQueue, consumers: list[Consumer], now: float) -> bool:
        moved_at, sent_by_then = self._moved.get(worker, (0.0, 0))
        sent = sum(consumer.sent for consumer in consumers)
        if sent != sent_by_then or not (queue.count and consumers and all(map(self._is_full, consumers))):
            self._moved[worker] = now, sent
            return False
        for ticket in list(queue):
            if now - max(ticket.queued_at, moved_at) >= self.max_wait:
                self.queue.remove(ticket)
                ticket.fail(_no_place(self._name, self.max_wait))
        return True

    def _place_sessions(self, sessions: SessionQueue) -> None:
        room: Counter[int] = Counter()
        for consumer, credit in self.credits.items():
            if consumer.worker not in self.leaving:
                room[consumer.worker] += credit.requests
        sessions.place(room)

    def _is_full(self, consumer: Consumer) -> bool:
        """Whether streams hold all of its places."""
        return consumer not in self.credits and 0 < len(consumer.streams) == len(consumer.held)

    def _take_back(self, consumers: list[Consumer], hung: bool) -> None:
        lost: list[tuple[Ticket, int]] = []
        for consumer in consumers:
            self.consumers.discard(consumer)
            self.credits.pop(consumer, None)
            lost += [(ticket, consumer.worker) for ticket in consumer.held.values()]
            consumer.held = {}
        self.isolation.release_finished()
        for ticket, worker in lost:
            ticket.consumer = None
            if self.isolation.recover(ticket, worker, hung, was_alone=len(lost) == 1):
                for other in self.consumers:
                    self._name_culprits(other)

    def _pass_on(self, consumer: Consumer, ticket: Ticket, chunk: ReplyChunk) -> None:
        is_wanted = not ticket.future.done()
        if ticket.is_suspect:
            # Its chunks are dropped. If it stayed, the next suspect would not be alone, and might end it.
            is_over = chunk.body or not is_wanted or self.isolation.has_run_long_enough(consumer.worker)
            if is_over and not ticket.runs_again:
                ticket.runs_again = True
                consumer.send([Cancel(ticket.id)])
            return
        ticket.is_stream = True
        if ticket.on_stream:
            ticket.on_stream()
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
            ticket.was_cut_short = True
            ticket.future.set_result(Done(ticket.id, chunk.status))
            self.cancel(ticket)
        except V2Error as error:
            ticket.fail(error)
            self.cancel(ticket)

    def _try_next_suspect(self, consumer: Consumer) -> None:
        """A replacement starts empty and is given no other work, so a trial waits for no stream."""
        isolation, worker = self.isolation, consumer.worker
        if worker not in isolation.suspects or worker in isolation.trials:
            return
        must_be_empty = self._consumers_of([worker]) if worker in isolation.reserved else [consumer]
        if not any(other.held for other in must_be_empty):
            self._send(consumer, [isolation.begin_trial(worker)])

    def _is_kept_for_trials(self, consumer: Consumer) -> bool:
        trial = self.isolation.trials.get(consumer.worker)
        return consumer.worker in self.isolation.reserved or (trial is not None and trial.consumer is consumer)

    def _end_trial(self, consumer: Consumer, ticket: Ticket, reply: Done | Failed) -> None:
        self.isolation.end_trial(consumer.worker)
        if ticket.future.done():
            return
        if ticket.runs_again:
            ticket.id, ticket.runs_again = next(self._ids), False
            self.queue.add(ticket)
        else:
            ticket.future.set_result(reply)

    def _name_culprits(self, consumer: Consumer) -> None:
        culprits = self.isolation.culprits
        consumer.send([Refuse(culprits.exact, culprits.sizes, culprits.any_id)])

    def _fair_share(self, consumer: Consumer) -> int:
        """A consumer that took every open request would leave the others, and then the front, idle in turn."""
        if self.sessions:  # only the worker's other feeders could take these
            return math.ceil(self.sessions.queues[consumer.worker].count / (self._plan.feeders or 1))
        waiting = self.queue.count
        if waiting == 1 or len(self.consumers) == 1 or self.wants_full_batches:
            return waiting
        splits = min(len(self.consumers), self.max_splits or len(self.consumers))
        return max(1, math.ceil((waiting + self.held) / splits) - len(consumer.held))

    def _take(self, consumer: Consumer) -> list[Ticket]:
        """Takes what the consumer's credit allows out of the queue, and drops what has expired on the way."""
        credit, now = self.credits[consumer], time.monotonic()
        most, room = min(credit.requests, self._fair_share(consumer)), credit.size
        taken: list[Ticket] = []
        dropped: list[Ticket] = []
        queue = self.sessions.queues[consumer.worker] if self.sessions else self.queue
        if self.affinity and not self.sessions and self._has_several_workers:
            candidates, most = self._by_affinity(self.affinity, consumer, most, now), credit.requests
        else:
            candidates = queue.next_in_turn(most + _MAX_PASSED if consumer.held else most)
        for ticket in candidates:
            if ticket.size > room:
                # Bytes that streams hold may never be free, so a large request waits only for those that will end.
                ending = [number for number, held in consumer.held.items() if not held.is_stream]
                if taken or len(ending) > credit.set_aside:
                    # Smaller requests may pass while the consumer is busy with an older one. Then it must make room.
                    if ending and min(ending) < ticket.id:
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

    def _by_affinity(self, affinity: Affinity, consumer: Consumer, share: int, now: float) -> list[Ticket]:
        held: dict[int, list[Ticket]] = {consumer.worker: []}
        for other in self.consumers:
            if other.worker not in self.leaving and other.worker not in self.isolation.reserved:
                held.setdefault(other.worker, []).extend(other.held.values())
        most = self.credits[consumer].requests
        chosen = affinity.choose(self.queue.next_in_turn(most + _MAX_PASSED), consumer.worker, share, held, now)
        return list(itertools.islice(chosen, most))

    def _send(self, consumer: Consumer, tickets: list[Ticket]) -> None:
        del self.credits[consumer]
        if not consumer.held:
            consumer.busy_since = time.monotonic()
        consumer.sent += len(tickets)
        self.last_delivery = len(tickets)
        self.deliveries += 1
        if self.affinity:  # with one worker too, as more may come
            self.affinity.remember(consumer.worker, tickets)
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
            if ticket.is_suspect:
                submit.on_trial = True
            if ticket.session:
                submit.session, ticket.was_sent = ticket.session.number, True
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


def _no_place(name: str, seconds: int) -> V2Error:
    cause = f"open streams hold every place of model {name!r}: try again later, or raise its batchSize or workers"
    return V2Error(Kind.UNAVAILABLE, f"the request could not run for {seconds} s (batching.max_wait), as {cause}")


def _pauser(consumer: Consumer, number: int) -> Callable[[bool], None]:
    return lambda paused: consumer.send([Pause(number, paused)])
