"""What Triton's clients and tools ask for: configuration, statistics, classes, priorities and versions."""

import gzip
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import partial

import grpc
import h2.connection
import h2.events
import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.utils import InferenceServerException

from support import ROOT, grpc_client
from support.bodies import body, tensor
from support.packing import pack, v2serve
from support.servers import Server, together, wait_until

pytestmark = pytest.mark.slow

SCORES = np.float32([[1.1, 3.3, 0.5, 2.4], [4, -3, 4, 9]])
ONE = body(tensor("x", [1]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (labels := folder / "labels.txt").write_text("apple\r\npear\r\nplum\r\nfig\r\n", "utf-8-sig")
    store = pack(folder / "store", "scores", "scores.py", {"batchSize": 8}, extra_files=[labels]).parent
    queueing = {"priorityLevels": 3, "defaultPriorityLevel": 2, "allowTimeoutOverride": True, "batchSize": 1}
    pack(store, "ranked", "lab.py", queueing | {"handler": {"trace": str(folder / "order")}})
    pack(store, "lab", "lab.py", {"handler": {"factor": 10}}).rename(store / "first.mar")
    pack(store, "lab", "lab.py", {"handler": {"factor": 20}}, version="2.0")
    with Server(store, "--model-control") as running:
        running.folder = folder
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
        yield client


def scores():
    return [triton.InferInput("x", [2, 4], "FP32").set_data_from_numpy(SCORES)]


def test_statistics_count_requests_rows_and_batches_but_no_warm_up(server, client):
    (fresh,) = client.get_inference_statistics("scores")["model_stats"]
    assert (fresh["inference_count"], fresh["execution_count"], fresh["last_inference"]) == (0, 0, 0)
    assert list(fresh["inference_stats"].values()) == [{"count": 0, "ns": 0}] * 8
    for _ in range(3):
        client.infer("scores", scores())
    server.infer("scores", b"{")
    (used,) = client.get_inference_statistics("scores", "1")["model_stats"]
    durations = used["inference_stats"]
    assert (used["inference_count"], used["execution_count"]) == (6, 3)
    assert [row["count"] for row in durations.values()] == [3, 1, 3, 3, 3, 3, 0, 0]
    assert 0 < durations["compute_infer"]["ns"] < durations["success"]["ns"]
    assert abs(used["last_inference"] / 1000 - time.time()) < 60
    assert [(row["batch_size"], row["compute_infer"]["count"]) for row in used["batch_stats"]] == [(2, 3)]
    every = [(row["name"], row["version"]) for row in client.get_inference_statistics()["model_stats"]]
    assert every == [("lab", "1.0"), ("lab", "2.0"), ("ranked", "1.0"), ("scores", "1.0")]


def test_the_configuration(client):
    config = client.get_model_config("scores")
    assert config["max_batch_size"] == 8 and config["instance_group"] == [{"kind": "KIND_CPU", "count": 1, "gpus": []}]
    assert config["input"][0] == {
        "name": "x",
        "data_type": "TYPE_FP32",
        "dims": [4],
        "format": "FORMAT_NONE",
        "optional": False,
    }
    assert {"model_configuration", "statistics", "classification"} < set(client.get_server_metadata()["extensions"])


def test_perf_analyzer_gets_whole_versions_and_no_input_without_dims(server):
    ask = partial(server.request, "GET", headers={"User-Agent": "libcurl-agent/1.0"})
    assert [row["version"] for row in ask("/v2/models/lab/stats").json["model_stats"]] == ["2", "1"]
    config = ask("/v2/models/lab/config").json
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1])
    assert ask("/v2/models/scores/config").json == server.get("/v2/models/scores/config").json


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    wanted = [
        triton.InferRequestedOutput(name, binary, class_count=count) for name, count in (("scores", 2), ("whole", 9))
    ]
    result = client.infer("scores", scores(), outputs=wanted)
    assert result.as_numpy("scores").astype(str).tolist() == [
        ["3.300000:1:pear", "2.400000:3:fig"],
        ["9.000000:3:fig", "4.000000:0:apple"],
    ]
    assert result.as_numpy("whole").astype(str).tolist() == [["3:1", "1:0"], ["4:0", "-3:1"]]


def test_a_raw_binary_request_is_one_row_of_the_only_input(server):
    send = partial(server.infer, headers={"Inference-Header-Content-Length": "0"})
    answer = send("scores", SCORES[0].tobytes())
    assert answer.outputs["scores"]["shape"] == [1, 4]
    assert answer.body.endswith(SCORES[0].tobytes() + np.int32([1, 3]).tobytes())
    assert "input 'x'" in send("scores", SCORES.tobytes()).error


