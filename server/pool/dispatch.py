"""One model's queue, and who holds each request that has left it. No I/O and no event loop."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from v2serve.common import shared_memory
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer, Reply
from v2serve.server.ipc.culprits import MAX_CULPRITS, Culprits, exact_digest, known_culprit, proven_culprit
from v2serve.server.ipc.messages import (
    Cancel,
    Chunk,
    Credit,
    Digests,
    Done,
    Message,
    Pause,
    Refuse,
    Released,
    Submit,
)

from .backend import ModelPlan, Payload, deadline_passed, queue_full, worker_lost
from .fair_queue import Caller, FairQueue, LevelledQueue, Ticket

logger = logging.getLogger("v2serve")

# How far past a request that does not fit it looks for one that does.
_MAX_PASSED = 64
# A repeat of a larger culprit is left for a worker to know, as hashing it would stall the front.
_MAX_BYTES_HASHED = 1 << 20
# Of takers that were lost before they had begun on it alone.
_MAX_LOSSES = 3
_BROKEN_SECONDS = 60


class Consumer:
    """A process that asks for requests and answers them: a feeder, or a worker that has none."""

    def __init__(self, send: Callable[[Sequence[Message]], None], worker: int) -> None:
        self.send = send
        self.worker = worker
        """The number of the worker that it is, or feeds."""
        self.held: dict[int, Ticket] = {}
        """What it has not answered, oldest first."""
        self.lent: dict[int, Buffer] = {}
        """The shared slots that it may still read, kept from being used again."""
        self.sent = 0
        self.busy_since = 0.0


class Dispatcher:
    def __init__(self, name: str, plan: ModelPlan, observe_wait: Callable[[float], None]) -> None:
        self.queue = LevelledQueue() if plan.priority_levels else FairQueue()
        self.takers: set[Consumer] = set()
        self.asking: dict[Consumer, Credit] = {}
        self.suspects: dict[int, deque[Ticket]] = {}
        """By worker: what it held when it was lost. Its replacement runs these first, each with nothing else."""
        self.leaving: set[int] = set()
        """Workers that are given nothing more."""
        self.retries = True
        self.last_delivery = 0
        self._last_run_seconds = 0.0
        self._name = name
        self._plan = plan
        self._observe_wait = observe_wait
        self._ids = itertools.count()
        self._trials: dict[int, Ticket] = {}
        self._culprits = Culprits()
        self._broken: dict[bytes, tuple[int, int, float]] = {}
        """By digest, streams that lost their worker: how often, after how many chunks, and until when it counts."""

    @property
    def held(self) -> int:
        return sum([len(taker.held) for taker in self.takers])

    @property
    def wants_full_windows(self) -> bool:
        """A delay asks for them. On a CPU, one that is shorter than a window's run is not worth an idle worker."""
        delay = self._plan.front_delay_ms / 1000
        return bool(delay and (self._plan.gpus or delay > self._last_run_seconds))

    def enrol(self, taker: Consumer) -> None:
        self.takers.add(taker)
        if self._culprits.exact:
            self._name_culprits(taker)

    def submit(self, payload: Payload, caller: Caller) -> Ticket:
        """Raises if it is refused."""
        culprits = self._culprits
        is_checked_here = culprits.sizes and payload.size <= _MAX_BYTES_HASHED
        if is_checked_here and culprits.has_body(payload.codec, payload.headers, payload.chunks, payload.size):
            raise known_culprit()
        # What a taker is about to be given does not count as waiting.
        over = len(self.queue) - self._plan.queue_size
        if (
            over >= 0
            and over >= sum(own.requests for own in self.asking.values())
            and not self.displace(payload.client)
        ):
            raise queue_full(self._name)
        ticket = Ticket(next(self._ids), payload, caller, time.monotonic())
        if not (self._broken and payload.outlet and self._suspect_stream(ticket)):
            self.queue.add(ticket)
        return ticket

    def displace(self, client: int, size: int | None = None, lacking: int = 1) -> bool:
        """Frees a place, or bytes for a request of a `size`, at the cost of a connection that has over its share."""
        while lacking > 0 and (ticket := self.queue.beyond_its_share(client, size)):
            self.queue.remove(ticket)
            _fail(ticket, queue_full(self._name))
            lacking -= 1 if size is None else ticket.payload.size
        return lacking <= 0

    def cancel(self, ticket: Ticket) -> None:
        """A suspect is tried all the same: one that hangs a worker often outlasts its caller's patience."""
        if ticket.taker is None:
            self.queue.remove(ticket)
        elif ticket.chunks or not ticket.losses:
            self._end_trial(ticket.taker, ticket)
            ticket.taker.send([Cancel(ticket.id)])

    def expire(self, ticket: Ticket) -> None:
        """As in Triton, a request's own `timeout` bounds only its wait."""
        if ticket.taker is None and not ticket.losses:
            self.queue.remove(ticket)
            _fail(ticket, V2Error(Kind.DEADLINE, "the request's timeout expired while it waited in the queue"))

    def hear(self, taker: Consumer, message: Message) -> None:
        if taker not in self.takers:
            return
        if type(message) is Done:
            if ticket := taker.held.pop(message.id, None):
                ticket.taker = None
                if not taker.held:
                    self._last_run_seconds = time.monotonic() - taker.busy_since
                if ticket.losses:
                    self._end_trial(taker, ticket, has_passed=True)
                if not ticket.caller.done():
                    ticket.caller.set_result(Reply(message.status, b"".join(message.body), *message[2:-1]))
        elif type(message) is Chunk:
            if ticket := taker.held.get(message.id):
                body = b"".join(message.body)
                self._pass_on(taker, ticket, Reply(message.status, body, None, message.head, False, message.request_id))
        elif type(message) is Credit:
            self.asking.pop(taker, None)
            if message.seen == taker.sent and message.requests > 0 and taker.worker not in self.leaving:
                self.asking[taker] = message
        elif type(message) is Released:
            for slot in message.slots:
                taker.lent.pop(slot, None)
        elif type(message) is Digests and (ticket := taker.held.get(message.id)) and ticket.losses:
            ticket.digests = (message.exact, message.without_id)
            ticket.payload.tag.id = message.request_id or ticket.payload.tag.id

    def lose(self, taker: Consumer, hung: bool = False) -> None:
        """Its process is ending. What it has not asked for is still in the queue."""
        self.takers.discard(taker)
        self.asking.pop(taker, None)
        held, taker.held = taker.held, {}
        for ticket in held.values():
            if ticket.losses:
                del self._trials[taker.worker]
            ticket.taker, ticket.losses = None, ticket.losses + 1
            if ticket.digests and self.retries:  # they are off once the model is being stopped
                self._convict(ticket, *ticket.digests, hung)
            elif ticket.chunks:  # part of its reply has left, so it cannot be run again
                self._note_broken(ticket)
                _fail(ticket, worker_lost(self._name))
            elif self.retries and ticket.losses <= _MAX_LOSSES:
                self.suspects.setdefault(taker.worker, deque()).append(ticket)
            else:
                _fail(ticket, worker_lost(self._name))

    def reassign_suspects(self, worker: int) -> None:
        """For a worker that is leaving, or whose replacement does not load."""
        others = {own.worker for own in self.takers} - self.leaving - {worker}
        if worker in self.suspects and (others or worker in self.leaving):
            self.suspects.setdefault(min(others, default=0), deque()).extend(self.suspects.pop(worker))

    def dismiss(self, workers: set[int]) -> None:
        self.leaving |= workers
        self.asking = {taker: credit for taker, credit in self.asking.items() if taker.worker not in workers}

    def refuse_waiting(self, error: Callable[[], V2Error]) -> None:
        for ticket in [*self.queue, *itertools.chain(*self.suspects.values())]:
            self.queue.remove(ticket)
            _fail(ticket, error())
        self.suspects.clear()

    def deliver(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        """To those that ask, the least busy first; of equals the last to ask, whose caches are warm."""
        asking = list(reversed(self.asking))
        if self.suspects or self._trials:
            for taker in asking:
                self._begin_trial(taker)
            asking = [own for own in asking if own.worker not in self.suspects and own.worker not in self._trials]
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

    def _pass_on(self, taker: Consumer, ticket: Ticket, chunk: Reply) -> None:
        def pause(paused: bool) -> None:
            self._end_trial(taker, ticket)
            taker.send([Pause(ticket.id, paused)])

        if chunk.body and ticket.payload.outlet and not ticket.caller.done():
            ticket.chunks += 1
            try:
                ticket.payload.outlet.send(chunk, pause)
            except V2Error as error:
                ticket.caller.set_exception(error)
                self.cancel(ticket)
        # A stream may never end, so its trial ends where it has got further than before, or its caller has left.
        if ticket.losses and ticket.caller.done():
            self._end_trial(taker, ticket)
            self.cancel(ticket)
        elif ticket.losses and ticket.chunks > ticket.chunks_to_pass:
            self._end_trial(taker, ticket, has_passed=True)

    def _end_trial(self, taker: Consumer, ticket: Ticket, has_passed: bool = False) -> None:
        if self._trials.get(taker.worker) is ticket:
            del self._trials[taker.worker]
            ticket.losses, ticket.digests = 0, None
            if has_passed and ticket.chunks_to_pass:
                self._broken.pop(_digest(ticket.payload), None)

    def _note_broken(self, ticket: Ticket) -> None:
        if self.retries and ticket.payload.size <= _MAX_BYTES_HASHED:
            times, _, _ = self._broken.pop(digest := _digest(ticket.payload), (0, 0, 0))
            self._broken[digest] = times + 1, ticket.chunks, time.monotonic() + _BROKEN_SECONDS
            if len(self._broken) > MAX_CULPRITS:
                del self._broken[next(iter(self._broken))]

    def _suspect_stream(self, ticket: Ticket) -> bool:
        """One that has twice lost its worker runs alone the third time, so that it can be proven a culprit."""
        while self._broken and self._broken[oldest := next(iter(self._broken))][2] < time.monotonic():
            del self._broken[oldest]
        is_small = ticket.payload.size <= _MAX_BYTES_HASHED
        times, chunks, _ = self._broken.get(_digest(ticket.payload), (0, 0, 0)) if is_small else (0, 0, 0)
        if times < 2:
            return False
        idle = ({own.worker for own in self.takers} or {0}) - {own.worker for own in self.takers if own.held}
        if not (
            idle := idle - self.suspects.keys() - self.leaving
        ):  # to empty one would hold up others, behind endless streams
            problem = "this stream has twice lost its worker, and for now runs only on an idle one: try again"
            raise V2Error(Kind.UNAVAILABLE, problem)
        ticket.losses, ticket.chunks_to_pass = 1, chunks
        self.suspects[min(idle)] = deque([ticket])
        return True

    def _begin_trial(self, taker: Consumer) -> None:
        worker = taker.worker
        if worker in self.suspects and not any(own.held for own in self.takers if own.worker == worker):
            self._trials[worker] = ticket = self.suspects[worker].popleft()
            if not self.suspects[worker]:
                del self.suspects[worker]
            self._send(taker, [ticket])

    def _convict(self, ticket: Ticket, exact: bytes, without_id: bytes | None, hung: bool) -> None:
        self._culprits.add(exact, ticket.payload.size, without_id)
        for taker in self.takers:
            self._name_culprits(taker)
        how, request_id = "hung" if hung else "killed", ticket.payload.tag.id
        logger.error(
            "model %s: request %r %s its worker", self._name, request_id, how, extra={"request_id": request_id}
        )
        _fail(ticket, proven_culprit(how))

    def _name_culprits(self, taker: Consumer) -> None:
        taker.send([Refuse(self._culprits.exact, self._culprits.sizes, self._culprits.any_id)])

    def _fair_share(self, taker: Consumer) -> int:
        """A taker that took every open request would leave its fellows, and then the front, idle in turn."""
        if len(self.queue) == 1 or self.wants_full_windows:
            return len(self.queue)
        return max(1, -(-(len(self.queue) + self.held) // len(self.takers)) - len(taker.held))

    def _take(self, taker: Consumer, most: int, room: int) -> list[Ticket]:
        taken: list[Ticket] = []
        now = time.monotonic()
        for ticket in self.queue.next_in_turn(most + (_MAX_PASSED if taker.held else 0)):
            payload = ticket.payload
            if payload.size > room and (taken or taker.held):
                # Smaller ones may pass while the taker is busy with an older one. After that it must make room.
                if taker.held and min(taker.held) < ticket.id:
                    continue
                break
            self.queue.remove(ticket, was_its_turn=True)
            if payload.deadline is not None and payload.deadline <= now:
                _fail(ticket, deadline_passed())
            elif not ticket.caller.done():
                payload.left_queue_at = now
                payload.waited = waited = now - ticket.queued_at
                self._observe_wait(waited)
                taken.append(ticket)
                room -= payload.size
                if len(taken) == most:
                    break
        return taken

    def _send(self, taker: Consumer, tickets: list[Ticket]) -> None:
        del self.asking[taker]
        if not taker.held:
            taker.busy_since = time.monotonic()
        taker.sent += len(tickets)
        self.last_delivery = len(tickets)
        messages = []
        for ticket in tickets:
            ticket.taker, taker.held[ticket.id], payload = taker, ticket, ticket.payload
            if (slot := shared_memory.slot_of(payload.chunks)) is not None:
                taker.lent[slot] = payload.chunks[0]
            body = payload.chunks if slot is None else ()
            messages.append(
                Submit(
                    ticket.id,
                    payload.codec,
                    payload.headers,
                    slot,
                    payload.size,
                    ticket.losses > 0,
                    payload.arrived_at,
                    payload.tag.id,
                    payload.tag.is_given,
                    payload.is_traced,
                    body,
                )
            )
        taker.send(messages)


def _digest(payload: Payload) -> bytes:
    return exact_digest(payload.codec, payload.headers, payload.chunks)


def _fail(ticket: Ticket, error: V2Error) -> None:
    ticket.taker = None
    if not ticket.caller.done():
        ticket.caller.set_exception(error)
