"""Pipelines on a real server."""

import json
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import grpc
import numpy as np
import pytest

from support.bodies import body, tensor
from support.flows import pack_flows
from support.packing import v2serve
from support.servers import Server, events, together, wait_until
from v2serve.envelopes.codecs.descriptors import message_class

pytestmark = pytest.mark.slow
KEYS = [secrets.token_urlsafe(24) for _ in range(2)]
STREAM = {"Accept": "text/event-stream"}


class WithKey(Server):
    headers = {"Authorization": f"Bearer {KEYS[0]}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    (folder / "keys").write_text("\n".join(KEYS))
    tracing = {"OTEL_TRACES_EXPORTER": "console", "OTEL_TRACES_SAMPLER": "parentbased_always_off"}
    environment = os.environ | tracing | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    flags = ["--model-control", "--stream-grace=0.2", "--api-key-file", folder / "keys"]
    with WithKey(pack_flows(folder / "store"), *flags, env=environment) as running:
        yield running


def flow(server, x=1.0, headers=None, through="flow", **parameters):
    return server.infer(through, body(tensor("x", [[x]], "FP32"), **parameters), headers)


def status_of(server, name, version="1.0"):
    rows = server.get("/v2serve/status").json["models"]
    return next(row for row in rows if (row["name"], row["version"]) == (name, version))


def count(server, name, outcome, version="1.0"):
    return status_of(server, name, version)["counts"][outcome]


def test_a_chain_answers_on_every_route_with_the_versions_that_it_pins(server):
    assert flow(server, 2.0)["y"].tolist() == [[12.0]]
    as_json = {"Content-Type": "application/json"}
    assert server.request("POST", "/predictions/flow", {"x": [[2]]}, as_json).json["y"] == [[12.0]]
    assert server.request("POST", "/v1/models/flow:predict", {"instances": [[2]]}).json["predictions"][0]["y"] == [12]
    assert server.request("POST", "/v2/models/flow/generate", {"x": [[2]]}).json["y"] == 12
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [2]}}
    sent = message_class("ModelInferRequest")(model_name="flow", inputs=[x], outputs=[{"name": "y"}])
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}") as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        reply = infer(sent.SerializeToString(), 30, [("authorization", f"Bearer {KEYS[0]}")])
    reply = message_class("ModelInferResponse").FromString(reply)
    assert (list(reply.outputs[0].contents.fp32_contents) or np.frombuffer(reply.raw_output_contents[0], "f4")) == [12]
    assert server.get("/v2/models/flow").json["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}]


def test_calls_share_a_forward_with_each_other_and_with_direct_requests(server, tmp_path):
    gate = tmp_path / "gate"
    direct = partial(server.request, "POST", "/v2/models/scale/versions/1.0/infer", body(tensor("x", [[1.0]])))
    with ThreadPoolExecutor(5) as threads:
        threads.submit(flow, server, gate=str(gate))
        wait_until((tmp_path / "gate.reached").exists)
        # The chain's second model queues at most four requests.
        waiting = [threads.submit(flow, server, x) for x in range(3)] + [threads.submit(direct)]
        wait_until(lambda: status_of(server, "scale")["queued"] == 4)
        gate.touch()
    answers = [each.result() for each in waiting]
    assert [answer["y"].item() for answer in answers] == [0, 6, 12, 2]
    assert {answer["rows"].item() for answer in answers} == {4}


@pytest.mark.parametrize(("values", "is_shared"), [(100, False), (100_000, True), (2_100_000, False)])
def test_large_tensors_cross_in_shared_memory(server, values, is_shared):
    def ask(seed):
        x = np.random.default_rng(seed).integers(0, 99, (1, values)).astype("f4")
        described = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        outputs = [{"name": "y", "parameters": {"binary_data": True}}, {"name": "is_shared"}]
        head = json.dumps({"inputs": [described], "outputs": outputs}).encode()
        answer = server.infer("flow", head + x.tobytes(), {"Inference-Header-Content-Length": str(len(head))})
        assert answer["is_shared"].item() == is_shared
        assert answer.body[-x.nbytes :] == (6 * x).tobytes()

    together([partial(ask, seed) for seed in range(2)])
    ask(2)


def test_an_inner_failure_fails_one_request_with_its_status_or_is_caught(server):
    good, refused, broken = together([partial(flow, server, fault=fault) for fault in ("", "refuse", "raise")])
    assert good["y"].item() == 6
    assert (refused.status, refused.error) == (400, "the call to 'scale' failed: no such x")
    assert broken.status == 500 and "'scale'" in broken.error and "secret" not in broken.error
    caught = flow(server, do="fall_back", fault="refuse")
    assert (caught["model"].item(), caught["status"].item()) == ("scale", 400)


def test_a_fan_out_far_beyond_the_queue_is_answered_and_lets_others_in(server):
    direct = partial(server.infer, "scale", body(tensor("x", [[1.0]])))
    fanned, *others = together([partial(flow, server, do="fan_out", n=300), direct, direct])
    assert fanned["y"].ravel().tolist() == [3.0 * (1 + n) for n in range(300)]
    assert [answer["y"].item() for answer in others] == [3, 3]


@pytest.mark.parametrize("how", ["deadline", "timeout", "hang up"])
def test_a_call_ends_with_its_caller(server, tmp_path, how):
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(1) as threads:
        threads.submit(flow, server, gate=str(gate))
        wait_until((tmp_path / "gate.reached").exists)
        before = count(server, "scale", "ok")
        if how == "deadline":
            assert flow(server, headers={"X-Request-Timeout-Ms": "100"}).status == 504
        elif how == "timeout":
            assert flow(server, do="hurry")["late"].item()
        else:
            with closing(server.connect()) as connection:
                sent = json.dumps(body(tensor("x", [[1.0]])))
                connection.request("POST", "/v2/models/flow/infer", sent, server.headers)
                wait_until(lambda: status_of(server, "scale")["queued"] == 1)
        wait_until(lambda: status_of(server, "scale")["queued"] == 0, 20)
        gate.touch()
    assert count(server, "scale", "ok") == before + 1


def test_the_request_id_reaches_each_call_and_the_log(server):
    assert flow(server, id="in-body")["id"].item() == "in-body"
    assert flow(server, headers={"X-Request-Id": "in-header"})["id"].item() == "in-header"
    together([partial(flow, server, do="talk", n=n, id=f"talker-{n}") for n in range(3)])
    assert all(f"said {n} (request 'talker-{n}')" in server.log for n in range(3))


def test_each_call_has_a_span_within_the_pipelines(server):
    flow(server, headers={"traceparent": f"00-{1:032x}-{2:016x}-01"})
    wait_until(lambda: re.search(r'"name": "infer flow".*?^\}', server.log, re.DOTALL | re.MULTILINE))
    spans = [json.loads(text) for text in re.findall(r"^\{\n.*?^\}", server.log, re.DOTALL | re.MULTILINE)]
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    nesting = [(names.get(span["parent_id"]), span["name"]) for span in spans]
    assert nesting.count(("infer flow", "infer scale")) == nesting.count(("infer scale", "forward")) == 2


def test_a_call_has_its_callers_key_and_one_with_side_effects_is_never_repeated(server, tmp_path):
    assert [flow(server, do="add_up", n=n)["total"].item() for n in (1, 2)] == [1, 3]
    assert flow(server, headers={"Authorization": f"Bearer {KEYS[1]}"}, do="add_up", n=2).status in (400, 404)
    assert flow(server, do="add_up", n=10, fault="exit").status == 503
    assert flow(server, through="outer", do="add_up", n=100, fault="exit outside").status == 503
    # This one makes its call only when it is run again, in a trial that is cut short.
    assert flow(server, do="add_up", n=1000, gate=str(tmp_path / "died"), fault="wait").status == 503
    assert server.infer("total", body(tensor("n", [0]), sequence_id=7))["total"].item() == 1113


def test_requests_outlive_the_pipelines_worker_and_one_that_waits_keeps_no_other_out(server, tmp_path):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(flow, server, 5.0, do="wait", gate=str(tmp_path / "gate"))
        wait_until((tmp_path / "gate.reached").exists)
        assert flow(server, do="die_once", gate=str(tmp_path / "died"))["y"].item() == 6
        (tmp_path / "gate").touch()
    assert (tmp_path / "died").exists() and waiting.result()["y"].item() == 5


def test_a_missing_model_a_stray_call_and_a_cycle_are_refused_by_name(server):
    sent = body(tensor("x", [[1.0]]))
    assert "called 'elsewhere', which is not in its `uses`" in flow(server, do="stray").error
    assert "'absent'" in server.infer("lonely", sent).error
    assert "ping -> pong -> ping" in server.infer("ping", sent).error


def test_a_pipeline_is_ready_when_its_models_are(server):
    assert "absent" in server.get("/v2/models/lonely/ready").error
    assert "pong" in server.get("/v2/models/ping/ready").error
    assert server.control("count", "unload").status == 200
    assert "count" in server.get("/v2/models/relay/ready").error
    assert server.control("flow", "load").status == 200
    assert server.control("count", "load").status == 200
    assert server.get("/v2/models/relay/ready").status == 200
    assert flow(server)["y"].item() == 6


def test_a_stream_is_passed_on_or_joined(server):
    sent = body(tensor("to", [3, 1]), outputs=["text"])
    chunks = list(events(server, "/v2/models/relay/infer", sent, STREAM))
    assert [chunk["outputs"][0]["data"] for chunk in chunks] == [["0 ", "0 "], ["1 "], ["2 "]]
    assert chunks[1]["parameters"] == {"chunk_rows": "0"}
    assert server.infer("relay", sent)["text"].tolist() == ["0 1 2 ", "0 "]
    assert server.infer("relay", body(tensor("to", [3])))["wide"].tolist() == ["."]
    _, last = events(server, "/v2/models/relay/infer", body(tensor("to", [3]), fault="refuse"), STREAM)
    assert last == {"error": "the call to 'flow' failed: the call to 'scale' failed: no such x"}


def test_an_endless_stream_ends_when_the_run_or_its_caller_leaves(server):
    before = count(server, "count", "cancelled")
    assert flow(server, do="listen", n=5)["text"].item() == "5 "
    with closing(events(server, "/v2/models/relay/infer", body(tensor("to", [-1])), STREAM)) as chunks:
        assert [next(chunks)["outputs"][0]["data"] for _ in range(3)] == [["0 "], ["1 "], ["2 "]]
    wait_until(lambda: count(server, "count", "cancelled") == before + 2, 20)


@pytest.mark.parametrize(("through", "do"), [("flow", "listen"), ("outer", "join_endless")])
def test_a_reload_does_not_wait_for_a_request_that_waits_for_an_endless_stream(server, through, do):
    before = count(server, "count", "forwards")
    with ThreadPoolExecutor(1) as threads:
        endless = threads.submit(flow, server, through=through, do=do, n=-1)
        wait_until(lambda: count(server, "count", "forwards") > before)
        assert server.control(through, "load").status == 200
        assert flow(server, through=through)["y"].item() == 6
    assert endless.result().status == 503 and f"'{through}' ended this stream" in endless.result().error
    wait_until(lambda: server.metric("requests_in_flight", model="count") == 0)


def test_a_caller_that_does_not_read_pauses_the_inner_stream(server):
    with closing(events(server, "/v2/models/relay/infer", body(tensor("to", [-1]), width=200_000), STREAM)) as chunks:
        next(chunks)
        seen = []

        def has_paused():
            seen.append(count(server, "count", "forwards"))
            return len(seen) > 10 and seen[-10] == seen[-1]

        wait_until(has_paused, 60)
        assert flow(server)["y"].item() == 6
        number = 0
        while count(server, "count", "forwards") == seen[-1]:
            for _ in range(10):
                number += 1
                assert next(chunks)["outputs"][0]["data"] == [f"{number} "]


def test_a_stock_handler_is_loaded_on_demand_and_called_with_tensors_or_as_its_route_would(server):
    wait_until(lambda: server.metric("model_loaded", model="stock") == 0)
    assert server.get("/v2/models/flow/ready").status == 200
    assert flow(server, do="ask_stock")["version"].item() == "1.0"
    for model, sent in [("stock", '{"a": 1}'), ("scale/1.0", '{"x": [[2]]}'), ("scale/1.0", '{"x": "a"}')]:
        routed = server.request("POST", f"/predictions/{model}", sent, {"Content-Type": "application/json"})
        posted = flow(server, do="post", gate=model, fault=sent)
        assert posted["status"].item() == routed.status
        if model == "stock":
            assert json.loads(posted["body"].item())["row"] == routed.json["row"]
        else:
            assert posted["body"].item().encode() == routed.body


def test_the_status_shows_where_the_time_goes(server):
    assert re.search(r"^flow +1.0 +ready +1 on cpu *$", server.log, re.MULTILINE), "the banner gives a batch size"
    before = status_of(server, "flow")["calls"].get("scale/2.0", {"calls": 0})
    flow(server, do="fan_out", n=20)
    after = status_of(server, "flow")["calls"]["scale/2.0"]
    assert after["calls"] == before["calls"] + 20 and 0 < after["waited_seconds"] < after["seconds"]
    environment = os.environ | {"V2SERVE_API_KEY": KEYS[0]}
    shown = v2serve("status", "flow", f"--url=127.0.0.1:{server.http}", "--seconds=0.1", env=environment)
    assert re.search(r"ms \(\d+%\) waiting for scale/2.0: [\d.]+ calls of", shown.stdout), shown.stderr
