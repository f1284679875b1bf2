"""Keeps a client's text, which an exception may quote, from passing for lines of the log."""

import logging
import re
import traceback
from typing import Protocol

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_FRAMES_AND_LINKS = ("  ", "Traceback (", "\nThe above exception", "\nDuring handling")


class _Identified(Protocol):
    @property
    def log_id(self) -> str: ...


class Current:
    """The request that this process is working on alone, so that a handler's own lines in the log can name it."""

    request: _Identified | None = None


def format_error(error: BaseException) -> str:
    """Returns the traceback, with each exception's message on one line."""
    chunks = [chunk.removesuffix("\n") for chunk in traceback.format_exception(error)]
    return "\n".join(chunk if chunk.startswith(_FRAMES_AND_LINKS) else _escaped(chunk) for chunk in chunks)


def keep_lines_honest(record: logging.LogRecord) -> bool:
    """After this filter, only a record's first line starts at the margin, and none holds a control character."""
    try:
        record.msg, record.args = _indented(record.getMessage()), None
    except Exception:  # The logging module itself reports a call that does not format.
        return True
    if record.exc_info and record.exc_info[1]:
        record.exc_text = f"    {_indented(format_error(record.exc_info[1]))}"
    return True


def _indented(text: str) -> str:
    return "\n    ".join(map(_escaped, text.split("\n")))


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
