"""Stopping. A client is either refused or answered: a reset would not tell it whether its request had run."""

import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import hpack
import numpy as np
import pytest
from hyperframe import frame as frames

from support import grpc_client
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, is_running, wait_until
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class
from v2serve.server.transport.http2 import PREFACE

pytestmark = pytest.mark.slow

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"
LARGEST = (1 << 31) - 1


def send(server, **parameters):
    return server.infer("lab", body(tensor("x", [3]), **parameters))


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def refuses(port):
    with socket.socket() as knock:
        return knock.connect_ex(("127.0.0.1", port))


def read_all(connection):
    with connection.makefile("rb") as replies:
        return replies.read()


def opening_call(method, **fields):
    """All that a new connection sends for one call. By hand, as the h2 package reads nothing after a GOAWAY."""
    data = grpc_client.message(message_class(f"{method}Request")(**fields).SerializeToString())
    target = {":method": "POST", ":scheme": "http", ":path": f"/{SERVICE_NAME}/{method}"}
    headers = hpack.Encoder().encode(target | {"content-type": "application/grpc"})
    sent = [
        frames.SettingsFrame(settings={frames.SettingsFrame.INITIAL_WINDOW_SIZE: LARGEST}),
        frames.WindowUpdateFrame(0, LARGEST - 65535),
        frames.HeadersFrame(1, headers, flags=["END_HEADERS"]),
        *(frames.DataFrame(1, data[start : start + 16384]) for start in range(0, len(data), 16384)),
        frames.DataFrame(1, flags=["END_STREAM"]),
    ]
    return PREFACE + b"".join(frame.serialize() for frame in sent)


def read_call(connection, method, on_frame=lambda frame: None):
    data = bytearray()
    with connection.makefile("rb") as replies:
        while True:
            frame, size = frames.Frame.parse_frame_header(memoryview(replies.read(9)))
            frame.parse_body(memoryview(replies.read(size)))
            if "END_STREAM" in frame.flags:
                return message_class(f"{method}Response").FromString(bytes(data[5:]))
            if isinstance(frame, frames.DataFrame):
                data += frame.data
            on_frame(frame)


def test_sigterm_goes_unready_keeps_accepting_finishes_and_exits_0(engine, store, tmp_path):
    gate = tmp_path / "gate"
    with Server(store, "--drain-delay", 3, engine=engine) as server, ThreadPoolExecutor(3) as pool:
        family = server.descendants()
        calls = [pool.submit(send, server, hold=str(gate))]
        inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [3]}}]
        held = {"hold": {"string_param": str(gate)}}
        by_grpc = pool.submit(grpc_client.call, server, "ModelInfer", model_name="lab", inputs=inputs, parameters=held)
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 2)
        server.process.terminate()
        wait_until(lambda: server.get("/v2/health/ready").status == 503)
        calls.append(pool.submit(send, server))
        wait_until(lambda: refuses(server.http))
        gate.touch()
        assert [call.result()["y"].tolist() for call in calls] == [[6], [6]]
        assert list(by_grpc.result().outputs[0].contents.int64_contents) == [6]
        assert server.process.wait(30) == 0
        wait_until(lambda: not any(map(is_running, family)), 5)
        assert "Traceback" not in server.log


def test_connections_that_the_kernel_has_queued_are_answered(tmp_path):
    with Server(tmp_path, "--model-control") as server, ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        rest, grpc = ([stack.enter_context(connect(port)) for _ in range(100)] for port in (server.http, server.grpc))
        for connection in rest:
            connection.sendall(LIVE)
        for connection in grpc:
            connection.sendall(opening_call("ServerLive"))
        server.process.terminate()
        server.process.send_signal(signal.SIGCONT)
        assert [read_call(connection, "ServerLive").live for connection in grpc] == [True] * 100
        assert [connection.recv(12) for connection in rest] == [b"HTTP/1.1 200"] * 100
        stack.close()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("attempt", range(5))
def test_clients_that_keep_connecting_are_answered_until_they_are_refused(tmp_path, attempt):
    answered = Counter()

    def keep_asking(client):
        with pytest.raises(ConnectionRefusedError):
            for _ in range(20_000):
                assert server.get("/v2/health/live").status == 200
                answered[client] += 1

    with Server(tmp_path, "--model-control") as server, ThreadPoolExecutor(16) as pool:
        clients = pool.map(keep_asking, range(16))
        wait_until(lambda: len(answered) == 16, 20)
        server.process.terminate()
        list(clients)
        assert server.process.wait(30) == 0


def test_a_new_connection_has_time_to_send_but_a_silent_one_holds_nothing_up(store):
    with Server(store) as server, connect(server.http) as rest, connect(server.grpc) as grpc, connect(server.http):
        server.process.terminate()
        wait_until(lambda: refuses(server.http) and refuses(server.grpc))
        time.sleep(1)
        rest.sendall(b"GET /v2/models/lab/ready HTTP/1.1\r\nHost: x\r\n\r\n")
        assert read_all(rest).startswith(b"HTTP/1.1 200")
        inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [3]}}]
        grpc.sendall(opening_call("ModelInfer", model_name="lab", inputs=inputs))
        seen = []
        assert read_call(grpc, "ModelInfer", seen.append).outputs[0].contents.int64_contents == [6]
        assert frames.GoAwayFrame in map(type, seen), "it was not told to take its next call elsewhere"
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def test_a_grpc_answer_that_is_still_on_its_way_survives_the_clients_pings(store):
    values = np.arange(50_000)
    inputs = [{"name": "x", "datatype": "INT64", "shape": [len(values)]}]

    def dawdle(frame):
        time.sleep(0.015)
        connection.sendall(frames.PingFrame().serialize())

    with Server(store) as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", server.grpc))
        connection.sendall(
            opening_call("ModelInfer", model_name="lab", inputs=inputs, raw_input_contents=[values.tobytes()])
        )
        wait_until(lambda: server.metric("requests_total", model="lab", outcome="ok"))
        server.process.terminate()
        assert read_call(connection, "ModelInfer", dawdle).raw_output_contents[0] == (2 * values).tobytes()
        connection.close()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_sigterm_does_not_wait_for_ever_on_a_stuck_request(store):
    with Server(store) as server, ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(send, server, sleep=100)
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 1)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert stuck.result().status == 503


def test_sigterm_while_loading(engine, tmp_path):
    pack(tmp_path / "store", "lab", "lab.py", {"handler": {"wait_for": str(tmp_path / "never")}})
    with Server(tmp_path / "store", engine=engine, wait=False) as server:
        server.wait_for(lambda: any(child.ppid() != server.process.pid for child in server.descendants()))
        family = server.descendants()
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: not any(map(is_running, family)), 5)


def test_killing_the_front_leaves_nothing_behind_even_mid_forward(engine, store, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    with (
        Server(store, engine=engine, env={**os.environ, "TMPDIR": str(scratch)}) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(send, server, sleep=100)
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 1)
        family = server.descendants()
        assert list(scratch.glob("v2serve-*"))
        server.process.kill()
        wait_until(lambda: not any(map(is_running, family)) and not list(scratch.glob("v2serve-*")), 10)
