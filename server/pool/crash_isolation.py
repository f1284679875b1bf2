"""Finds the request that killed or hung a worker, so that the others of its batch are still answered.

Each request that a lost worker held is a suspect. The replacement runs the suspects one at a time, and each such run
is a trial. A request that loses the worker in its trial is a culprit: it fails, and its repeats are refused.
"""

import logging
from collections import defaultdict, deque

from v2serve.server.ipc.culprits import Culprits, known_culprit, proven_culprit

from .backend import worker_lost
from .ticket import Ticket

logger = logging.getLogger("v2serve")

# Hashing a larger body would stall the front, so a worker checks it.
_MAX_BYTES_HASHED = 1 << 20
# A request fails after this many crashes that happen before its trial starts.
_MAX_LOSSES = 3


class CrashIsolation:
    def __init__(self, model_name: str) -> None:
        self.retries = True
        """Whether a request may be run again. Not if its handler forbids it, or the model is being stopped."""
        self.culprits = Culprits()
        self.suspects: defaultdict[int, deque[Ticket]] = defaultdict(deque)
        """The suspects that wait for each worker, by its number."""
        self.trials: dict[int, Ticket] = {}
        """The suspect that each worker is running, by its number."""
        self._model_name = model_name

    def refuse_if_culprit(self, ticket: Ticket) -> None:
        is_small = ticket.size <= _MAX_BYTES_HASHED
        if is_small and self.culprits.has_body(ticket.codec, ticket.headers, ticket.pieces, ticket.size):
            raise known_culprit()

    def is_isolating(self, worker: int) -> bool:
        return worker in self.suspects or worker in self.trials

    def recover(self, ticket: Ticket, worker: int, hung: bool) -> bool:
        """Fails a request that a lost process held, or makes it a suspect. Returns whether it is a new culprit."""
        if ticket.losses:
            del self.trials[worker]
        ticket.losses += 1
        if self.retries and ticket.digests:
            self.culprits.add(ticket.digests.exact, ticket.size, ticket.digests.without_id)
            how, request_id = "hung" if hung else "killed", ticket.request_id
            logger.error(
                "model %s: request %r %s its worker", self._model_name, request_id.id, how, extra=request_id.in_log
            )
            ticket.fail(proven_culprit(how))
            return True
        if self.retries and ticket.relay is None and ticket.losses <= _MAX_LOSSES:
            self.suspects[worker].append(ticket)
        else:
            ticket.fail(worker_lost(self._model_name))
        return False

    def begin_trial(self, worker: int) -> Ticket:
        self.trials[worker] = ticket = self.suspects[worker].popleft()
        if not self.suspects[worker]:
            del self.suspects[worker]
        return ticket

    def end_trial(self, worker: int, ticket: Ticket) -> None:
        if self.trials.get(worker) is ticket:
            del self.trials[worker]
            ticket.losses, ticket.digests = 0, None

    def move_suspects(self, worker: int, to_worker: int) -> None:
        if worker in self.suspects:
            moved = self.suspects.pop(worker)
            self.suspects[to_worker] += moved
