"""The log's level and form, for the front and the embedded workers alike."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any, TextIO

from v2serve.common.logs import Current, keep_lines_honest

ACCESS_LOGGER = "v2serve.access"
# These variables carry the flags to the workers.
_LEVEL, _FORMAT = "V2SERVE_LOG_LEVEL", "V2SERVE_LOG_FORMAT"
_FIELDS = ("request_id", "model", "version", "peer", "method", "path", "status", "ms")


def choose_logging(level: str, form: str) -> None:
    os.environ[_LEVEL], os.environ[_FORMAT] = level, form
    configure_logging()


def configure_logging() -> None:
    level = logging.getLevelNamesMapping()[os.environ.get(_LEVEL, "info").upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines() if is_json() else _TextLines("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(keep_lines_honest)
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler])
    logging.getLogger("v2serve").setLevel(level)
    logging.captureWarnings(is_json())


def is_json() -> bool:
    return os.environ.get(_FORMAT) == "json"


def show_always(text: str) -> None:
    """Prints on standard output, whatever the log's level."""
    record = logging.LogRecord("v2serve", logging.INFO, "", 0, text, None, None)
    print(_JsonLines().format(record) if is_json() else text, flush=True)


def log_what_is_printed() -> None:
    """Turns what a worker's handler prints into lines of JSON, if the log is JSON."""
    if is_json():
        sys.stdout, sys.stderr = _Printed(sys.stdout, "stdout"), _Printed(sys.stderr, "stderr")


class _TextLines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        text = super().formatMessage(record)
        if Current.request and not hasattr(record, "request_id"):
            return f"{text} (request {Current.request.log_id!r})"
        return text


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": moment, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if Current.request:
            line["request_id"] = Current.request.log_id
        line |= {name: vars(record)[name] for name in _FIELDS if name in vars(record)}
        if record.exc_text:
            line["traceback"] = record.exc_text
        return json.dumps(line, default=str)


class _Printed:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._begun: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._begun.append(text)
        if text.endswith(("\n", "\r")):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._begun = "".join(self._begun).strip(), []
        if text:
            record = logging.LogRecord(self._name, logging.INFO, "", 0, text, None, None)
            self._stream.write(_JsonLines().format(record) + "\n")
        self._stream.flush()
