"""HTTP/1.1 and HTTP/2 themselves. The h2 package is the strict peer: it raises at any breach of the protocol."""

import asyncio
import gzip
import json
import random
import socket
import struct
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise

import grpc
import h2.connection
import h2.events
import h2.settings
import pytest
import uvloop
from hyperframe import frame as frames

from support.grpc_client import message
from support.servers import together, wait_until
from v2serve.common import shared_memory
from v2serve.envelopes import InvalidRequest
from v2serve.server.transport import connections, http2
from v2serve.server.transport.grpc_calls import GrpcPort
from v2serve.server.transport.http1 import HttpPort
from v2serve.server.transport.http_messages import HttpResponse
from v2serve.server.transport.limits import SizeLimits

pytestmark = pytest.mark.slow

LIMIT = 3_000_000


class Echo:
    """Both ports, in a thread, answering each body with itself."""

    def __init__(self):
        self.loop = uvloop.new_event_loop()
        self.errors, self.cancelled = [], []
        self.loop.set_exception_handler(lambda loop, context: self.errors.append(context))
        self.sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.http, self.grpc = (own.getsockname()[1] for own in self.sockets)
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self.loop).result()

    def stop(self):
        for step in (self.http_port.close, self.grpc_port.close, self.loop.stop):
            self.loop.call_soon_threadsafe(step)
        self.thread.join()

    async def _start(self):
        self.http_port = HttpPort(self._over_http)
        self.grpc_port = GrpcPort({"/t/Echo": self._over_grpc}, lambda: SizeLimits(LIMIT, 4 * LIMIT))
        for port, own in zip((self.http_port, self.grpc_port), self.sockets, strict=True):
            await port.start(own)

    async def _over_http(self, request):
        try:
            return HttpResponse(200, await self._answer((await request.read(LIMIT))[0]))
        except Exception as error:
            return HttpResponse(error.kind.http, error.body())

    async def _over_grpc(self, call):
        body = await self._answer(await call.receive_only())
        return repr(call.timeout).encode() if body == b"timeout" else body

    async def _answer(self, chunks):
        body = b"".join(chunks)
        if body == b"refuse":
            raise InvalidRequest("100% of 猫\nrefused")
        try:
            await asyncio.sleep({b"slow": 0.1, b"hang": 60}.get(body, 0))
        except asyncio.CancelledError:
            self.cancelled.append(body)
            raise
        return body


@pytest.fixture
def echo(monkeypatch):
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)
    slots = shared_memory.Slots()
    monkeypatch.setattr(shared_memory, "slots", lambda: slots)
    running = Echo()
    yield running
    try:
        wait_until(lambda: not running.grpc_port.held_bytes and slots.free == shared_memory.SLOTS, 5)
    finally:
        running.stop()
    assert not running.errors


@contextmanager
def connect(port):
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as replies:
            yield connection, replies


def post(body, *lines):
    return b"\r\n".join([b"POST / HTTP/1.1", b"Host: x", b"Content-Length: %d" % len(body), *lines, b"", body])


def read_reply(replies, with_body=True):
    status = int(replies.readline().split()[1])
    headers = dict(line.strip().lower().split(b": ") for line in iter(replies.readline, b"\r\n"))
    return status, replies.read(int(headers.get(b"content-length", 0)) * with_body)


CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nch\r\n5;x=y\r\nunked\r\n0\r\nA: b\r\n\r\n"
UPGRADE = (b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk")


@pytest.mark.parametrize("step", [1, 7, 1 << 30])
def test_pipelined_requests_are_answered_in_order_however_they_are_cut(echo, step):
    sent = post(b"slow") + CHUNKED + post(b"") + post(b"from Java", *UPGRADE) + post(b"last", b"Connection: close")
    with connect(echo.http) as (connection, replies):
        for start in range(0, len(sent), step):
            connection.sendall(sent[start : start + step])
        assert [read_reply(replies) for _ in range(5)] == [
            (200, body) for body in (b"slow", b"chunked", b"", b"from Java", b"last")
        ]
        assert replies.read() == b""


@pytest.mark.parametrize("shared", [True, False], ids=["shared memory", "none to be had"])
@pytest.mark.parametrize("seed", range(3))
def test_large_bodies_that_look_like_requests_stay_bodies_however_they_are_cut(echo, monkeypatch, seed, shared):
    if not shared:
        monkeypatch.setattr(shared_memory, "slots", lambda: None)
    chance = random.Random(seed)
    sizes = [shared_memory.MIN_BYTES, 9, 700_000, 300_001, shared_memory.MIN_BYTES - 1, 2_000_000, 100_000]
    bodies = [(post(chance.randbytes(9)) * size)[:size] for size in sizes]
    sent = b"".join(post(body, *UPGRADE * (size == 300_001)) for body, size in zip(bodies, sizes, strict=True))
    cuts = sorted(chance.sample(range(len(sent)), 60))
    with connect(echo.http) as (connection, replies):

        def send():
            for start, end in pairwise([0, *cuts, len(sent)]):
                connection.sendall(sent[start:end])
                time.sleep(0.001)

        _, got = together([send, lambda: [read_reply(replies) for _ in bodies]])
    assert got == [(200, body) for body in bodies]


def test_uploads_that_are_abandoned_give_their_memory_back(echo):
    with connect(echo.http) as (connection, _):
        connection.sendall(post(bytes(LIMIT))[:-1])
        wait_until(lambda: shared_memory.slots().free == shared_memory.SLOTS - 1, 5)
    wait_until(lambda: shared_memory.slots().free == shared_memory.SLOTS, 5)


def test_large_bodies_head_requests_and_http_1_0(echo):
    large = random.Random(0).randbytes(LIMIT)
    with connect(echo.http) as (connection, replies):
        connection.sendall(post(large))
        assert read_reply(replies) == (200, large)
        connection.sendall(post(b"unsent").replace(b"POST", b"HEAD") + post(b"old", *UPGRADE).replace(b"1.1", b"1.0"))
        assert [read_reply(replies, with_body=False), read_reply(replies)] == [(200, b""), (200, b"old")]
        assert replies.read() == b""


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (b"\x16\x03\x01 a TLS greeting", 400, "not valid HTTP"),
        (post(b"two lengths", b"Transfer-Encoding: chunked"), 400, "not valid HTTP"),
        (CHUNKED.replace(b"5;", b"zz;"), 400, "not valid HTTP"),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400, "no proxy"),
        (post(b"", b"X: " + b"a" * 1_000_000), 413, "headers"),
        (post(b"a" * (4 * LIMIT)), 413, "limit"),
        (CHUNKED.replace(b"2\r\nch", b"800000\r\n" + b"a" * 0x800000), 413, "limit"),
        (post(b"a" * (LIMIT + 1), b"Expect: 100-continue")[: -LIMIT - 1], 413, "limit"),
        (post(b"stalls")[:-2], 504, "stopped arriving"),
        (post(bytes(LIMIT))[:-2], 504, "stopped arriving"),
        (post(b"a" * (LIMIT + 1)), 413, "limit"),
        (b"POST /stalls HTTP/1.1\r\nHo", 504, "stopped arriving"),
    ],
    ids=range(12),
)
def test_a_broken_request_gets_its_error_after_the_answer_before_it(echo, monkeypatch, sent, status, words):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3 if status == 504 else 60)
    with connect(echo.http) as (connection, replies):
        connection.sendall(post(b"slow") + sent)
        assert read_reply(replies) == (200, b"slow")
        got, body = read_reply(replies)
        assert got == status and words in json.loads(body)["error"]
        assert replies.read() == b""


