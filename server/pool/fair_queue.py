"""A queue in which callers take turns, so that one that floods it delays and displaces only itself."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from .ticket import Ticket


class FairQueue:
    def __init__(self) -> None:
        self.count = 0
        self._lines: defaultdict[int, dict[int, Ticket]] = defaultdict(dict)
        """Each caller's tickets by id. The caller whose turn is next comes first."""

    def __iter__(self) -> Iterator[Ticket]:
        return chain.from_iterable(map(dict.values, self._lines.values()))

    def add(self, ticket: Ticket) -> None:
        self._lines[ticket.caller][ticket.id] = ticket
        self.count += 1

    def remove(self, ticket: Ticket) -> None:
        line = self._lines.get(ticket.caller)
        if line and line.pop(ticket.id, None):
            self.count -= 1
            if not line:
                del self._lines[ticket.caller]

    def next_in_turn(self, most: int) -> list[Ticket]:
        if len(self._lines) == self.count:  # each caller has one ticket, as over HTTP/1.1
            return list(islice(self, most))
        rounds = zip_longest(*map(dict.values, islice(self._lines.values(), most)))
        return list(islice(filter(None, chain.from_iterable(rounds)), most))

    def end_turns(self, tickets: list[Ticket]) -> None:
        """Removes tickets that `next_in_turn` gave, and sends their callers to the back."""
        lines = self._lines
        self.count -= len(tickets)
        if not self.count:
            lines.clear()
            return
        for ticket in tickets:
            line = lines.pop(ticket.caller)
            del line[ticket.id]
            if line:
                lines[ticket.caller] = line

    def over_its_share(self, caller: int, size: int | None = None) -> Ticket | None:
        """Returns the newest ticket of the caller that holds most, if `caller` deserves its place.

        Requests are counted, or bytes if a `size` is given.
        """
        if size is None:
            held = {other: len(line) for other, line in self._lines.items()}
        else:
            held = {other: sum(ticket.size for ticket in line.values()) for other, line in self._lines.items()}
        greediest = max(held, key=held.__getitem__, default=caller)
        if greediest == caller:
            return None
        newest = next(reversed(self._lines[greediest].values()))
        moved = 2 if size is None else newest.size + size
        return newest if held[greediest] - held.get(caller, 0) >= moved else None


class PriorityQueue(FairQueue):
    """Callers take turns within each level of priority."""

    def next_in_turn(self, most: int) -> list[Ticket]:
        return sorted(super().next_in_turn(self.count), key=lambda ticket: ticket.priority)[:most]
