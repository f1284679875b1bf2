"""One error type, and the one table that maps its kinds to HTTP and gRPC."""

import json
import reprlib
from enum import Enum


class Kind(Enum):
    INVALID = (400, "INVALID_ARGUMENT", 3)
    FORBIDDEN = (403, "PERMISSION_DENIED", 7)
    NOT_FOUND = (404, "NOT_FOUND", 5)
    TOO_LARGE = (413, "RESOURCE_EXHAUSTED", 8)
    INTERNAL = (500, "INTERNAL", 13)
    UNAVAILABLE = (503, "UNAVAILABLE", 14)
    DEADLINE = (504, "DEADLINE_EXCEEDED", 4)

    def __init__(self, http: int, grpc: str, grpc_code: int) -> None:
        self.http = http
        self.grpc = grpc
        self.grpc_code = grpc_code

    @classmethod
    def from_http(cls, status: int) -> "Kind":
        fallback = cls.INVALID if 400 <= status < 500 else cls.INTERNAL
        return next((kind for kind in cls if kind.http == status), fallback)


# gRPC carries the message in a header: percent-encoded, and at most 8 kB.
_MAX_MESSAGE_BYTES = 2000


class V2Error(Exception):
    """A failure whose message is meant for the client."""

    def __init__(self, kind: Kind, message: str) -> None:
        text = str(message).encode("utf-8", "backslashreplace")[:_MAX_MESSAGE_BYTES].decode("utf-8", "ignore")
        super().__init__(text)
        self.kind = kind
        self.message = text

    def body(self) -> bytes:
        return json.dumps({"error": self.message}).encode()


class StatusError(V2Error):
    """An error with an HTTP status that V2 has no kind for. A subclass sets `status`."""

    status: int


class InvalidRequest(V2Error):
    """The request is at fault, and gets a 400 with this message. The rest of its batch is not affected."""

    def __init__(self, message: str) -> None:
        super().__init__(Kind.INVALID, message)


class BadOutput(V2Error):
    """The handler returned something that cannot be sent, or that it did not declare."""

    def __init__(self, name: object, problem: str) -> None:
        super().__init__(Kind.INTERNAL, f"output {show(name)}: {problem}")


def http_status(error: V2Error) -> int:
    return error.status if isinstance(error, StatusError) else error.kind.http


def for_the_client(error: BaseException) -> V2Error:
    """Hides the text of any error but a V2Error, as it may hold the server's paths or secrets."""
    if isinstance(error, V2Error):
        return error
    return V2Error(Kind.INTERNAL, f"the handler failed with {type(error).__name__}; the server's log has the traceback")


class Mismatch(Exception):
    """Data that is not what it claims to be. The caller knows the tensor's name, and whose fault it is."""


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100
_short.maxlist = _short.maxtuple = 32
_short.maxlevel = 2


def show(value: object) -> str:
    """Quotes a client's value and cuts it short, for a message or a log line."""
    return _short.repr(value)
