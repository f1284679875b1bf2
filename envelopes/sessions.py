"""Which sessions are open, and what became of the others. A server's front and `v2serve.load` each keep such a table.

The table holds no state: that stays beside the model, under the session's number.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

from v2serve.common.settings import SessionLimits

from .errors import InvalidRequest, Kind, V2Error, show
from .params import parse_bool

Home = TypeVar("Home")

MAX_ID_LENGTH = 256
# A session that closed before this many others is forgotten, and so becomes unknown.
MAX_REMEMBERED = 65536
NO_ID = (None, 0, "", "0")
"""Triton's clients send these values for a request that is in no sequence."""
FAILED_IN_FORWARD = "one of its requests failed or was cancelled after it may have changed the state"
_BEGIN_AGAIN = "Begin a new session, with sequence_start"


class Ending(StrEnum):
    ENDED = "ended"
    EXPIRED = "expired"
    LOST = "lost"


class Mark(NamedTuple):
    """What a request says of its session."""

    id: str
    starts: bool
    ends: bool


def read_mark(parameters: Mapping[str, Any]) -> Mark:
    """Reads Triton's three parameters. The number 7 and the text "7" name the same session."""
    given = parameters.get("sequence_id")
    if given in NO_ID:
        raise InvalidRequest(
            "this model keeps sessions, so each request needs the parameter sequence_id, a number above 0 or a text. "
            "A session's first request also has sequence_start: true, and its last sequence_end: true"
        )
    is_valid = 0 < given < 1 << 64 if type(given) is int else type(given) is str and len(given) <= MAX_ID_LENGTH
    if not is_valid:
        expected = f"a whole number above 0, or a text of at most {MAX_ID_LENGTH} characters"
        raise InvalidRequest(f"parameter 'sequence_id': expected {expected}, got {show(given)}")
    starts, ends = parameters.get("sequence_start", False), parameters.get("sequence_end", False)
    if type(starts) is not bool or type(ends) is not bool:
        starts, ends = _flag("sequence_start", starts), _flag("sequence_end", ends)
    return Mark(str(given), starts, ends)


def as_headers(mark: Mark, names: Sequence[str]) -> dict[str, str]:
    """The headers in which a stock handler finds its session. `names` are those of the id, the start and the end."""
    values = (mark.id, "true" if mark.starts else "", "true" if mark.ends else "")
    return {name: value for name, value in zip(names, values, strict=True) if value}


@dataclass(slots=True, eq=False)
class Session(Generic[Home]):
    table: "SessionTable[Home]"
    key: Hashable
    id: str
    number: int
    """Names its state. No number is used twice."""
    home: Home
    """Where it runs, in its driver's terms."""
    limits: SessionLimits
    began_at: float
    used_at: float
    running: int = 0
    """How many of its requests are under way. It does not expire for idleness meanwhile."""
    has_run: bool = False
    worker: int = -1
    """In a server, the number of its worker, once it has one."""
    farewell: V2Error | None = None
    """Is set once it has closed: the error that its later requests get."""

    def resume(self, now: float) -> bool:
        """A quick `SessionTable.enter` for a driver that calls `expire_all_due` often. False leaves it to `enter`."""
        if now - self.used_at > self.limits.idle_seconds:
            return False
        self.running += 1
        return True


