"""HTTP/1.1 connections. llhttp parses; this keeps each connection's requests in order, and within bounds."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable, Coroutine
from operator import itemgetter
from typing import Any

import httptools

from v2serve.envelopes.errors import Kind, StatusError, V2Error, show

from .connections import HEADER_BYTES, READ_BUFFER, SLICE_SECONDS, STALL_SECONDS, Connection, Port, header_bytes
from .http_messages import Fields, HttpRequest, HttpResponse, KeylessRequest, error_response

MAX_HEAD_BYTES = 64 << 10
# Reading pauses once this much has arrived of a body that no route has asked for yet.
_MAX_UNREAD_BYTES = 1 << 20
# A client that is refused early may not read until it has sent all. Its body is dropped for this long.
_LINGER_SECONDS = 10
# The first read is short, so that most of a large body is left to be read in place.
_FIRST_READ = READ_BUFFER[: 32 << 10]
# A later read may hold the start of the next request, which nothing counts until its turn.
_LATER_READ = READ_BUFFER[: 128 << 10]
# What Python's objects for a request take, beside its head.
_REQUEST_BYTES = 1 << 10
_NAME, _VALUE = itemgetter(0), itemgetter(1)
_IS_HOST = re.compile(rb"[\w.~!$&'()*+,;=%:\[\]-]*[ \t]*").fullmatch
# These headers are lists, which a client may spread over several lines.
_LIST_HEADERS = (b"accept", b"content-encoding", b"transfer-encoding")

Responder = Callable[[HttpRequest], Coroutine[Any, Any, HttpResponse]]


class _BadRequest(StatusError):
    """A request that breaks HTTP itself. Its connection is closed after the answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(Kind.INVALID, message)
        self.status = status


class HttpPort(Port):
    """`answer` is cancelled if its client leaves, and raises nothing else."""

    def __init__(self, answer: Responder) -> None:
        super().__init__()
        self.answer = answer

    def connect(self) -> Connection:
        return HttpConnection(self)


