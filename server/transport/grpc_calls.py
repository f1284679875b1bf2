"""gRPC over HTTP/2: messages, compression, deadlines and statuses."""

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

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.compression import too_large
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.envelopes.messages import Buffer

from .bodies import Body
from .connections import STALL_SECONDS, Connection, Port, header_bytes
from .http2 import STREAM_WINDOW, Headers, Http2Connection, Run, Stream, encode_headers
from .http_messages import http_date
from .inflating import inflated, inflated_size, joined
from .limits import ALWAYS_ADMITTED, SizeLimits, too_much_arriving

logger = logging.getLogger("v2serve")

_PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its size
UNIMPLEMENTED = 12
_IS_GRPC = re.compile(rb"application/grpc(\+proto)?\s*(;.*)?", re.IGNORECASE).fullmatch
_ENCODINGS = (b"identity", b"gzip", b"deflate")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_UNREAD_MESSAGES = 256
# What Python's objects for an unread message take.
_BYTES_FOR_EACH_MESSAGE = 256
# What a call and its task take.
_BYTES_FOR_EACH_CALL = 8 << 10
_MAX_PROBE_BYTES = 256 << 10
# Once the keyless allowance is half full, a connection may have this many keyless calls open.
_KEYLESS_CALLS_WHEN_SHORT = 8
_PLAIN_IN_MESSAGES = "".join(map(chr, range(32, 127))).replace("%", "")
_OPENING = (
    encode_headers(
        [(":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")]
    )
    + b"\x10\x0cx-request-id%c%s"
)  # a literal that is never indexed
_SUCCESS = encode_headers([("grpc-status", "0")])

Method = Callable[["Call"], Coroutine[Any, Any, bytes | None]]
"""Returns the last message, if there is one, or raises V2Error. It is cancelled if its caller leaves."""


