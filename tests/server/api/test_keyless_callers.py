"""Callers with no key: what they can make a server with keys hold, and which web pages a server with none answers."""

import gzip
import socket
import struct
from contextlib import ExitStack, closing, suppress

import grpc
import hpack
import psutil
import pytest
from hyperframe.frame import ContinuationFrame, DataFrame, HeadersFrame, PingFrame, SettingsFrame

from support.bodies import body, tensor
from support.grpc_client import message
from support.packing import pack
from support.servers import Server
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, TORCHSERVE_SERVICE, message_class
from v2serve.server.transport.http2 import PREFACE
from v2serve.server.transport.keyless import KEYLESS_BYTES

pytestmark = pytest.mark.slow

KEY, PAGE = "5c1e97d04b7a83f2", "https://app.example"
METADATA = [("authorization", f"Bearer {KEY}")]
LIVE, INFER, WATCH = f"/{SERVICE_NAME}/ServerLive", f"/{SERVICE_NAME}/ModelInfer", "/grpc.health.v1.Health/Watch"
VALUES = 100_000
LARGE = message_class("ModelInferRequest")(
    model_name="lab",
    inputs=[{"name": "x", "datatype": "INT64", "shape": [VALUES]}],
    raw_input_contents=[struct.pack("<q", 21) * VALUES],
).SerializeToString()
LONG_SERVICE = b"\x0a\xc0\x9a\x0c" + b"s" * 200_000


def calls(path, data, count, ends=True, fields=(), window=65535):
    """The bytes of an HTTP/2 connection that makes the same call many times."""
    opening = [(":method", "POST"), (":scheme", "http"), (":path", path), ("content-type", "application/grpc")]
    encoder, frames = hpack.Encoder(), [SettingsFrame(settings={SettingsFrame.INITIAL_WINDOW_SIZE: window})]
    for stream in range(1, 2 * count, 2):
        frames.append(HeadersFrame(stream, encoder.encode([*opening, *fields], huffman=False), flags=["END_HEADERS"]))
        frames += [DataFrame(stream, data[start : start + 16384]) for start in range(0, len(data), 16384)]
        if ends:
            frames.append(DataFrame(stream, flags=["END_STREAM"]))
    return PREFACE + b"".join(frame.serialize() for frame in frames)


def unfinished_headers():
    frames = [HeadersFrame(1, bytes(16000)), *[ContinuationFrame(1, bytes(16000))] * 3]
    return PREFACE + b"".join(frame.serialize() for frame in frames)


# By name: the port, how many connections, and what each sends. None of them reads.
FLOODS = {
    "unfinished probes": ("grpc", 10, lambda: calls(LIVE, message(bytes(250_000))[:-1], 40, ends=False)),
    "watches": ("grpc", 5, lambda: calls(WATCH, message(b""), 3000, window=0)),
    "watches of long names": ("grpc", 10, lambda: calls(WATCH, message(LONG_SERVICE), 50)),
    "compressed watches": (
        "grpc",
        10,
        lambda: calls(WATCH, message(gzip.compress(LONG_SERVICE), True), 60, fields=[("grpc-encoding", "gzip")]),
    ),
    "probes with long headers": ("grpc", 10, lambda: calls(LIVE, b"", 600, False, [("x-long", "x" * 15000)])),
    "refused calls": ("grpc", 20, lambda: calls(INFER, message(bytes(4_000_000))[:-1], 1, ends=False)),
    "unknown methods": ("grpc", 20, lambda: calls("/no/Such", message(bytes(4_000_000))[:-1], 1, ends=False)),
    "unfinished header blocks": ("grpc", 600, unfinished_headers),
    "pings": ("grpc", 4, lambda: PREFACE + PingFrame(0, b"12345678").serialize() * 30_000),
    "unfinished heads": ("http", 100, lambda: b"GET /ping HTTP/1.1\r\nHost: x\r\n" + b"ab: cd\r\n" * 7000),
    "bodies of probes": (
        "http",
        20,
        lambda: b"POST /ping HTTP/1.1\r\nHost: x\r\nContent-Length: 8000000\r\n\r\n" + bytes(7 << 20),
    ),
    "pipelined probes": ("http", 40, lambda: b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n" * 1000),
    "unread metrics": ("metrics", 20, lambda: b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 100),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("keyless") / "store", "lab", "lab.py").parent


@pytest.fixture(scope="module")
def keyed(store):
    (store.parent / "keys").write_text(KEY)
    flags = ["--api-key-file", store.parent / "keys", "--max-queue-bytes", 2 << 20, "--max-connections", 700]
    with Server(store, *flags) as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        with channel(server) as warming:
            assert_keyed_calls_and_probes_are_answered(server, warming)
        server.idle_bytes = psutil.Process(server.process.pid).memory_info().rss
        yield server


@pytest.fixture(scope="module")
def keyless(store):
    """An admin's keys close nothing but the changing of models."""
    (store.parent / "admins").write_text(KEY)
    with Server(store, "--cors-origin", PAGE, "--admin-key-file", store.parent / "admins") as server:
        yield server


def channel(server):
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc}", [("grpc.use_local_subchannel_pool", 1)])


