"""An HTTP request, whose body is read against the limits without being joined or inflated, and its response."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.compression import is_compressed, too_large
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import Buffer, Reply
from v2serve.server.inflating import inflated_size, joined

from .bodies import Body

if TYPE_CHECKING:
    from .http1 import HttpConnection

JSON_TYPE = b"Content-Type: application/json\r\n"
TIMEOUT_HEADER = "X-Request-Timeout-Ms"
TIMEOUT_KEY = TIMEOUT_HEADER.lower().encode()
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_STATUSES_WITH_NO_BODY = (HTTPStatus.NO_CONTENT.value, HTTPStatus.NOT_MODIFIED.value)
Fields = list[tuple[bytes, bytes]]


class HttpRequest:
    """One of these is made for every request, so the fields that start out alike have their defaults on the class."""

    complete = False
    failure: V2Error | None = None
    keep_alive = True
    is_http_10 = False
    """An HTTP/1.0 client knows neither chunks nor `100 Continue`. A stream to it ends with the connection."""
    caller_key = b""
    """The key with which the caller got in, if it needed one."""
    more_headers = b""
    """Whole header lines, for whatever response the request gets."""
    is_answering = False
    """Whether a streamed response has begun."""
    _streams_body = True
    _admit: Callable[[int], None] | None = None
    _waiter: asyncio.Future[None] | None = None

    def __init__(
        self, method: bytes, target: bytes, fields: Fields, headers: dict[bytes, bytes], connection: "HttpConnection"
    ) -> None:
        self.method = method.decode()
        self.target = target.decode("latin-1")
        self.fields = fields
        """The headers as they came. `headers` has them by their names in lower case."""
        self.headers = headers
        self.request_id = RequestId(headers.get(b"x-request-id"))
        self.arrived_at = time.monotonic()
        self.connection = connection
        # The parser has checked that it is a number, of 64 bits at most, and that the body is not chunked as well.
        self._declared = int(headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)
        self.body = Body(self._declared)

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1").strip()

    @property
    def is_plain(self) -> bool:
        """Whether `body` can be used without `read`, as it is whole and not compressed."""
        return self.complete and b"content-encoding" not in self.headers

    @property
    def timeout(self) -> float | None:
        """The seconds from the request's arrival that its caller allows."""
        milliseconds = self.header(TIMEOUT_KEY)
        if milliseconds is None:
            return None
        with suppress(ValueError):
            if 0 <= float(milliseconds) < math.inf:
                return min(float(milliseconds) / 1000, 1e6)
        raise InvalidRequest(f"expected {TIMEOUT_HEADER} as a number of milliseconds, got {show(milliseconds)}")

    async def read(self, limit: int, hold: Callable[[int], None] = lambda size: None) -> tuple[list[Buffer], int]:
        """Returns the body's pieces and its size once inflated. `hold` is told the size so far, and may refuse it."""
        compressed = b"content-encoding" in self.headers and is_compressed(self.header(b"content-encoding"))
        if self._declared > limit or self.body.size > limit:
            raise too_large(limit)
        hold(self.body.size)
        if not self.complete:
            await self._wait_for_rest(limit, hold)
        if not compressed:
            return self.body.pieces, self.body.size
        # The front only measures the inflated body, so it never holds a bomb. The worker inflates it again.
        body, self.body = await joined(self.body.pieces), Body()
        body = bytes(body) if isinstance(body, memoryview) else body  # a slot's size is taken to be the request's
        size = max(len(body), await inflated_size(body, limit))
        hold(size)
        return [body], size

    def send(self, piece: bytes, headers: bytes, status: int = 200, phrase: str = "") -> None:
        """Streams a part of the response. The first part decides the head, and `finish` sends the last."""
        head = b""
        if not self.is_answering:
            self.is_answering = True
            self.keep_alive &= not self.connection.port.closing
            self._streams_body = self.method != "HEAD" and status not in _STATUSES_WITH_NO_BODY
            if not self.is_http_10 and status not in _STATUSES_WITH_NO_BODY:
                headers = b"Transfer-Encoding: chunked\r\n" + headers
            head = self._head(status, phrase, headers)
        if not self._streams_body:
            piece = b""
        self.connection.write((head + (piece if self.is_http_10 else _as_chunk(piece)),))

    def finish(self, response: "HttpResponse") -> None:
        """Sends the whole response, or the last part of a streamed one."""
        status, body = response.status, response.body
        if self.is_answering:
            if self._streams_body:
                self.connection.write((body if self.is_http_10 else _as_chunk(body) + b"0\r\n\r\n",))
        elif status in _STATUSES_WITH_NO_BODY:
            self.connection.write((self._head(status, response.phrase, response.headers),))
        else:
            head = self._head(status, response.phrase, b"Content-Length: %d\r\n%s" % (len(body), response.headers))
            self.connection.write((head,) if self.method == "HEAD" else (head, body))

    def _head(self, status: int, phrase: str, headers: bytes) -> bytes:
        if phrase or status not in _STATUS_LINES:
            line = f"HTTP/1.1 {status} {phrase}\r\n".encode("latin-1", "replace")
        else:
            line = _STATUS_LINES[status]
        return b"%s%s%sDate: %s\r\nx-request-id: %s\r\n%s\r\n" % (
            line,
            headers,
            self.more_headers,
            http_date(int(time.time())),
            self.request_id.id.encode(),
            b"" if self.keep_alive else b"Connection: close\r\n",
        )

    @property
    def unread(self) -> int:
        """Bytes that are held with no limit on them yet."""
        return 0 if self._admit else self.body.size

    def add(self, chunk: bytes) -> None:
        if self.failure is None:
            self.body.add(chunk)
            if self._admit:
                self.check_size()

    def check_size(self) -> None:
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
            if not self.is_http_10 and (self.header(b"expect") or "").lower() == "100-continue":
                self.connection.write([b"HTTP/1.1 100 Continue\r\n\r\n"])
            self.connection.advance()
            try:
                await self._waiter
            finally:
                self._admit = None
        if self.failure:
            raise self.failure


class KeylessRequest(HttpRequest):
    """A request with no key, where inference needs one. No route that is open to it reads a body, so none is kept."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.body = Body()

    @property
    def is_plain(self) -> bool:
        return False

    def add(self, chunk: bytes) -> None:
        pass

    async def read(self, limit: int, hold: Callable[[int], None] = lambda size: None) -> tuple[list[Buffer], int]:
        raise V2Error(Kind.UNAVAILABLE, "the key was not yet valid when the request arrived: send it again")


class HttpResponse(Struct):
    status: int
    body: bytes
    headers: bytes = JSON_TYPE
    """Whole header lines, none of them from a client's text."""
    phrase: str = ""


@lru_cache(1)
def http_date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


def _as_chunk(piece: bytes) -> bytes:
    return piece and b"%x\r\n%s\r\n" % (len(piece), piece)


def json_response(document: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(status, json.dumps(document).encode())


def error_response(error: V2Error, refusal: Reply | None = None) -> HttpResponse:
    """`refusal` is the error in the form of an API other than V2."""
    refusal = refusal or Reply.of_error(error)
    retry = b"Retry-After: 1\r\n" if error.kind is Kind.UNAVAILABLE else b""
    return HttpResponse(refusal.status, refusal.body, JSON_TYPE + retry)