class GrpcError(V2Error):
    """With one of gRPC's codes that V2 has no kind for."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(Kind.INTERNAL, message)
        self.code = code


def grpc_code(error: V2Error) -> int:
    return error.code if isinstance(error, GrpcError) else error.kind.grpc_code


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
        self.two_way = {path.encode() for path in two_way}
        self.probes = {path.encode() for path in probes}
        self.methods = {path.encode(): method for path, method in methods.items()}
        self.limits = limits
        self.held_bytes = 0
        """Of messages that no method has taken yet. Until one is whole, its model is not known."""

    def connect(self) -> Connection:
        return _GrpcConnection(self)


class _GrpcConnection(Http2Connection):
    port: GrpcPort

    def __init__(self, port: GrpcPort) -> None:
        super().__init__(port)
        self.keyless_calls: set[_KeylessCall] = set()
        self.keyless_call_bytes = 0

    @property
    def keyless_bytes(self) -> int:
        return super().keyless_bytes + self.keyless_call_bytes

    def open_stream(self, number: int, headers: Headers) -> Stream | None:
        if self.port.has_key is None or self.shows_key(headers):
            return (_Probe if headers.get(b":path") in self.port.probes else Call)(self, number, headers)
        if self.port.crowd.keyless.is_half_full and len(self.keyless_calls) >= _KEYLESS_CALLS_WHEN_SHORT:
            return None
        return _KeylessCall(self, number, headers)

    def evict_keyless(self) -> None:
        """The connection stays if its calls hold most of it, and always once it has shown a key."""
        if super().keyless_bytes + self.keyless_overhead > self.keyless_call_bytes:
            return super().evict_keyless()
        for call in list(self.keyless_calls):
            call.evict()
        return self._reset([call for call in self.keyless_calls if call.number in self._streams])


class Call(Stream):
    _trailers = _SUCCESS

    def __init__(self, connection: _GrpcConnection, number: int, headers: Headers) -> None:
        super().__init__(connection, number)
        self._port = connection.port
        self.headers = headers
        """Other calls may share it: replace it, and do not change it."""
        self.check: Callable[[], None] = lambda: None
        """Raises if its caller may no longer send requests."""
        self._is_two_way = headers.get(b":path") in self._port.two_way
        self._is_draining = self._is_two_way and self._port.closing
        self.arrived_at = connection.last_read
        self.tag = RequestId(headers.get(b"x-request-id"))
        self._part = Body()
        self.limits = connection.port.limits()
        self._held = 0
        self._missing = _PREFIX.size
        self._expected: tuple[int, int] | None = None
        self._messages: deque[tuple[int, int, list[Buffer]]] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._has_opened = False
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._run())

    @property
    def timeout(self) -> float | None:
        """In seconds from the call's arrival."""
        found = _TIMEOUT.fullmatch(self.headers[b"grpc-timeout"]) if b"grpc-timeout" in self.headers else None
        return min(int(found[1]) * _SECONDS[found[2]], 1e6) if found else None

    @property
    def metadata(self) -> dict[str, str]:
        decoded = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in self.headers.items())
        return {name: value for name, value in decoded if not name.startswith(":")}

    @property
    def unsent_bytes(self) -> int:
        return self.held + self.connection.transport.get_write_buffer_size()

    async def receive(self, limit: int | None = None) -> list[Buffer] | None:
        """The next message, in pieces, or None after the last."""
        while not self._messages:
            if not self.receiving:
                if self._part.size or self._expected:
                    raise InvalidRequest("the call ended in the middle of a message")
                return None
            if self._is_draining and not (self.owed or self._part.size or self._expected):
                raise V2Error(Kind.UNAVAILABLE, "the server is stopping: open the stream again")
            await self._more()
        compressed, size, pieces = self._messages.popleft()
        if self._is_two_way:
            self._release(_BYTES_FOR_EACH_MESSAGE)
            if not self.takes_more and len(self._messages) < 2:
                self.takes_more, self.last_read = True, time.monotonic()
                self.refill()
        if size > (limit := limit or self.limits.request_bytes):
            raise too_large(limit)
        if compressed:
            pieces = await self._inflate(pieces, limit)
        self._release(_PREFIX.size + size)
        return pieces

    async def receive_only(self, limit: int | None = None) -> list[Buffer]:
        while self.receiving and len(self._messages) < 2:  # until it is taken, its bytes count against the port
            await self._more()
        if len(self._messages) > 1 or (self._messages and (self._part.size or self._expected)):
            raise InvalidRequest("expected one message in the call, got more")
        if (message := await self.receive(limit)) is None:
            raise InvalidRequest("expected one message in the call, got none")
        return message

    def send(self, message: bytes | None, trailers: bytes | None = None) -> None:
        opening = None if self._has_opened else _OPENING % (len(self.tag.id), self.tag.id.encode())
        self._has_opened = True
        if message is None and opening and trailers:  # gRPC's form for a status alone
            trailers, opening = opening + trailers, None
        data = b"" if message is None else _PREFIX.pack(0, len(message)) + message
        self.connection.send(self, opening, data, trailers)

    def add_trailer(self, name: str, text: str) -> None:
        """Adds metadata to the call's status, if it succeeds."""
        self._trailers += encode_headers([(name, quote(text, _PLAIN_IN_MESSAGES))])

    def on_data(self, data: memoryview) -> None:
        if not self._admit(len(data)):
            return
        left = data
        try:
            while len(left) >= self._missing:
                self._part.add(left[: self._missing])
                left = left[self._missing :]
                self._complete_part()
            if left:
                self._part.add(left)
                self._missing -= len(left)
        except V2Error as error:
            self._fail(error)

    def on_run(self, pieces: Run) -> None:
        """Most of a large message goes from the read buffer to shared memory in one copy."""
        if self._expected is None:  # the first piece tells how large it is
            self.on_data(pieces[0].data)
            pieces = pieces[1:]
        room = self._part.room()
        if room is None or pieces.size >= len(room):
            super().on_run(pieces)
        elif self._admit(pieces.size):
            np.ndarray(pieces.shape, np.uint8, room)[:] = pieces
            self._part.size += pieces.size
            self._missing -= pieces.size

    def on_end(self) -> None:
        self._wake()

    def on_drain(self) -> None:
        self._is_draining = self._is_two_way
        self._wake()

    def settle(self) -> None:
        """One of the requests that it is `owed` for has been answered."""
        self.owed -= 1
        self._wake()

    def on_stall(self) -> None:
        is_between_requests = self._is_two_way and not (self._part.size or self._expected)
        if self._arrival and not self._arrival.done() and not is_between_requests:
            self._fail(V2Error(Kind.DEADLINE, f"the request stopped arriving for {STALL_SECONDS} s"))

    def on_close(self) -> None:
        self._release(self._held)
        self._part = Body()
        self._messages.clear()
        if self._task:
            self._task.cancel()
            self._task = None

    def _admit(self, size: int) -> bool:
        if self._task is None:
            return False
        if self.received > STREAM_WINDOW:
            self._fail(V2Error(Kind.TOO_LARGE, "the client sends more than the stream's window allows"))
            return False
        port = self._port
        self._held += size
        port.held_bytes += size
        if port.held_bytes > self.limits.queue_bytes and ALWAYS_ADMITTED < self._held < port.held_bytes:
            self._fail(too_much_arriving())
            return False
        return True

    def _complete_part(self) -> None:
        """A prefix, or the message that it announced."""
        pieces = self._part.pieces
        if self._expected is None:
            self._expected = _, self._missing = _PREFIX.unpack(b"".join(pieces))
            self._part = self._body_for(self._missing)
        elif len(self._messages) == _MAX_UNREAD_MESSAGES and not self._is_two_way:
            raise V2Error(Kind.TOO_LARGE, f"the call is over {_MAX_UNREAD_MESSAGES} messages ahead of their answers")
        else:
            self._messages.append((*self._expected, pieces))
            self._expected, self._missing, self._part = None, _PREFIX.size, Body()
            if self._is_two_way:
                self.takes_more = len(self._messages) < 2
                self._held += _BYTES_FOR_EACH_MESSAGE
                self._port.held_bytes += _BYTES_FOR_EACH_MESSAGE
            self._wake()

    def _body_for(self, size: int) -> Body:
        if size > self.limits.request_bytes:
            raise too_large(self.limits.request_bytes)
        return Body(size)

    def _release(self, size: int) -> None:
        self._held -= size
        self._port.held_bytes -= size

    async def _inflate(self, pieces: list[Buffer], limit: int) -> list[Buffer]:
        body = await joined(pieces)
        size = await inflated_size(body, limit)
        if not self._admit(size):  # that has ended the call
            raise asyncio.CancelledError
        message = await inflated(body, limit)
        self._release(size)
        return [message]

    def _more(self) -> asyncio.Future[None]:
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def _run(self) -> None:
        path, encoding = self.headers.get(b":path", b""), self.headers.get(b"grpc-encoding", b"identity")
        content_type = self.headers.get(b"content-type", b"application/grpc" * (path in self._port.methods))
        if content_type != b"application/grpc" and not _IS_GRPC(content_type):
            return self._refuse_content(content_type)
        if path not in self._port.methods:
            return self._end_with(UNIMPLEMENTED, f"no method {show(path.decode('latin-1'))}")
        if encoding not in _ENCODINGS:
            return self._end_with(UNIMPLEMENTED, f"expected gzip or deflate, got {show(encoding.decode('latin-1'))}")
        try:
            last = await self._port.methods[path](self)
        except V2Error as error:
            return self._fail(error)
        except Exception:
            logger.exception("request %r to %s failed in the front", self.tag.id, path.decode(), extra=self.tag.in_log)
            return self._fail(V2Error(Kind.INTERNAL, "the server failed; its log has the traceback"))
        self._task = None
        return self.send(last, self._trailers)

    def _refuse_content(self, content_type: bytes) -> None:
        """With an HTTP status, or a client that knows no gRPC would take the error for a success."""
        problem = f"expected application/grpc, got {show(content_type.decode('latin-1'))}: REST needs HTTP/1.1"
        fields = [(":status", "415"), ("date", http_date(int(time.time())).decode()), ("x-request-id", self.tag.id)]
        self._has_opened = True
        self._end_with(Kind.INVALID.grpc_code, problem, fields)

    def _fail(self, error: V2Error) -> None:
        self._end_with(grpc_code(error), error.message)

    def _end_with(self, code: int, message: str, opening: Iterable[tuple[str, str]] = ()) -> None:
        self.on_close()
        fields = [("grpc-status", str(code)), ("grpc-message", quote(message.strip(), _PLAIN_IN_MESSAGES))]
        self.send(None, encode_headers([*opening, *fields]))


