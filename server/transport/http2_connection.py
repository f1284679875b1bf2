"""HTTP/2 on a socket: feeds the state machine of `http2.py`, writes its output, and adds the limits on time.

grpcio's server spends several times a small model's cost on each call, handing it between its threads and the event
loop. This runs in the loop alone.
"""

import time
from collections.abc import Iterable

from .connections import READ_BUFFER, SLICE_SECONDS, Connection, Port, header_bytes
from .http2 import ConnectionFailed, DataReceived, RequestReceived, SendProgress, Session, State, StreamClosed
from .http2_frames import ErrorCode, Run
from .http2_headers import Headers

# Until a connection has shown a key, it is read in short pieces, as it is charged only after each.
_KEYLESS_READ_BYTES = 32 << 10
# The replies to a keyless connection are tiny frames, which take this many times their size while they wait.
_SMALL_FRAME_FACTOR = 16


class Stream:
    """One request and its response. A subclass gives the `on_` methods their meaning."""

    id: int
    last_read: float
    receiving = True
    takes_more = True
    """While this is false the stream's window is not refilled, which holds the client back."""
    has_answered = False
    """A stream that has answered and only watches for changes counts as idle."""
    owed = 0
    """A stream that carries many requests counts here those that wait for their answers."""

    def on_data(self, data: memoryview) -> None:
        """The next piece of the request's body has come. The view is valid only during the call."""

    def on_run(self, pieces: Run) -> None:
        """Several pieces of one size have come."""

    def on_end(self) -> None:
        """The client has sent all."""

    def on_stall(self) -> None:
        """The client has not sent all, and has long been silent."""

    def on_drain(self) -> None:
        """The port is closing."""

    def on_close(self) -> None:
        """The response has been sent, or never can be."""


