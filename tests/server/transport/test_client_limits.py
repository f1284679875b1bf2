"""What one client can take: of the front's time and memory, of a queue, and of its connections."""

import gzip
import json
import resource
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
import h2.connection
import psutil
import pytest

from support import grpc_client
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, together, wait_until
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class

pytestmark = pytest.mark.slow

QUEUE_BYTES, BLOB = 32 << 20, 16 << 20
FILES = 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("appetite")


@pytest.fixture(scope="module")
def server(folder):
    store = folder / "store"
    pack(store, "lab", "lab.py", {"jobQueueSize": 40, "batchSize": 4, "handler": {"trace": str(folder / "trace")}})
    pack(store, "words", "words.py")
    pack(store, "embed", "sums.py")
    few_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (FILES, FILES))
    with Server(
        store, "--max-queue-bytes", QUEUE_BYTES, "--max-request-tensors", 2000, preexec_fn=few_files
    ) as running:
        yield running


def send(server, value=1, **parameters):
    return server.infer("lab", body(tensor("x", [value]), **parameters))


def post(sent, model="lab"):
    sent = json.dumps(sent).encode()
    return (
        b"POST /v2/models/%s/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (model.encode(), len(sent))
        + sent
    )


@contextmanager
def modestly(server, seconds=2.5, megabytes=500):
    """In the CPU time and the peak memory of all the server's processes, which a busy machine does not change."""
    family = [psutil.Process(server.process.pid), *server.descendants()]

    def spent():
        return sum(sum(each.cpu_times()[:2]) for each in family)

    def peak():
        lines = (line for each in family for line in Path(f"/proc/{each.pid}/status").read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000

    for each in family:
        Path(f"/proc/{each.pid}/clear_refs").write_text("5")  # the peak starts anew
    cpu, memory = spent(), peak()
    yield
    assert spent() - cpu < seconds and peak() - memory < megabytes


def by_grpc(server, message, method="ModelInfer"):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}", compression=grpc.Compression.Gzip) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(f"/{SERVICE_NAME}/{method}")(message, 60)
        return refusal.value.code().name, refusal.value.details()


def field(number, content):
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


TEXT_ENTRY = field(1, b"text") + field(2, b"BYTES")
MESSAGES = {
    "inputs": lambda: field(1, b"absent") + field(5, b"") * 15_000_000,
    "unknown fields": lambda: field(1, b"words") + b"\x78\x00" * 15_000_000,
    "typed strings": lambda: field(1, b"words") + field(5, TEXT_ENTRY + field(5, field(8, b"") * 15_000_000)),
    "parameters": lambda: field(1, b"words") + field(5, TEXT_ENTRY + field(4, b"") * 15_000_000),
    "raw strings": lambda: field(1, b"words") + field(5, TEXT_ENTRY) + field(7, b"\1\0\0\0a" * 6_000_000),
}


@pytest.mark.parametrize("kind", MESSAGES)
def test_a_grpc_message_of_millions_of_parts_is_refused_cheaply(server, kind):
    with modestly(server):
        code, message = by_grpc(server, MESSAGES[kind]())
    assert (code, "--max-request-" in message) == ("RESOURCE_EXHAUSTED", True)


def test_a_huge_shape_and_a_huge_message_to_another_method_likewise(server):
    with modestly(server):
        assert "32 axes" in by_grpc(server, field(1, b"words") + field(5, TEXT_ENTRY + field(3, bytes(30_000_000))))[1]
        assert by_grpc(server, b"\x78\x00" * 15_000_000, "ModelMetadata")[0] == "RESOURCE_EXHAUSTED"


BODIES = {
    "texts": lambda: (
        b'{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [-1], "data": [' + b'"a",' * 7_000_000 + b'""]}]}'
    ),
    "inputs": lambda: b'{"inputs": [' + b"{}," * 10_000_000 + b"{}]}",
    "data keys": lambda: b'{"inputs": [' + b'{"data":[]},' * 2_000_000 + b"{}]}",
    "empty lists": lambda: (
        b'{"inputs": [{"name": "text", "datatype": "FP32", "data": [' + b"[]," * 10_000_000 + b"[]]}]}"
    ),
    "parameters": lambda: b'{"inputs": [], "parameters": {"a": [' + b"[[[[]]]]," * 3_000_000 + b"0]}}",
}


@pytest.mark.parametrize("kind", BODIES)
def test_json_of_millions_of_parts_is_refused_cheaply(server, kind):
    with modestly(server):
        answer = server.infer("words", BODIES[kind]())
    assert (answer.status, "--max-request-strings" in answer.error) == (413, True)


@pytest.mark.parametrize(("model", "status"), [("embed", 413), ("absent", 404)])
def test_nested_lists_on_openais_route_likewise(server, model, status):
    sent = gzip.compress(b'{"input": [' + b"[[[[[[[]]]]]]]," * 1_000_000 + b'0], "model": "%s"}' % model.encode())
    with modestly(server):
        assert server.request("POST", "/v1/embeddings", sent, {"Content-Encoding": "gzip"}).status == status


def test_small_bodies_that_inflate_are_counted_at_their_full_size(server):
    sent = gzip.compress(b'{"model": "absent", "input": "%s"}' % (b" " * 15_000_000))
    with modestly(server, seconds=6, megabytes=150):
        answers = together([partial(server.request, "POST", "/v1/embeddings", sent, {"Content-Encoding": "gzip"})] * 30)
    assert 404 in {answer.status for answer in answers} <= {404, 503}


