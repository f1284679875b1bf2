"""The server's side of HTTP/2 (RFC 9113), as much as gRPC needs: streams, flow control and settings.

grpcio's server spends several times a small model's cost on each call, handing it between its threads and the event
loop. This runs in the loop alone. Header compression is the hpack package's.
"""

import struct
import time
from collections import deque
from collections.abc import Sequence
from typing import cast

import hpack
import numpy as np
from numpy.typing import NDArray

from .connections import READ_BUFFER, READ_BYTES, SLICE_SECONDS, Connection, Port, header_bytes

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_STREAMS = 4096
MAX_HEADER_BYTES = 64 << 10
_MAX_FRAME_BYTES = 16384  # the protocol's default, which every peer takes
_MAX_WINDOW = _MAX_ID = (1 << 31) - 1
_DEFAULT_WINDOW = 65535
# What a client may send on a stream whose owner has stopped taking it.
STREAM_WINDOW = 16 << 20
# Until a connection has shown a key, it is read in short pieces, as it is charged only after each.
_KEYLESS_READ_BYTES = 32 << 10
# Its replies are tiny frames, which take this many times their size while they wait.
_SMALL_FRAME_FACTOR = 16

_DATA, _HEADERS, _PRIORITY, _RESET, _SETTINGS, _PUSH, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = range(10)
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _HAS_PRIORITY = 4, 8, 32
_NO_ERROR, _PROTOCOL_ERROR, _FLOW_ERROR, _SIZE_ERROR = 0, 1, 3, 6
_REFUSED, _CANCEL, _COMPRESSION_ERROR, _TOO_MUCH = 7, 8, 9, 11
_TABLE_SIZE, _CONCURRENT_STREAMS, _INITIAL_WINDOW, _HEADER_LIST_SIZE = 1, 3, 4, 6
_FIXED_SIZES = {_PRIORITY: 5, _RESET: 4, _PING: 8, _WINDOW_UPDATE: 4}

_HEAD = struct.Struct(">IBI")  # length and type, flags, stream
_SETTING = struct.Struct(">HI")

Headers = dict[bytes, bytes]
Run = NDArray[np.uint8]
"""The payloads of frames that follow one another, a row for each."""


class _Violation(Exception):
    """The peer broke the protocol, which ends its connection. The argument is HTTP/2's error code."""


def encode_headers(fields: Sequence[tuple[str, str]]) -> bytes:
    """A block that adds nothing to the peer's table, so it means the same on any connection at any time."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


class Stream:
    """One request and its response. A subclass gives the `on_` methods their meaning."""

    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.connection = connection
        self.number = number
        self.window = connection.initial_window
        self.receiving = True
        self.last_read = connection.last_read
        self.unsent: deque[memoryview] = deque()
        self.has_answered = False
        """A stream that only watches for changes is then as good as idle."""
        self.held = 0
        """The whole size of the messages in `unsent`."""
        self.trailers: bytes | None = None
        self.received = 0
        """Since its window was last refilled."""
        self.takes_more = True
        """While false, the window is not refilled. Call `refill` after setting it again."""
        self.owed = 0
        """Of a stream that carries many requests, how many wait for their answers."""

    def refill(self) -> None:
        if self.received > STREAM_WINDOW // 4 and self.takes_more and self.receiving and self.trailers is None:
            self.connection.write([_frame(_WINDOW_UPDATE, 0, self.number, self.received.to_bytes(4))])
            self.received = 0

    def on_drain(self) -> None:
        """The port is closing."""

    def on_data(self, data: memoryview) -> None:
        """The next piece of the request's body. It is valid only during the call."""

    def on_run(self, pieces: Run) -> None:
        """Likewise, several pieces of one size."""
        self.on_data(memoryview(pieces.tobytes()))

    def on_end(self) -> None:
        """The client has sent all."""

    def on_stall(self) -> None:
        """The client has not sent all, and has long been silent."""

    def on_close(self) -> None:
        """The response has been sent, or never can be."""


