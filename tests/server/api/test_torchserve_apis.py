"""What TorchServe's and KServe's V1 routes do here that there is nothing to compare with."""

import asyncio
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import kserve
import openai
import pytest

from support.bodies import body, multipart, tensor
from support.grpc_client import call, call_torchserve
from support.packing import archive_for_torchserve, pack
from support.servers import Server, together

pytestmark = pytest.mark.slow

JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apis")
    store, waits = folder / "store", {"maxBatchDelay": 30, "minWorkers": 1}
    archive_for_torchserve(
        store, "probe", "probe_handler.py", {"batchSize": 8, "json_output": "yes", "retry": True, **waits}
    )
    pack(store, "adder", "adder.py", waits)
    pack(store, "words", "words.py", {"minWorkers": 1})
    (config := folder / "config.properties").write_text(
        "disable_token_authorization=true\nload_models=all\nnumber_of_netty_threads=2\n"
    )
    with Server(store, "--ts-config", config, "--model-control", "--max-request-tensors", 50, workers=None) as running:
        yield running


def post(server, path, sent=b"x", headers=None):
    return server.request("POST", path, sent, headers)


def test_the_log_has_the_handlers_lines_and_names_what_is_not_done(server):
    for said in ("INFO probe is loading", "ignoring number_of_netty_threads"):
        assert said in server.log


@pytest.mark.parametrize(
    ("sent", "headers", "expected"),
    [
        ("a café".encode(), {}, 6),
        (b"a=b & c", FORM, 7),  # curl -d
        (b"a cat", {"Content-Type": "text/plain"}, 5),
        (*multipart(("data", b"a cat", "text/plain")), 5),
        (b"text=a+cat", FORM, 5),
        (b'{"text": "a cat"}', JSON, 5),
        (b'["a", "cat"]', JSON, [1, 3]),
    ],
)
def test_a_bare_body_is_our_handlers_only_input(server, sent, headers, expected):
    answer = post(server, "/predictions/words", sent, headers)
    assert (answer.json, answer.headers["content-type"]) == ({"length": expected}, "application/json")


def test_our_handlers_take_named_inputs_and_parameters(server):
    expected = {"sum": [4, 8, 6], "largest": 1}
    assert post(server, "/predictions/adder", {"a": [1, 3, 2], "b": [1, 1, 1], "scale": 2}, JSON).json == expected
    assert post(server, "/predictions/adder?scale=2", b"[2, 4, 3]").json == expected
    (reply,) = call_torchserve(server, "Predictions", model_name="adder", input={"data": b"[2, 4, 3]", "scale": b"2"})
    assert json.loads(reply) == expected
    refused = post(server, "/predictions/adder", b"[1, 2]", JSON).json
    assert (refused["code"], refused["type"], "shape" in refused["message"]) == (400, "BadRequestException", True)


def test_v1_instances_are_rows_and_are_batched_across_requests(server):
    sent = [{"instances": [[n, 0, 0], [0, 0, n]]} for n in range(1, 5)] + [{"instances": [[1]]}, {"inputs": 1}]
    *answers, short, none = server.share_forwards(
        "adder", [partial(post, server, "/v1/models/adder:predict", item) for item in sent]
    )
    assert [answer.json["predictions"] for answer in answers] == [
        [{"sum": [n, 0, 0], "largest": 0}, {"sum": [0, 0, n], "largest": 2}] for n in range(1, 5)
    ]
    assert (short.status, none.status, "instances" in none.error) == (400, 400, True)
    assert post(server, "/v1/models/adder:explain", sent[0]).status == 501

    calls = [partial(post, server, "/v1/models/probe:predict", {"instances": [n, [n]]}) for n in range(3)]
    for n, answer in enumerate(server.share_forwards("probe", calls)):
        assert answer.json == {"predictions": [{"row": n}, {"row": [n]}]}
    (explained,) = post(server, "/v1/models/probe:explain", {"instances": [{"data": "x"}]}).json["explanations"]
    assert explained["explain"] == "True"


def test_kserves_client_with_its_defaults_and_openais_share_the_model_routes(server):
    url = f"http://127.0.0.1:{server.http}"

    async def ask():
        client = kserve.InferenceRESTClient()
        assert await client.is_server_live(url) and await client.is_model_ready(url, "words")
        reply = await client.infer(url, {"instances": ["a", "cat"]}, model_name="words")
        await client.close()
        return reply

    assert asyncio.run(ask()) == {"predictions": [{"length": 1}, {"length": 3}]}
    names = [model.id for model in openai.OpenAI(base_url=f"{url}/v1", api_key="-").models.list()]
    assert names == server.get("/v1/models").json["models"] == ["adder", "probe", "words"]


