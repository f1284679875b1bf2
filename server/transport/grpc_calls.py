"""gRPC over HTTP/2 (gRPC's PROTOCOL-HTTP2): messages, compression, deadlines and statuses.

A call is a stream whose body is messages, each behind a prefix of five bytes. Its method runs in a task, which takes
the messages with `receive` and is cancelled when the stream closes.
"""

import asyncio
import logging
import re
import struct
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
from msgspec import Struct

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.compression import too_large
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import Buffer
from v2serve.server.inflating import inflated, inflated_size, joined
from v2serve.server.limits import ALWAYS_ADMITTED, SizeLimits, too_much_arriving

from .bodies import Body
from .connections import STALL_SECONDS, Connection, Port, header_bytes
from .http2_connection import Http2Connection, Stream
from .http2_frames import Run
from .http2_headers import Headers, encode_headers
from .http_messages import http_date

logger = logging.getLogger("v2serve")

UNIMPLEMENTED, _INTERNAL = 12, 13
_PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its size
_PREFIX_BYTES = _PREFIX.size
_IS_GRPC = re.compile(rb"application/grpc(\+proto)?\s*(;.*)?", re.IGNORECASE).fullmatch
_IS_TIMEOUT = re.compile(rb"\d{1,8}[HMSmun]").fullmatch
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_UNREAD_MESSAGES = 256
_MAX_PROBE_BYTES = 256 << 10
# Python's objects take this much for an unread message, and for a call with its task.
_BYTES_FOR_EACH_MESSAGE, _BYTES_FOR_EACH_CALL = 256, 8 << 10
# Once the keyless allowance is half full, a connection may have this many keyless calls open.
_KEYLESS_CALLS_WHEN_SHORT = 8
_UNQUOTED = "".join(map(chr, range(32, 127))).replace("%", "")
_RESPONSE_HEADERS = encode_headers(
    [(":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")]
)
_RESPONSE_HEADERS += b"\x10\x0cx-request-id%c%s"  # HPACK's literal that is never indexed, with room for the id
_SUCCESS = encode_headers([("grpc-status", "0")])

Method = Callable[["Call"], Coroutine[Any, Any, bytes | None]]
"""A method returns the last message, if there is one, or raises V2Error."""


class GrpcError(V2Error):
    """An error with one of gRPC's codes that V2 has no kind for."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(Kind.INTERNAL, message)
        self.code = code


def grpc_code(error: V2Error) -> int:
    return error.code if isinstance(error, GrpcError) else error.kind.grpc_code


class _Refusal(Struct):
    code: int
    problem: str
    http_status: int = 200
    """A client that knows no gRPC needs another status, or it would take the error for a success."""


class _Route(Struct):
    """What a call's headers ask for. Calls with the same headers share one."""

    headers: Headers
    method: Method | _Refusal
    timeout: float | None
    is_two_way: bool
    is_probe: bool


class _Message(Struct):
    compression: int
    size: int
    pieces: list[Buffer]


class GrpcPort(Port):
    def __init__(
        self,
        methods: Mapping[str, Method],
        limits: Callable[[], SizeLimits],
        two_way: Iterable[str] = (),
        probes: Iterable[str] = (),
    ) -> None:
        """A `two_way` method's client may be idle for long, or far ahead of its answers, where its window holds it.

        `probes` are the methods that may need no key. Their messages are small.
        """
        Port.__init__(self)
        self._two_way = {path.encode() for path in two_way}
        self._probes = {path.encode() for path in probes}
        self._methods = {path.encode(): method for path, method in methods.items()}
        self.create_task = asyncio.get_running_loop().create_task
        self.limits = limits
        self.held_bytes = 0
        """The size of the messages that no method has taken yet. Until one is whole, its model is not known."""

    def connect(self) -> Connection:
        return _GrpcConnection(self)

    def route(self, headers: Headers) -> _Route:
        path, timeout = headers.get(b":path", b""), headers.get(b"grpc-timeout", b"")
        seconds = min(int(timeout[:-1]) * _SECONDS[timeout[-1:]], 1e6) if _IS_TIMEOUT(timeout) else None
        return _Route(headers, self._method(path, headers), seconds, path in self._two_way, path in self._probes)

    def _method(self, path: bytes, headers: Headers) -> Method | _Refusal:
        content_type, encoding = headers.get(b"content-type", b""), headers.get(b"grpc-encoding", b"identity")
        if not _IS_GRPC(content_type):
            problem = f"expected the content type application/grpc, got {_show(content_type)}: REST needs HTTP/1.1"
            return _Refusal(Kind.INVALID.grpc_code, problem, 415)
        if headers[b":method"] != b"POST":
            return _Refusal(_INTERNAL, f"a gRPC call is a POST, not {_show(headers[b':method'])}", 405)
        if path not in self._methods:
            return _Refusal(UNIMPLEMENTED, f"no method {_show(path)}")
        if encoding not in (b"identity", b"gzip", b"deflate"):
            return _Refusal(UNIMPLEMENTED, f"expected gzip or deflate, got {_show(encoding)}")
        if b"grpc-timeout" in headers and not _IS_TIMEOUT(headers[b"grpc-timeout"]):
            return _Refusal(_INTERNAL, f"expected a grpc-timeout such as 500m, got {_show(headers[b'grpc-timeout'])}")
        return self._methods[path]