class _Probe(Call):
    async def receive(self, limit: int | None = None) -> list[Buffer] | None:
        return await super().receive(self._limit)

    @property
    def _limit(self) -> int:
        return min(_MAX_PROBE_BYTES, self.limits.request_bytes)

    def _body_for(self, size: int) -> Body:
        """Never in shared memory, whose slots are for inference."""
        if size > self._limit:
            raise too_large(self._limit)
        return Body()


class _KeylessCall(_Probe):
    """A call with no key, where inference needs one. It is charged to the keyless allowance, and not to its port."""

    connection: _GrpcConnection

    def __init__(self, connection: _GrpcConnection, number: int, headers: Headers) -> None:
        super().__init__(connection, number, headers)
        self._is_probe = headers.get(b":path") in self._port.probes
        self._charged = _BYTES_FOR_EACH_CALL + header_bytes(headers.items())
        connection.keyless_calls.add(self)
        connection.keyless_call_bytes += self._charged
        self._port.crowd.keyless.count(connection)

    def evict(self) -> None:
        if self._task:
            self._fail(V2Error(Kind.UNAVAILABLE, "callers with no key hold too much: try again later, or send a key"))

    def on_close(self) -> None:
        super().on_close()
        asyncio.get_running_loop().call_soon(self._discharge)  # its cancelled task lives until then

    def _discharge(self) -> None:
        self.connection.keyless_calls.discard(self)
        self.connection.keyless_call_bytes -= self._charged
        self._charged = 0
        self._port.crowd.keyless.count(self.connection)

    def _admit(self, size: int) -> bool:
        """Any other method is about to refuse the call, so its bytes are dropped."""
        if self._task is None or not self._is_probe:
            return False
        self._charged += size
        self.connection.keyless_call_bytes += size
        self._port.crowd.keyless.charge(self.connection)
        return self._task is not None

    def _complete_part(self) -> None:
        if self._messages:
            raise InvalidRequest("expected one message in the call, got more")
        super()._complete_part()

    def _release(self, size: int) -> None:
        """The charge stays until the call ends, as a Watch keeps what it was sent."""
