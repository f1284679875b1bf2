"""Finds the request that makes a shared step fail, while the other requests go on.

After a failed step every row leaves and joins again, as the handler's state cannot be trusted. The jobs rejoin so
that no two reach the step that failed at the same time. If it fails again, the job that has just reached that step
is the suspect. A suspect runs alone up to there, and fails only if the step then fails too.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from v2serve.envelopes.isolation import shared_fault

from .job import Job, Piece
from .open_rows import Row, pieces_of

# Nothing else runs during a trial, so a suspect that is further on than this many chunks gets none.
MAX_TRIAL_CHUNKS = 128
# Such a suspect fails once it has been the one at this many failures. So many also make any job a suspect.
_FAILURES_TO_SUSPECT = 3
# After this many failures in a row with no culprit, the batch is taken to be too large.
_FAILURES_TO_SHRINK = 5


@dataclass
class _History:
    positions: set[tuple[int, int]] = field(default_factory=set)
    """For each failure that the job was in: each row's index, and how many chunks it had given."""
    latest: int = 0
    """The most chunks of any of its rows at the last failure."""
    failures: int = 0
    repeats: int = 0
    """The failures that came at a position of an earlier one."""


class FailureSearch:
    def __init__(self) -> None:
        self.trial: Piece | None = None
        """The suspect that runs alone now."""
        self.suspects: deque[Piece] = deque()
        self.returning: list[Piece] = []
        """Rows that wait to join again."""
        self._histories: dict[Job, _History] = {}
        self._steps = self._trial_steps = 0
        self._due: set[int] = set()
        """The steps at which a job that has rejoined will be where it was at the last failure."""

    @property
    def is_waiting(self) -> bool:
        return bool(self.suspects or self.returning)

    @property
    def is_unexplained(self) -> bool:
        return any(history.failures >= _FAILURES_TO_SHRINK for history in self._histories.values())

    def record(self, rows: list[Row], error: BaseException) -> list[tuple[Job, BaseException]]:
        """Takes the rows of a step that failed. Returns the jobs that are now known to be its cause."""
        pieces, self.trial = pieces_of(rows), None
        self._due.clear()
        if len(pieces) == 1:
            self.forget_failures()
            return [(pieces[0].job, error)]
        culprits: list[tuple[Job, BaseException]] = []
        for piece in pieces:
            history = self._histories.setdefault(piece.job, _History())
            positions = {(row.index, row.chunks) for row in rows if row.job is piece.job}
            is_repeat = not positions.isdisjoint(history.positions)
            history.positions |= positions
            history.latest = max(chunks for _, chunks in positions)
            history.failures += 1
            history.repeats += is_repeat
            if history.latest > MAX_TRIAL_CHUNKS and history.repeats >= _FAILURES_TO_SUSPECT - 1:
                culprits.append((piece.job, shared_fault(error)))
            elif history.latest <= MAX_TRIAL_CHUNKS and (is_repeat or history.failures == _FAILURES_TO_SUSPECT):
                self.suspects.append(piece)
            else:
                self.returning.append(piece)
        # Most bad requests fail at once. Trying the only newcomer now saves the others from running again twice.
        newcomers = [piece for piece in self.returning if piece in pieces and not self._histories[piece.job].latest]
        if len(newcomers) == 1:
            self.returning.remove(newcomers[0])
            self.suspects.append(newcomers[0])
        if culprits:
            self.forget_failures()
        return culprits

    def forget_failures(self) -> None:
        """The failures so far are explained."""
        for history in self._histories.values():
            history.failures = 0

    def next_to_join(self, room: int, is_empty: bool) -> Piece | None:
        """A suspect if the batch is empty, or else a returning job that fits."""
        if self.suspects:
            if not is_empty:
                return None
            self.trial, self._trial_steps = self.suspects.popleft(), 0
            return self.trial
        for piece in self.returning:
            due = self._steps + self._histories[piece.job].latest
            if due not in self._due and (is_empty or len(piece.rows) <= room):
                self._due.add(due)
                self.returning.remove(piece)
                return piece
        return None

    def count_step(self, rows: Iterable[Row]) -> None:
        """Called before each step, with the rows that are in the batch."""
        self._steps += 1
        if self.trial:
            self._trial_steps += 1
            furthest = max(chunks for _, chunks in self._histories[self.trial.job].positions)
            has_passed = all(row.chunks > furthest for row in rows)
            if has_passed or self._trial_steps > 2 * MAX_TRIAL_CHUNKS:
                self.trial = None
        elif self._due and self._steps > max(self._due) + 1 and not self.is_waiting:  # all are past the failure
            self._due.clear()
            self.forget_failures()

    def forget_closed_jobs(self) -> None:
        if self._histories:
            self._histories = {job: history for job, history in self._histories.items() if not job.closed}
            self.suspects = deque(piece for piece in self.suspects if not piece.job.closed)
            self.returning = [piece for piece in self.returning if not piece.job.closed]
            if self.trial and self.trial.job.closed:
                self.trial = None
