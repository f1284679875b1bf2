"""Ids, the log, metrics, traces, and the commands that read a running server."""

import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.bodies import body, tensor
from support.packing import archive_for_torchserve, pack, v2serve
from support.servers import Server, wait_until
from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class

pytestmark = pytest.mark.slow

ROW = tensor("x", np.ones((1, 64), np.float32))
X = {"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [1]}}
STAGES = ["queue", "decode", "prepare", "forward", "finish", "encode"]
PARENT = "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.services |= {
                item.value.string_value for item in resource.resource.attributes if item.key == "service.name"
            }
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, number):
        wait_until(
            lambda: any(item.trace_id == number.to_bytes(16) and item.name.startswith("infer") for item in self.spans),
            30,
        )
        return {item.name: item for item in self.spans if item.trace_id == number.to_bytes(16)}


def traceparent(number, is_sampled=True):
    return {"traceparent": f"00-{number:032x}-{PARENT}-0{int(is_sampled)}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    collector, store = Collector(), tmp_path_factory.mktemp("seeing") / "store"
    pack(store, "lab", "lab.py", {"feeders": 1})
    pack(store, "talker", "talker.py", {"batchSize": 4})
    archive_for_torchserve(store, "probe", "probe_handler.py")

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(sent), None)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        tracing = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        tracing["OTEL_TRACES_SAMPLER"] = "parentbased_always_off"
        with Server(store, "--log-format=json", "--access-log", "--model-control", env=os.environ | tracing) as running:
            running.collector, running.url = collector, f"--url=127.0.0.1:{running.http}"
            yield running
        receiver.shutdown()


def lines_about(server, request_id, count):
    def found():
        lines = [json.loads(line) for line in server.log.split("\n")[:-1]]
        return len(about := [line for line in lines if line.get("request_id") == request_id]) >= count and about

    return {line["logger"]: line for line in wait_until(found, 20)}


def over_grpc(server, metadata, **fields):
    request = message_class("ModelInferRequest")(model_name="lab", inputs=[X], **fields).SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        call = channel.unary_unary(f"/{SERVICE_NAME}/ModelInfer").future(request, 30, list(metadata.items()))
        return dict([*call.initial_metadata(), *call.trailing_metadata()])["x-request-id"]


@pytest.mark.parametrize(
    ("header", "in_body", "expected"),
    [("from-header", "from-body", "from-header"), (None, 'a "b"\n', 'a "b"%0A'), (None, None, None)],
)
def test_a_failed_request_is_found_by_the_id_in_its_reply(server, header, in_body, expected):
    answer = server.infer(
        "lab", body(tensor("x", [1]), id=in_body, act="raise"), {"X-Request-Id": header} if header else {}
    )
    request_id = answer.headers["x-request-id"]
    assert request_id == expected if expected else re.fullmatch(r"[0-9a-f-]{36}", request_id)
    lines = lines_about(server, request_id, 2)
    assert lines["v2serve"]["level"] == "ERROR" and "a secret in /srv/keys" in lines["v2serve"]["traceback"]
    assert {"model": "lab", "status": 500, "method": "POST", "peer": "127.0.0.1"}.items() <= lines[
        "v2serve.access"
    ].items()


def test_likewise_over_grpc(server):
    request_id = over_grpc(server, {}, id="by-grpc", parameters={"act": {"string_param": "raise"}})
    assert (request_id, lines_about(server, request_id, 2)["v2serve.access"]["status"]) == ("by-grpc", 13)


def test_what_a_handler_says_is_json_too_and_names_its_request(server):
    server.infer("talker", body(ROW, id="chatty", say="hello"))
    lines = lines_about(server, "chatty", 3)
    assert (lines["stdout"]["message"], lines["talker"]["message"]) == ("printed hello", "logged hello")


@pytest.mark.parametrize(
    ("number", "model", "slow"), [(1, "talker", "prepare"), (2, "talker", "forward"), (3, "lab", "forward")]
)
def test_a_trace_follows_its_parent_and_has_each_stage(server, number, model, slow):
    server.infer("talker", body(ROW), traceparent(99, is_sampled=False))
    if model == "lab":
        over_grpc(server, traceparent(number), parameters={"sleep": {"double_param": 0.03}})
    else:
        server.infer(model, body(ROW, slow=slow), traceparent(number))
    spans = server.collector.trace(number)
    whole = spans.pop(f"infer {model}")
    assert (whole.parent_span_id.hex(), list(spans), server.collector.services) == (PARENT, STAGES, {"v2serve"})
    moments = [moment for item in spans.values() for moment in (item.start_time_unix_nano, item.end_time_unix_nano)]
    assert (moments := [whole.start_time_unix_nano, *moments, whole.end_time_unix_nano]) == sorted(moments)
    assert {item.parent_span_id for item in spans.values()} == {whole.span_id}
    assert spans[slow].end_time_unix_nano - spans[slow].start_time_unix_nano > 19e6
    assert (99).to_bytes(16) not in {item.trace_id for item in server.collector.spans}