def test_a_client_that_stops_reading_is_dropped(echo, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    with connect(echo.http) as (connection, _), pytest.raises(ConnectionError):
        connection.sendall(post(bytes(LIMIT)) * 20)


def test_a_client_that_reads_slowly_but_steadily_gets_all(echo, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        connection.connect(("127.0.0.1", echo.http))
        sender = threading.Thread(target=connection.sendall, args=[post(bytes(LIMIT)) * 3])
        sender.start()
        received = 0
        for _ in range(60):  # far too little for the server's kernel to take more from it
            received += len(connection.recv(4096))
            time.sleep(0.05)
        while received < 3 * LIMIT:
            piece = connection.recv(1 << 20)
            assert piece
            received += len(piece)
        sender.join()


@pytest.mark.parametrize(("size", "status"), [(60 << 10, 200), (65 << 10, 413), (90 << 10, 413)])
@pytest.mark.parametrize("count", [1, 1000])
def test_the_limit_on_headers_holds_however_they_fall_in_the_reads(echo, size, status, count):
    with connect(echo.http) as (connection, replies):
        connection.sendall(post(bytes(100_000)) + post(bytes(50_000), *[b"X: ".ljust(size // count - 2, b"a")] * count))
        assert [read_reply(replies)[0] for _ in range(2)] == [200, status]


def test_a_flood_of_tiny_frames_or_chunks_is_read_in_slices_and_whole(echo, monkeypatch):
    turns, give_way = [], connections.Connection.give_way
    monkeypatch.setattr(connections.Connection, "give_way", lambda *given: turns.append(give_way(*given)))
    with connect(echo.http) as (connection, replies):
        connection.sendall(
            b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\na\r\n" * 200_000 + b"0\r\n\r\n"
        )
        assert (read_reply(replies), len(turns) > 1) == ((200, b"a" * 200_000), True)
    turns.clear()
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        peer.result(peer.call(message(b"before")))
        connection.sendall(frames.PriorityFrame(1).serialize() * 200_000)
        assert (peer.result(peer.call(message(b"after"))), len(turns) > 1) == ((0, message(b"after")), True)


def test_an_http_caller_who_leaves_is_cancelled(echo):
    with connect(echo.http) as (connection, _):
        connection.sendall(post(b"hang"))
        wait_until(lambda: echo.http_port.busy)
    wait_until(lambda: echo.cancelled == [b"hang"], 5)


class Peer:
    def __init__(self, connection, step=1 << 30, **settings):
        self.socket, self.step = connection, step
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes[name]: value for name, value in settings.items()})
        self.data, self.headers, self.ended, self.events = defaultdict(bytes), defaultdict(dict), set(), []
        self.until(lambda: self.h2.outbound_flow_control_window > 65535)

    def call(self, data, *fields, end=True, frame=10_000, **options):
        stream = self.h2.get_next_available_stream_id()
        opening = [(":method", "POST"), (":scheme", "http"), (":path", "/t/Echo"), (":authority", "x")]
        priority = {} if fields else {"priority_weight": 9}
        self.h2.send_headers(stream, [*opening, ("content-type", "application/grpc"), *fields], **priority)
        for start in range(0, len(data), frame):
            self.h2.send_data(stream, data[start : start + frame], **options)
        if end:
            self.h2.end_stream(stream)
        return stream

    def flush(self):
        sent = self.h2.data_to_send()
        for start in range(0, len(sent), self.step):
            self.socket.sendall(sent[start : start + self.step])

    def until(self, condition):
        while self.flush() or not condition():
            received = self.socket.recv(1 << 20)
            assert received, self.events
            for event in self.h2.receive_data(received):
                self.events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.data[event.stream_id] += event.data
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif hasattr(event, "headers"):
                    self.headers[event.stream_id] |= dict(event.headers)
                elif isinstance(event, h2.events.StreamEnded):
                    self.ended.add(event.stream_id)

    def result(self, stream):
        self.until(lambda: stream in self.ended)
        return int(self.headers[stream][b"grpc-status"]), self.data[stream]


@pytest.mark.parametrize(
    ("step", "largest", "settings"),
    [
        (1 << 30, 300_000, {}),
        (3, 100, {"HEADER_TABLE_SIZE": 0}),
        (5000, 40_000, {"INITIAL_WINDOW_SIZE": 700}),
        (1 << 30, 300_000, {"INITIAL_WINDOW_SIZE": 1 << 30}),
    ],
)
def test_calls_on_one_connection_each_get_their_own_bytes_within_the_peers_windows(echo, step, largest, settings):
    chance = random.Random(0)
    bodies = [b"", b"slow", *(chance.randbytes(chance.randrange(largest)) for _ in range(20))]
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, step, **settings)
        streams = [peer.call(message(body), pad_length=chance.choice([None, 0, 200])) for body in bodies]
        streams.append(peer.call(message(b"long headers"), ("x-long", "~" * 30_000)))
        assert [peer.result(stream) for stream in streams] == [(0, message(b)) for b in [*bodies, b"long headers"]]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("step", [1 << 30, 50_001])
def test_runs_of_equal_frames_are_put_together_wherever_the_message_ends(echo, monkeypatch, step, shared):
    if not shared:
        monkeypatch.setattr(shared_memory, "slots", lambda: None)
    chance = random.Random(0)
    # With its prefix of 5 bytes, the second of each three fills its last frame exactly.
    cases = [(frame, chance.randbytes(6 * 16384 - 5 + more)) for frame in (64, 4096, 16384) for more in (-1, 0, 1)]
    cases.append((3, chance.randbytes(shared_memory.MIN_BYTES)))
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, step)
        streams = [peer.call(message(body), frame=frame) for frame, body in cases]
        twice = peer.call(2 * message(chance.randbytes(100_000)))
        assert [peer.result(stream) for stream in streams] == [(0, message(body)) for _, body in cases]
        assert peer.result(twice) == (3, b"")


def test_empty_frames_in_a_large_message_add_nothing(echo):
    whole = message(random.Random(0).randbytes(100_000))
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        stream = peer.call(b"", end=False)
        for start in range(0, len(whole), 16384):
            for piece in (b"", b"", b"", whole[start : start + 16384]):
                peer.h2.send_data(stream, piece)
        peer.h2.end_stream(stream)
        assert peer.result(stream) == (0, whole)


def test_a_window_that_opens_by_settings_lets_the_answer_through(echo):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, INITIAL_WINDOW_SIZE=0)
        stream = peer.call(message(b"held"))
        peer.until(lambda: peer.headers[stream])
        peer.h2.ping(b"12345678")
        peer.until(lambda: isinstance(peer.events[-1], h2.events.PingAckReceived))
        assert not peer.data[stream]
        peer.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 100})
        assert peer.result(stream) == (0, message(b"held"))


