"""The id by which a request is known in its reply and in the log."""

import itertools
import re
import secrets
import uuid
from typing import Any
from urllib.parse import quote

# It fits HPACK's one-byte length.
MAX_ID_LENGTH = 126
_PLAIN = "".join(map(chr, range(32, 127)))
_IS_USABLE = re.compile(rf"[!-~]([ -~]{{0,{MAX_ID_LENGTH - 2}}}[!-~])?").fullmatch
# A UUID whose last part counts: a whole new one would cost as much as parsing the request.
_PREFIX, _numbers = str(uuid.uuid4())[:24], itertools.count(secrets.randbits(46))


class RequestId:
    __slots__ = ("id", "is_given", "model", "trace")

    def __init__(self, given: bytes | None = None) -> None:
        self.id = "" if given is None else usable_id(given.strip())
        self.is_given = bool(self.id)
        self.id = self.id or f"{_PREFIX}{next(_numbers):012x}"
        self.model = ""
        self.trace: Any = None
        """Where its spans go, if it is traced."""

    @property
    def in_log(self) -> dict[str, str]:
        """A log record's `extra`."""
        return {"request_id": self.id}


def usable_id(text: str | bytes) -> str:
    """A client's id as a header can carry it, or nothing if it is too long."""
    if isinstance(text, str) and _IS_USABLE(text):
        return text
    start = text[: MAX_ID_LENGTH + 1]
    quoted = quote(start.encode(errors="replace") if isinstance(start, str) else start, _PLAIN).strip()
    return quoted if len(quoted) <= MAX_ID_LENGTH else ""
