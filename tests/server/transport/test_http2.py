"""HTTP/2's state machine, with no socket: the rules of RFC 9113, and random conversations with the h2 package."""

import random
import struct
from collections import defaultdict

import h2.connection
import h2.events
import hpack
import pytest
from h2.settings import SettingCodes
from hyperframe import frame as frames

from v2serve.server.transport import http2
from v2serve.server.transport.http2_frames import ErrorCode
from v2serve.server.transport.http2_headers import encode_headers

DATA, HEADERS, PRIORITY, RESET, SETTINGS, PUSH, PING, GOAWAY, WINDOW, CONTINUATION = range(10)
END_STREAM, END_HEADERS, PADDED, HAS_PRIORITY = 1, 4, 8, 32
LARGEST = (1 << 31) - 1
REQUEST = [(":method", "POST"), (":scheme", "http"), (":path", "/"), (":authority", "x")]
OK, DONE = encode_headers([(":status", "200")]), encode_headers([("done", "yes")])


class Server:
    """Records what a session reports, and checks the order of its events."""

    def __init__(self):
        self.session, self.unread = http2.Session(), b""
        self.headers, self.bodies = {}, defaultdict(bytes)
        self.ended, self.closed = set(), set()

    def feed(self, data, rng=None):
        while data:
            size = rng.choice([1, 8, 9, 10, 500, 20_000, 1 << 20]) if rng else len(data)
            view, data = memoryview(self.unread + data[:size]), data[size:]
            while used := self.session.receive(view):
                view = view[used:]
                self.take_events()
            self.unread = bytes(view)

    def take_events(self):
        while self.session.events:
            event = self.session.events.popleft()
            match event:
                case http2.RequestReceived(stream, headers, _, data):
                    assert stream > max(self.headers, default=0)
                    self.headers[stream], self.bodies[stream] = headers, bytes(data or b"")
                case http2.DataReceived(stream, data, _):
                    assert stream in self.headers.keys() - self.ended - self.closed
                    self.bodies[stream] += data.tobytes()
                case http2.StreamClosed(stream):
                    assert stream in self.headers.keys() - self.closed
                    self.closed.add(stream)
            if getattr(event, "ends", False):
                self.ended.add(event.stream_id)

    def output(self):
        self.take_events()
        data = b"".join(self.session.output)
        self.session.output.clear()
        return data

    def frames(self):
        data, found = memoryview(self.output()), []
        while data:
            parsed, size = frames.Frame.parse_frame_header(data[:9])
            parsed.parse_body(data[9 : 9 + size])
            found.append(parsed)
            data = data[9 + size :]
        return found

    def errors(self):
        """Each error's stream, which is 0 for the connection, and its code."""
        errors = [sent for sent in self.frames() if isinstance(sent, frames.RstStreamFrame | frames.GoAwayFrame)]
        return [(error.stream_id, ErrorCode(error.error_code).name) for error in errors]


def frame(kind, stream=0, payload=b"", flags=0):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def block(fields):
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


def headers(fields=REQUEST, stream=1, flags=0):
    return frame(HEADERS, stream, block(fields), END_HEADERS | flags)


def settings(*pairs):
    return frame(SETTINGS, 0, b"".join(struct.pack(">HI", *pair) for pair in pairs))


def window(stream, increment):
    return frame(WINDOW, stream, increment.to_bytes(4))


def greeted(sent=b""):
    server = Server()
    server.feed(http2.PREFACE + settings() + sent)
    return server


