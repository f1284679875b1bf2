"""The server's side of HTTP/2 (RFC 9113) as a state machine: bytes in, events and bytes out. It does no I/O.

Its caller gives `Session.receive` the bytes that have arrived, and answers with `send` and `reset`. After each call,
`events` says what happened and `output` holds what must be written. No input makes it raise.

A connection goes through these states, and from any of them to CLOSED:

    AWAITING_PREFACE -> AWAITING_SETTINGS -> READY <-> IN_HEADER_BLOCK

A stream is idle until the client's HEADERS open it, or a higher stream's do, which closes it unused. Then:

    OPEN -- the request ends --> HALF_CLOSED -- the response ends --> closed

A response that ends first resets the stream, which tells the client to stop sending. Either side may reset it at any
time. A closed stream has no record, but the latest that we reset are remembered, as frames may be on their way to them.

A fault that concerns one stream, such as a malformed request, resets that stream. Any other sends GOAWAY and closes.

Each side may send only as much DATA as the other's windows allow. What they have no room for waits here, and blocked
streams take turns. Our window for the connection holds nothing back. A stream's opens again when `refill` is called.
"""

from collections import deque
from enum import Enum, auto

from msgspec import Struct, field

from . import http2_frames as frames
from .http2_frames import FRAME_HEAD, HEAD_BYTES, MAX_FRAME_BYTES, MAX_WINDOW, ErrorCode, Run, Violation, frame
from .http2_headers import MAX_HEADER_BYTES, HeaderDecoder, Headers

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_STREAMS = 4096
# A client may send this much on a stream that is not refilled.
STREAM_WINDOW = 16 << 20
_REFILL_CONNECTION_AT = MAX_WINDOW // 2
_REMEMBERED_STREAMS = 64
_BYTES_FOR_EACH_REMEMBERED = 128
_FIXED_SIZES = {frames.RST_STREAM: 4, frames.PING: 8, frames.WINDOW_UPDATE: 4}
_PRIORITY_BYTES = 5
_END_BOTH = frames.END_HEADERS | frames.END_STREAM
_EMPTY_TABLE = b"\x20"  # HPACK for "my table's size is 0"


class State(Enum):
    AWAITING_PREFACE = auto()
    AWAITING_SETTINGS = auto()
    READY = auto()
    IN_HEADER_BLOCK = auto()
    CLOSED = auto()


class StreamState(Enum):
    OPEN = auto()
    HALF_CLOSED = auto()


# Every frame is compared with these, and an Enum is slow to give its members.
_READY, _OPEN, _HALF_CLOSED = State.READY, StreamState.OPEN, StreamState.HALF_CLOSED


class RequestReceived(Struct):
    stream_id: int
    headers: Headers
    """Requests with equal headers may share one dict, so nobody may change it."""
    ends: bool
    data: memoryview | None = None
    """A small request may come with its whole body."""


class DataReceived(Struct):
    stream_id: int
    data: memoryview | Run
    """A view of the bytes that `receive` was given. Trailers arrive as empty data that ends the request."""
    ends: bool


class SendProgress(Struct):
    """A response has begun to wait for a window, or some of one that waited has left."""

    stream_id: int
    is_blocked: bool


class StreamClosed(Struct):
    """The response is all in `output`, or never will be."""

    stream_id: int


class ConnectionFailed(Struct):
    """The client broke the protocol. Write `output`, and close."""


Event = RequestReceived | DataReceived | SendProgress | StreamClosed | ConnectionFailed


class _Stream(Struct):
    id: int
    send_window: int
    declared_bytes: int | None
    """The part of the request's content-length that has yet to arrive."""
    state: StreamState = _OPEN
    received: int = 0
    """The bytes since the last refill."""
    unsent: deque[bytes] = field(default_factory=deque)
    unsent_bytes: int = 0
    """A piece counts whole until its last byte has left, as it stays in memory."""
    sent_of_first: int = 0
    trailers: bytes | None = None


class _PartialBlock(Struct):
    stream_id: int
    flags: int
    depends_on_itself: bool
    encoded: bytearray