def test_a_stock_handlers_batch_holds_rows_of_one_api(server):
    asks = {"X-Do": "batch"}
    calls = [partial(post, server, "/predictions/probe", b"x", asks)] * 3
    *plain, on_v2 = together([*calls, partial(server.infer, "probe", body(tensor("x", [1])), asks)])
    assert (max(answer.json for answer in plain) <= 3, on_v2["x"].tolist()) == (True, ["1"])


@pytest.mark.parametrize("path", ["/explanations/probe", "/models/probe/invoke"])
def test_a_request_that_asks_for_explanations_in_any_spelling_runs_alone(server, path):
    asks = {"X-Do": "batch"}
    odd = partial(post, server, path, b"x", asks | {"explain": "True", "Explain": "no"})
    for _ in range(5):
        assert together([odd, *[partial(post, server, "/predictions/probe", b"x", asks)] * 3])[0].json == 1


def test_a_stock_handler_sees_the_content_type_explain_and_grpc_metadata(server):
    seen = json.loads(server.infer("probe", body(tensor("x", [1])))["x"][0])
    assert (seen["Content-Type"], seen["explain"]) == ("application/json", "False")
    (reply,) = call_torchserve(server, "Predictions", [("x-tenant", "t")], model_name="probe", input={"data": b"x"})
    assert json.loads(reply)["x-tenant"] == "t"


def test_head_on_a_stream_gets_no_body_and_its_connection_serves_on(server):
    with closing(server.connect()) as connection:
        for method, expected in [("HEAD", b""), ("POST", b"t0 t1 t2 end")]:
            connection.request(method, "/predictions/probe", b"x", {"X-Do": "stream", "X-Tenant": "t"})
            with connection.getresponse() as reply:
                assert (reply.status, reply.read(), reply.will_close) == (200, expected, False)


def test_a_stream_that_fails_is_broken_off_and_its_neighbour_gets_each_chunk_once(server):
    def stream(order):
        with closing(http.client.HTTPConnection("127.0.0.1", server.http, timeout=60)) as connection:
            connection.request("POST", "/predictions/probe", b"x", {"X-Do": order, "X-Tenant": "t"})
            try:
                return connection.getresponse().read()
            except http.client.IncompleteRead:
                return "broken off"

    assert together([partial(stream, item) for item in ("stream", "stream, then raise")]) == [
        b"t0 t1 t2 end",
        "broken off",
    ]


@pytest.mark.parametrize(
    ("sent", "headers", "problem"),
    [
        (b"--XbX\r\nno header\r\n\r\n", multipart()[1], "malformed"),
        (multipart(("a", b"1"))[0][:-9], multipart()[1], "closing boundary"),
        (b"x", {"Content-Type": "multipart/form-data"}, "no boundary"),
        (*multipart(*[(str(n), b"") for n in range(51)]), "limit of 50 fields"),
        (b"a=1&" * 1_000_000, FORM, "limit of 50 fields"),
    ],
    ids=range(5),
)
def test_a_bad_form_is_a_400(server, sent, headers, problem):
    answer = post(server, "/predictions/probe", sent, headers)
    assert (answer.status, problem in answer.json["message"]) == (400, True)


def test_both_ports_speak_both_protocols(server):
    assert server.request("GET", "/models", port=server.grpc).json["models"][0]["modelName"] == "adder"
    assert call(SimpleNamespace(grpc=server.http), "ServerLive").live


def test_scaling_drops_no_request(server):
    done = threading.Event()

    def keep_asking():
        answers = []
        while not done.is_set():
            answers.append(post(server, "/predictions/probe", b"x", {"X-Do": "slow"}))
        return answers

    with ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(keep_asking) for _ in range(12)]
        try:
            for count in (3, 1, 2, 1):
                assert server.request("PUT", f"/models/probe?min_worker={count}&synchronous=true").status == 200
                assert [item["status"] for item in server.get("/models/probe").json[0]["workers"]] == ["READY"] * count
                done.wait(0.4)
        finally:
            done.set()
    answers = [answer for client in clients for answer in client.result()]
    assert {answer.status for answer in answers} == {200}
    assert len({answer.body for answer in answers}) > 1  # process ids


def test_a_handlers_series_are_bounded(server):
    post(server, "/predictions/probe", b"x", {"X-Do": "many metrics"})
    server.wait_for(lambda: "at most 2000 series" in server.log)
    assert 1990 < sum(sample.name.startswith("Rows") for sample in server.samples()) <= 2000