OPEN, WHOLE, CANCEL = headers(), headers(flags=END_STREAM), frame(RESET, 1, (8).to_bytes(4))
UNFINISHED = frame(HEADERS, 1, block(REQUEST))
CONNECTION_ERRORS = {
    "PROTOCOL_ERROR": {
        "a lower new stream": headers(stream=5) + headers(stream=3),
        "a lower new stream, later": OPEN + headers(stream=5) + headers(stream=7) + headers(stream=3),
        "an even stream": headers(stream=2),
        "headers on stream 0": headers(stream=0),
        "data on stream 0": frame(DATA),
        "data on an idle stream": frame(DATA, 1),
        "a reset of stream 0": frame(RESET, 0, bytes(4)),
        "a reset of an idle stream": CANCEL,
        "a window for an idle stream": window(1, 1),
        "a window of 0": window(0, 0),
        "priority on stream 0": frame(PRIORITY, 0, bytes(5)),
        "an idle stream that depends on itself": frame(PRIORITY, 1, b"\0\0\0\1\0"),
        "a push": OPEN + frame(PUSH, 1, (2).to_bytes(4) + block(REQUEST), END_HEADERS),
        "settings on a stream": frame(SETTINGS, 1),
        "a ping on a stream": frame(PING, 1, bytes(8)),
        "goaway on a stream": frame(GOAWAY, 1, bytes(8)),
        "push set to 2": settings((2, 2)),
        "a frame size too small": settings((5, 16383)),
        "a frame size too large": settings((5, 1 << 24)),
        "a bad setting that is set again": settings((2, 2), (2, 0)),
        "a continuation of nothing": OPEN + frame(CONTINUATION, 1, b"", END_HEADERS),
        "a continuation of another stream": UNFINISHED + frame(CONTINUATION, 3, b"", END_HEADERS),
        "data in a header block": UNFINISHED + frame(DATA, 1),
        "an unknown frame in a header block": UNFINISHED + frame(99, 1),
        "too much padding of data": OPEN + frame(DATA, 1, b"\3ab", PADDED),
        "too much padding of headers": frame(HEADERS, 1, b"\xff" + block(REQUEST), PADDED | END_HEADERS),
    },
    "FRAME_SIZE_ERROR": {
        "large data": OPEN + frame(DATA, 1, bytes(16385)),
        "large headers": frame(HEADERS, 1, bytes(16385)),
        "no pad length": OPEN + frame(DATA, 1, b"", PADDED),
        "no priority": frame(HEADERS, 1, b"abc", HAS_PRIORITY),
        "ping": frame(PING, 0, bytes(7)),
        "reset": OPEN + frame(RESET, 1, bytes(3)),
        "window": frame(WINDOW, 0, bytes(5)),
        "goaway": frame(GOAWAY, 0, bytes(7)),
        "settings": frame(SETTINGS, 0, bytes(5)),
        "an acknowledgement with settings": frame(SETTINGS, 0, bytes(6), 1),
    },
    "FLOW_CONTROL_ERROR": {
        "the connection's window": window(0, LARGEST),
        "the initial window": settings((4, LARGEST + 1)),
        "a stream's window, by settings": OPEN + window(1, LARGEST - 65535) + settings((4, 65536)),
    },
    "COMPRESSION_ERROR": {
        "index 0": frame(HEADERS, 1, b"\x80", END_HEADERS),
        "an index past the table": frame(HEADERS, 1, b"\xc6", END_HEADERS),
        "an endless index": frame(HEADERS, 1, b"\xff" * 9000 + b"\1", END_HEADERS),
        "a late table size": frame(HEADERS, 1, block(REQUEST) + b"\x20", END_HEADERS),
        "a table too large": frame(HEADERS, 1, b"\x3f\xe2\x1f" + block(REQUEST), END_HEADERS),
        "bad Huffman padding": frame(HEADERS, 1, block(REQUEST) + b"\0\1a\x81\0", END_HEADERS),
    },
    "STREAM_CLOSED": {"headers after a reset": OPEN + CANCEL + OPEN},
    "ENHANCE_YOUR_CALM": {"an endless header block": UNFINISHED + frame(CONTINUATION, 1, bytes(16000)) * 5},
}
BAD_FIELDS = [
    *[(name, "a") for name in ("Upper", "", "a b", "a:b", "é", "a\x7f", ":unknown", ":status", ":path")],
    *[(name, "a") for name in ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "te")],
    *[("a", value) for value in ("a\nb", "a\rb", "a\0b", " a", "a\t")],
    *[("content-length", value) for value in ("", "-1", "1x")],
]
STREAM_ERRORS = {
    "PROTOCOL_ERROR": {
        **{f"the field {field!a}": headers([*REQUEST, field]) for field in BAD_FIELDS},
        **{f"no {REQUEST[n][0]}": headers(REQUEST[:n] + REQUEST[n + 1 :]) for n in range(3)},
        "an empty path": headers([*REQUEST[:2], (":path", "")]),
        "a late pseudo-header": headers([*REQUEST[:3], ("a", "b"), REQUEST[3]]),
        "CONNECT with a path": headers([(":method", "CONNECT"), *REQUEST[1:]]),
        "two lengths": headers([*REQUEST, ("content-length", "1"), ("content-length", "2")]),
        "a length and no body": headers([*REQUEST, ("content-length", "1")], flags=END_STREAM),
        "a short body": headers([*REQUEST, ("content-length", "2")]) + frame(DATA, 1, b"a", END_STREAM),
        "a long body": headers([*REQUEST, ("content-length", "2")]) + frame(DATA, 1, b"a") * 3,
        "trailers that do not end": OPEN + headers([("a", "b")]),
        "a pseudo-header in trailers": OPEN + headers(REQUEST[:1], flags=END_STREAM),
        "a capital in trailers": OPEN + headers([("A", "b")], flags=END_STREAM),
        "headers that depend on themselves": frame(HEADERS, 1, b"\0\0\0\1\0" + block(REQUEST), 36),
        "a stream that depends on itself": OPEN + frame(PRIORITY, 1, b"\0\0\0\1\0"),
        "a window of 0": OPEN + window(1, 0),
    },
    "STREAM_CLOSED": {
        "data after the end": WHOLE + frame(DATA, 1),
        "headers after the end": WHOLE + WHOLE,
        "data after a reset": OPEN + CANCEL + frame(DATA, 1),
    },
    "FRAME_SIZE_ERROR": {"priority": OPEN + frame(PRIORITY, 1, bytes(4))},
    "FLOW_CONTROL_ERROR": {
        "its window": OPEN + window(1, LARGEST),
        "data past our window": OPEN + frame(DATA, 1, bytes(16384)) * 1025,
    },
}