class _GrpcConnection(Http2Connection):
    port: GrpcPort

    def __init__(self, port: GrpcPort) -> None:
        super().__init__(port)
        self.keyless_calls: set[_KeylessCall] = set()
        self.keyless_call_bytes = 0
        self._route: _Route | None = None

    @property
    def keyless_bytes(self) -> int:
        return super().keyless_bytes + self.keyless_call_bytes

    def open_stream(self, stream_id: int, headers: Headers) -> Stream | None:
        if self.port.has_key is None or self.shows_key(headers):
            if self._route is None or self._route.headers is not headers:
                self._route = self.port.route(headers)
            return Call(self, stream_id, self._route)
        if self.port.connection_limits.keyless.is_half_full and len(self.keyless_calls) >= _KEYLESS_CALLS_WHEN_SHORT:
            return None
        return _KeylessCall(self, stream_id, self.port.route(headers))

    def evict_keyless(self) -> None:
        """The connection stays if its calls hold most of its bytes, and always once it has shown a key."""
        if super().keyless_bytes + self.keyless_overhead > self.keyless_call_bytes:
            super().evict_keyless()
            return
        for call in list(self.keyless_calls):
            call.evict()
        self.reset(call.id for call in self.keyless_calls)


class Call(Stream):
    check: Callable[[], None] = staticmethod(lambda: None)
    """Raises if the caller may no longer send requests."""
    caller_key = b""
    """The key with which the caller got in, if it needed one."""

    # These defaults spare each call the time to set them.
    _trailers = _SUCCESS
    _has_sent_headers = False
    _held_bytes = 0
    _arrival: asyncio.Future[None] | None = None
    # A message that comes in several pieces has these: its prefix so far, its body, and the bytes that the body lacks.
    _prefix = b""
    _body: Body | None = None
    _missing = 0

    def __init__(self, connection: _GrpcConnection, stream_id: int, route: _Route) -> None:
        self.connection = connection
        self.id = stream_id
        self.headers = route.headers
        """Other calls may share this dict: replace it, and do not change it."""
        self.timeout = route.timeout
        """The caller's deadline, in seconds from the call's arrival."""
        self.arrived_at = self.last_read = connection.last_read
        self.request_id = RequestId(route.headers.get(b"x-request-id"))
        self._route = route
        self._port = port = connection.port
        self._is_draining = port.closing
        self.limits = port.limits()
        self._max_bytes = self.limits.request_bytes
        if route.is_probe:
            self._max_bytes = min(self._max_bytes, _MAX_PROBE_BYTES)
        self._messages: deque[_Message] = deque()
        self._task: asyncio.Task[None] | None = port.create_task(self._run())

    @property
    def metadata(self) -> dict[str, str]:
        decoded = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in self.headers.items())
        return {name: value for name, value in decoded if not name.startswith(":")}

    @property
    def unsent_bytes(self) -> int:
        return self.connection.session.unsent_bytes_of(self.id) + self.connection.transport.get_write_buffer_size()

    async def receive(self, limit: int | None = None) -> list[Buffer] | None:
        """Returns the next message, in pieces, or None after the last."""
        while not self._messages:
            if not self.receiving:
                if self._prefix:
                    raise InvalidRequest("the call ended in the middle of a message")
                return None
            if self._route.is_two_way and self._is_draining and not (self.owed or self._prefix):
                raise V2Error(Kind.UNAVAILABLE, "the server is stopping: open the stream again")
            await self._more()
        message = self._messages.popleft()
        if self._route.is_two_way:
            self._release(_BYTES_FOR_EACH_MESSAGE)
            if not self.takes_more and len(self._messages) < 2:
                self.takes_more, self.last_read = True, time.monotonic()
                self.connection.session.refill(self.id)
                self.connection.flush()
        if limit and message.size > limit:
            raise too_large(limit)
        if message.compression:
            message.pieces = await self._inflate(message, min(limit or self._max_bytes, self._max_bytes))
        self._release(_PREFIX_BYTES + message.size)
        return message.pieces

    async def receive_only(self, limit: int | None = None) -> list[Buffer]:
        """Returns the message of a call that must have exactly one."""
        while self.receiving and len(self._messages) < 2:  # until a message is taken, its bytes count against the port
            await self._more()
        if self._messages:
            if len(self._messages) > 1 or self._prefix:
                raise InvalidRequest("expected one message in the call, got more")
            if limit is None and not self._messages[0].compression:  # the usual case needs none of `receive`
                self._release(self._held_bytes)
                return self._messages.pop().pieces
        pieces = await self.receive(limit)
        if pieces is None:
            raise InvalidRequest("expected one message in the call, got none")
        return pieces

    def send(self, message: bytes | None, trailers: bytes | None = None) -> None:
        headers = data = b""
        if not self._has_sent_headers:
            self._has_sent_headers = True
            request_id = self.request_id.id.encode()
            headers = _RESPONSE_HEADERS % (len(request_id), request_id)
        if message is not None:
            self.has_answered = True
            data = _PREFIX.pack(0, len(message)) + message
        elif headers and trailers:  # gRPC's form for a status alone
            headers, trailers = b"", headers + trailers
        self.connection.session.send(self.id, headers, data, trailers)
        self.connection.flush()

    def add_trailer(self, name: str, text: str) -> None:
        """Adds metadata to the call's status, if it succeeds."""
        self._trailers += encode_headers([(name, quote(text.strip(), _UNQUOTED))])

    def settle(self) -> None:
        """One of the requests that are `owed` has been answered."""
        self.owed -= 1
        self._wake()

    def on_data(self, data: memoryview) -> None:
        if not self._admit(len(data)):
            return
        try:
            if not self._prefix and len(data) >= _PREFIX_BYTES:
                compression, size = _PREFIX.unpack_from(data)
                if size == len(data) - _PREFIX_BYTES and size <= self._max_bytes:  # the usual case: one whole message
                    self._add_message(_Message(compression, size, [bytes(data[_PREFIX_BYTES:])]))
                    return
            while data:
                data = data[self._add_piece(data) :]
        except V2Error as error:
            self._fail(error)

    def on_run(self, pieces: Run) -> None:
        """Most of a large message goes from the read buffer to shared memory in one copy."""
        if self._body is None:  # the first piece tells how large the message is
            self.on_data(pieces[0].data)
            pieces = pieces[1:]
        body = self._body
        room = body.room() if body else None
        if body is None or room is None or pieces.size >= len(room):
            self.on_data(memoryview(pieces.tobytes()))
        elif self._admit(pieces.size):
            np.ndarray(pieces.shape, np.uint8, room)[:] = pieces
            body.size += pieces.size
            self._missing -= pieces.size

    def on_end(self) -> None:
        if self._arrival:
            self._wake()

    def on_drain(self) -> None:
        self._is_draining = True
        self._wake()

    def on_stall(self) -> None:
        is_between_requests = self._route.is_two_way and not self._prefix
        if self._arrival and not self._arrival.done() and not is_between_requests:
            self._fail(V2Error(Kind.DEADLINE, f"the request stopped arriving for {STALL_SECONDS} s"))

    def on_close(self) -> None:
        if self._held_bytes:
            self._release(self._held_bytes)
        self._body = None
        self._messages.clear()
        if self._task:
            self._task.cancel()
            self._task = None

    def _admit(self, size: int) -> bool:
        """Counts bytes against the port's limit. Returns whether the call goes on."""
        if self._task is None:
            return False
        port = self._port
        self._held_bytes += size
        port.held_bytes += size
        if port.held_bytes > self.limits.queue_bytes and ALWAYS_ADMITTED < self._held_bytes < port.held_bytes:
            self._fail(too_much_arriving())
            return False
        return True

    def _release(self, size: int) -> None:
        self._held_bytes -= size
        self._port.held_bytes -= size

    def _add_piece(self, data: memoryview) -> int:
        """Takes bytes up to the end of the current message, and returns how many."""
        start = 0
        if self._body is None:
            start = _PREFIX_BYTES - len(self._prefix)
            self._prefix += data[:start]
            if len(self._prefix) < _PREFIX_BYTES:
                return len(data)
            _, self._missing = _PREFIX.unpack(self._prefix)
            if self._missing > self._max_bytes:
                raise too_large(self._max_bytes)
            self._body = Body(0 if self._route.is_probe else self._missing)  # shared memory is for inference
        piece = data[start : start + self._missing]
        self._body.add(piece)
        self._missing -= len(piece)
        if not self._missing:
            self._add_message(_Message(self._prefix[0], self._body.size, self._body.pieces))
            self._prefix, self._body = b"", None
        return start + len(piece)

    def _add_message(self, message: _Message) -> None:
        if self._route.is_two_way:
            self.takes_more = not self._messages
            self._held_bytes += _BYTES_FOR_EACH_MESSAGE
            self._port.held_bytes += _BYTES_FOR_EACH_MESSAGE
        elif len(self._messages) == _MAX_UNREAD_MESSAGES:
            raise V2Error(Kind.TOO_LARGE, f"the call is over {_MAX_UNREAD_MESSAGES} messages ahead of their answers")
        self._messages.append(message)
        if self._arrival:
            self._wake()

    async def _inflate(self, message: _Message, limit: int) -> list[Buffer]:
        if message.compression != 1:
            raise GrpcError(_INTERNAL, f"expected 0 or 1 as a message's compressed flag, got {message.compression}")
        if self.headers.get(b"grpc-encoding", b"identity") == b"identity":
            raise GrpcError(_INTERNAL, "the message is marked as compressed: name gzip or deflate in grpc-encoding")
        body = await joined(message.pieces)
        size = await inflated_size(body, limit)
        if not self._admit(size):  # the call has been ended
            raise asyncio.CancelledError
        whole = await inflated(body, limit)
        self._release(size)
        return [whole]

    def _more(self) -> asyncio.Future[None]:
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def _run(self) -> None:
        method = self._route.method
        if isinstance(method, _Refusal):
            self._end_with(method)
            return
        try:
            last = await method(self)
        except V2Error as error:
            self._fail(error)
        except Exception:
            path = self.headers[b":path"].decode()
            logger.exception(
                "request %r to %s failed in the front", self.request_id.id, path, extra=self.request_id.in_log
            )
            self._fail(V2Error(Kind.INTERNAL, "the server failed; its log has the traceback"))
        else:
            self._task = None
            self.send(last, self._trailers)

    def _fail(self, error: V2Error) -> None:
        self._end_with(_Refusal(grpc_code(error), error.message))

    def _end_with(self, refusal: _Refusal) -> None:
        self.on_close()
        fields = []
        if refusal.http_status != 200:
            self._has_sent_headers = True
            fields += [(":status", str(refusal.http_status)), ("allow", "POST"), ("x-request-id", self.request_id.id)]
            fields.append(("date", http_date(int(time.time())).decode()))
        fields += [("grpc-status", str(refusal.code)), ("grpc-message", quote(refusal.problem.strip(), _UNQUOTED))]
        self.send(None, encode_headers(fields))


