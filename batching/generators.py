"""The open forwards that yield. They take turns, a step each."""

import logging
from collections import deque
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from v2serve.envelopes.isolation import HANDLER_FAULTS

from .batch import Batch
from .job import Piece
from .open_rows import Row, Stepped, rows_of

logger = logging.getLogger("v2serve")

# Newcomers that would make a small batch wait this many steps for company.
_PATIENCE = 8


@dataclass(slots=True, eq=False)
class _Open:
    generator: Generator[Mapping[str, Any], None, None]
    batch: Batch
    rows: dict[int, Row]
    """Those that have not ended, by their place in the batch."""
    is_shared: bool

    @property
    def is_paused(self) -> bool:
        return all(row.job.paused for row in self.rows.values())


class Generators:
    def __init__(self, interleave: bool) -> None:
        self._interleave = interleave
        self._open: deque[_Open] = deque()
        self._passed_over = 0

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def can_step(self) -> bool:
        return not all(own.is_paused for own in self._open)

    def takes(self, waiting: int) -> bool:
        """Whether so many requests should begin a batch now. One for each newcomer would be the end of batching."""
        if not self._interleave:
            return not self._open
        running = len({row.job for own in self._open if not own.is_paused for row in own.rows.values()})
        self._passed_over += 1
        return 2 * waiting >= running or self._passed_over > _PATIENCE

    def open(self, generator: Generator[Mapping[str, Any], None, None], batch: Batch, pieces: list[Piece]) -> None:
        self._open.appendleft(_Open(generator, batch, rows := dict(enumerate(rows_of(pieces))), len(pieces) > 1))
        batch.done[len(rows) :] = True  # filler
        self._passed_over = 0

    def step(self) -> Stepped:
        self._open.rotate(-1 - next((at for at, own in enumerate(self._open) if not own.is_paused), 0))
        own = self._open[-1]
        outputs = next(own.generator, None)
        done = own.batch.done.tolist()
        ended = {place: row for place, row in own.rows.items() if outputs is None or done[place]}
        rows = [None if place in ended else own.rows.get(place) for place in range(len(done))]
        blank = [(place, row) for place, row in ended.items() if outputs and not row.chunks]
        return Stepped(rows, outputs or {}, list(ended.values()), blank=blank)

    @property
    def last_was_shared(self) -> bool:
        """Rows that have ended are still computed, and so can still be the cause of a failure."""
        return self._open[-1].is_shared

    def abandon(self) -> list[Row]:
        _close(own := self._open.pop())
        return list(own.rows.values())

    def release(self, ended: list[Row] | None = None) -> None:
        gone = set(ended or ())
        for own in list(self._open):
            for place in [place for place, row in own.rows.items() if row.job.closed or row in gone]:
                own.batch.done[place] = True
                del own.rows[place]
            if not own.rows:
                self._open.remove(own)
                _close(own)


def _close(own: _Open) -> None:
    try:
        own.generator.close()
    except HANDLER_FAULTS:  # its rows have all that they will get
        logger.exception("forward failed as it was closed")