def cases(errors):
    return [pytest.param(sent, code, id=name) for code, group in errors.items() for name, sent in group.items()]


@pytest.mark.parametrize(("sent", "code"), cases(CONNECTION_ERRORS))
def test_a_connection_error_closes_with_its_code(sent, code):
    server = greeted(sent + headers(stream=101))
    assert server.errors() == [(0, code)]
    assert (server.session.state, server.closed) == (http2.State.CLOSED, server.headers.keys() - {101})


@pytest.mark.parametrize(("sent", "code"), cases(STREAM_ERRORS))
def test_a_stream_error_resets_that_stream_alone(sent, code):
    server = greeted(sent + frame(DATA, 1, b"already on its way") + headers(stream=3, flags=END_STREAM))
    assert server.errors() == [(1, code)]
    assert server.headers.keys() - server.closed == {3}


@pytest.mark.parametrize("first", [OPEN, frame(PING, 0, bytes(8)), frame(SETTINGS, flags=1), frame(99), None])
def test_a_connection_begins_with_the_preface_and_settings(first):
    server = Server()
    server.feed(http2.PREFACE + first if first else b"PRI * HTTP/1.1\r\n\r\n")
    assert (server.errors(), server.headers) == ([(0, "PROTOCOL_ERROR")], {})


def test_what_the_protocol_allows_is_no_error():
    sent = [
        frame(99, 0, b"unknown") + settings((99, 1), (2, 1), (5, (1 << 24) - 1)) + frame(PING, 0, bytes(8), 1),
        frame(PRIORITY, 9, bytes(5)),  # this does not open the stream
        headers([*REQUEST, ("te", "trailers"), ("empty", ""), ("content-length", "2")], stream=1 | 1 << 31),
        frame(DATA, 1, b"\2ab\0\0", PADDED | 0x40) + headers([("a", "b")], flags=END_STREAM),
        window(1, 1) + frame(PRIORITY, 1, bytes(5)) + CANCEL + CANCEL + window(1, 1),
        headers([(":method", "CONNECT"), (":authority", "x:1")], stream=3) + frame(GOAWAY, 0, b"\xff" * 9),
    ]
    server = greeted(b"".join(sent))
    assert (server.errors(), list(server.headers), server.ended, server.bodies[1]) == ([], [1, 3], {1}, b"ab")


