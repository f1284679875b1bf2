"""An HTTP request, whose body is read against the limits without being joined or inflated, and its response."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.compression import is_compressed, too_large
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import Buffer, Reply

from .bodies import Body
from .connections import Connection
from .inflating import inflated_size, joined

JSON_TYPE = b"Content-Type: application/json\r\n"
TIMEOUT_HEADER = "X-Request-Timeout-Ms"
_TIMEOUT_KEY = TIMEOUT_HEADER.lower().encode()
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class HttpRequest:
    __slots__ = (
        *("method", "target", "fields", "headers", "keep_alive", "complete", "failure", "arrived_at", "connection"),
        *("body", "takes_chunks", "is_answering", "tag", "more_headers", "_invite", "_declared", "_admit", "_waiter"),
    )

    def __init__(
        self,
        method: bytes,
        target: bytes,
        fields: list[tuple[bytes, bytes]],
        keep_alive: bool,
        invite: Callable[[bool], None],
        connection: Connection,
    ) -> None:
        self.method = method.decode()
        self.target = target.decode("latin-1")
        self.fields = fields
        """The headers as they came."""
        self.headers = {name.lower(): value for name, value in fields}
        self.tag = RequestId(self.headers.get(b"x-request-id"))
        self.more_headers = b""
        """Whole lines, for whatever response it gets."""
        self.keep_alive = keep_alive
        self.arrived_at = time.monotonic()
        self.connection = connection
        self.complete = False
        self.takes_chunks = True
        """HTTP/1.0 does not: there a streamed response ends with its connection."""
        self.is_answering = False
        self.failure: V2Error | None = None
        self._invite = invite
        # The parser has checked that it is a number, of 64 bits at most, and that the body is not chunked as well.
        self._declared = int(self.headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)
        self.body = Body(self._declared)
        self._admit: Callable[[int], None] | None = None
        self._waiter: asyncio.Future[None] | None = None

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1").strip()

    @property
    def timeout(self) -> float | None:
        """In seconds from its arrival."""
        if (milliseconds := self.header(_TIMEOUT_KEY)) is None:
            return None
        try:
            if math.isfinite(value := float(milliseconds)) and value >= 0:
                return min(value / 1000, 1e6)
        except ValueError:
            pass
        raise InvalidRequest(f"expected {TIMEOUT_HEADER} as a number of milliseconds, got {show(milliseconds)}")

    async def read(self, limit: int, hold: Callable[[int], None] = lambda size: None) -> tuple[list[Buffer], int]:
        """The chunks as they came, and their size once inflated. `hold` is told the size so far, and may refuse it."""
        compressed = b"content-encoding" in self.headers and is_compressed(self.header(b"content-encoding"))
        if self._declared > limit or self.body.size > limit:
            raise too_large(limit)
        hold(self.body.size)
        if not self.complete:
            await self._wait_for_rest(limit, hold)
        if not compressed:
            return self.body.pieces, self.body.size
        # Measured and dropped: the worker inflates it again, and the front never holds a bomb.
        body, self.body = await joined(self.body.pieces), Body()
        body = bytes(body) if isinstance(body, memoryview) else body  # a slot's size is taken to be the request's
        size = max(len(body), await inflated_size(body, limit))
        hold(size)
        return [body], size

    def send(self, piece: bytes, headers: bytes, status: int = 200, phrase: str = "") -> None:
        """Streams a part. The first decides the head, and the body of the response that is returned is the last."""
        head = b""
        if not self.is_answering:
            self.is_answering = True
            self.keep_alive &= not self.connection.port.closing
            framing = b"Transfer-Encoding: chunked\r\n" * self.takes_chunks
            head = self.head(status, phrase, framing + headers, is_last=not self.keep_alive)
        self.connection.write((head + (as_chunk(piece) if self.takes_chunks else piece),))

    def head(self, status: int, phrase: str, headers: bytes, is_last: bool) -> bytes:
        line = _STATUS_LINES.get(status) if not phrase else None
        return b"%s%s%sDate: %s\r\nx-request-id: %s\r\n%s\r\n" % (
            line or f"HTTP/1.1 {status} {phrase}\r\n".encode("latin-1", "replace"),
            headers,
            self.more_headers,
            http_date(int(time.time())),
            self.tag.id.encode(),
            b"Connection: close\r\n" if is_last else b"",
        )

    @property
    def unread(self) -> int:
        """Bytes that are held with no limit on them yet."""
        return 0 if self._admit else self.body.size

    def add(self, chunk: bytes) -> None:
        if self.failure is None:
            self.body.add(chunk)
            self.grew()

    def grew(self) -> None:
        try:
            if self._admit:
                self._admit(self.body.size)
        except V2Error as error:
            self.fail(error)

    def end(self) -> None:
        self.complete = self.failure is None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def fail(self, error: V2Error) -> None:
        self.failure, self.body = self.failure or error, Body()
        self.end()

    async def _wait_for_rest(self, limit: int, hold: Callable[[int], None]) -> None:
        def admit(size: int) -> None:
            if size > limit:
                raise too_large(limit)
            hold(size)

        if self.failure is None:
            self._admit, self._waiter = admit, asyncio.get_running_loop().create_future()
            self._invite((self.header(b"expect") or "").lower() == "100-continue")
            try:
                await self._waiter
            finally:
                self._admit = None
        if self.failure:
            raise self.failure


class KeylessRequest(HttpRequest):
    """A request with no key, where inference needs one. No route that is open to it reads a body, so none is kept."""

    __slots__ = ()

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.body = Body()

    def add(self, chunk: bytes) -> None:
        pass

    async def read(self, limit: int, hold: Callable[[int], None] = lambda size: None) -> tuple[list[Buffer], int]:
        raise V2Error(Kind.UNAVAILABLE, "the key was not yet valid when the request arrived: send it again")


@dataclass(slots=True)
class HttpResponse:
    status: int
    body: bytes
    headers: bytes = JSON_TYPE
    """Whole lines, none of them from a client's text."""
    phrase: str = ""


@lru_cache(1)
def http_date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


def as_chunk(piece: bytes) -> bytes:
    return piece and b"%x\r\n%s\r\n" % (len(piece), piece)


def json_response(document: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(status, json.dumps(document).encode())


def error_response(error: V2Error, refusal: Reply | None = None) -> HttpResponse:
    """`refusal` is the error in the form of another API than V2."""
    refusal = refusal or Reply.of_error(error)
    retry = b"Retry-After: 1\r\n" if error.kind is Kind.UNAVAILABLE else b""
    return HttpResponse(refusal.status, refusal.body, JSON_TYPE + retry)
