"""Streams on a real server, of both kinds, with and without feeders."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from itertools import islice

import grpc
import psutil
import pytest

from support import ROOT
from support.bodies import body, tensor
from support.packing import V2SERVE, pack
from support.servers import Server, events, together, wait_until
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class

pytestmark = pytest.mark.slow

ENDLESS = 1 << 60
MODELS = {"yielding": ("Yielding", 0), "stepping": ("Stepping", 0), "fed": ("Stepping", 2)}
each_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    for name, (kind, feeders) in MODELS.items():
        settings = {"feeders": feeders, "responseTimeout": 2, "batchSize": 4, "handler": {"trace": str(folder / name)}}
        pack(folder / "store", name, f"counting.py:{kind}", settings)
    pack(folder / "store", "speller", "speller.py")
    pack(folder / "store", "echo", "echo.py")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder / "store") as running:
        yield running


def stream(server, model, start, count, **parameters):
    return events(server, f"/v2/models/{model}/generate_stream", {"start": start, "count": count, **parameters})


def numbers(chunks):
    return [chunk.get("n", chunk.get("error")) for chunk in chunks]


def joined(server, model, start, count, **parameters):
    return server.infer(model, body(tensor("start", [start]), tensor("count", [count]), **parameters))


def unread(server, model, start, count, version="1.1", **parameters):
    connection, text = (
        socket.create_connection(("127.0.0.1", server.http), 30),
        json.dumps({"start": start, "count": count, **parameters}),
    )
    head = f"POST /v2/models/{model}/generate_stream HTTP/{version}\r\nHost: x\r\nConnection: close"
    connection.sendall(f"{head}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return connection


@each_model
def test_each_caller_gets_its_own_chunks_and_a_failure_is_its_last_event(server, model):
    acts = {1: "raise", 4: "refuse", 6: "finish"}
    calls = [
        lambda n=n: numbers(stream(server, model, 100 * n, 4 + n, sleep=0.01, act=acts.get(n, ""), at=3))
        for n in range(8)
    ]
    whole, *streams = server.share_forwards(model, [partial(joined, server, model, 7, 5, sleep=0.01), *calls])
    assert whole["n"].tolist() == [[7, 8, 9, 10, 11]]
    errors = {
        1: "the handler failed with ValueError; the server's log has the traceback",
        4: "no more of 400",
        6: "finish refuses it",
    }
    assert streams == [
        [*range(100 * n, 100 * n + 3), errors[n]] if n in acts else list(range(100 * n, 101 * n + 4)) for n in range(8)
    ]


def test_an_error_before_the_first_chunk_has_its_own_status(server):
    def post(model, **fields):
        return server.request("POST", f"/v2/models/{model}/generate_stream", fields)

    assert (post("stepping", start=1, count=3, act="refuse").status, post("absent", text_input="a").status) == (
        400,
        404,
    )
    assert "missing input 'count'" in post("stepping", start=1).error and "text_input" in post("speller").error


@each_model
def test_a_caller_who_leaves_frees_its_row_and_a_newcomer_does_not_wait_for_it(server, folder, model):
    with closing(stream(server, model, 777_000, ENDLESS, sleep=0.05)) as endless:
        assert numbers(islice(endless, 2)) == [777_000, 777_001]
        assert numbers(stream(server, model, 5, 2)) == [5, 6]
        steps = (folder / model).read_text().count("777000")
    wait_until(lambda: server.metric("requests_in_flight", model=model) == 0)
    assert numbers(stream(server, model, 5, 4, sleep=0.05)) == [5, 6, 7, 8]
    assert (folder / model).read_text().count("777000") <= steps + 2


@each_model
def test_a_stream_waits_for_a_slow_reader_and_loses_nothing(server, folder, model):
    with unread(server, model, 555_000, 600, blob=100_000) as connection:
        time.sleep(3 if model == "yielding" else 0.5)  # the first is longer than responseTimeout
        assert 0 < (folder / model).read_text().count("555000") < 400
        text = connection.makefile("rb").read()
    assert text.count(b'data: {"n"') == 600 and text.endswith(b"\r\n0\r\n\r\n") and b"error" not in text


@each_model
def test_those_who_stop_reading_hold_a_bounded_buffer_and_no_one_back(server, model):
    front = psutil.Process(server.process.pid)
    before = front.memory_info().rss
    stalled = [unread(server, model, n, ENDLESS, blob=100_000) for n in range(5)]  # more than batchSize
    try:
        assert numbers(stream(server, model, 0, 500)) == list(range(500))
        assert front.memory_info().rss - before < 5 * 40e6
        if model != "yielding":  # its rows cannot wait while others step
            assert b'data: {"error": "the stream was cut off' in stalled[0].makefile("rb").read()[-300:]
    finally:
        for connection in stalled:
            connection.close()


def test_the_timeout_bounds_a_step_and_a_deadline_the_whole(server):
    path, asked = "/v2/models/yielding/generate_stream", {"start": 0, "count": 9, "sleep": 0.3}
    calls = [lambda: numbers(stream(server, "stepping", 0, 9, sleep=0.3))]
    calls += [lambda: numbers(stream(server, "fed", 0, 3, act="hang", at=1))]
    calls += [lambda: numbers(events(server, path, asked, {"X-Request-Timeout-Ms": "1000"}))]
    long, hung, late = together(calls)
    assert long == list(range(9)) and hung[0] == 0 and "died or hung" in hung[1]
    assert late[0] == 0 and "deadline passed" in late[-1]


@each_model
def test_a_death_in_mid_stream_is_an_error_event_and_the_next_stream_is_served(server, model):
    with closing(stream(server, model, 0, ENDLESS, sleep=0.01)) as innocent:
        next(innocent)
        endings = [numbers(stream(server, model, 3, 9, act="die", at=2, sleep=0.02)) for _ in range(3)]
        assert "died or hung" in numbers(innocent)[-1]
    assert all(ending[0] == 3 and "died or hung" in ending[-1] for ending in endings)
    assert numbers(stream(server, model, 1, 2)) == [1, 2]


def test_text_routes_serve_any_handler_of_text(server):
    assert server.request("POST", "/v2/models/speller/generate", {"text_input": "cat"}).json["text_output"] == "cat"
    chunks = events(server, "/v2/models/speller/generate_stream", {"text_input": "cat"})
    assert [item["text_output"] for item in chunks] == ["c", "a", "t"]
    reply = server.request("POST", "/v1/completions", {"model": "speller", "prompt": "hi", "stream": True})
    *chunks, end = reply.body.decode().removesuffix("\n\n").split("\n\n")
    choices = [json.loads(item[6:])["choices"][0] for item in chunks]
    assert [(item["text"], item["finish_reason"]) for item in choices] == [("h", None), ("i", None), ("", "stop")]
    assert end == "data: [DONE]"
    chat = {"model": "speller", "messages": [{"role": "user", "content": "hi"}]}
    assert "no chat template" in server.request("POST", "/v1/chat/completions", chat).error["message"]


def test_infer_streams_when_the_accept_header_prefers_events(server):
    sent = body(tensor("start", [5]), tensor("count", [3]))
    accept = {"Accept": "text/event-stream; charset=utf-8, application/json;q=0.5"}
    chunks = events(server, "/v2/models/yielding/infer", sent, accept)
    assert [chunk["outputs"][0]["data"] for chunk in chunks] == [[5], [6], [7]]


def test_http_1_0_gets_events_that_end_with_the_connection(server):
    with unread(server, "stepping", 1, 2, version="1.0") as connection:
        head, _, rest = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"chunked" not in head and [json.loads(item[6:])["n"] for item in rest.split(b"\n\n")[:-1]] == [1, 2]


def test_the_command_prints_each_chunk_as_it_comes(server):
    command = [
        V2SERVE,
        "infer",
        "stepping",
        "start=5",
        f"count={ENDLESS}",
        "-p",
        "sleep=0.2",
        "-p",
        "act=refuse",
        "-p",
        "at=3",
    ]
    with subprocess.Popen(
        [*command, "--url", f"127.0.0.1:{server.http}"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as running:
        assert [running.stdout.readline() for _ in range(2)] == ["n  INT64 [1]\n", "  [5]\n"] and running.poll() is None
        assert "no more of 5" in running.stderr.read() and running.wait() == 1


def test_tritonclients_stream(server):
    script = ROOT / "tests/support/triton_stream_check.py"
    done = subprocess.run([sys.executable, script, f"127.0.0.1:{server.grpc}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def two_way(channel, requests):
    reply = message_class("ModelStreamInferResponse").FromString
    method = channel.stream_stream(f"/{SERVICE_NAME}/ModelStreamInfer", lambda item: item.SerializeToString(), reply)
    return method(iter(requests), timeout=100)


@pytest.mark.parametrize(("count", "size"), [(60, 1 << 20), (3000, 1)])
def test_a_two_way_stream_goes_on_past_its_window_and_keeps_its_order(server, count, size):
    inputs = [{"name": "in_UINT8", "datatype": "UINT8", "shape": [1, size]}]
    fields = {"model_name": "echo", "inputs": inputs, "raw_input_contents": [bytes(size)]}
    requests = (message_class("ModelInferRequest")(id=str(n), **fields) for n in range(count))
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        seen = [(item.infer_response.id, item.error_message) for item in two_way(channel, requests)]
    assert seen == [(str(n), "") for n in range(count)]


def test_sigterm_lets_streams_finish_and_ends_an_idle_call(server):
    def idle():
        wait_until(lambda: server.process.poll() is not None)
        yield from ()

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        call, chunks = two_way(channel, idle()), stream(server, "fed", 0, 10, sleep=0.1)
        assert numbers(islice(chunks, 2)) == [0, 1]
        server.process.send_signal(signal.SIGTERM)
        assert numbers(chunks) == list(range(2, 10))
        assert call.code().name == "UNAVAILABLE" and server.process.wait(15) == 0