@pytest.mark.parametrize(("body", "errors"), [(b"ab", []), (b"a", [(3, "PROTOCOL_ERROR")])])
def test_repeated_headers_are_held_to_their_content_length_too(body, errors):
    fields = [*REQUEST, ("content-length", "2")]
    server = greeted(headers(fields) + headers(fields, stream=3) + frame(DATA, 3, body, END_STREAM))
    assert server.errors() == errors


def test_frames_that_cross_our_resets_are_ignored_however_many_streams_were_reset():
    streams = range(1, 1000, 2)
    server = greeted(b"".join(headers(stream=stream) for stream in streams))
    for stream in streams:
        server.session.send(stream, OK, b"", DONE)
    assert server.errors() == [(stream, "NO_ERROR") for stream in streams]
    server.feed(b"".join(frame(DATA, stream, b"a") + headers([], stream, END_STREAM) for stream in streams))
    assert server.errors() == []


def test_a_stream_that_has_ended_on_both_sides_takes_no_headers():
    server = greeted(WHOLE)
    server.session.send(1, OK, b"", DONE)
    server.feed(WHOLE)
    assert server.errors() == [(0, "STREAM_CLOSED")]


def test_a_window_that_settings_make_negative_must_be_made_up():
    server = greeted(settings((4, 3)) + WHOLE)
    server.session.send(1, OK, b"abcdef", DONE)
    server.feed(settings((4, 1)) + window(1, 3))
    assert [sent.data for sent in server.frames() if isinstance(sent, frames.DataFrame)] == [b"abc", b"d"]


