"""What the step loop knows of rows that stay for many steps, whether in a generator or in a continuous batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .job import Job, Piece


class Chunk(NamedTuple):
    """One step's outputs for some rows of a job.

    With no `outputs`, those rows begin again after a failure. With no `rows`, it shows only what form outputs have.
    """

    job: Job
    rows: list[int]
    outputs: dict[str, Any] | None


@dataclass(slots=True, eq=False)
class Row:
    job: Job
    index: int
    chunks: int = 0


@dataclass(slots=True)
class Stepped:
    rows: Sequence[Row | None]
    """Whose each entry of the outputs is."""
    outputs: Mapping[str, Any]
    ended: list[Row]
    failed: list[tuple[Row, BaseException]] = field(default_factory=list)
    blank: list[tuple[int, Row]] = field(default_factory=list)
    """Rows that end with no chunk at all, and their places in the outputs."""


class OpenRows(Protocol):
    @property
    def is_open(self) -> bool: ...

    def can_step(self) -> bool:
        """False while all that is open is paused."""

    def step(self) -> Stepped: ...

    def abandon(self) -> list[Row]:
        """Lets go of the rows whose step has failed, and returns those that had not ended."""

    def release(self, ended: list[Row] | None = None) -> None:
        """Lets go of these rows, and of those of closed jobs."""


def rows_of(pieces: Iterable[Piece]) -> list[Row]:
    return [Row(piece.job, index) for piece in pieces for index in piece.rows]


def pieces_of(rows: Iterable[Row]) -> list[Piece]:
    indices: dict[Job, list[int]] = {}
    for row in rows:
        indices.setdefault(row.job, []).append(row.index)
    return [Piece(job, sorted(own)) for job, own in indices.items()]
