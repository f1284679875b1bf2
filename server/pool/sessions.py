"""Which of a pool's workers has each session, and a queue for each worker. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

from v2serve.envelopes.sessions import Ending, Session, is_idle
from v2serve.server.ipc.messages import Forget, Message

from .fair_queue import FairQueue
from .ticket import NO_WORKER, Ticket


class SessionQueue(FairQueue):
    """A session's first request waits for any worker. `place` picks one, and its later requests wait for that one."""

    def __init__(self, make_queue: Callable[[], FairQueue]) -> None:
        self.count = 0
        self.queues: defaultdict[int, FairQueue] = defaultdict(make_queue)
        """Each worker's queue, by the worker's number."""
        self.senders: dict[int, Callable[[Sequence[Message]], None]] = {}
        """How to reach the process that holds each worker's states."""
        self._sessions: defaultdict[int, set[Session[Any]]] = defaultdict(set)

    def __iter__(self) -> Iterator[Ticket]:
        """The queue whose next request has waited longest comes first."""
        return chain(*sorted(filter(attrgetter("count"), self.queues.values()), key=lambda queue: next(iter(queue)).id))

    def add(self, ticket: Ticket) -> None:
        if ticket.session:
            ticket.worker = ticket.session.worker
        self.queues[ticket.worker].add(ticket)
        self.count += 1

    def remove(self, ticket: Ticket) -> None:
        queue = self.queues[ticket.worker]
        self.count -= queue.count
        queue.remove(ticket)
        self.count += queue.count

    def end_turns(self, tickets: list[Ticket]) -> None:
        """The tickets are all from one worker's queue."""
        if tickets:
            self.queues[tickets[0].worker].end_turns(tickets)
            self.count -= len(tickets)

    def over_its_share(self, caller: int, size: int | None = None) -> Ticket | None:
        longest = max(self.queues.values(), key=attrgetter("count"), default=None)
        return longest.over_its_share(caller, size) if longest else None

    def place(self, room: Mapping[int, int]) -> None:
        """Gives new sessions to the workers that have the fewest, of those that have `room` for more requests."""
        left = dict(room)
        for ticket in self.queues[NO_WORKER].next_in_turn(sum(left.values())):
            worker = min(left, key=lambda worker: (len(self._sessions[worker]), worker))
            self._move(ticket, worker)
            left[worker] -= 1
            if not left[worker]:
                del left[worker]

    def forget(self, session: Session[Any]) -> None:
        """Frees a closed session's place and its state."""
        self._sessions[session.worker].discard(session)
        if session.worker in self.senders:
            self.senders[session.worker]([Forget([session.number])])

    def has_sessions(self, workers: Collection[int] | None, now: float) -> bool:
        return any(not (session.farewell or is_idle(session, now)) for session in self._sessions_of(workers))

    def lose_sessions(self, workers: Collection[int] | None, cause: str) -> None:
        for session in self._sessions_of(workers):
            session.table.close(session, Ending.LOST, cause)

    def lose_worker(self, worker: int, cause: str) -> None:
        """No request of its sessions may reach its replacement, which has none of their states."""
        self.senders.pop(worker, None)
        waiting = list(self.queues[worker])
        for ticket in waiting:
            if not ticket.session or not (ticket.session.has_run or ticket.session.running > 1):
                self._move(ticket, NO_WORKER)
        self.lose_sessions([worker], cause)
        for ticket in waiting:
            if ticket.worker == worker:
                assert ticket.session and ticket.session.farewell
                self.remove(ticket)
                ticket.fail(ticket.session.farewell)
        self._sessions.pop(worker, None)

    def _sessions_of(self, workers: Collection[int] | None) -> list[Session[Any]]:
        chosen = (sessions for worker, sessions in self._sessions.items() if workers is None or worker in workers)
        return list(chain(*chosen))

    def _move(self, ticket: Ticket, worker: int) -> None:
        self.remove(ticket)
        ticket.worker, session = worker, ticket.session
        if session:
            self._sessions[session.worker].discard(session)
            session.worker = worker
            if worker != NO_WORKER:
                self._sessions[worker].add(session)
        self.add(ticket)