def test_a_failure_marks_its_span_and_a_stock_handler_is_traced_too(server):
    server.infer("lab", body(tensor("x", [1]), act="raise"), traceparent(4))
    server.request("POST", "/predictions/probe", b"a", traceparent(5))
    assert [
        server.collector.trace(4)["infer lab"].status.code,
        server.collector.trace(5)["infer probe"].status.code,
    ] == [2, 0]
    assert list(server.collector.trace(5))[:-1] == STAGES


def test_metrics_by_version_and_of_busy_processes(server):
    before = [server.metric("busy_seconds_total", model="lab", role=role) for role in ("runner", "feeders")]
    server.infer("lab", body(tensor("x", [1]), sleep=0.5))
    wait_until(lambda: server.metric("busy_seconds_total", model="lab", role="runner") - before[0] >= 0.5, 10)
    assert server.metric("busy_seconds_total", model="lab", role="feeders") - before[1] < 0.4
    assert 0.04 < server.metric("busy_share", model="lab", version="1.0", worker="0", role="runner") < 1
    for name in ("requests_total", "forward_rows_sum", "stage_seconds_count"):
        assert server.metric(f"version_{name}", model="lab", version="1.0") == server.metric(name, model="lab") > 0
    assert not any("version" in item.labels for item in server.samples() if item.name == "v2serve_requests_total")


@pytest.mark.parametrize(("slow", "setting"), [("prepare", "set feeders:"), ("forward", "raise batchSize from 4 to 8")])
def test_bench_names_the_stage_and_the_setting(server, tmp_path, slow, setting):
    plot = ["--plot", tmp_path / "curve.svg"] * (slow == "forward")
    done = v2serve("bench", "talker", "-p", f"slow={slow}", "--seconds=0.5", "--max-clients=12", server.url, *plot)
    assert f"Limited by the stage {slow}" in done.stdout and setting in done.stdout, done.stdout + done.stderr
    rates = {
        int(clients): float(rate) for clients, rate in re.findall(r"^ +(\d+) +([\d.]+) ", done.stdout, re.MULTILINE)
    }
    assert list(rates) == [1, 2, 4, 8, 12] and 0 < max(rates.values()) <= {"prepare": 50, "forward": 134}[slow]
    assert not plot or "Requests a second" in plot[1].read_text()


def test_bench_takes_a_file_for_any_route_and_says_when_it_needs_one(server, tmp_path):
    (sent := tmp_path / "line.txt").write_text("hello")
    assert "give a request" in v2serve("bench", "probe", server.url).stderr
    done = v2serve("bench", "probe", sent, "--path=/predictions/probe", "--seconds=0.1", "--max-clients=2", server.url)
    assert "a given request of 5 bytes" in done.stdout and "Limited by" in done.stdout, done.stderr


def test_a_restart_and_an_unload_are_logged_and_status_shows_the_rest(server):
    assert server.infer("lab", body(tensor("x", [1]), id="fatal", act="die")).status == 500
    assert "killed its worker" in lines_about(server, "fatal", 2)["v2serve"]["message"]
    assert v2serve("unload", "probe", server.url).stdout == "probe is unloaded\n"
    for event in (
        r"a worker exited with status 3",
        r"is back, after \d",
        r"loaded in \d.*at the start",
        r"unloaded in \d.*client",
    ):
        assert re.search(event, server.log)
    shown, answered = (
        v2serve("status", "--seconds=0.1", server.url).stdout,
        server.metric("requests_total", model="talker", outcome="ok"),
    )
    assert re.search(
        rf"^talker +1\.0\* +ready +1 on cpu, fp32 +0\.0 +0% +{answered:.0f} +0 +[\d.]+ of 4", shown, re.MULTILINE
    ), shown
    assert "probe 1.0: it is not loaded" in shown and re.search(
        "talker 1.0: its workers' time goes to (prepare|forward)", shown
    )
    assert "no model named 'absent'" in v2serve("unload", "absent", server.url).stderr


def test_traces_over_grpc_are_flushed_at_the_end_and_the_level_quiets_the_log(store):
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"}
    tracing |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_SERVICE_NAME": "shop", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    receiver.start()
    with Server(store, "--log-level=WARNING", env=os.environ | tracing) as quiet:
        assert quiet.infer("lab", body(tensor("x", [1]))).status == quiet.get("/v2/health/ready").status == 200
        assert "INFO" not in quiet.log
    receiver.stop(0)
    assert ([item.name for item in collector.spans], collector.services) == ([*STAGES, "infer lab"], {"shop"})