class HttpConnection(Connection):
    """The `on_` methods are the parser's callbacks."""

    port: HttpPort

    def __init__(self, port: HttpPort) -> None:
        super().__init__(port)
        self._loop = asyncio.get_running_loop()
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target = b""
        self._fields: Fields = []
        self._head_bytes = 0
        self._last_read_bytes = self._largest_keyless_request = 0
        self._may_be_long = False
        self._refusal: V2Error | None = None
        """Why a callback stopped the parser, which reports only that one did."""
        self._spent = 0.0
        self._arriving: HttpRequest | None = None
        self._room: memoryview | None = None
        self._open: deque[HttpRequest] = deque()
        self._task: asyncio.Task[None] | None = None
        self._turn: asyncio.Future[None] | None = None
        self._writable = True
        self._paused = False
        self._ending = False

    @property
    def busy(self) -> bool:
        return bool(self._open or self._target) and not self._ending

    @property
    def is_owed(self) -> bool:
        return bool(self._open) and self._open[0].complete

    @property
    def keyless_bytes(self) -> int:
        if not self.is_keyless:
            return 0
        held = self.unsent + len(self._open) * self._largest_keyless_request + self._head_bytes
        # `_head_bytes` lacks a head that began behind another request, in the same read.
        if self._target or self._fields:
            held += self._last_read_bytes + len(self._fields) * HEADER_BYTES
        return held

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._task = self._loop.create_task(self._serve_all())

    def get_buffer(self, sizehint: int) -> memoryview:
        self._room = self._arriving.body.room() if self._arriving else None
        return self._room or (_LATER_READ if self._arriving and not self.is_keyless else _FIRST_READ)

    def buffer_updated(self, nbytes: int) -> None:
        self.last_read = time.monotonic()
        if self._parser is None:  # the rest is dropped
            return
        if self._room and self._arriving:
            self._on_read_in_place(self._arriving, nbytes, whole=nbytes == len(self._room))
            return
        self._head_bytes += nbytes
        self._may_be_long = bool(self._target) or nbytes > MAX_HEAD_BYTES
        try:
            self._parser.feed_data(READ_BUFFER[:nbytes])
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrades(READ_BUFFER[upgrade.args[0] : nbytes])
        except httptools.HttpParserError as error:
            self._break_off(self._refusal_for(error))
        if self._head_bytes > MAX_HEAD_BYTES:
            self._break_off(self._head_too_long())
        self.advance()
        if self.is_keyless:
            self._last_read_bytes = max(nbytes, self._last_read_bytes if self._may_be_long else 0)
            self.port.connection_limits.keyless.charge(self)
        if nbytes >= len(_FIRST_READ):  # more is waiting, such as tiny chunks
            self._spent += time.monotonic() - self.last_read
            if self._spent > SLICE_SECONDS:
                self._spent = 0.0
                self.give_way()

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, fields = self._parser, self._fields
        if self._may_be_long and self._is_head_too_long():
            raise self._head_too_long()
        if parser.should_upgrade():  # `_decline_upgrades` parses the head again, without the offer
            return
        headers = dict(zip(map(bytes.lower, map(_NAME, fields)), map(_VALUE, fields), strict=True))
        version = parser.get_http_version()
        if (
            version != "1.1"
            or len(headers) != len(fields)
            or b"transfer-encoding" in headers
            or not _IS_HOST(headers.get(b"host", b"/"))
        ):
            try:
                _check_head(version, fields, headers)
            except _BadRequest as error:
                self._refusal = _BadRequest(error.status, error.message)
                raise
        kind = self._kind_of_request(headers) if self.is_keyless else HttpRequest
        self._arriving = request = kind(parser.get_method(), self._target, fields, headers, self)
        if version == "1.0":
            request.is_http_10, request.keep_alive = True, False
        elif not parser.should_keep_alive():
            request.keep_alive = False
        self._open.append(request)
        self.expected_until = 0
        self._target, self._fields, self._head_bytes = b"", [], 0

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if self._arriving:
            self._arriving.add(chunk)

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.end()
            self._arriving = None
            self._fields.clear()  # trailers are dropped

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self.advance()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._parser, self._arriving, self._room, self._ending = None, None, None, True
        self._open.clear()  # their bodies must not wait for the garbage collector
        self._target, self._fields = b"", []
        if self._task:
            self._task.cancel()
            self._task = None

    def end_stalled(self, before: float) -> None:
        if self.last_read < before and (self._arriving or self._target) and not self._paused:
            self._break_off(V2Error(Kind.DEADLINE, f"the request stopped arriving for {STALL_SECONDS} s"))
            self.advance()

    def _kind_of_request(self, headers: dict[bytes, bytes]) -> type[HttpRequest]:
        if self.shows_key(headers):
            return HttpRequest
        size = _REQUEST_BYTES + len(self._target) + header_bytes(self._fields)
        self._largest_keyless_request = max(size, self._largest_keyless_request if self._open else 0)
        return KeylessRequest

    def _is_head_too_long(self) -> bool:
        """`_head_bytes` cannot tell, as the reads that begin and end a head may hold other things too."""
        return len(self._target) + sum(len(name) + len(value) + 4 for name, value in self._fields) > MAX_HEAD_BYTES

    def _head_too_long(self) -> V2Error:
        if len(self._target) > MAX_HEAD_BYTES // 2:
            return _BadRequest(414, f"the request's target and headers are over {MAX_HEAD_BYTES} bytes")
        return _BadRequest(431, f"the request's headers are over {MAX_HEAD_BYTES} bytes")

    def _refusal_for(self, error: Exception) -> V2Error:
        if self._is_head_too_long():
            return self._head_too_long()
        return self._refusal or _BadRequest(400, f"the request is not valid HTTP/1.1: {error}")

    def _on_read_in_place(self, request: HttpRequest, size: int, whole: bool) -> None:
        """A large body goes straight to shared memory. The parser has not seen it, so a new one takes over after it."""
        self._room = None
        request.body.size += size
        request.check_size()
        if request.failure:
            self._parser = self._arriving = None
        elif whole:
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()
        self.advance()

    def _decline_upgrades(self, rest: bytes | memoryview) -> None:
        """Java's client and `curl --http2` offer an upgrade, and the parser would skip the body.

        So the head is parsed again without the offer, followed by the `rest` of the read.
        """
        while self._parser.get_method() != b"CONNECT":
            method, version = self._parser.get_method(), self._parser.get_http_version().encode()
            lines = [b"%s: %s\r\n" % (name, value) for name, value in self._fields if name.lower() != b"upgrade"]
            data = b"".join([b"%s %s HTTP/%s\r\n" % (method, self._target, version), *lines, b"\r\n", rest])
            self._parser, self._target, self._fields = httptools.HttpRequestParser(self), b"", []
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:  # the next request makes the offer too
                rest = data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                self._break_off(self._refusal_for(error))
                return
        self._break_off(_BadRequest(400, "expected no CONNECT, as this is no proxy"))

    def _break_off(self, error: V2Error) -> None:
        """Stops reading, and fails the current request. The requests before this one still get their answers."""
        if self._arriving is None:
            method = self._parser.get_method() if self._parser and self._target else b""
            self._open.append(HttpRequest(method, b"", [], {}, self))
        self._open[-1].fail(error)
        self._parser, self._arriving, self._target, self._head_bytes = None, None, b"", 0
        self._fields = []

    def advance(self) -> None:
        """Starts the next request if its turn has come, and reads on unless requests are piling up."""
        if self._ending:
            return
        if self._turn and self._open and self._writable:
            self._turn.set_result(None)
            self._turn = None
        paused = len(self._open) > 1 or (self._arriving is not None and self._arriving.unread > _MAX_UNREAD_BYTES)
        if paused != self._paused:
            self._paused = paused
            self.set_paused("requests", paused)

    async def _serve_all(self) -> None:
        """One task serves the whole connection, as making one for each request costs as much as parsing it."""
        while not self._ending and not self.transport.is_closing():
            if not (self._open and self._writable):
                self._turn = self._loop.create_future()
                await self._turn
                if self.transport.is_closing():
                    return
            await self._serve(self._open[0])

    async def _serve(self, request: HttpRequest) -> None:
        response = error_response(request.failure) if request.failure else await self.port.answer(request)
        port = self.port
        if port.closing or not request.complete or (port.connection_limits.is_over_limit and not request.is_answering):
            request.keep_alive = False
        self._open.popleft()
        if self.transport.is_closing():
            return
        request.finish(response)
        if not request.keep_alive:
            self._end(linger=not request.complete or bool(self._open))
        elif self._open:
            self.advance()
            await asyncio.sleep(0)  # a pipeline of quick requests must not keep the loop to itself

    def _end(self, linger: bool) -> None:
        self._parser, self._arriving, self._target, self._ending = None, None, b"", True
        self._fields = []
        if linger:  # closing with input unread would reset the connection, and the answer could be lost
            self._paused = False
            self.set_paused("requests", False)
            self._loop.call_later(_LINGER_SECONDS, self.transport.close)
            self.transport.write_eof()
        else:
            self.transport.close()