@pytest.mark.parametrize(("encoding", "rows"), [("gzip", 1), ("deflate", 1), ("gzip", 50_000), ("deflate", 50_000)])
def test_a_reply_is_compressed_for_a_client_that_asks_for_just_that(server, client, encoding, rows):
    values = np.arange(rows)
    given = triton.InferInput("x", [rows], "INT64").set_data_from_numpy(values)
    assert np.array_equal(
        client.infer("lab", [given], response_compression_algorithm=encoding).as_numpy("y"), 20 * values
    )
    assert server.infer("lab", ONE, {"Accept-Encoding": encoding}).headers["content-encoding"] == encoding
    assert "content-encoding" not in server.infer("lab", ONE, {"Accept-Encoding": "gzip, deflate"}).headers


def test_what_is_not_supported_is_refused_by_name(client):
    shared_input, shared_output = triton.InferInput("x", [2, 4], "FP32"), triton.InferRequestedOutput("scores")
    shared_input.set_shared_memory("region", 32)
    shared_output.set_shared_memory("region", 32)
    for name, call in [
        ("sequence_id", lambda: client.infer("scores", scores(), sequence_id="a")),
        ("shared_memory_region", lambda: client.infer("scores", [shared_input])),
        ("shared_memory_region", lambda: client.infer("scores", scores(), outputs=[shared_output])),
        (
            "classification",
            lambda: client.infer("scores", scores(), outputs=[triton.InferRequestedOutput("scores", class_count=-1)]),
        ),
        ("shared memory", lambda: client.register_system_shared_memory("region", "/key", 32)),
        ("shared memory", client.get_cuda_shared_memory_status),
        ("trace", lambda: client.update_trace_settings("scores", {"trace_rate": "1"})),
        ("logging", client.get_log_settings),
        ("file:1/model.pt", lambda: client.load_model("scores", config="{}", files={"file:1/model.pt": b"x"})),
    ]:
        with pytest.raises(InferenceServerException, match=name):
            call()


def test_priority_and_timeout_act_only_where_the_yaml_says(server):
    seen = server.infer("lab", body(tensor("x", [1]), priority="high", timeout=1)).json["parameters"]["seen"]
    assert json.loads(seen)[0] == {"priority": "high", "timeout": 1}
    assert "'priority'" in server.infer("ranked", body(tensor("x", [1]), priority="high")).error
    gate, order = server.folder / "gate", server.folder / "order"
    nested = tensor("x", [1], parameters={"priority": 3, "note": '}"parameters": {"priority": 3}'})
    x = {"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [1]}}
    over_grpc = partial(grpc_client.call, server, "ModelInfer", model_name="ranked", inputs=[x])
    compressed = gzip.compress(json.dumps(body(nested, id="first", priority=1)).encode())
    calls = [
        partial(server.infer, "ranked", body(tensor("x", [1]), id="last", priority=3)),
        partial(server.infer, "ranked", body(tensor("x", [1]), id="usual")),
        partial(server.infer, "ranked", compressed, {"Content-Encoding": "gzip"}),
        partial(over_grpc, id="second", parameters={"priority": {"uint64_param": 1}}),
    ]
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.infer, "ranked", body(tensor("x", [1]), id="held", hold=str(gate), timeout=200_000))
        wait_until(lambda: "held" in order.read_text())
        for count, call in enumerate(calls, 1):
            pool.submit(call)
            wait_until(lambda count=count: server.metric("queue_depth", model="ranked") == count)
        late = server.infer("ranked", body(tensor("x", [1]), id="late", timeout=300_000))
        gate.touch()
    assert (late.status, "timeout" in late.error, held.result().status) == (504, True, 200)
    assert order.read_text().split()[-5:] == ["held", "first", "second", "usual", "last"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("not JSON", "not valid JSON"),
        ("[]", "JSON object"),
        ({"name": "other"}, "'other'"),
        ({"backend": "onnxruntime"}, "backend"),
        ({"input": [{"name": "z", "data_type": "TYPE_FP32"}]}, "input"),
        ({"sequence_batching": {}}, "sequence_batching"),
        ({"dynamicBatching": {"preferredBatchSize": [4]}}, "preferred_batch_size"),
        ({"max_batch_size": "many"}, "max_batch_size"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"instance_group": [{"count": 10000}]}, "count"),
        ({"instance_group": [{"kind": "KIND_GPU", "gpus": [99]}]}, "GPU"),
        ('{"instance_group": [{"kind": 1e999}]}', "config"),
        ({"version_policy": {"newest": {}}}, "version_policy"),
        ({"version_policy": {"specific": {"versions": []}}}, "version_policy"),
        ({"version_policy": {"specific": {"versions": [1, 7]}}}, "'7'"),
    ],
)
def test_a_load_refuses_what_it_cannot_apply_and_changes_nothing(server, config, named):
    before = server.infer("lab", ONE).outputs
    answer = server.control("lab", "load", config=config if isinstance(config, str) else json.dumps(config))
    assert answer.status in (400, 404) and named in answer.error
    assert server.infer("lab", ONE).outputs == before  # its worker's id too