class Conversation:
    """An h2 client and a session that take random steps. The server answers each body with its reverse."""

    def __init__(self, seed, largest):
        self.rng, self.largest = random.Random(seed), largest
        self.server, self.client = Server(), h2.connection.H2Connection()
        self.client.initiate_connection()
        self.asked, self.bodies, self.uploads, self.answers = {}, {}, {}, {}
        self.received, self.trailers, self.cancelled = defaultdict(bytes), {}, set()
        self.transcript = b""
        self.exchange()

    def run(self, count):
        steps = [self.open, self.ask_alike, self.upload, self.upload, self.answer, self.answer, self.exchange] * 3
        for _ in range(count):
            self.rng.choice([*steps, self.cancel, self.change_settings])()
        while self.uploads:
            self.upload()
        self.exchange()
        self.client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 20})
        while self.exchange() or self.server.ended - self.server.closed:
            self.answer()
        return self

    def open(self):
        rng, stream = self.rng, self.client.get_next_available_stream_id() + self.rng.choice([0, 0, 4])
        value = rng.choice(["a", "a", "a", "b", str(rng.random()), "~" * (self.largest // 4)])
        self.bodies[stream] = self.uploads[stream] = rng.randbytes(rng.choice([0, 10, rng.randrange(self.largest)]))
        fields = [*REQUEST, ("x", value), *rng.choice([[], [("content-length", str(len(self.bodies[stream])))]])]
        self.asked[stream] = {name.encode(): value.encode() for name, value in fields}
        priority = rng.choice([{}, {"priority_weight": 7}]) if len(value) < 100 else {}  # h2 would overfill the frame
        self.client.send_headers(stream, fields, **priority)

    def ask_alike(self):
        """Small requests with equal headers, each in two frames, take the session's shortcut."""
        for _ in range(3):
            stream = self.client.get_next_available_stream_id()
            self.bodies[stream], fields = self.rng.randbytes(self.rng.randrange(30)), [*REQUEST, ("x", "a")]
            self.asked[stream] = {name.encode(): value.encode() for name, value in fields}
            self.client.send_headers(stream, fields)
            self.client.send_data(stream, self.bodies[stream], end_stream=True)

    def upload(self):
        if not self.uploads:
            return
        rng = self.rng
        stream, size = rng.choice(list(self.uploads)), rng.choice([0, 7, 1000, 16000])
        padding = rng.choice([None, None, 0, 255])
        for _ in range(rng.randint(1, 5)):
            self.client.send_data(stream, self.uploads[stream][:size], pad_length=padding)
            self.uploads[stream] = self.uploads[stream][size:]
        if not self.uploads[stream]:
            del self.uploads[stream]
            if rng.random() < 0.5:
                self.client.end_stream(stream)
            else:
                self.client.send_headers(stream, [("trailer", str(stream))], end_stream=True)

    def answer(self):
        waiting = sorted(self.server.ended - self.server.closed)
        if waiting:
            stream = self.rng.choice(waiting)
            opening = None if stream in self.answers else OK
            left = self.answers.get(stream, self.server.bodies[stream][::-1])
            size = self.rng.choice([3, 20_000, 1 << 20])
            self.answers[stream] = left[size:]
            trailers = encode_headers([("x", self.asked[stream][b"x"].decode())])
            self.server.session.send(stream, opening, left[:size], None if left[size:] else trailers)
            self.server.take_events()

    def cancel(self):
        if unfinished := sorted(self.asked.keys() - self.trailers.keys() - self.cancelled):
            stream = self.rng.choice(unfinished)
            self.client.reset_stream(stream)
            self.cancelled.add(stream)
            self.uploads.pop(stream, None)

    def change_settings(self):
        while self.exchange():  # h2 mistakes which of several settings an acknowledgement is for
            pass
        name = self.rng.choice([SettingCodes.INITIAL_WINDOW_SIZE, SettingCodes.HEADER_TABLE_SIZE])
        self.client.update_settings({name: self.rng.choice([0, 100, 4096, 70_000])})
        self.exchange()
        encoder = self.client.encoder  # it forgets to announce a size that is set twice
        encoder.header_table_size = self.rng.choice([n for n in (0, 60, 4096) if n != encoder.header_table_size])
        self.client.ping(self.rng.randbytes(8))

    def exchange(self):
        sent = self.client.data_to_send()
        self.transcript += sent
        self.server.feed(sent, self.rng)
        output = self.server.output()
        for event in self.client.receive_data(output):
            assert not isinstance(event, h2.events.ConnectionTerminated | h2.events.StreamReset)
            if isinstance(event, h2.events.DataReceived):
                self.received[event.stream_id] += event.data
                self.client.increment_flow_control_window(len(event.data))
            elif isinstance(event, h2.events.TrailersReceived):
                self.trailers[event.stream_id] = dict(event.headers)
        if self.client.inbound_flow_control_window < 20_000:  # a cancelled stream has used it up
            self.client.increment_flow_control_window(20_000)
        return bool(sent or output)


@pytest.mark.parametrize("seed", range(25))
def test_every_stream_gets_its_own_headers_and_bytes_in_both_directions(seed):
    talk = Conversation(seed, 80_000).run(80)
    kept = talk.asked.keys() - talk.cancelled
    assert kept and talk.server.headers == talk.asked
    for stream in kept:
        assert talk.received[stream] == talk.bodies[stream][::-1]
        assert talk.trailers[stream] == {b"x": talk.asked[stream][b"x"]}
    assert (talk.server.closed, talk.server.session.unsent_bytes) == (talk.asked.keys(), 0)


@pytest.mark.parametrize("seed", range(10))
def test_damaged_conversations_raise_nothing_and_fail_alike_however_they_are_cut(seed):
    rng, transcript, failures = random.Random(seed), Conversation(seed, 40).run(20).transcript, 0
    for _ in range(100):
        damaged = bytearray(transcript)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 4, 8, 9, 255, rng.randrange(256)])
        whole, cut = Server(), Server()
        whole.feed(bytes(damaged))
        cut.feed(bytes(damaged), rng)
        errors = whole.errors()
        assert (errors, whole.headers, whole.ended) == (cut.errors(), cut.headers, cut.ended)
        assert (whole.session.state is http2.State.CLOSED) == (0 in dict(errors))
        failures += bool(errors)
    assert failures > 10