def test_an_answer_that_the_peer_never_makes_room_for_is_dropped(echo, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, INITIAL_WINDOW_SIZE=0)
        peer.call(message(b"held"))
        peer.until(lambda: isinstance(peer.events[-1], h2.events.StreamReset))
        assert not echo.grpc_port.busy


def test_a_repeated_header_block_is_read_anew_once_the_table_has_changed(echo):
    # The second use of each value is the same bytes on the wire: an index into a table that has moved.
    seconds = [1, 1, 1, 2, 2, 2, 1, 3, 3]
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        streams = [peer.call(message(b"timeout"), ("grpc-timeout", f"{count}S")) for count in seconds]
        assert [peer.result(stream) for stream in streams] == [(0, message(b"%d" % count)) for count in seconds]


def test_a_broken_call_fails_alone(echo, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        codes = {
            peer.call(b""): 3,
            peer.call(message(b"cut short")[:-1]): 3,
            peer.call(message(b"one") + message(b"two")): 3,
            peer.call(message(b"not gzip", True), ("grpc-encoding", "gzip")): 3,
            peer.call(message(b"a", True), ("grpc-encoding", "snappy")): 12,
            peer.call(struct.pack(">BI", 0, LIMIT + 1), end=False): 8,
            peer.call(message(gzip.compress(bytes(LIMIT + 1)), True), ("grpc-encoding", "gzip")): 8,
            peer.call(message(b"") * 1000): 8,
            peer.call(message(b"stalls")[:-1], end=False): 4,
            peer.call(message(b"fine")): 0,
        }
        assert {stream: peer.result(stream)[0] for stream in codes} == codes


def test_uploads_that_never_finish_are_bounded_together(echo):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        streams = [peer.call(message(bytes(LIMIT))[:-10], end=False) for _ in range(5)]
        assert peer.result(streams[-1])[0] == 14
        assert peer.ended == {streams[-1]}
        assert peer.result(peer.call(message(bytes(10_000)))) == (0, message(bytes(10_000)))


def test_a_whole_message_counts_until_its_call_has_ended(echo):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        stream = peer.call(message(b"whole"), end=False)
        peer.result(peer.call(message(b"later")))
        assert echo.grpc_port.held_bytes == len(message(b"whole"))
        peer.h2.end_stream(stream)
        assert peer.result(stream) == (0, message(b"whole"))


def test_a_small_answer_does_not_wait_for_all_of_a_large_one(echo):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, INITIAL_WINDOW_SIZE=1 << 30)
        large, small = peer.call(message(bytes(LIMIT))), peer.call(message(b"small"))
        assert peer.result(small) == (0, message(b"small"))
        assert large not in peer.ended