class Http2Connection(Connection):
    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self.initial_window = _DEFAULT_WINDOW
        self._window = _DEFAULT_WINDOW
        self._received = self._unsent_bytes = 0
        self._streams: dict[int, Stream] = {}
        self._blocked: dict[Stream, float] = {}
        """Streams that wait for room in a window, and since when."""
        self._last_number = 0
        self._greeted = False
        self._hung_up = False
        self._leftover = b""
        self._continued: tuple[int, int, bytearray] | None = None
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._remembered: tuple[bytes, Headers] | None = None
        self._remembered_bytes = 0
        self._table_update = b""

    def open_stream(self, number: int, headers: Headers) -> Stream | None:
        """Sends nothing yet, and does not change `headers`. None refuses the stream."""
        raise NotImplementedError

    @property
    def busy(self) -> bool:
        return bool(self._streams)

    @property
    def is_owed(self) -> bool:
        return any(stream.owed or not (stream.receiving or stream.has_answered) for stream in self._streams.values())

    @property
    def unsent(self) -> int:
        return super().unsent + self._unsent_bytes

    @property
    def keyless_bytes(self) -> int:
        if not self.is_keyless:
            return 0
        held = _SMALL_FRAME_FACTOR * self.unsent + len(self._leftover)
        if self._continued:
            held += len(self._continued[2])
        return held + self._remembered_bytes

    def send(self, stream: Stream, headers: bytes | None, data: bytes, trailers: bytes | None) -> None:
        """Trailers end the stream. What the peer's windows have no room for waits."""
        if stream.number in self._streams and stream.trailers is None:
            if data:
                stream.unsent.append(memoryview(data))
                stream.has_answered = True
                stream.held += len(data)
                self._unsent_bytes += len(data)
            stream.trailers = trailers
            if headers or stream not in self._blocked:  # else it would count as having moved
                self._flush(stream, [self._headers_frame(stream, headers, 0)] if headers else [])

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for stream in list(self._streams.values()):
            self._forget(stream)
        self._leftover, self._continued, self._remembered = b"", None, None

    def pause_writing(self) -> None:
        self.set_paused("writing", True)  # a peer that does not read must not make us write more

    def resume_writing(self) -> None:
        self.set_paused("writing", False)
        for stream in self._blocked:  # it has been reading, though it could not be heard to say so
            self._blocked[stream] = time.monotonic()
        for stream in self._streams.values():
            stream.last_read = time.monotonic()

    def end_stalled(self, before: float) -> None:
        if "writing" in self._pauses:  # nothing of its own is being read: the socket tells whether it has stopped
            return
        for stream in [own for own in self._streams.values() if own.receiving and own.last_read < before]:
            stream.on_stall()
        is_reading = max(self._blocked.values(), default=0) >= before  # then one with room only waits for its turn
        stuck = [own for own, since in self._blocked.items() if since < before and not (is_reading and own.window > 0)]
        self._reset(stuck)

    def drop_unread(self) -> None:
        """Its other calls go on, if they can."""
        super().drop_unread() if self.transport.get_write_buffer_size() else self._reset(list(self._blocked))

    def _reset(self, streams: list[Stream]) -> None:
        for stream in streams:
            self._write(_RESET, 0, stream.number, _CANCEL.to_bytes(4))
            self._forget(stream)

    def announce_end(self) -> None:
        """Calls that are already on their way are still served."""
        self._go_away(_MAX_ID, _NO_ERROR)
        for stream in list(self._streams.values()):
            stream.on_drain()

    def hang_up(self) -> None:
        """A client pings as it reads. A closed socket would reset it for that, and drop the rest of its answer."""
        if not self._greeted or self._streams or self.transport.is_closing():
            return self.close()
        self._go_away(self._last_number, _NO_ERROR)
        self._hung_up = True
        return self.transport.write_eof()

    def close(self, code: int = _NO_ERROR) -> None:
        self._go_away(self._last_number, code)
        self.transport.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        kept = len(self._leftover)
        READ_BUFFER[:kept] = self._leftover
        return READ_BUFFER[kept : kept + _KEYLESS_READ_BYTES] if self.is_keyless else READ_BUFFER[kept:]

    def buffer_updated(self, nbytes: int) -> None:
        if self._hung_up:
            return
        self.last_read = time.monotonic()
        end = len(self._leftover) + nbytes
        position = 0 if self._greeted else self._greet(end)
        try:
            while self._greeted and end - position >= _HEAD.size:
                if time.monotonic() - self.last_read > SLICE_SECONDS:  # one read may hold a hundred thousand frames
                    self.give_way(self._read_leftover)
                    break
                word, flags, number = _HEAD.unpack_from(READ_BUFFER, position)
                if word >> 8 > _MAX_FRAME_BYTES:
                    raise _Violation(_SIZE_ERROR)
                start = position + _HEAD.size
                if (stop := start + (word >> 8)) > end:
                    break
                if word & 255 == _DATA and not self._continued:
                    payload, position = _read_run(position, stop, end if not flags else stop)
                    self._on_data(flags, number & _MAX_ID, payload)
                else:
                    position = stop
                    self._on_frame(word & 255, flags, number & _MAX_ID, READ_BUFFER[start:stop])
        except _Violation as violation:
            self.close(violation.args[0])
            position = end
        self._leftover = bytes(READ_BUFFER[position:end])
        if self.is_keyless:
            self.port.crowd.keyless.charge(self)

    def _read_leftover(self) -> None:
        if not self.transport.is_closing():
            self.get_buffer(0)
            self.buffer_updated(0)

    def _greet(self, end: int) -> int:
        """Returns how many bytes it used."""
        if not PREFACE.startswith(READ_BUFFER[: min(end, len(PREFACE))]):
            self.transport.close()
            return end
        if end < len(PREFACE):
            return 0
        self._greeted = True
        # The connection's window holds nothing back: a stream's owner counts its bytes, and refuses what is too much.
        settings = {
            _CONCURRENT_STREAMS: MAX_STREAMS,
            _INITIAL_WINDOW: STREAM_WINDOW,
            _HEADER_LIST_SIZE: MAX_HEADER_BYTES,
        }
        self._write(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in settings.items()))
        self._write(_WINDOW_UPDATE, 0, 0, (_MAX_WINDOW - _DEFAULT_WINDOW).to_bytes(4))
        if self.port.closing:
            self.announce_end()
        return len(PREFACE)

    def _on_frame(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        if self._continued or kind == _CONTINUATION:
            self._on_continuation(kind, flags, number, payload)
        elif kind == _HEADERS:
            block = _unpadded(flags, payload, 5 if flags & _HAS_PRIORITY else 0)
            if flags & _END_HEADERS:
                self._on_headers(flags, number, bytes(block))
            else:
                self._continued = (flags, number, bytearray(block))
        elif len(payload) != _FIXED_SIZES.get(kind, len(payload)):
            raise _Violation(_SIZE_ERROR)
        elif kind == _PUSH or (number and kind in (_SETTINGS, _PING, _GOAWAY)):
            raise _Violation(_PROTOCOL_ERROR)
        elif kind == _WINDOW_UPDATE:
            self._on_window_update(number, int.from_bytes(payload) & _MAX_WINDOW)
        elif kind == _RESET and (stream := self._find(number)):
            self._forget(stream)
        elif kind == _PING and not flags & _ACK:
            self._write(_PING, _ACK, 0, bytes(payload))
        elif kind == _SETTINGS and not flags & _ACK:
            self._on_settings(payload)

    def _on_continuation(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        if kind != _CONTINUATION or self._continued is None or self._continued[1] != number:
            raise _Violation(_PROTOCOL_ERROR)
        first_flags, _, block = self._continued
        block += payload
        if len(block) > MAX_HEADER_BYTES:
            raise _Violation(_TOO_MUCH)
        if flags & _END_HEADERS:
            self._continued = None
            self._on_headers(first_flags, number, bytes(block))

    def _on_headers(self, flags: int, number: int, block: bytes) -> None:
        headers = self._decode(block)  # even those that are dropped, as they may change the table
        if not number & 1:
            raise _Violation(_PROTOCOL_ERROR)
        if number > self._last_number:
            self._last_number, self.expected_until = number, 0
            opened = self.open_stream(number, headers) if len(self._streams) < MAX_STREAMS else None
            if opened is None:
                return self._write(_RESET, 0, number, _REFUSED.to_bytes(4))
            self._streams[number] = opened
        if flags & _END_STREAM and (stream := self._streams.get(number)) and stream.receiving:
            stream.receiving = False
            stream.on_end()
        return None

    def _decode(self, block: bytes) -> Headers:
        """A client mostly repeats one block, which means the same for as long as the table does not change."""
        if self._remembered and self._remembered[0] == block:
            return self._remembered[1]
        table = self._decoder.header_table.dynamic_entries
        count, newest = len(table), table[0] if table else None
        try:
            headers: Headers = dict(self._decoder.decode(block, raw=True))
        except hpack.HPACKError:
            raise _Violation(_COMPRESSION_ERROR) from None
        unchanged = len(table) == count and (not table or table[0] is newest)
        self._remembered = (block, headers) if unchanged else None
        if self.is_keyless:
            self._remembered_bytes = len(block) + header_bytes(headers.items()) if unchanged else 0
        return headers

    def _on_data(self, flags: int, number: int, payload: memoryview | Run) -> None:
        self._received += payload.nbytes
        if self._received > _MAX_WINDOW // 2:
            self._write(_WINDOW_UPDATE, 0, 0, self._received.to_bytes(4))
            self._received = 0
        if (stream := self._streams.get(number) or self._find(number)) and stream.receiving:
            stream.last_read = self.last_read
            stream.receiving = not flags & _END_STREAM
            if isinstance(payload, memoryview):
                stream.on_data(_unpadded(flags, payload, 0) if flags & _PADDED else payload)
            else:
                stream.on_run(payload)
            if stream.receiving:
                stream.received += payload.nbytes
                stream.refill()
            elif number in self._streams:
                stream.on_end()

    def _on_window_update(self, number: int, increment: int) -> None:
        stream = self._find(number) if number else None
        if not increment:
            raise _Violation(_PROTOCOL_ERROR)
        if stream:
            stream.window += increment
        elif not number:
            self._window += increment
        if (stream.window if stream else self._window) > _MAX_WINDOW:
            raise _Violation(_FLOW_ERROR)
        self._flush_blocked()

    def _on_settings(self, payload: memoryview) -> None:
        if len(payload) % _SETTING.size:
            raise _Violation(_SIZE_ERROR)
        settings = dict(_SETTING.iter_unpack(payload))
        if _TABLE_SIZE in settings:
            self._table_update = b"\x20"  # "my table's size is 0": a strict peer waits to hear that we fit its limit
        window = settings.get(_INITIAL_WINDOW, self.initial_window)
        if window > _MAX_WINDOW:
            raise _Violation(_FLOW_ERROR)
        for stream in self._streams.values():
            stream.window += window - self.initial_window
        self.initial_window = window
        self._write(_SETTINGS, _ACK, 0, b"")
        self._flush_blocked()

    def _find(self, number: int) -> Stream | None:
        """None where it has closed: frames may cross our closing of it."""
        if not number & 1 or number > self._last_number:
            raise _Violation(_PROTOCOL_ERROR)
        return self._streams.get(number)

    def _flush_blocked(self) -> None:
        for stream in list(self._blocked) if self._window > 0 else ():
            if self._window > 0 and stream.window > 0:
                self._flush(stream, [])

    def _flush(self, stream: Stream, frames: list[bytes | memoryview]) -> None:
        unsent = stream.unsent
        while unsent and (size := min(len(unsent[0]), _MAX_FRAME_BYTES, self._window, stream.window)) > 0:
            data = unsent.popleft()
            if size < len(data):
                unsent.appendleft(data[size:])
            else:
                stream.held -= (whole := len(cast(bytes, data.obj)))
                self._unsent_bytes -= whole
            frames += (_HEAD.pack(size << 8 | _DATA, 0, stream.number), data[:size])
            self._window -= size
            stream.window -= size
        was_blocked = self._blocked.pop(stream, None)  # to the back of the line, so that streams take turns
        if unsent:
            if not (was_blocked or self._blocked or self.transport.get_write_buffer_size()):
                self.outflow.begin_backlog(self.transport)
            self._blocked[stream] = time.monotonic()
            self.port.crowd.backlogged.add(self)
        if not unsent and stream.trailers is not None:
            frames.append(self._headers_frame(stream, stream.trailers, _END_STREAM))
            if stream.receiving:  # tells the client to stop sending
                frames.append(_frame(_RESET, 0, stream.number, _NO_ERROR.to_bytes(4)))
            self._forget(stream)
        if frames:
            self.write([b"".join(frames)])

    def _headers_frame(self, stream: Stream, block: bytes, flags: int) -> bytes:
        block, self._table_update = self._table_update + block, b""
        return _frame(_HEADERS, flags | _END_HEADERS, stream.number, block)

    def _forget(self, stream: Stream) -> None:
        del self._streams[stream.number]
        self._blocked.pop(stream, None)
        self._unsent_bytes, stream.held = self._unsent_bytes - stream.held, 0
        stream.unsent.clear()
        stream.on_close()

    def _go_away(self, last_number: int, code: int) -> None:
        if self._greeted and not self._hung_up:
            self._write(_GOAWAY, 0, 0, last_number.to_bytes(4) + code.to_bytes(4))

    def _write(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        self.write([_frame(kind, flags, number, payload)])


def _frame(kind: int, flags: int, number: int, payload: bytes) -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, number) + payload


def _read_run(start: int, stop: int, end: int) -> tuple[memoryview | Run, int]:
    """A frame's payload, with those of the identical frames behind it: a large message is dozens. Also their end."""
    step, head = stop - start, READ_BYTES[start : start + _HEAD.size]
    while stop + step <= end and READ_BYTES.startswith(head, stop):
        stop += step
    if stop == start + step:
        return READ_BUFFER[start + _HEAD.size : stop], stop
    frames = np.ndarray(((stop - start) // step, step), np.uint8, READ_BUFFER, start)
    return frames[:, _HEAD.size :], stop


def _unpadded(flags: int, payload: memoryview, skip: int) -> memoryview:
    start, end = skip, len(payload)
    if flags & _PADDED:
        start, end = skip + 1, end - (payload[0] if payload else 0)
    if start > end:
        raise _Violation(_PROTOCOL_ERROR)
    return payload[start:end]
