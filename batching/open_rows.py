"""What the step loop knows of rows that stay for many steps, whether in a generator or in a continuous batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from v2serve.envelopes.errors import Kind, V2Error

from .batch import Batch
from .job import Job, Piece
from .ready import ReadyRows
from .retries import Launch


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
class StepResult:
    rows: Sequence[Row | None]
    """The row that each entry of the outputs belongs to."""
    outputs: Mapping[str, Any]
    ended: list[Row]
    failed: list[tuple[Row, BaseException]] = field(default_factory=list)
    blank: list[tuple[int, Row]] = field(default_factory=list)
    """Rows that end with no chunk at all, each after its place in the outputs."""
    restarted: list[Row] = field(default_factory=list)
    """Rows that have left after this step, and will begin again."""


class Recovery(NamedTuple):
    """What comes of a step that raised."""

    restarted: list[Row]
    """The rows that were in it. They begin again, unless their job fails."""
    failed: list[tuple[Job, BaseException]]


class OpenRows(Protocol):
    """Decides which rows may start, starts them, and steps those that stay."""

    start_hook: str
    step_hook: str
    starts_all: bool
    """Whether all that can start does so before the next step, or only one forward."""
    is_open: bool
    set_aside: int
    """How many waiting jobs cannot run beside the open rows, though there is room for others."""

    def next_launch(self, ready: ReadyRows) -> Launch | None:
        """Takes the rows that should start now, if any."""

    def start(self, batch: Batch, launch: Launch) -> Mapping[str, Any] | None:
        """Returns the outputs of a plain forward, or None if the rows stay."""

    def can_step(self) -> bool:
        """False while all that is open is paused."""

    def step(self) -> StepResult: ...

    def recover(self, error: BaseException) -> Recovery:
        """Lets go of the rows whose step raised, and arranges to run them again."""

    def release(self, ended: Iterable[Row] = ()) -> None:
        """Lets go of these rows, and of those of closed jobs."""

    def overdue(self, ready: ReadyRows) -> list[tuple[Job, BaseException]]:
        """The jobs that open rows have kept from running for too long, each with its error."""


def rows_of(pieces: Iterable[Piece]) -> list[Row]:
    return [Row(piece.job, index) for piece in pieces for index in piece.rows]


def pieces_of(rows: Iterable[Row]) -> list[Piece]:
    indices: dict[Job, list[int]] = {}
    for row in rows:
        indices.setdefault(row.job, []).append(row.index)
    return [Piece(job, sorted(job_rows)) for job, job_rows in indices.items()]


def waited_too_long(seconds: int, cause: str) -> V2Error:
    return V2Error(Kind.UNAVAILABLE, f"the request could not run for {seconds} s (batching.max_wait), as {cause}")
