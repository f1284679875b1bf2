"""The sessions of a model that runs in its caller's process. In a server, the front keeps them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from v2serve.common.settings import SessionLimits
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import ActiveRequest, Response
from v2serve.envelopes.sessions import (
    FAILED_IN_FORWARD,
    Ending,
    Mark,
    Session,
    SessionTable,
    as_headers,
    read_mark,
    with_farewell,
)

_SWEEP_SECONDS = 1


class LocalSessions:
    """Only the thread that steps the engine calls `enter` and `leave`."""

    def __init__(self, limits: SessionLimits, forget: Callable[[list[int]], None], headers: Sequence[str]) -> None:
        """`headers` are given for a stock handler, which reads its session from them."""
        self._limits = limits
        self._headers = headers
        self._table: SessionTable[None] = SessionTable(lambda session: forget([session.number]))
        self._owner = ""
        self._running: dict[ActiveRequest, tuple[Session[None], Mark]] = {}
        self._busy_ids: set[str] = set()
        self._swept_at = 0.0

    @contextmanager
    def scratch(self) -> Iterator[None]:
        limits, self._limits = self._limits, SessionLimits(most=1 << 30, idle_seconds=math.inf)
        self._owner = "scratch"
        try:
            yield
        finally:
            for session in [session for session in self._table.open.values() if session.limits is self._limits]:
                self._table.close(session, Ending.ENDED, "it was made up")
            self._limits, self._owner = limits, ""

    def is_free(self, call: ActiveRequest) -> bool:
        return str(call.request.parameters["sequence_id"]) not in self._busy_ids

    def enter(self, call: ActiveRequest) -> None:
        """Raises V2Error if the call has no session to run in."""
        table, mark, now = self._table, read_mark(call.request.parameters), time.monotonic()
        if now - self._swept_at > _SWEEP_SECONDS:
            table.expire_all_due(now)
            self._swept_at = now
        key = (self._owner, mark.id)
        if table.is_start(key, mark, is_stock=bool(self._headers)):
            session = table.start(key, mark, now, None, self._limits)
        else:
            session = table.enter(key, mark, now)
        call.session = session.number
        if self._headers:
            call.headers = as_headers(mark, self._headers)
        self._running[call] = session, mark
        self._busy_ids.add(mark.id)

    def leave(self, call: ActiveRequest, outcome: Response | V2Error) -> Response | V2Error:
        """Returns the call's outcome, which says so if the session was lost."""
        if call not in self._running:
            return outcome
        session, mark = self._running.pop(call)
        self._busy_ids.remove(mark.id)
        if not isinstance(outcome, V2Error):
            self._table.answered(session, time.monotonic(), mark.ends)
        elif not call.has_begun:
            self._table.refused(session, time.monotonic())
        else:
            told = V2Error(outcome.kind, with_farewell(outcome.message, self._table.failed(session, FAILED_IN_FORWARD)))
            told.__cause__ = outcome.__cause__
            return told
        return outcome