def _check_head(version: str, fields: Fields, headers: dict[bytes, bytes]) -> None:
    """Refuses what RFC 9112 forbids and llhttp lets pass. It also joins the lines of each list in `headers`."""
    if version not in ("1.0", "1.1"):
        raise _BadRequest(505, f"expected HTTP/1.1 or HTTP/1.0, got HTTP/{version}")
    hosts = _values(fields, b"host")
    if len(hosts) > 1 or (not hosts and version == "1.1"):
        raise _BadRequest(400, f"expected one Host header, got {len(hosts)}")
    if hosts and not _IS_HOST(hosts[0]):
        raise _BadRequest(400, f"expected a host and port in the Host header, got {show(hosts[0].decode('latin-1'))}")
    for name in headers.keys() & _LIST_HEADERS:
        headers[name] = b", ".join(_values(fields, name))
    if b"transfer-encoding" not in headers:
        return
    if version == "1.0":
        raise _BadRequest(400, "HTTP/1.0 has no Transfer-Encoding: send a Content-Length")
    given = headers[b"transfer-encoding"].decode("latin-1")
    codings = given.lower().replace(",", " ").split()
    problem = f"expected only chunked as the Transfer-Encoding, got {show(given)}"
    if set(codings) - {"chunked"}:
        raise _BadRequest(501, f"{problem}: to compress a body, use Content-Encoding")
    if len(codings) != 1:
        raise _BadRequest(400, problem)


def _values(fields: Fields, wanted: bytes) -> list[bytes]:
    return [value for name, value in fields if name.lower() == wanted]
