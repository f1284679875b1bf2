"""HTTP/1.1 connections. llhttp parses; this keeps each connection's requests in order, and within bounds."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import httptools

from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error

from .connections import HEADER_BYTES, READ_BUFFER, SLICE_SECONDS, STALL_SECONDS, Connection, Port, header_bytes
from .http_messages import HttpRequest, HttpResponse, KeylessRequest, as_chunk, error_response

MAX_HEAD_BYTES = 64 << 10
# Of a body that nobody has asked for yet.
_MAX_UNREAD_BYTES = 1 << 20
# A client that is refused early may not read until it has sent all. Its body is dropped for this long.
_LINGER_SECONDS = 10
# Short, so that most of a large body is left to be read in place.
_FIRST_READ = READ_BUFFER[: 32 << 10]
# It may hold the start of the next request, which nothing counts until its turn.
_LATER_READ = READ_BUFFER[: 128 << 10]
# What Python's objects for a request take, beside its head.
_REQUEST_BYTES = 1 << 10

Answer = Callable[[HttpRequest], Coroutine[Any, Any, HttpResponse]]


class HttpPort(Port):
    """`answer` is cancelled if its client leaves, and raises nothing else."""

    def __init__(self, answer: Answer) -> None:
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
        self._fields: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._last_read_bytes = self._largest_keyless_request = 0
        self._may_be_long = False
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
        if self._target:  # `_head_bytes` lacks a head that began behind another request, in the same read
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
            self._feed(READ_BUFFER[:nbytes])
        except httptools.HttpParserError as error:
            is_too_long = self._has_too_many_headers()
            self._break_off(
                _too_many_headers() if is_too_long else InvalidRequest(f"the request is not valid HTTP/1.1: {error}")
            )
        if self._head_bytes > MAX_HEAD_BYTES:
            self._break_off(_too_many_headers())
        self._advance()
        if self.is_keyless:
            self._last_read_bytes = max(nbytes, self._last_read_bytes if self._may_be_long else 0)
            self.port.crowd.keyless.charge(self)
        if nbytes >= len(_FIRST_READ):  # more is waiting, such as tiny chunks
            self._spent += time.monotonic() - self.last_read
            if self._spent > SLICE_SECONDS:
                self._spent = 0.0
                self.give_way()

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # else it is a trailer
            self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if self._may_be_long and self._has_too_many_headers():
            raise _too_many_headers()
        if not parser.should_upgrade():
            keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
            kind = self._kind_of_request() if self.is_keyless else HttpRequest
            self._arriving = kind(parser.get_method(), self._target, self._fields, keep_alive, self._invite, self)
            self._arriving.takes_chunks = keep_alive or parser.get_http_version() == "1.1"
            self._open.append(self._arriving)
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

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._advance()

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
            self._advance()

    def _kind_of_request(self) -> type[HttpRequest]:
        if self.shows_key({name.lower(): value for name, value in self._fields}):
            return HttpRequest
        size = _REQUEST_BYTES + len(self._target) + header_bytes(self._fields)
        self._largest_keyless_request = max(size, self._largest_keyless_request if self._open else 0)
        return KeylessRequest

    def _has_too_many_headers(self) -> bool:
        """`_head_bytes` cannot tell, as the reads that begin and end them may hold other things too."""
        return len(self._target) + sum(len(name) + len(value) + 4 for name, value in self._fields) > MAX_HEAD_BYTES

    def _on_read_in_place(self, request: HttpRequest, size: int, whole: bool) -> None:
        """A large body goes straight to shared memory. The parser has not seen it, so a new one takes over after it."""
        self._room = None
        request.body.size += size
        request.grew()
        if request.failure:
            self._parser = self._arriving = None
        elif whole:
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()
        self._advance()

    def _feed(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._parser.feed_data(data)  # type: ignore[no-any-return]
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client and `curl --http2` offer an upgrade, and the parser would skip the body. Decline it.
                method = self._parser.get_method()
                if method == b"CONNECT":
                    raise httptools.HttpParserError("this is no proxy") from None
                fields = [b"%s: %s\r\n" % field for field in self._fields if field[0].lower() != b"upgrade"]
                opening = b"%s %s HTTP/%s\r\n" % (method, self._target, self._parser.get_http_version().encode())
                data = b"".join([opening, *fields, b"\r\n", data[upgrade.args[0] :]])
                self._parser, self._target, self._fields = httptools.HttpRequestParser(self), b"", []

    def _break_off(self, error: V2Error) -> None:
        """Nothing more can be read. The requests before this one still get their answers."""
        if self._arriving is None:
            self._open.append(HttpRequest(b"", b"", [], False, self._invite, self))
        self._open[-1].fail(error)
        self._parser, self._arriving, self._target, self._head_bytes = None, None, b"", 0
        self._fields = []

    def _invite(self, expects_continue: bool) -> None:
        """The body is wanted."""
        if expects_continue:
            self.write([b"HTTP/1.1 100 Continue\r\n\r\n"])
        self._advance()

    def _advance(self) -> None:
        """Starts the next request if its turn has come, and reads on unless requests are piling up."""
        if self._ending:
            return
        if self._turn and self._open and self._writable:
            self._turn.set_result(None)
            self._turn = None
        arriving = self._arriving
        self._pause(len(self._open) > 1 or (arriving is not None and arriving.unread > _MAX_UNREAD_BYTES))

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self.set_paused("requests", paused)

    async def _serve_all(self) -> None:
        """One task for the connection: making one for each request costs as much as parsing it."""
        while not self._ending and not self.transport.is_closing():
            if self._open and self._writable:
                await self._serve(self._open[0])
            else:
                self._turn = self._loop.create_future()
                await self._turn

    async def _serve(self, request: HttpRequest) -> None:
        response = error_response(request.failure) if request.failure else await self.port.answer(request)
        last = not (request.keep_alive and request.complete) or self.port.closing or self.port.crowd.is_over_limit
        headers = b"Content-Length: %d\r\n%s" % (len(response.body), response.headers)
        head = request.head(response.status, response.phrase, headers, last)
        self._open.popleft()
        if self.transport.is_closing():
            return
        if request.is_answering:
            self.write((as_chunk(response.body) + b"0\r\n\r\n" if request.takes_chunks else response.body,))
            last = not request.keep_alive or self.port.closing
        else:
            self.write((head,) if request.method == "HEAD" else (head, response.body))
        if last:
            self._end(linger=not request.complete or bool(self._open))
        elif self._open:
            self._advance()
            await asyncio.sleep(0)  # a pipeline of quick requests must not keep the loop to itself

    def _end(self, linger: bool) -> None:
        self._parser, self._arriving, self._target, self._ending = None, None, b"", True
        self._fields = []
        if linger:  # closing with input unread would reset the connection, and the answer could be lost
            self._pause(False)
            self._loop.call_later(_LINGER_SECONDS, self.transport.close)
            self.transport.write_eof()
        else:
            self.transport.close()


def _too_many_headers() -> V2Error:
    return V2Error(Kind.TOO_LARGE, f"the request's headers are over {MAX_HEAD_BYTES} bytes")
