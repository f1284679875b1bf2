"""Finds the request that killed or hung a worker, so that the others of its batch are still answered.

Each request that a lost process held is a suspect. An empty process, usually the replacement, runs the suspects one at
a time, and each such run is a trial. A request that loses the process while it is alone there is a culprit: it fails,
and its repeats are refused. A stream may never end, so its trial is cut short, and it then starts again from the queue.
"""

import logging
import time
from collections import defaultdict, deque

from v2serve.server.ipc.culprits import Culprits, known_culprit, proven_culprit

from .backend import worker_lost
from .ticket import Ticket

logger = logging.getLogger("v2serve")

# Hashing a larger body would stall the front, so a worker checks it.
_MAX_BYTES_HASHED = 1 << 20
# A request fails after this many crashes that could not be blamed on it.
_MAX_LOSSES = 3


class CrashIsolation:
    """Workers are named by their numbers."""

    def __init__(self, model_name: str) -> None:
        self.retries = True
        """Whether a request may be run again. Not if its handler forbids it, or the model is being stopped."""
        self.culprits = Culprits()
        self.suspects: defaultdict[int, deque[Ticket]] = defaultdict(deque)
        """The suspects that wait for each worker."""
        self.trials: dict[int, Ticket] = {}
        """The suspect that each worker is running."""
        self.reserved: set[int] = set()
        """The workers that run nothing but trials. Where only a feeder was lost, the other feeders go on serving."""
        self._began_at: dict[int, float] = {}
        self._model_name = model_name

    def refuse_if_culprit(self, ticket: Ticket) -> None:
        is_small = ticket.size <= _MAX_BYTES_HASHED
        if is_small and self.culprits.has_body(ticket.codec, ticket.headers, ticket.pieces, ticket.size):
            raise known_culprit()

    def recover(self, ticket: Ticket, worker: int, hung: bool, was_alone: bool) -> bool:
        """Fails a request that a lost process held, or makes it a suspect. Returns whether it is a new culprit."""
        digests = ticket.digests
        if ticket.is_suspect:
            self.end_trial(worker)
        ticket.losses += 1
        if self.retries and digests and was_alone:
            self.culprits.add(digests.exact, ticket.size, digests.without_id)
            how, request_id = "hung" if hung else "killed", ticket.request_id
            logger.error(
                "model %s: request %r %s its worker", self._model_name, request_id.id, how, extra=request_id.in_log
            )
            ticket.fail(proven_culprit(how))
            return True
        can_run_again = ticket.relay is None and not ticket.has_side_effects
        if self.retries and can_run_again and ticket.losses <= _MAX_LOSSES:
            ticket.is_suspect, ticket.is_stream, ticket.runs_again = True, False, False
            self.suspects[worker].append(ticket)
        else:
            ticket.fail(worker_lost(self._model_name))
        return False

    def reserve(self, worker: int) -> None:
        if worker in self.suspects:
            self.reserved.add(worker)

    def release_finished(self) -> None:
        self.reserved &= self.suspects.keys() | self.trials.keys()

    def begin_trial(self, worker: int) -> Ticket:
        self.trials[worker] = ticket = self.suspects[worker].popleft()
        self._began_at[worker] = time.monotonic()
        if not self.suspects[worker]:
            del self.suspects[worker]
        return ticket

    def has_run_long_enough(self, worker: int) -> bool:
        """A stream that is joined may crash at any step, so its trial is longer after each loss: 1, 4, then 9 s."""
        return time.monotonic() - self._began_at[worker] > self.trials[worker].losses ** 2

    def end_trial(self, worker: int) -> None:
        ticket = self.trials.pop(worker)
        ticket.is_suspect, ticket.digests = False, None
        if ticket.runs_again and ticket.has_side_effects:
            ticket.fail(worker_lost(self._model_name))

    def move_suspects(self, worker: int, to_worker: int) -> None:
        if worker in self.suspects:
            moved = self.suspects.pop(worker)
            self.suspects[to_worker] += moved
            self.reserved.add(to_worker)

    def fail_suspects(self, worker: int) -> None:
        for ticket in self.suspects.pop(worker, ()):
            ticket.fail(worker_lost(self._model_name))