class Session:
    def __init__(self) -> None:
        self.state = State.AWAITING_PREFACE
        self.events: deque[Event] = deque()
        self.output: list[bytes | memoryview] = []
        self.unsent_bytes = 0
        """The size of the responses that wait for a window."""
        self.decoder = HeaderDecoder()
        self._streams: dict[int, _Stream] = {}
        self._blocked: dict[int, _Stream] = {}
        self._send_window = self._initial_window = frames.DEFAULT_WINDOW
        self._received = self._last_id = 0
        self._partial: _PartialBlock | None = None
        self._table_update = b""
        self._is_ending = False
        self._skipped: deque[range] = deque(maxlen=_REMEMBERED_STREAMS)
        self._reset_ids: deque[int] = deque()
        self._highest_forgotten = 0

    @property
    def buffered_bytes(self) -> int:
        """The memory that an unfinished header block and the record of closed streams take."""
        remembered = _BYTES_FOR_EACH_REMEMBERED * (len(self._skipped) + len(self._reset_ids))
        return remembered + (len(self._partial.encoded) if self._partial else 0)

    def receive(self, data: memoryview) -> int:
        """Reads the frame that begins `data`, and returns how many bytes it used: 0 if the frame is not whole yet."""
        try:
            if self.state is not _READY:
                if self.state is State.CLOSED:
                    return len(data)
                if self.state is State.AWAITING_PREFACE:
                    return self._on_preface(data)
            if len(data) < HEAD_BYTES:
                return 0
            word, flags, stream_id = FRAME_HEAD.unpack_from(data)
            kind, size = word & 255, word >> 8
            stream_id &= frames.MAX_STREAM_ID
            if self.state is not _READY:
                self._check_order(kind, flags, stream_id)
            if size > MAX_FRAME_BYTES:
                raise Violation(f"a frame is over {MAX_FRAME_BYTES} bytes", ErrorCode.FRAME_SIZE_ERROR)
            end: int = HEAD_BYTES + size
            if end > len(data):
                return 0
            if kind == frames.HEADERS:
                if flags == frames.END_HEADERS and bytes(data[HEAD_BYTES:end]) == self.decoder.cached_bytes:
                    used = self._on_whole_request(stream_id, data, end)
                    if used:
                        return used
                self._on_headers(flags, stream_id, data[HEAD_BYTES:end])
            elif kind != frames.DATA:
                self._on_control_frame(kind, flags, stream_id, data[HEAD_BYTES:end])
            elif flags or 2 * end > len(data) or data[:HEAD_BYTES] != data[end : end + HEAD_BYTES]:
                payload = data[HEAD_BYTES:end]
                if flags & frames.PADDED:
                    payload = frames.unpadded(flags, payload)
                self._on_data(stream_id, payload, size, flags & frames.END_STREAM != 0)
            else:
                run = frames.read_run(data, end)
                self._on_data(stream_id, run, run.size, False)
                return len(run) * end
            return end
        except Violation as violation:
            if self.state is State.AWAITING_PREFACE:
                self._send_preface()
            self.close(violation.code, str(violation))
            self.events.append(ConnectionFailed())
            return len(data)

    def send(self, stream_id: int, headers: bytes | None, data: bytes, trailers: bytes | None) -> None:
        """Headers and trailers are from `encode_headers`. Trailers end the response. A closed stream takes nothing."""
        stream = self._streams.get(stream_id)
        if stream is None or stream.trailers is not None:
            return
        stream.trailers = trailers
        if headers and trailers and stream.state is _HALF_CLOSED and not self._table_update:
            size = len(data)  # a shortcut for the usual small response, whose three frames all leave at once
            if 0 < size <= min(self._send_window, stream.send_window, MAX_FRAME_BYTES - len(headers) - len(trailers)):
                pack = FRAME_HEAD.pack
                self.output += (
                    pack(len(headers) << 8 | frames.HEADERS, frames.END_HEADERS, stream_id),
                    headers,
                    pack(size << 8, 0, stream_id),
                    data,
                    pack(len(trailers) << 8 | frames.HEADERS, _END_BOTH, stream_id),
                    trailers,
                )
                self._send_window -= size
                self._close_stream(stream)
                return
        if headers:
            self._send_headers(stream_id, headers, 0)
        if data:
            size = len(data)
            if stream.unsent or size > min(MAX_FRAME_BYTES, self._send_window, stream.send_window):
                self._queue(stream, data)
                return
            self.output += (FRAME_HEAD.pack(size << 8, 0, stream_id), data)
            self._send_window -= size
            stream.send_window -= size
        if trailers is not None and not stream.unsent:
            self._finish(stream, trailers)

    def reset(self, stream_id: int, code: ErrorCode) -> None:
        if stream_id in self._streams:
            self._reset(stream_id, code)

    def refill(self, stream_id: int) -> None:
        """Lets the client send more on a stream. Nothing is written until a good part of its window is used."""
        stream = self._streams.get(stream_id)
        if stream and stream.received > STREAM_WINDOW // 4 and stream.state is _OPEN and stream.trailers is None:
            self.output.append(frame(frames.WINDOW_UPDATE, 0, stream_id, stream.received.to_bytes(4)))
            stream.received = 0

    def unsent_bytes_of(self, stream_id: int) -> int:
        stream = self._streams.get(stream_id)
        return stream.unsent_bytes if stream else 0

    def has_window(self, stream_id: int) -> bool:
        return self._streams[stream_id].send_window > 0

    def announce_end(self) -> None:
        """Tells the client to open no more streams. Requests that are already on their way are still served."""
        self._is_ending = True
        self._go_away(frames.MAX_STREAM_ID, ErrorCode.NO_ERROR)

    def close(self, code: ErrorCode = ErrorCode.NO_ERROR, reason: str = "") -> None:
        self._go_away(self._last_id, code, reason)
        self.state, self._partial, self.decoder = State.CLOSED, None, HeaderDecoder()
        for stream in list(self._streams.values()):
            self._close_stream(stream)

    # Receiving

    def _on_preface(self, data: memoryview) -> int:
        if not PREFACE.startswith(data[: len(PREFACE)]):
            raise Violation("expected the preface of HTTP/2")
        if len(data) < len(PREFACE):
            return 0
        self._send_preface()
        return len(PREFACE)

    def _check_order(self, kind: int, flags: int, stream_id: int) -> None:
        if self._partial is None:
            if kind != frames.SETTINGS or flags & frames.ACK:
                raise Violation("expected SETTINGS as the first frame")
        elif kind != frames.CONTINUATION or stream_id != self._partial.stream_id:
            raise Violation("expected the rest of the header block")

    def _on_whole_request(self, stream_id: int, data: memoryview, end: int) -> int:
        """A shortcut for the usual small request: the last one's headers, then one DATA frame. Returns 0 for others."""
        start, block = end + HEAD_BYTES, self.decoder.cached
        if stream_id != self._last_id + 2 or start > len(data) or not block.is_request:
            return 0
        word, flags, data_id = FRAME_HEAD.unpack_from(data, end)
        size: int = word >> 8
        body = data[start : start + size]
        if word & 255 != frames.DATA or flags != frames.END_STREAM or data_id != stream_id or len(body) != size:
            return 0
        if size > MAX_FRAME_BYTES or block.content_length not in (None, size):
            return 0
        if len(self._streams) >= MAX_STREAMS or self._received > _REFILL_CONNECTION_AT:
            return 0
        self._last_id = stream_id
        self._received += size
        self._streams[stream_id] = _Stream(stream_id, self._initial_window, None, _HALF_CLOSED)
        self.events.append(RequestReceived(stream_id, block.headers, True, body))
        return start + size

    def _on_headers(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if not stream_id & 1:
            raise Violation("a client's streams have odd ids")
        depends_on_itself = False
        if flags & frames.HAS_PRIORITY:
            payload = frames.unpadded(flags, payload, _PRIORITY_BYTES)
            depends_on_itself, payload = _read_31_bits(payload) == stream_id, payload[_PRIORITY_BYTES:]
        elif flags & frames.PADDED:
            payload = frames.unpadded(flags, payload)
        if flags & frames.END_HEADERS:
            self._on_header_block(stream_id, flags, depends_on_itself, bytes(payload))
        else:
            self._partial = _PartialBlock(stream_id, flags, depends_on_itself, bytearray(payload))
            self.state = State.IN_HEADER_BLOCK

    def _on_continuation(self, flags: int, payload: memoryview) -> None:
        partial = self._partial
        if partial is None:
            raise Violation("CONTINUATION follows no header block")
        partial.encoded += payload
        if len(partial.encoded) > MAX_HEADER_BYTES:
            raise Violation(f"a header block is over {MAX_HEADER_BYTES} bytes", ErrorCode.ENHANCE_YOUR_CALM)
        if flags & frames.END_HEADERS:
            self.state, self._partial = _READY, None
            self._on_header_block(partial.stream_id, partial.flags, partial.depends_on_itself, bytes(partial.encoded))

    def _on_header_block(self, stream_id: int, flags: int, depends_on_itself: bool, encoded: bytes) -> None:
        block = self.decoder.decode(encoded)  # a block that is dropped may still change the table
        ends = flags & frames.END_STREAM != 0
        if stream_id <= self._last_id:
            self._on_trailers(stream_id, block.is_trailers and ends and not depends_on_itself)
            return
        if stream_id > self._last_id + 2:
            self._skipped.append(range(self._last_id + 1, stream_id))
        self._last_id = stream_id
        if not block.is_request or depends_on_itself or (ends and block.content_length):
            self._reset(stream_id, ErrorCode.PROTOCOL_ERROR)
        elif len(self._streams) >= MAX_STREAMS:
            self._reset(stream_id, ErrorCode.REFUSED_STREAM)
        else:
            state = _HALF_CLOSED if ends else _OPEN
            self._streams[stream_id] = _Stream(stream_id, self._initial_window, block.content_length, state)
            self.events.append(RequestReceived(stream_id, block.headers, ends))

    def _on_trailers(self, stream_id: int, are_valid: bool) -> None:
        stream = self._streams.get(stream_id)
        if stream is None:
            if any(stream_id in skipped for skipped in self._skipped):
                raise Violation("a new stream's id must be higher than all before it")
            if not self._may_have_been_reset(stream_id):
                raise Violation("HEADERS on a closed stream", ErrorCode.STREAM_CLOSED)
        elif stream.state is _OPEN and not are_valid:
            self._reset(stream_id, ErrorCode.PROTOCOL_ERROR)
        else:
            self._on_data(stream_id, memoryview(b""), 0, True)

    def _on_data(self, stream_id: int, data: memoryview | Run, size: int, ends: bool) -> None:
        """`size` includes the padding, which counts against the windows."""
        self._received += size
        if self._received > _REFILL_CONNECTION_AT:
            self.output.append(frame(frames.WINDOW_UPDATE, 0, 0, self._received.to_bytes(4)))
            self._received = 0
        stream = self._streams.get(stream_id) or self._find(stream_id)
        if stream is None or stream.state is not _OPEN:
            if stream or not self._may_have_been_reset(stream_id):
                self._reset(stream_id, ErrorCode.STREAM_CLOSED)
            return
        stream.received += size
        if stream.received > STREAM_WINDOW:
            self._reset(stream_id, ErrorCode.FLOW_CONTROL_ERROR)
            return
        if stream.declared_bytes is not None:
            stream.declared_bytes -= data.nbytes
            if stream.declared_bytes and (ends or stream.declared_bytes < 0):
                self._reset(stream_id, ErrorCode.PROTOCOL_ERROR)
                return
        if ends:
            stream.state = _HALF_CLOSED
        self.events.append(DataReceived(stream_id, data, ends))

    def _on_control_frame(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        """A frame of an unknown type is ignored, as the protocol asks."""
        if stream_id and kind in (frames.SETTINGS, frames.PING, frames.GOAWAY):
            raise Violation("SETTINGS, PING and GOAWAY belong on stream 0")
        if len(payload) != _FIXED_SIZES.get(kind, len(payload)) or (kind == frames.GOAWAY and len(payload) < 8):
            raise Violation(f"a frame of type {kind} cannot have {len(payload)} bytes", ErrorCode.FRAME_SIZE_ERROR)
        match kind:
            case frames.WINDOW_UPDATE:
                self._on_window_update(stream_id, _read_31_bits(payload))
            case frames.PING if not flags & frames.ACK:
                self.output.append(frame(frames.PING, frames.ACK, 0, bytes(payload)))
            case frames.RST_STREAM:
                if stream := self._find(stream_id):
                    self._close_stream(stream)
            case frames.SETTINGS:
                self._on_settings(flags, payload)
            case frames.CONTINUATION:
                self._on_continuation(flags, payload)
            case frames.PRIORITY:
                self._on_priority(stream_id, payload)
            case frames.PUSH_PROMISE:
                raise Violation("a client cannot push")

    def _on_priority(self, stream_id: int, payload: memoryview) -> None:
        """Priorities are checked, and not followed."""
        if not stream_id:
            raise Violation("PRIORITY needs a stream")
        if len(payload) != _PRIORITY_BYTES:
            violation = Violation(f"PRIORITY has {_PRIORITY_BYTES} bytes", ErrorCode.FRAME_SIZE_ERROR)
        elif _read_31_bits(payload) == stream_id:
            violation = Violation("a stream cannot depend on itself")
        else:
            return
        if self._is_idle(stream_id):  # an idle stream must not be reset
            raise violation
        self.reset(stream_id, violation.code)

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if not stream_id:
            self._send_window += increment
            if not increment:
                raise Violation("a window cannot grow by 0")
            if self._send_window > MAX_WINDOW:
                raise Violation("the connection's window is too large", ErrorCode.FLOW_CONTROL_ERROR)
        elif stream := self._find(stream_id):
            stream.send_window += increment
            if not increment:
                self._reset(stream_id, ErrorCode.PROTOCOL_ERROR)
            elif stream.send_window > MAX_WINDOW:
                self._reset(stream_id, ErrorCode.FLOW_CONTROL_ERROR)
        self._send_blocked()

    def _on_settings(self, flags: int, payload: memoryview) -> None:
        if len(payload) % frames.SETTING.size or (payload and flags & frames.ACK):
            raise Violation(f"these SETTINGS cannot have {len(payload)} bytes", ErrorCode.FRAME_SIZE_ERROR)
        if flags & frames.ACK:
            return
        windows = [self._initial_window]
        for name, value in frames.SETTING.iter_unpack(payload):
            if name == frames.INITIAL_WINDOW_SIZE:
                windows.append(value)
            elif name == frames.TABLE_SIZE:  # a strict client waits to hear that we fit its limit
                self._table_update = _EMPTY_TABLE
            elif name == frames.ENABLE_PUSH and value > 1:
                raise Violation("ENABLE_PUSH must be 0 or 1")
            elif name == frames.MAX_FRAME_SIZE and not MAX_FRAME_BYTES <= value < 1 << 24:
                raise Violation("MAX_FRAME_SIZE is out of range")
        widest = max([self._initial_window, *(stream.send_window for stream in self._streams.values())])
        if widest + max(windows) - self._initial_window > MAX_WINDOW:
            raise Violation("INITIAL_WINDOW_SIZE makes a window too large", ErrorCode.FLOW_CONTROL_ERROR)
        for stream in self._streams.values():
            stream.send_window += windows[-1] - self._initial_window
        self.state, self._initial_window = _READY, windows[-1]
        self.output.append(frame(frames.SETTINGS, frames.ACK, 0))
        self._send_blocked()

    def _is_idle(self, stream_id: int) -> bool:
        return not stream_id & 1 or stream_id > self._last_id

    def _find(self, stream_id: int) -> _Stream | None:
        """Returns None if the stream has closed."""
        if self._is_idle(stream_id):
            raise Violation(f"stream {stream_id} has not been opened")
        return self._streams.get(stream_id)

    def _may_have_been_reset(self, stream_id: int) -> bool:
        return stream_id <= self._highest_forgotten or stream_id in self._reset_ids

    # Sending

    def _send_preface(self) -> None:
        settings = {
            frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            frames.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            frames.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
        }
        self.output += (
            frame(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*setting) for setting in settings.items())),
            frame(frames.WINDOW_UPDATE, 0, 0, (MAX_WINDOW - frames.DEFAULT_WINDOW).to_bytes(4)),
        )
        self.state = State.AWAITING_SETTINGS
        if self._is_ending:
            self.announce_end()

    def _send_headers(self, stream_id: int, block: bytes, flags: int) -> None:
        if self._table_update:
            block, self._table_update = self._table_update + block, b""
        kind = frames.HEADERS
        while len(block) > MAX_FRAME_BYTES:
            self.output.append(frame(kind, flags, stream_id, block[:MAX_FRAME_BYTES]))
            kind, flags, block = frames.CONTINUATION, 0, block[MAX_FRAME_BYTES:]
        self.output += (FRAME_HEAD.pack(len(block) << 8 | kind, flags | frames.END_HEADERS, stream_id), block)

    def _queue(self, stream: _Stream, data: bytes) -> None:
        stream.unsent.append(data)
        stream.unsent_bytes += len(data)
        self.unsent_bytes += len(data)
        if stream.id not in self._blocked:
            self._send_queued(stream)

    def _send_blocked(self) -> None:
        if self._send_window <= 0:
            return
        for stream in list(self._blocked.values()):
            if self._send_window > 0 and stream.send_window > 0:
                self._send_queued(stream)

    def _send_queued(self, stream: _Stream) -> None:
        while stream.unsent and self._send_window > 0 and stream.send_window > 0:
            data, start = stream.unsent[0], stream.sent_of_first
            size = min(len(data) - start, MAX_FRAME_BYTES, self._send_window, stream.send_window)
            self.output += (FRAME_HEAD.pack(size << 8, 0, stream.id), memoryview(data)[start : start + size])
            self._send_window -= size
            stream.send_window -= size
            stream.sent_of_first += size
            if stream.sent_of_first == len(data):
                stream.unsent.popleft()
                stream.sent_of_first = 0
                stream.unsent_bytes -= len(data)
                self.unsent_bytes -= len(data)
        self._blocked.pop(stream.id, None)  # it goes to the back of the line
        self.events.append(SendProgress(stream.id, bool(stream.unsent)))
        if stream.unsent:
            self._blocked[stream.id] = stream
        elif stream.trailers is not None:
            self._finish(stream, stream.trailers)

    def _finish(self, stream: _Stream, trailers: bytes) -> None:
        self._send_headers(stream.id, trailers, frames.END_STREAM)
        if stream.state is _OPEN:
            self._reset(stream.id, ErrorCode.NO_ERROR)
        else:
            self._close_stream(stream)

    def _reset(self, stream_id: int, code: ErrorCode) -> None:
        self.output.append(frame(frames.RST_STREAM, 0, stream_id, code.to_bytes(4)))
        self._reset_ids.append(stream_id)
        if len(self._reset_ids) > _REMEMBERED_STREAMS:
            self._highest_forgotten = max(self._highest_forgotten, self._reset_ids.popleft())
        if stream_id in self._streams:
            self._close_stream(self._streams[stream_id])

    def _close_stream(self, stream: _Stream) -> None:
        del self._streams[stream.id]
        if stream.unsent:
            del self._blocked[stream.id]
            self.unsent_bytes -= stream.unsent_bytes
        self.events.append(StreamClosed(stream.id))

    def _go_away(self, last_id: int, code: ErrorCode, reason: str = "") -> None:
        if self.state not in (State.AWAITING_PREFACE, State.CLOSED):
            self.output.append(frame(frames.GOAWAY, 0, 0, last_id.to_bytes(4) + code.to_bytes(4) + reason.encode()))


def _read_31_bits(payload: memoryview) -> int:
    return int.from_bytes(payload[:4]) & MAX_WINDOW