def test_a_reset_call_is_cancelled_and_one_too_many_is_refused(echo, monkeypatch):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        monkeypatch.setattr(http2, "MAX_STREAMS", 2)
        first, _, third = (peer.call(message(b"hang")) for _ in range(3))
        peer.until(lambda: isinstance(peer.events[-1], h2.events.StreamReset))
        assert (peer.events[-1].stream_id, peer.events[-1].error_code.name) == (third, "REFUSED_STREAM")
        wait_until(lambda: not echo.grpc_port.held_bytes)
        peer.h2.reset_stream(first)
        assert peer.result(peer.call(message(b"next"))) == (0, message(b"next"))
        assert echo.cancelled == [b"hang"]
    wait_until(lambda: len(echo.cancelled) == 2, 5)


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (frames.DataFrame(9, b"never opened").serialize(), "PROTOCOL_ERROR"),
        (frames.DataFrame(1, bytes(20_000)).serialize(), "FRAME_SIZE_ERROR"),
        (frames.HeadersFrame(1, b"\xff\xff\xff", flags=["END_HEADERS"]).serialize(), "COMPRESSION_ERROR"),
        (frames.HeadersFrame(1).serialize() + frames.PingFrame().serialize(), "PROTOCOL_ERROR"),
        (frames.HeadersFrame(1).serialize() + frames.ContinuationFrame(1, bytes(14_000)).serialize() * 5, "ENHANCE"),
        (frames.WindowUpdateFrame(0, (1 << 31) - 1).serialize(), "FLOW_CONTROL_ERROR"),
    ],
    ids=range(6),
)
def test_a_breach_of_http2_ends_that_connection_with_its_code(echo, sent, code):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        connection.sendall(sent)
        peer.until(lambda: isinstance(peer.events[-1], h2.events.ConnectionTerminated))
        assert peer.events[-1].error_code.name.startswith(code)


def test_damaged_streams_of_bytes_raise_nothing_and_leave_nothing(echo):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    for stream in (1, 3):
        client.send_headers(
            stream, [(":method", "POST"), (":scheme", "http"), (":path", "/t/Echo"), (":authority", "x")]
        )
        client.send_data(stream, message(b"body"), end_stream=True, pad_length=2)
    client.increment_flow_control_window(5)
    client.reset_stream(3)
    chance = random.Random(0)
    for port, whole, skip in ((echo.grpc, client.data_to_send(), 24), (echo.http, CHUNKED + post(b"a", *UPGRADE), 0)):
        for _ in range(1500):
            damaged = bytearray(whole)
            for _ in range(chance.randint(1, 3)):
                damaged[chance.randrange(skip, len(whole))] = chance.choice([0, 1, 4, 8, 9, chance.randrange(256)])
            with connect(port) as (connection, replies):
                connection.sendall(damaged)
                connection.shutdown(socket.SHUT_WR)
                replies.read()
    wait_until(lambda: not echo.grpc_port.connections and not echo.http_port.connections, 15)
    assert not echo.errors


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_grpcio_as_the_client(echo, compression):
    bodies = [bytes([n]) * (n * 50_000) for n in range(16)]
    with grpc.insecure_channel(f"127.0.0.1:{echo.grpc}", compression=compression) as channel:
        call = channel.unary_unary("/t/Echo")
        assert together([lambda body=body: call(body, 30) for body in bodies]) == bodies
        assert 29 < float(call(b"timeout", 30)) < 31
        refusal = call.future(b"refuse").exception()
        assert (refusal.code().name, refusal.details()) == ("INVALID_ARGUMENT", "100% of 猫\nrefused")
        assert call.future(random.Random(0).randbytes(2 * LIMIT)).exception().code().name == "RESOURCE_EXHAUSTED"
        assert channel.unary_unary("/t/Absent").future(b"").exception().code().name == "UNIMPLEMENTED"
        slow = call.future(b"slow")
        wait_until(lambda: echo.grpc_port.busy or slow.done())
        asyncio.run_coroutine_threadsafe(echo.grpc_port.stop_accepting(), echo.loop).result()
        assert slow.result() == b"slow"
        wait_until(lambda: not echo.grpc_port.connections, 5)  # told to go, it goes by itself
