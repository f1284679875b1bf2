"""A queue in which connections take turns, so that one that floods it delays and displaces only its own requests."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Protocol

from v2serve.envelopes.messages import Reply

from .backend import Payload

if TYPE_CHECKING:
    from .dispatch import Consumer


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
    taker: "Consumer | None" = None
    losses: int = 0
    """How many takers were lost while they held it."""
    digests: tuple[bytes, bytes | None] | None = None
    """Set once it has begun to run alone."""
    chunks: int = 0
    """How many have gone to its caller."""
    chunks_to_pass: int = 0
    """On trial: how far the same stream got before its worker was lost."""


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[int, dict[int, Ticket]] = {}
        self._bytes: dict[int, int] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Ticket]:
        return chain.from_iterable(map(dict.values, self._lines.values()))

    def add(self, ticket: Ticket) -> None:
        client = ticket.payload.client
        self._lines.setdefault(client, {})[ticket.id] = ticket
        self._bytes[client] = self._bytes.get(client, 0) + ticket.payload.size
        self._count += 1

    def remove(self, ticket: Ticket, was_its_turn: bool = False) -> None:
        client = ticket.payload.client
        if not (line := self._lines.get(client)) or not line.pop(ticket.id, None):
            return
        self._count -= 1
        if not line:
            del self._lines[client], self._bytes[client]
            return
        self._bytes[client] -= ticket.payload.size
        if was_its_turn:
            self._lines[client] = self._lines.pop(client)

    def next_in_turn(self, most: int) -> list[Ticket]:
        if len(self._lines) == self._count:  # one each, as over HTTP/1.1
            return list(islice(self, most))
        rounds = zip_longest(*[line.values() for line in islice(self._lines.values(), most)])
        return list(islice(filter(None, chain.from_iterable(rounds)), most))

    def beyond_its_share(self, client: int, size: int | None = None) -> Ticket | None:
        """The newest of the connection that holds most, if that would still hold no less than `client` with one more.

        Requests are counted, or with a `size`, bytes.
        """
        held = {own: len(line) for own, line in self._lines.items()} if size is None else self._bytes
        if (greediest := max(held, key=held.__getitem__, default=client)) == client:
            return None
        newest = next(reversed(self._lines[greediest].values()))
        left = held[greediest] - (1 if size is None else newest.payload.size)
        return newest if left >= held.get(client, 0) + (1 if size is None else size) else None


class LevelledQueue(FairQueue):
    """Connections take turns within each level of priority."""

    def next_in_turn(self, most: int) -> list[Ticket]:
        return sorted(super().next_in_turn(len(self)), key=lambda ticket: ticket.payload.priority)[:most]