def test_a_rollback_drops_no_request(server):
    answers, done = [], threading.Event()

    def ask():
        while not done.is_set():
            answer = server.infer("lab", body(tensor("x", [1]), sleep=0.02))
            answers.append(
                (answer.status, answer.json.get("model_version"), answer.json.get("outputs", [{}])[0].get("data"))
            )

    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(ask)
        rolled = v2serve("load", "lab", "--version", "1", "--url", f"127.0.0.1:{server.http}")
        done.set()
    assert rolled.stdout == "lab is loaded, and serves version 1.0\n", rolled.stderr
    assert {json.dumps(answer) for answer in answers} == {'[200, "2.0", [20]]', '[200, "1.0", [10]]'}
    assert server.request("POST", "/v2/models/lab/versions/2/infer", ONE).status == 404
    assert server.get("/v2/models/lab/config").json["version_policy"] == {"specific": {"versions": [1]}}
    assert "lab 2.0: unloaded" in server.log and "as a client asked, with the version_policy" in server.log


def test_tuning_keeps_a_rollback_and_an_upload_outlasts_two_loads(server):
    sent, only = json.dumps(ONE).encode(), '{"version_policy": {"specific": {"versions": ["%s"]}}}'
    with closing(server.connect()) as connection:
        connection.request("POST", "/v2/models/lab/infer", sent[:5], {"Content-Length": len(sent)})
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 1)
        assert server.control("lab", "load", config=only % "2.0").status == 200
        assert server.control("lab", "load", config='{"max_batch_size": 3}').status == 200
        connection.send(sent[5:])
        assert json.load(connection.getresponse())["outputs"][0]["data"] == [20]
    assert server.get("/v2/models/lab").json["versions"] == ["2.0"]


def test_a_load_sets_the_batch_size_and_the_workers(server, client):
    config = {"version_policy": {"latest": {"num_versions": 1}}, "max_batch_size": 2, "instance_group": [{"count": 2}]}
    client.load_model("lab", config=json.dumps(config))
    assert client.get_model_metadata("lab")["versions"] == ["2.0"]

    def forwards():
        (counted,) = client.get_inference_statistics("lab")["model_stats"]
        return {row["batch_size"]: row["compute_infer"]["count"] for row in counted["batch_stats"]}

    before, ask = forwards(), partial(server.infer, "lab", body(tensor("x", [1, 2, 3]), sleep=0.05))
    answers = []
    wait_until(lambda: answers.extend(together([ask] * 6)) or len({answer["pid"][0] for answer in answers}) == 2)
    assert {tuple(answer["y"]) for answer in answers} == {(20, 40, 60)}
    assert (after := forwards())[2] > before.get(2, 0)
    assert {rows: n for rows, n in after.items() if rows > 2} == {rows: n for rows, n in before.items() if rows > 2}
    now = client.get_model_config("lab")
    assert (now["max_batch_size"], now["instance_group"][0]["count"]) == (2, 2)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_finds_a_method_by_its_name(server, version):
    service = f"grpc.reflection.{version}.ServerReflection"
    symbols = ["inference.GRPCInferenceService.ModelInfer", service, "inference.GRPCInferenceService.Absent", "x"]
    asked = [
        reflection_pb2.ServerReflectionRequest(file_containing_symbol=symbol).SerializeToString() for symbol in symbols
    ]
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        call = channel.stream_stream(
            f"/{service}/ServerReflectionInfo", None, reflection_pb2.ServerReflectionResponse.FromString
        )
        replies = list(call(iter(asked), 30))
    found = [
        FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0]) for reply in replies[:2]
    ]
    assert [file.package for file in found] == ["inference", f"grpc.reflection.{version}"]
    assert [reply.error_response.error_code for reply in replies[2:]] == [5, 5]


@pytest.mark.parametrize(
    ("content_type", "status"),
    [
        ("application/json", b"415"),
        ("application/grpc-web", b"415"),
        ("", b"415"),
        ("application/grpc+proto", b"200"),
    ],
)
def test_a_wrong_grpc_content_type_is_a_415(server, content_type, status):
    peer = h2.connection.H2Connection()
    peer.initiate_connection()
    opening = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "x",
        ":path": "/inference.GRPCInferenceService/ServerLive",
    }
    peer.send_headers(1, [*opening.items(), ("content-type", content_type)])
    peer.send_data(1, bytes(5), end_stream=True)
    (connection := server.connect(server.grpc)).connect()
    with connection.sock as sock:
        sock.sendall(peer.data_to_send())
        heads = []
        while not heads:
            heads = [
                event for event in peer.receive_data(sock.recv(65536)) if isinstance(event, h2.events.ResponseReceived)
            ]
    assert dict(heads[0].headers)[b":status"] == status


def test_every_reply_has_a_date(server):
    for answer in (
        server.infer("ranked", ONE),
        server.get("/nowhere"),
        server.request("GET", "/metrics", port=server.metrics),
    ):
        assert answer.headers["date"].endswith(" GMT")
        assert abs(parsedate_to_datetime(answer.headers["date"]).timestamp() - time.time()) < 60


def test_tritonclient_over_grpc(server):
    """It unloads a model, so it comes last."""
    script = ROOT / "tests/support/triton_tools_check.py"
    done = subprocess.run([sys.executable, "-P", script, f"127.0.0.1:{server.grpc}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