class Http2Connection(Connection):
    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self.session = Session()
        if port.closing:
            self.session.announce_end()
        self._streams: dict[int, Stream] = {}
        self._blocked_since: dict[int, float] = {}
        self._unread = b""
        self._is_writing_paused = False

    def open_stream(self, stream_id: int, headers: Headers) -> Stream | None:
        """A subclass sends nothing here, and does not change `headers`. None refuses the stream."""
        raise NotImplementedError

    @property
    def busy(self) -> bool:
        return bool(self._streams)

    @property
    def is_owed(self) -> bool:
        return any(stream.owed or not (stream.receiving or stream.has_answered) for stream in self._streams.values())

    @property
    def unsent(self) -> int:
        return super().unsent + self.session.unsent_bytes

    @property
    def keyless_bytes(self) -> int:
        if not self.is_keyless:
            return 0
        decoder = self.session.decoder
        cached = len(decoder.cached_bytes or b"") + header_bytes(decoder.cached.headers.items())
        return _SMALL_FRAME_FACTOR * self.unsent + len(self._unread) + self.session.buffered_bytes + cached

    def get_buffer(self, sizehint: int) -> memoryview:
        if not (self._unread or self.is_keyless):
            return READ_BUFFER
        kept = len(self._unread)
        READ_BUFFER[:kept] = self._unread
        return READ_BUFFER[kept : kept + _KEYLESS_READ_BYTES] if self.is_keyless else READ_BUFFER[kept:]

    def buffer_updated(self, nbytes: int) -> None:
        self.last_read = time.monotonic()
        session, data = self.session, READ_BUFFER[: len(self._unread) + nbytes]
        while used := session.receive(data):
            self._handle_events()
            data = data[used:]
            if not data:
                break
            if time.monotonic() - self.last_read > SLICE_SECONDS:  # one read may hold a hundred thousand frames
                self.give_way(self._read_on)
                break
        self._unread = bytes(data)
        if session.output:
            self.flush()
        if self.is_keyless:
            self.port.connection_limits.keyless.charge(self)

    def flush(self) -> None:
        """Acts on what the session has to say. Call it after each use of the session."""
        self._handle_events()
        output = self.session.output
        if output:
            data = b"".join(output)
            output.clear()
            self.write([data])

    def reset(self, stream_ids: Iterable[int]) -> None:
        for stream_id in list(stream_ids):
            self.session.reset(stream_id, ErrorCode.CANCEL)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unread = b""
        self.session.close()
        self.session.output.clear()
        self._handle_events()

    def pause_writing(self) -> None:
        self._is_writing_paused = True
        self.set_paused("writing", True)  # a client that does not read must not make us write more

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self.set_paused("writing", False)
        now = time.monotonic()  # the client was not being read, so its silence does not count
        self._blocked_since = dict.fromkeys(self._blocked_since, now)
        for stream in self._streams.values():
            stream.last_read = now

    def end_stalled(self, before: float) -> None:
        if self._is_writing_paused:  # the client is not being read, so only its socket tells whether it has stopped
            return
        for stream in list(self._streams.values()):
            if stream.receiving and stream.last_read < before:
                stream.on_stall()
        stuck = [stream_id for stream_id, since in self._blocked_since.items() if since < before]
        if len(stuck) < len(self._blocked_since):  # the client is reading, so a stream with room only waits its turn
            stuck = [stream_id for stream_id in stuck if not self.session.has_window(stream_id)]
        self.reset(stuck)

    def drop_unread(self) -> None:
        """The connection's other streams go on, unless its socket is full too."""
        if self.transport.get_write_buffer_size():
            super().drop_unread()
        else:
            self.reset(self._blocked_since)

    def announce_end(self) -> None:
        self.session.announce_end()
        self.flush()
        for stream in list(self._streams.values()):
            stream.on_drain()

    def hang_up(self) -> None:
        """A client pings as it reads. A closed socket would reset it for that, and drop the rest of its answer."""
        if self.session.state is State.AWAITING_PREFACE or self._streams or self.transport.is_closing():
            self.close()
        else:
            self.session.close()
            self.flush()
            self.transport.write_eof()

    def close(self) -> None:
        self.session.close()
        self.flush()
        self.transport.close()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.get_buffer(0)
            self.buffer_updated(0)

    def _handle_events(self) -> None:
        events = self.session.events
        while events:
            event = events.popleft()
            if type(event) is RequestReceived:
                self._on_request(event)
            elif type(event) is StreamClosed:
                self._blocked_since.pop(event.stream_id, None)
                if stream := self._streams.pop(event.stream_id, None):
                    stream.on_close()
            elif type(event) is DataReceived:
                self._on_data(event)
            elif type(event) is SendProgress:
                self._on_send_progress(event)
            elif type(event) is ConnectionFailed:
                self.close()

    def _on_request(self, request: RequestReceived) -> None:
        self.expected_until = 0
        stream = self.open_stream(request.stream_id, request.headers)
        if stream is None:
            self.session.reset(request.stream_id, ErrorCode.REFUSED_STREAM)
            return
        self._streams[request.stream_id] = stream
        stream.receiving = not request.ends
        if request.data is not None:
            stream.on_data(request.data)

    def _on_data(self, event: DataReceived) -> None:
        stream = self._streams[event.stream_id]
        stream.last_read = self.last_read
        if isinstance(event.data, memoryview):
            stream.on_data(event.data)
        else:
            stream.on_run(event.data)
        if event.ends:
            stream.receiving = False
            stream.on_end()
        elif stream.takes_more:
            self.session.refill(stream.id)

    def _on_send_progress(self, progress: SendProgress) -> None:
        if not progress.is_blocked:
            self._blocked_since.pop(progress.stream_id, None)
            return
        if not (self._blocked_since or self.transport.get_write_buffer_size()):
            self.send_progress.begin_backlog(self.transport)
        self._blocked_since[progress.stream_id] = time.monotonic()
        self.port.connection_limits.backlogged.add(self)