class SessionTable(Generic[Home]):
    """Its driver brings a session's requests one at a time: `enter`, and then `answered`, `refused` or `failed`."""

    def __init__(self, forget: Callable[[Session[Home]], None]) -> None:
        """`forget` is called to free a closed session's state, once none of its requests is under way."""
        self.open: dict[Hashable, Session[Home]] = {}
        self.counts: Counter[str] = Counter()
        """How many sessions have had each `Ending`, and how many starts were "refused" at the limit."""
        self._forget = forget
        self._closed: dict[Hashable, V2Error] = {}
        self._numbers = itertools.count(1)

    def knows(self, key: Hashable) -> bool:
        return key in self.open or key in self._closed

    def is_start(self, key: Hashable, mark: Mark, is_stock: bool) -> bool:
        """TorchServe's clients need not mark a start, and its handlers decide what a second start means."""
        if not is_stock:
            return mark.starts
        return key not in self.open and (mark.starts or key not in self._closed)

    def enter(self, key: Hashable, mark: Mark, now: float) -> Session[Home]:
        """Returns the open session of a request that does not start one, or raises the reason why there is none."""
        session = self.open.get(key)
        if session is None or self._expire(session, now):
            farewell = self._closed.get(key)
            if farewell:
                raise V2Error(farewell.kind, farewell.message)
            raise V2Error(
                Kind.NOT_FOUND,
                f"session {show(mark.id)} is unknown: it was never begun here, or not with this key, or the server "
                f"has restarted since. {_BEGIN_AGAIN}",
            )
        session.running += 1
        return session

    def start(self, key: Hashable, mark: Mark, now: float, home: Home, limits: SessionLimits) -> Session[Home]:
        # Two callers may have picked one id. To begin anew would wipe the first one's state in silence.
        if key in self.open and not self._expire(self.open[key], now):
            raise InvalidRequest(
                f"session {show(mark.id)} is already open: end it with sequence_end, or begin under another id"
            )
        if len(self.open) >= limits.most:
            self._make_room(now, limits.most)
        self.open[key] = session = Session(self, key, mark.id, next(self._numbers), home, limits, now, now, running=1)
        return session

    def answered(self, session: Session[Home], now: float, ends: bool) -> None:
        session.used_at, session.has_run = now, True
        if ends:
            self.close(session, Ending.ENDED, "its last request said so")
        self._leave(session)

    def refused(self, session: Session[Home], now: float) -> None:
        """The request failed before its forward, so the session is as it was. A refused start leaves none."""
        session.used_at = now
        self._leave(session)
        if not (session.has_run or session.running or session.farewell):
            del self.open[session.key]
            self._forget(session)

    def failed(self, session: Session[Home], cause: str) -> str:
        """The request's forward may have changed the state. Returns what its caller must be told."""
        self.close(session, Ending.LOST, cause)
        self._leave(session)
        assert session.farewell is not None
        return session.farewell.message

    def close(self, session: Session[Home], ending: Ending, cause: str) -> None:
        if session.farewell:
            return
        verb = "was lost" if ending is Ending.LOST else f"has {ending}"
        session.farewell = V2Error(Kind.NOT_FOUND, f"session {show(session.id)} {verb}, as {cause}. {_BEGIN_AGAIN}")
        del self.open[session.key]
        self._closed.pop(session.key, None)
        self._closed[session.key] = session.farewell
        if len(self._closed) > MAX_REMEMBERED:
            self._closed = dict(itertools.islice(self._closed.items(), MAX_REMEMBERED // 8, None))
        self.counts[ending] += 1
        if not session.running:
            self._forget(session)

    def expire_all_due(self, now: float) -> None:
        for session in list(self.open.values()):
            self._expire(session, now)

    def _leave(self, session: Session[Home]) -> None:
        session.running -= 1
        if session.farewell and not session.running:
            self._forget(session)

    def _expire(self, session: Session[Home], now: float) -> bool:
        limits = session.limits
        if session.running:
            return False
        if now - session.used_at > limits.idle_seconds and not limits.keeps_idle:
            self._close_idle(session, "")
        elif now - session.began_at > limits.life_seconds:
            cause = f"it was open for over {limits.life_seconds:g} s (sequenceTimeoutMSec)"
            self.close(session, Ending.EXPIRED, cause)
        return session.farewell is not None

    def _close_idle(self, session: Session[Home], more: str) -> None:
        cause = f"it had no request for {session.limits.idle_seconds:g} s (sequenceMaxIdleMSec){more}"
        self.close(session, Ending.EXPIRED, cause)

    def _make_room(self, now: float, most: int) -> None:
        self.expire_all_due(now)
        if len(self.open) < most:
            return
        idle = [session for session in self.open.values() if is_idle(session, now)]
        if not idle:
            self.counts["refused"] += 1
            raise V2Error(
                Kind.UNAVAILABLE,
                f"the model has its limit of {most} open sessions (maxNumSequence): end one, or try again later",
            )
        self._close_idle(min(idle, key=lambda session: session.used_at), ", and a new session needed its place")


def is_idle(session: Session[Any], now: float) -> bool:
    return not session.running and now - session.used_at > session.limits.idle_seconds


def with_farewell(message: str, farewell: str) -> str:
    """A long message is cut, so that the news of its session is not."""
    return f"{message[:300].rstrip('. ')}; {farewell}"


def _flag(name: str, value: object) -> bool:
    try:
        return value is not None and parse_bool(value)
    except ValueError:
        raise InvalidRequest(f"parameter {name!r}: expected true or false, got {show(value)}") from None