def flood(stack, port, count, sent):
    for _ in range(count):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        with suppress(ConnectionError):  # it has been evicted
            connection.sendall(sent)


def assert_keyed_calls_and_probes_are_answered(server, keyed_channel):
    reply = message_class("ModelInferResponse").FromString(keyed_channel.unary_unary(INFER)(LARGE, 60, METADATA))
    assert reply.raw_output_contents[0] == struct.pack("<q", 42) * VALUES
    assert server.infer("lab", body(tensor("x", [21] * VALUES)))["y"].tolist() == [42] * VALUES
    assert server.request("GET", "/v2/health/ready", headers={"Authorization": ""}).status == 200
    assert b"v2serve_" in server.request("GET", "/metrics", headers={"Authorization": ""}, port=server.metrics).body
    with channel(server) as probing:
        assert probing.unary_unary(LIVE)(b"", 60) == b"\x08\x01"


@pytest.mark.parametrize("name", FLOODS)
def test_a_keyless_flood_holds_little_and_costs_nobody_an_answer(keyed, name):
    port, count, make = FLOODS[name]
    with ExitStack() as stack:
        keyed_channel = stack.enter_context(channel(keyed))
        watch = keyed_channel.unary_stream(WATCH)(b"", 120, METADATA)
        assert next(watch) == b"\x08\x01"
        flood(stack, getattr(keyed, port), count, make())
        assert_keyed_calls_and_probes_are_answered(keyed, keyed_channel)
        grown = psutil.Process(keyed.process.pid).memory_info().rss - keyed.idle_bytes
        assert grown < 4 * KEYLESS_BYTES  # the allocator keeps some of what earlier floods freed
        assert watch.is_active()
    assert "Traceback" not in keyed.log


def test_keyless_connections_make_way_for_keyed_ones(keyed):
    sent = b'{"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [21]}]}'
    with ExitStack() as stack:
        upload = stack.enter_context(closing(keyed.connect()))
        upload.request("GET", "/v2", headers=keyed.headers)
        upload.getresponse().read()
        upload.request("POST", "/v2/models/lab/infer", sent[:10], keyed.headers | {"Content-Length": len(sent)})
        flood(stack, keyed.grpc, 800, calls(WATCH, message(b""), 1, window=0))
        assert_keyed_calls_and_probes_are_answered(keyed, stack.enter_context(channel(keyed)))
        upload.send(sent[10:])
        assert b"[42]" in upload.getresponse().read()


@pytest.mark.parametrize("kind", ["keyed", "keyless"])
def test_a_probe_is_refused_once_it_announces_more_than_a_probe_needs(request, kind):
    server = request.getfixturevalue(kind)
    for method in (LIVE, WATCH, f"/{TORCHSERVE_SERVICE}/Ping"):
        with socket.create_connection(("127.0.0.1", server.grpc), timeout=30) as connection:
            connection.sendall(calls(method, struct.pack(">BI", 0, (256 << 10) + 1), 1, ends=False))
            received = b""
            while b"grpc-message" not in received:
                received += connection.recv(1000) or pytest.fail("it hung up")
            assert b"grpc-status\x018" in received


def grpc_error(server, method, metadata):
    with channel(server) as calling:
        try:
            next(calling.unary_stream(method)(LARGE if method == INFER else b"", 30, metadata))
        except grpc.RpcError as error:
            return error.code().name, "--cors-origin" in error.details()
    return None


def test_a_keyless_server_refuses_a_foreign_page_on_every_call(keyless):
    rebound = f"page.example:{keyless.http}"
    routes = ["POST /v2/models/lab/infer", "POST /predictions/lab", "POST /v1/embeddings", "GET /v2/health/live"]
    routes += ["GET /ping", "GET /v2serve/status", "GET /models", "GET /nowhere", "OPTIONS /v2/models/lab/infer"]
    places = [(keyless.http, route) for route in routes]
    places += [(keyless.metrics, "GET /metrics"), (keyless.metrics, "GET /v2/health/ready")]
    for origin in (f"http://{rebound}", "null", "", "http://localhost:1", f"{PAGE}.page.example"):
        for port, route in places:
            answer = keyless.request(*route.split(), b"{}", {"Origin": origin, "Host": rebound}, port)
            assert (answer.status, b"--cors-origin" in answer.body) == (403, True), (origin, route)
        for method in (LIVE, INFER, WATCH):
            assert grpc_error(keyless, method, [("origin", origin)]) == ("PERMISSION_DENIED", True)


def test_it_answers_an_allowed_page_its_own_and_callers_with_no_origin(keyless):
    for headers in ({"Host": "any.example"}, {"Origin": PAGE}, {"Origin": f"http://127.0.0.1:{keyless.http}"}):
        assert keyless.infer("lab", body(tensor("x", [21])), headers)["y"].tolist() == [42]
    assert grpc_error(keyless, INFER, [("origin", PAGE)]) is None


def test_with_keys_a_foreign_page_needs_one_even_for_the_open_routes(keyed):
    page = {"Origin": "http://page.example"}
    assert keyed.infer("lab", body(tensor("x", [21])), page)["y"].tolist() == [42]
    assert keyed.request("GET", "/metrics", headers=page | {"Authorization": ""}, port=keyed.metrics).status == 403
