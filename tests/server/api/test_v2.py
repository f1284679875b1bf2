"""The V2 protocol, on both transports and both engines."""

import asyncio
import gzip
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import kserve
import numpy as np
import psutil
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from support import ROOT, grpc_client
from support.bodies import body, pack_bytes, tensor
from support.packing import pack, v2serve
from support.servers import Server, together
from support.wire import CASES, check_case, encode_case

pytestmark = pytest.mark.slow

LIMIT = 8_000_000
X = {"name": "x", "datatype": "INT64", "shape": [2], "contents": {"int64_contents": [1, 2]}}


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    store = tmp_path_factory.mktemp("protocol") / "store"
    pack(store, "echo", "echo.py")
    pack(store, "words", "words.py", bundle=True)
    pack(store, "lab", "lab.py", {"handler": {"factor": 9}}, version="1.9").rename(store / "older.mar")
    pack(store, "lab", "lab.py", version="1.10")
    with Server(store, "--max-request-bytes", LIMIT, engine=engine) as running:
        yield running


def test_wire_cases_all_at_once(server):
    answers = together([partial(server.infer, case.get("model", "echo"), *encode_case(case)) for case in CASES])
    for case, answer in zip(CASES, answers, strict=True):
        check_case(case, answer)


def test_the_shared_checker(server, shared):
    done = subprocess.run(
        [sys.executable, shared / "wire/check.py", f"127.0.0.1:{server.http}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


TYPED = {
    "BOOL": "bool",
    "INT32": "int",
    "INT64": "int64",
    "UINT8": "uint",
    "UINT64": "uint64",
    "FP32": "fp32",
    "FP64": "fp64",
}


def as_raw(datatype, data):
    if datatype == "BYTES":
        return pack_bytes([text.encode() for text in data])
    return np.array(data, datatype.lower().replace("fp", "float")).tobytes()


def over_grpc(case):
    """The case as gRPC's fields, or None if it is about JSON or HTTP alone."""
    only_json = (
        "ragged",
        "null",
        "fraction",
        "word in",
        "cut-off",
        "empty body",
        "V1",
        "byte order",
        "bare string",
        "whole floats",
    )
    if "tail" in case or any(words in case["name"] for words in only_json) or "reply_tail" in case:
        return None
    sent = json.loads(case["body"])
    inputs, raw = [], []
    for entry in sent["inputs"]:
        datatype, data = entry["datatype"].upper(), np.array(entry.pop("data"), object).reshape(-1).tolist()
        if datatype == "FP16":
            raw.append(as_raw(datatype, data))
        elif datatype == "BYTES":
            entry["contents"] = {"bytes_contents": [text.encode() for text in data]}
        else:
            entry["contents"] = {f"{TYPED.get(datatype, 'fp32')}_contents": data}
        inputs.append(entry)
    return {"model_name": case.get("model", "echo"), **sent, "inputs": inputs, "raw_input_contents": raw}


def test_wire_cases_over_grpc(server):
    applying = [(case, fields) for case in CASES if (fields := over_grpc(case))]
    assert len(applying) >= 35
    for case, fields in applying:
        if "status" in case:
            code, details = grpc_client.failure(server, "ModelInfer", **fields)
            assert code == {400: "INVALID_ARGUMENT", 404: "NOT_FOUND"}[case["status"]], case["name"]
            assert all(word in details for word in case["mentions"])
            continue
        reply = grpc_client.call(server, "ModelInfer", **fields)
        assert bool(reply.raw_output_contents) == bool(fields["raw_input_contents"])
        got = {}
        for index, output in enumerate(reply.outputs):
            values = [value for _, listed in output.contents.ListFields() for value in listed]
            raw = pack_bytes(values) if output.datatype == "BYTES" else as_raw(output.datatype, values)
            got[output.name] = [output.datatype, list(output.shape), (reply.raw_output_contents or {index: raw})[index]]
        assert got == {name: [kind, shape, as_raw(kind, data)] for name, (kind, shape, data) in case["outputs"].items()}
        assert reply.id == case.get("id", "")


def test_all_five_kinds_of_grpc_parameter_at_every_level(server):
    values = {"bool": True, "int64": -3, "string": "é", "double": 0.25, "uint64": 2**64 - 1}
    parameters = {kind: {f"{kind}_param": value} for kind, value in values.items()}
    outputs = [{"name": "y", "parameters": parameters}]
    inputs = [{**X, "parameters": parameters}]
    reply = grpc_client.call(
        server, "ModelInfer", model_name="lab", inputs=inputs, outputs=outputs, parameters=parameters
    )
    assert json.loads(reply.parameters["seen"].string_param) == [values] * 3
    assert [list(output.contents.int64_contents) for output in reply.outputs] == [[2, 4]]


def test_health_and_metadata(server):
    assert server.get("/v2/health/live").json == {"live": True}
    assert server.get("/v2/health/ready").json["ready"]
    assert "binary_tensor_data" in server.get("/v2").json["extensions"]
    for path in ("/v2/models/words", "/v2/models/words/versions/1.0"):
        assert server.get(f"{path}/ready").json == {"name": "words", "ready": True}
        assert server.get(path).json == {
            "name": "words",
            "versions": ["1.0"],
            "platform": "pytorch",
            "inputs": [{"name": "text", "datatype": "BYTES", "shape": [-1]}],
            "outputs": [{"name": "length", "datatype": "INT64", "shape": [-1]}],
        }
    assert server.index()["echo"] == {"name": "echo", "version": "1.0", "state": "READY", "reason": ""}
    assert [server.get(path).status for path in ("/v2/models/no%0Ane", "/v2/models/echo/versions/2/ready", "/x")] == [
        404
    ] * 3
    assert server.get("/v2/models/echo/infer").headers["allow"] == "POST"
    assert grpc_client.failure(server, "ModelMetadata", name="echo", version="2")[0] == "NOT_FOUND"


def test_versions(server):
    sent = body(tensor("x", [1]))
    assert server.get("/v2/models/lab").json["versions"] == ["1.9", "1.10"]
    answers = [server.infer(route, sent) for route in ("lab", "lab/versions/1.10", "lab/versions/1.9")]
    assert [(a.json["model_name"], a.json["model_version"], a["y"][0]) for a in answers] == [
        ("lab", "1.10", 2),
        ("lab", "1.10", 2),
        ("lab", "1.9", 9),
    ]
    reply = grpc_client.call(server, "ModelInfer", model_name="lab", model_version="1.9", inputs=[X])
    assert list(reply.outputs[0].contents.int64_contents) == [9, 18]


def test_load_and_unload_are_refused_by_default(server):
    for action in ("load", "unload"):
        assert server.control("echo", action).status == 403
        code, details = grpc_client.failure(server, f"RepositoryModel{action.title()}", model_name="echo")
        assert code == "PERMISSION_DENIED" and "--model-control" in details


def test_grpc_reflection_and_health(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        services = {name: DescriptorPool(database).FindServiceByName(name) for name in database.get_services()}
        assert "ModelInfer" in services["inference.GRPCInferenceService"].methods_by_name
        assert "Check" in services["grpc.health.v1.Health"].methods_by_name
        health, serving = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse.SERVING
        assert health.Check(health_pb2.HealthCheckRequest()).status == serving
        assert next(health.Watch(health_pb2.HealthCheckRequest(service="echo"))).status == serving


VALUES = np.float32([[0.1, np.nan, -np.inf]])


def test_tritonclient_over_http(server):
    inputs = [triton.InferInput("in_FP32", [1, 3], "FP32").set_data_from_numpy(VALUES)]
    with triton.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo")
        assert not client.is_model_ready("absent")
        assert client.get_model_metadata("echo")["name"] == "echo"
        assert len(client.get_model_repository_index()) == 4
        as_json = [triton.InferRequestedOutput("out_FP32", binary_data=False)]
        for options in (
            {},
            {"outputs": as_json},
            {"request_compression_algorithm": "deflate", "response_compression_algorithm": "gzip"},
        ):
            np.testing.assert_array_equal(client.infer("echo", inputs, **options).as_numpy("out_FP32"), VALUES)

    async def with_asyncio():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
            return await client.infer("echo", inputs)

    np.testing.assert_array_equal(asyncio.run(with_asyncio()).as_numpy("out_FP32"), VALUES)


def test_tritonclient_over_grpc(server):
    command = [sys.executable, "-P", ROOT / "tests/support/triton_grpc_check.py", f"127.0.0.1:{server.grpc}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("binary", [True, False])
def test_kserves_clients(server, binary):
    from v2serve.server import app  # noqa: F401 - the whole server imports beside it

    values = VALUES if binary else np.float32([[0.1, 2, 3]])

    def request():
        given = kserve.InferInput("in_FP32", [1, 3], "FP32")
        given.set_data_from_numpy(values, binary_data=binary)
        return kserve.InferRequest("echo", [given], request_id="7")

    async def send():
        url, rest = f"http://127.0.0.1:{server.http}", kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        assert (
            await rest.is_server_live(url)
            and await rest.is_server_ready(url)
            and await rest.is_model_ready(url, "echo")
        )
        replies = [await rest.infer(url, request(), model_name="echo")]
        await rest.close()
        async with kserve.InferenceGRPCClient(f"127.0.0.1:{server.grpc}") as client:
            assert (
                await client.is_server_live() and await client.is_server_ready() and await client.is_model_ready("echo")
            )
            return [*replies, await client.infer(request())]

    for reply in asyncio.run(send()):
        assert reply.id == "7"
        np.testing.assert_array_equal(reply.outputs[0].as_numpy(), values)


def test_large_tensors_of_concurrent_clients_stay_their_own(server):
    def round_trip(n):
        values = np.random.default_rng(n).random((1, 20_000 * (1 + 5 * n)), np.float32)
        if n % 2:
            entry = {"name": "in_FP32", "datatype": "FP32", "shape": values.shape}
            reply = grpc_client.call(
                server, "ModelInfer", model_name="echo", inputs=[entry], raw_input_contents=[values.tobytes()]
            )
            return reply.raw_output_contents[0] == values.tobytes()
        with triton.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
            given = triton.InferInput("in_FP32", list(values.shape), "FP32").set_data_from_numpy(values)
            return np.array_equal(client.infer("echo", [given]).as_numpy("out_FP32"), values)

    # TorchServe's time to read a window's replies grows with the square of their size.
    with ThreadPoolExecutor(20 if server.engine == "embedded" else 4) as clients:
        for _ in range(3):
            assert list(clients.map(round_trip, range(20))) == [True] * 20


def test_bodies_past_the_limit_get_413_without_being_held(server):
    with socket.create_connection(("127.0.0.1", server.http)) as connection:  # the body is never even sent
        connection.sendall(
            b"POST /v2/models/echo/infer HTTP/1.1\r\nHost: x\r\n"
            b"Expect: 100-continue\r\nContent-Length: 9999999999\r\n\r\n"
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")
    assert str(LIMIT) in server.infer("echo", (b" " * 1_000_000 for _ in range(9))).error  # chunked
    family = [psutil.Process(server.process.pid), *server.descendants()]
    before = sum(process.memory_info().rss for process in family)
    bomb = gzip.compress(b" " * 10_000_000) * 100
    assert [a.status for a in together([partial(server.infer, "echo", bomb, {"Content-Encoding": "gzip"})] * 16)] == [
        413
    ] * 16
    assert sum(process.memory_info().rss for process in family) - before < 100e6
    too_large = {"model_name": "echo", "raw_input_contents": [bytes(LIMIT)]}
    assert grpc_client.failure(server, "ModelInfer", **too_large)[0] == "RESOURCE_EXHAUSTED"


def test_curl_with_a_large_body_is_told_to_continue(server):
    sent = json.dumps(body(tensor("text", ["a" * 2_000_000])))
    command = [
        "curl",
        "-sS",
        "--expect100-timeout",
        "100",
        "-d",
        "@-",
        f"http://127.0.0.1:{server.http}/v2/models/words/infer",
    ]
    reply = subprocess.run(command, input=sent, capture_output=True, text=True, timeout=60).stdout
    assert json.loads(reply)["outputs"][0]["data"] == [2_000_000]


def test_logs_are_quiet_but_for_a_failure_with_its_traceback_and_id(server):
    server.wait_for(lambda: "Try:" in server.log)
    before = server.log
    server.infer("lab", body(tensor("x", [1])))
    server.infer("lab", b"{")
    server.infer("lab", b"{}", {"Inference-Header-Content-Length": "\xe9"})
    failed = server.infer("lab", body(tensor("x", [1]), id="order 17", act="raise"))
    assert failed.status == 500 and "secret" not in failed.error
    server.wait_for(lambda: "a secret in /srv/keys" in server.log)
    first, *rest = server.log.removeprefix(before).splitlines()
    assert "'order 17'" in first
    assert any("lab.py" in line for line in rest)
    assert (
        grpc_client.failure(
            server, "ModelInfer", model_name="lab", inputs=[X], parameters={"act": {"string_param": "raise"}}
        )[0]
        == "INTERNAL"
    )


def test_metrics(server):
    def counts():
        return [server.metric("requests_total", model="lab", outcome=outcome) for outcome in ("ok", "invalid")]

    ok, invalid = counts()
    rows = server.metric("forward_rows_sum", model="lab")
    server.share_forwards("lab", [partial(server.infer, "lab", body(tensor("x", [1, 2, 3]), sleep=0.1))] * 8)
    server.infer("lab", b"{")
    assert counts() == [ok + 8, invalid + 1]
    assert server.metric("forward_rows_sum", model="lab") == rows + 24
    assert server.metric("stage_seconds_sum", model="lab", stage="forward") >= 0.1
    assert server.metric("queue_wait_seconds_count", model="lab") > 0
    assert [
        server.metric(name, model="lab") for name in ("requests_in_flight", "padding_share", "worker_restarts_total")
    ] == [0] * 3


def test_it_listens_only_on_loopback_and_the_front_is_free_of_torch(server):
    front = psutil.Process(server.process.pid)
    family = {process.pid for process in (front, *server.descendants())}
    listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in family and c.status == "LISTEN"}
    assert listening - {"::ffff:127.0.0.1"} == {"127.0.0.1"}
    assert not any("libtorch" in mapped.path for mapped in front.memory_maps())


def test_the_infer_command(server, tmp_path):
    def infer(*arguments, **options):
        return v2serve("infer", "--url", f"127.0.0.1:{server.http}", *arguments, **options)

    assert infer("words", "text=a=b", "text=猫", "text=12").stdout == "length  INT64 [3]\n  [3, 1, 2]\n"
    assert "[2, 4]" in infer("lab", "x=1,2", "-o", "y").stdout
    assert "[9]" in infer("lab", "x=[1]", "--version", "1.9").stdout
    (tmp_path / "a=b.json").write_text(json.dumps(body(tensor("text", ["four"]))))
    assert json.loads(infer("words", tmp_path / "a=b.json", "--json").stdout)["outputs"][0]["data"] == [4]
    assert "[3]" in infer("words", "-", input=json.dumps(body(tensor("text", ["one"])))).stdout
    refused = infer("lab", "x=1", "-p", "sleep=soon")
    assert (refused.returncode, refused.stderr) == (
        1,
        "error: parameter 'sleep': expected a finite number, got 'soon' (HTTP 400)\n",
    )
