"""gRPC on a socket. The h2 package is the strict client: it raises at any breach of HTTP/2."""

import asyncio
import gzip
import random
import struct
from collections import defaultdict

import grpc
import h2.connection
import h2.events
import h2.settings
import pytest
from hyperframe import frame as frames

from support.echo_ports import LIMIT, connect, running_echo, send_damaged
from support.grpc_client import message
from support.servers import together, wait_until
from v2serve.common import shared_memory
from v2serve.server.transport import connections, http2

pytestmark = pytest.mark.slow

GRPC = ("content-type", "application/grpc")


@pytest.fixture
def echo(monkeypatch):
    yield from running_echo(monkeypatch)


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
        self.h2.send_headers(stream, [*opening, GRPC, *fields], **priority)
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
    rng = random.Random(0)
    bodies = [b"", b"slow", *(rng.randbytes(rng.randrange(largest)) for _ in range(20))]
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, step, **settings)
        streams = [peer.call(message(body), pad_length=rng.choice([None, 0, 200])) for body in bodies]
        streams.append(peer.call(message(b"long headers"), ("x-long", "~" * 30_000)))
        assert [peer.result(stream) for stream in streams] == [(0, message(b)) for b in [*bodies, b"long headers"]]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("step", [1 << 30, 50_001])
def test_runs_of_equal_frames_are_put_together_wherever_the_message_ends(echo, monkeypatch, step, shared):
    if not shared:
        monkeypatch.setattr(shared_memory, "slots", lambda: None)
    rng = random.Random(0)
    # With its prefix of 5 bytes, the second of each three fills its last frame exactly.
    cases = [(frame, rng.randbytes(6 * 16384 - 5 + more)) for frame in (64, 4096, 16384) for more in (-1, 0, 1)]
    cases.append((3, rng.randbytes(shared_memory.MIN_BYTES)))
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection, step)
        streams = [peer.call(message(body), frame=frame) for frame, body in cases]
        twice = peer.call(2 * message(rng.randbytes(100_000)))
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
            stream, [(":method", "POST"), (":scheme", "http"), (":path", "/t/Echo"), (":authority", "x"), GRPC]
        )
        client.send_data(stream, message(b"body"), end_stream=True, pad_length=2)
    client.increment_flow_control_window(5)
    client.reset_stream(3)
    send_damaged(echo.grpc, client.data_to_send(), 24)
    wait_until(lambda: not echo.grpc_port.connections, 15)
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


def test_a_flood_of_tiny_frames_is_read_in_slices_and_whole(echo, monkeypatch):
    turns, give_way = [], connections.Connection.give_way
    monkeypatch.setattr(connections.Connection, "give_way", lambda *given: turns.append(give_way(*given)))
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        peer.result(peer.call(message(b"before")))
        connection.sendall(frames.PriorityFrame(1).serialize() * 200_000)
        assert (peer.result(peer.call(message(b"after"))), len(turns) > 1) == ((0, message(b"after")), True)


@pytest.mark.parametrize(
    ("changed", "sent", "status", "code", "words"),
    [
        ({":method": "GET"}, message(b"a"), 405, 13, "is a POST"),
        ({":method": "PUT"}, message(b"a"), 405, 13, "is a POST"),
        ({"content-type": None}, message(b"a"), 415, 3, "application/grpc"),
        ({"content-type": "text/plain"}, message(b"a"), 415, 3, "application/grpc"),
        ({"grpc-timeout": "5"}, message(b"a"), 200, 13, "grpc-timeout"),
        ({"grpc-timeout": "123456789S"}, message(b"a"), 200, 13, "grpc-timeout"),
        ({}, message(gzip.compress(b"a"), True), 200, 13, "grpc-encoding"),
        ({"grpc-encoding": "identity"}, message(gzip.compress(b"a"), True), 200, 13, "grpc-encoding"),
        ({"grpc-encoding": "gzip"}, b"\2" + message(gzip.compress(b"a"))[1:], 200, 13, "0 or 1"),
    ],
    ids=range(9),
)
def test_a_call_that_breaks_grpcs_protocol_is_refused_alone(echo, changed, sent, status, code, words):
    with connect(echo.grpc) as (connection, _):
        peer = Peer(connection)
        headers = {":method": "POST", ":scheme": "http", ":path": "/t/Echo", ":authority": "x"} | dict([GRPC]) | changed
        peer.h2.send_headers(1, [(name, value) for name, value in headers.items() if value])
        peer.h2.send_data(1, sent, end_stream=True)
        assert (peer.result(1), int(peer.headers[1][b":status"])) == ((code, b""), status)
        assert words.encode() in peer.headers[1][b"grpc-message"]
        assert peer.result(peer.call(message(b"next"))) == (0, message(b"next"))