class _KeylessCall(Call):
    """A call with no key, where inference needs one. It is charged to the keyless allowance, and not to its port."""

    def __init__(self, connection: _GrpcConnection, stream_id: int, route: _Route) -> None:
        super().__init__(connection, stream_id, route)
        self._charged = _BYTES_FOR_EACH_CALL + header_bytes(route.headers.items())
        connection.keyless_calls.add(self)
        connection.keyless_call_bytes += self._charged
        self._port.connection_limits.keyless.count(connection)

    def evict(self) -> None:
        if self._task:
            self._fail(V2Error(Kind.UNAVAILABLE, "callers with no key hold too much: try again later, or send a key"))

    def on_close(self) -> None:
        super().on_close()
        asyncio.get_running_loop().call_soon(self._discharge)  # the cancelled task lives until then

    def _discharge(self) -> None:
        self.connection.keyless_calls.discard(self)
        self.connection.keyless_call_bytes -= self._charged
        self._charged = 0
        self._port.connection_limits.keyless.count(self.connection)

    def _admit(self, size: int) -> bool:
        """A method that is no probe is about to refuse the call, so its bytes are dropped."""
        if self._task is None or not self._route.is_probe:
            return False
        self._charged += size
        self.connection.keyless_call_bytes += size
        self._port.connection_limits.keyless.charge(self.connection)
        return self._task is not None

    def _add_message(self, message: _Message) -> None:
        if self._messages:
            raise InvalidRequest("expected one message in the call, got more")
        super()._add_message(message)

    def _release(self, size: int) -> None:
        """The charge stays until the call ends, as a Watch keeps what it was sent."""


def _show(value: bytes) -> str:
    return show(value.decode("latin-1"))