def test_what_is_just_within_the_limits_is_answered_and_the_flag_raises_them(server):
    texts = ['{["a\\'] * 131_072
    with modestly(server, seconds=5):
        assert server.infer("words", body(tensor("text", texts)))["length"].tolist() == [5] * len(texts)
    assert server.infer("words", body(tensor("text", [*texts, "a"]))).status == 413
    statuses = [
        server.infer("words", body(*(tensor(str(n), [1]) for n in range(count)))).status for count in (2000, 2001)
    ]
    assert statuses == [400, 413]


def test_a_small_request_passes_between_the_parts_of_a_large_one(server, folder):
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.infer, "lab", body(tensor("x", list(range(512 * 40))), id="large", sleep=0.05))
        wait_until(lambda: "large" in (folder / "trace").read_text())
        assert send(server, 4, id="small")["y"].item() == 8
    assert large.result()["y"].tolist() == list(range(0, 1024 * 40, 2))
    assert "large" in (folder / "trace").read_text().partition("small")[2]


@pytest.mark.parametrize(
    "stream", [b"\x03\x00", zlib.compress(b""), b"\x00\x00\x00\xff\xff"], ids=["raw", "zlib", "blocks"]
)
def test_endless_empty_deflate_is_refused_cheaply(server, stream):
    sent = stream * (3_000_000 // len(stream))
    with modestly(server):
        answers = together([partial(server.infer, "lab", sent, {"Content-Encoding": "deflate"})] * 8)
    assert {answer.status for answer in answers} <= {400, 413}


def test_unread_replies_are_bounded_and_cost_only_those_who_do_not_read(server):
    wants_much = body(tensor("x", [1]), blob=BLOB, binary_data_output=True)
    front = psutil.Process(server.process.pid)
    before = front.memory_info().rss
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http))).sendall(post(wants_much))
        assert send(server, 21)["y"].item() == 42
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 0)
        assert front.memory_info().rss - before < QUEUE_BYTES + 150e6
        wait_until(lambda: len(server.infer("lab", wants_much).body) > BLOB, 30)


def test_unread_grpc_replies_likewise(server):
    fields = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1]}], "raw_input_contents": [bytes(8)]}
    request = message_class("ModelInferRequest")(model_name="lab", parameters={"blob": {"int64_param": BLOB}}, **fields)
    front, peer = psutil.Process(server.process.pid), h2.connection.H2Connection()
    before = front.memory_info().rss
    peer.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": f"/{SERVICE_NAME}/ModelInfer"}
    for stream in range(1, 60, 2):
        peer.send_headers(stream, [*headers.items(), ("content-type", "application/grpc")])
        peer.send_data(stream, grpc_client.message(request.SerializeToString()), end_stream=True)
    answered = server.metric("requests_total", model="lab")
    with socket.create_connection(("127.0.0.1", server.grpc)) as connection:
        connection.sendall(peer.data_to_send())
        wait_until(lambda: server.metric("requests_total", model="lab") == answered + 30)
        assert front.memory_info().rss - before < QUEUE_BYTES + 150e6


@pytest.mark.parametrize("path", ["/v2/models/lab/infer", "/v1/embeddings", "/v2/repository/models/lab/load"])
def test_unfinished_uploads_are_bounded_on_every_route_and_small_requests_pass(server, path):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 12000001\r\n\r\n".encode()
    with ExitStack() as stack, modestly(server, megabytes=150):
        for _ in range(30):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http))).sendall(head + bytes(12_000_000))
        assert send(server, 21)["y"].item() == 42
        assert server.request("POST", "/v1/embeddings", {"model": "embed", "input": "ab"}).json["data"][0][
            "embedding"
        ] == [195]


def test_a_connection_that_floods_the_queue_starves_no_other(server, folder):
    fields = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1]}], "raw_input_contents": [bytes(8)]}
    flood = message_class("ModelInferRequest")(model_name="lab", id="flood", **fields).SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel, ThreadPoolExecutor(4) as pool:
        pool.submit(send, server, id="gate", hold=str(folder / "gate"))
        wait_until(lambda: "gate" in (folder / "trace").read_text())
        calls = [channel.unary_unary(f"/{SERVICE_NAME}/ModelInfer").future(flood, 60) for _ in range(100)]
        wait_until(lambda: sum(call.done() for call in calls) == 60)
        others = [pool.submit(send, server, n, id="other") for n in range(3)]
        wait_until(lambda: sum(call.done() for call in calls) == 63)
        (folder / "gate").touch()
        assert [other.result()["y"].item() for other in others] == [0, 2, 4]
        assert sum(call.code() == grpc.StatusCode.OK for call in calls) == 37
    assert (folder / "trace").read_text().partition("gate\n")[2].split()[:4] == ["flood", "other", "other", "other"]


@pytest.mark.parametrize(
    "opening", [b"", b"POST /v2/models/lab/infer HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"]
)
def test_idle_connections_lock_out_neither_probes_nor_a_new_worker(server, opening):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    worker = psutil.Process(send(server)["pid"].item())
    with ExitStack() as stack:
        for _ in range(FILES + 100):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http))).sendall(opening)
        assert server.get("/v2/health/live").status == 200
        assert grpc_client.call(server, "ServerLive").live
        worker.kill()
        assert send(server, 21)["y"].item() == 42


def test_the_soft_limit_on_files_is_raised(store):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with Server(
        store, wait=False, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NOFILE, (FILES, hard))
    ) as server:
        assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] == min(hard, 65536)
