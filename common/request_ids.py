"""The id by which a request is known in its reply and in the log."""

import itertools
import re
import secrets
import uuid
from collections.abc import Sequence
from typing import Protocol
from urllib.parse import quote

# An id must fit HPACK's one-byte length.
MAX_ID_LENGTH = 126
_PLAIN = "".join(map(chr, range(32, 127)))
_IS_USABLE = re.compile(rf"[!-~]([ -~]{{0,{MAX_ID_LENGTH - 2}}}[!-~])?").fullmatch
# A new id is a UUID whose last part counts up. A wholly new UUID would cost as much as parsing the request.
_new_ids = map((str(uuid.uuid4())[:24] + "{:012x}").format, itertools.count(secrets.randbits(46)))


class RequestTrace(Protocol):
    def begin(self, model: str, version: str, arrived_at: float) -> bool: ...

    def add(self, spans: Sequence[tuple[str, float, float]], request_id: str) -> None: ...

    def for_call(self) -> "RequestTrace": ...

    def end(self, method: str, path: str, status: int, request_id: str) -> None: ...


class RequestId:
    """A request's id, with what the log and the traces say of it. The defaults are on the class, to save time."""

    is_given = False
    """Whether the client sent the id, in a header."""
    model = ""
    trace: RequestTrace | None = None

    def __init__(self, given: bytes | None = None) -> None:
        if given:
            self.id = usable_id(given.strip())
            self.is_given = bool(self.id)
        if not self.is_given:
            self.id = next(_new_ids)

    @property
    def in_log(self) -> dict[str, str]:
        """A log record's `extra`."""
        return {"request_id": self.id}


class CallId(RequestId):
    """A pipeline's call is known by the id of the request that made it."""

    is_given = True

    def __init__(self, parent: RequestId, known_as: str) -> None:
        """`known_as` may be the id in that request's body, which only its worker has read."""
        self.id = known_as
        if parent.trace:
            self.trace = parent.trace.for_call()


def usable_id(text: str | bytes) -> str:
    """Returns a client's id in a form that a header can carry, or "" if it is too long."""
    if isinstance(text, str) and _IS_USABLE(text):
        return text
    start = text[: MAX_ID_LENGTH + 1]
    quoted = quote(start.encode(errors="replace") if isinstance(start, str) else start, _PLAIN).strip()
    return quoted if len(quoted) <= MAX_ID_LENGTH else ""
