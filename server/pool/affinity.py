"""Sends a prompt to the worker that has probably cached its prefix. No I/O.

The front does not decode bodies, so it cuts their bytes into fragments, and remembers which worker was given which.
A wrong guess costs only time: the worker decides for itself what it may reuse.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from .ticket import Ticket

# A fragment ends at a JSON string's quote or at a binary length. So a text is cut alike wherever it is in a body.
# Shorter ones are mostly the names of fields, which every body has.
_FRAGMENT = re.compile(rb'[^"\x00-\x1f]{16,64}')
_SALT = re.compile(rb"cache_salt\W{0,16}(\w[^\"]{0,255})")
_MAX_SCANNED_BYTES = 256 << 10
_MAX_FRAGMENTS = 8192
_MAX_REMEMBERED_FRAGMENTS = 1 << 15
# A worker must have seen this many more of a body's bytes than another, to be preferred to it.
_MIN_ADVANTAGE = 32
# Once a worker holds this many more requests than another, a prefix that they share is worth computing twice.
_MAX_IMBALANCE = 4
MAX_WAIT_SECONDS = 2.0
"""A request waits this long for a worker that has its prefix. Then any worker may take it."""


class Affinity:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[set[int], set[int]]] = {}
        """Each worker's newer and older fragments. The older are dropped when the newer have grown too many."""

    def choose(
        self, tickets: list[Ticket], worker: int, share: int, held: Mapping[int, Sequence[Ticket]], now: float
    ) -> Iterator[Ticket]:
        """The tickets that this worker should take: those that prefer it, and up to its `share` of the others.

        `held` has the requests of each worker that is serving.
        """
        running = {number: list(requests) for number, requests in held.items()}
        for ticket in tickets:
            preferred = self._preferred(ticket, running)
            if len(preferred) == len(running) or now - ticket.queued_at >= MAX_WAIT_SECONDS:
                is_taken = share > 0
            else:
                is_taken = worker in preferred
            if is_taken:
                share -= 1
                running[worker].append(ticket)
                yield ticket

    def remember(self, worker: int, tickets: list[Ticket]) -> None:
        newer, _ = self._seen.setdefault(worker, (set(), set()))
        newer.update(chain.from_iterable(map(_fragments, tickets)))
        if len(newer) > _MAX_REMEMBERED_FRAGMENTS:
            self._seen[worker] = set(), newer

    def forget(self, worker: int) -> None:
        self._seen.pop(worker, None)

    def _preferred(self, ticket: Ticket, running: Mapping[int, Sequence[Ticket]]) -> list[int]:
        """The workers that have seen about the longest beginning of this body."""
        fragments, fewest = _fragments(ticket), min(map(len, running.values()))
        counted = set(fragments)
        for requests in running.values():
            if len(requests) - fewest >= _MAX_IMBALANCE:
                # A prompt that is common to many is in the running requests too. A chat's history is not.
                counted.difference_update(*map(_fragments, requests[-_MAX_IMBALANCE:]))
        known = {}
        for worker in running:
            newer, older = self._seen.get(worker, (set(), set()))
            known[worker] = (counted & newer) | (counted & older)
        disputed = set.union(*known.values()) - set.intersection(*known.values())
        # Earlier text decides first, as what follows a difference cannot be reused.
        scores = dict.fromkeys(running, 0)
        for fragment in filter(disputed.__contains__, fragments):
            for worker in scores:
                if fragment in known[worker]:
                    scores[worker] += fragments[fragment]
            best = max(scores.values())
            scores = {worker: score for worker, score in scores.items() if best - score < _MIN_ADVANTAGE}
            if len(scores) == 1:
                break
        return list(scores)


def _fragments(ticket: Ticket) -> dict[int, int]:
    """The length of each fragment, by its hash. Callers with different keys or salts have none in common."""
    if ticket.fragments is None:
        body = bytearray()
        for piece in ticket.pieces:
            body += piece[: _MAX_SCANNED_BYTES - len(body)]
        salt = _SALT.search(body)
        scope = hash((ticket.caller_key, salt and bytes(salt[1])))
        found = _FRAGMENT.findall(bytes(body))[:_MAX_FRAGMENTS]
        ticket.fragments = {hash(fragment) ^ scope: len(fragment) for fragment in found}
    return ticket.fragments
