"""The step loop of a handler that keeps sessions. The sessions' states live here, beside the model."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from .job import Job
from .steps import StepLoop


class SessionLoop(StepLoop):
    """A forward holds at most one row of a session, so the rows of one request run one after another.

    A handler can then stack the states, compute, and write them back, and no answer depends on how rows were batched.
    """

    @cached_property
    def states(self) -> dict[int, dict[str, Any]]:
        """Each session's state, by its number."""
        return {}

    @cached_property
    def _current_rows(self) -> dict[Job, int]:
        """For each job of several rows, the one row that waits or runs."""
        return {}

    def add(self, job: Job) -> None:
        if job.error is None:
            job.state = self.states.setdefault(job.session, {}) if job.session else {}  # the warm-up has no session
        super().add(job)
        if job.error is None and job.rows > 1:
            self._offer_row(job, 0)

    def drop(self, job: Job) -> None:
        super().drop(job)
        self._current_rows.pop(job, None)

    def forget(self, sessions: list[int]) -> None:
        for session in sessions:
            self.states.pop(session, None)

    def turn(self) -> list[Job]:
        ended = super().turn()
        if self.open.is_open:
            for job in ended:
                self._detach_state(job)
        for job, row in list(self._current_rows.items()):
            if job.closed:
                del self._current_rows[job]
            elif job.rows_done > row:
                self._detach_state(job)
                _copy_last_lists(job)
                self._offer_row(job, row + 1)
        return ended

    def _offer_row(self, job: Job, row: int) -> None:
        self._current_rows[job] = row
        self.ready.waiting[job] = [row] if job.lengths and not job.packed else range(row, row + 1)

    def _detach_state(self, job: Job) -> None:
        """A generator that goes on for other rows keeps the old dict, so its late writes do not reach the session."""
        if job.state is not None:
            job.state = dict(job.state)
            if job.session in self.states:
                self.states[job.session] = job.state


def _copy_last_lists(job: Job) -> None:
    """A row's output may be a list that is part of the state, which the next row changes."""
    if job.parts:
        _, outputs = job.parts[-1]
        outputs.update({name: deepcopy(rows) for name, rows in outputs.items() if type(rows) is list})
