"""HTTP/1.1 on a socket: pipelining, large bodies, and clients that stall or leave."""

import json
import random
import socket
import threading
import time
from itertools import pairwise

import pytest

from support.echo_ports import LIMIT, connect, running_echo, send_damaged
from support.servers import together, wait_until
from v2serve.common import shared_memory
from v2serve.server.transport import connections

pytestmark = pytest.mark.slow


@pytest.fixture
def echo(monkeypatch):
    yield from running_echo(monkeypatch)


def post(body, *lines):
    return b"\r\n".join([b"POST / HTTP/1.1", b"Host: x", b"Content-Length: %d" % len(body), *lines, b"", body])


def read_reply(replies, with_body=True):
    status = int(replies.readline().split()[1])
    headers = dict(line.strip().lower().split(b": ") for line in iter(replies.readline, b"\r\n"))
    return status, replies.read(int(headers.get(b"content-length", 0)) * with_body)


CHUNKED = (
    b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nch\r\n5;x=y\r\nunked\r\n0\r\nA: b\r\n\r\n"
)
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
    rng = random.Random(seed)
    sizes = [shared_memory.MIN_BYTES, 9, 700_000, 300_001, shared_memory.MIN_BYTES - 1, 2_000_000, 100_000]
    bodies = [(post(rng.randbytes(9)) * size)[:size] for size in sizes]
    sent = b"".join(post(body, *UPGRADE * (size == 300_001)) for body, size in zip(bodies, sizes, strict=True))
    cuts = sorted(rng.sample(range(len(sent)), 60))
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
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n", 400, "no proxy"),
        (post(b"", b"X: " + b"a" * 1_000_000), 431, "headers"),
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


@pytest.mark.parametrize(("size", "status"), [(60 << 10, 200), (65 << 10, 431), (90 << 10, 431)])
@pytest.mark.parametrize("count", [1, 1000])
def test_the_limit_on_headers_holds_however_they_fall_in_the_reads(echo, size, status, count):
    with connect(echo.http) as (connection, replies):
        connection.sendall(post(bytes(100_000)) + post(bytes(50_000), *[b"X: ".ljust(size // count - 2, b"a")] * count))
        assert [read_reply(replies)[0] for _ in range(2)] == [200, status]


def test_a_flood_of_tiny_chunks_is_read_in_slices_and_whole(echo, monkeypatch):
    turns, give_way = [], connections.Connection.give_way
    monkeypatch.setattr(connections.Connection, "give_way", lambda *given: turns.append(give_way(*given)))
    with connect(echo.http) as (connection, replies):
        connection.sendall(
            b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\na\r\n" * 200_000 + b"0\r\n\r\n"
        )
        assert (read_reply(replies), len(turns) > 1) == ((200, b"a" * 200_000), True)


def test_an_http_caller_who_leaves_is_cancelled(echo):
    with connect(echo.http) as (connection, _):
        connection.sendall(post(b"hang"))
        wait_until(lambda: echo.http_port.busy)
    wait_until(lambda: echo.cancelled == [b"hang"], 5)


def test_damaged_requests_raise_nothing_and_leave_nothing(echo):
    send_damaged(echo.http, CHUNKED + post(b"a", *UPGRADE), 0)
    wait_until(lambda: not echo.http_port.connections, 15)
    assert not echo.errors
