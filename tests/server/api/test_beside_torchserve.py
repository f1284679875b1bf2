"""The same archives, config.properties and requests on a real TorchServe and on v2serve."""

import gzip
import http.client
import io
import json
import runpy
import uuid
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from support import MODELS
from support.bodies import multipart
from support.grpc_client import call_torchserve
from support.packing import archive_for_torchserve
from support.servers import InPlaceOfTorchServe, PlainTorchServe, together, wait_until
from support.tiny_models import tiny_bert

pytestmark = pytest.mark.slow

AT_START = ["probe", "digits", "sentences"]
JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
METRICS = """
ts_metrics:
  counter:
    - {name: ts_inference_requests_total, unit: Count, dimensions: [model_name, model_version, hostname]}
    - {name: ts_inference_latency_microseconds, unit: Microseconds, dimensions: [model_name, model_version, hostname]}
    - {name: Requests2XX, unit: Count, dimensions: [Level, Hostname]}
model_metrics:
  counter:
    - {name: Rows, unit: count, dimensions: [Tenant, ModelName, Level]}
  gauge:
    - {name: Wait, unit: ms, dimensions: [ModelName, Level]}
    - {name: HandlerTime, unit: ms, dimensions: [ModelName, Level]}
    - {name: PredictionTime, unit: ms, dimensions: [ModelName, Level]}
"""


@pytest.fixture(scope="module")
def both(java, tmp_path_factory):
    folder = tmp_path_factory.mktemp("beside")
    store, batched = folder / "store", {"batchSize": 4, "maxBatchDelay": 20}
    digits = MODELS / "stock/digits_model.py"
    torch.save(runpy.run_path(digits)["Digits"]().state_dict(), folder / "digits.pt")
    archive_for_torchserve(store, "probe", "probe_handler.py", batched | {"retry": True})
    archive_for_torchserve(store, "probe", "probe_handler.py", version="2.0", file="probe2.mar")
    archive_for_torchserve(
        store, "digits", "digits_handler.py", model_file=str(digits), serialized_file=str(folder / "digits.pt")
    )
    archive_for_torchserve(
        store,
        "sentences",
        "sentences_handler.py",
        extra_files=tiny_bert(folder / "bert", "BertForSequenceClassification"),
    )
    (folder / "metrics.yaml").write_text(METRICS)
    properties = {
        "load_models": ",".join(f"{name}.mar" for name in AT_START),
        "models": json.dumps({name: {"1.0": {"minWorkers": 1, "maxWorkers": 1}} for name in AT_START}),
        "enable_model_api": "true",
        "metrics_mode": "prometheus",
        "metrics_config": str(folder / "metrics.yaml"),
    }
    with (
        InPlaceOfTorchServe(store, **properties) as ours,
        PlainTorchServe(store, wait_for=AT_START, **properties) as real,
    ):
        ours.wait_until_loaded()
        yield real, ours


def comparable(answer):
    uuid.UUID(answer.headers["x-request-id"])
    headers = {
        name: value for name, value in answer.headers.items() if name not in ("x-request-id", "connection", "date")
    }
    return answer.status, answer.body, headers


def same(both, method, path, body=None, headers=None, manage=False):
    real, ours = (server.request(method, path, body, headers, server.management if manage else None) for server in both)
    assert comparable(ours) == comparable(real)
    return ours


def same_kind_of_error(both, method, path, manage=False):
    """Our messages say more."""
    real, ours = (server.request(method, path, b"x", port=server.management if manage else None) for server in both)
    assert (ours.status, ours.json["code"], ours.json["type"]) == (real.status, real.json["code"], real.json["type"])


BODIES = {
    "no type": (b"\xff\x00", {}),
    "image": (b"\xff\xd8", {"Content-Type": "image/jpeg", "X-Tenant": "a"}),
    "empty": (b"", {}),
    "large": (bytes(range(256)) * 2000, {}),
    "text": ("café".encode(), {"Content-Type": "text/plain; charset=utf-8"}),
    "text that is not UTF-8": (b"caf\xe9", {"Content-Type": "text/plain"}),
    "JSON": (b'{"a": [1, 2.5, null, "\\u00e9", 123456789012345678901234567890]}', JSON),
    "JSON with a charset": (b"[1]", {"Content-Type": "application/json; charset=utf-8"}),
    "broken JSON": (b"{", JSON),
    "gzip": (gzip.compress(b"x", mtime=0), {"Content-Encoding": "gzip"}),
    "form": (b"data=a+b%C3%A9&n=1&n=2&blank=", FORM),
    "JSON sent as a form": (b'{"a": 1}', FORM),
    "multipart": multipart(
        ("data", b"\xff\r\n--", "image/png"),
        ("note", b"hi"),
        ("j", b"[1]", "application/json"),
        ("t", b"x", "text/plain"),
    ),
}


@pytest.mark.parametrize("kind", BODIES)
def test_each_body_becomes_the_same_row(both, kind):
    assert "row" in same(both, "POST", "/predictions/probe", *BODIES[kind]).json


@pytest.mark.parametrize(
    "route",
    [
        "PUT /predictions/probe",
        "GET /predictions/probe?dropped=1",
        "POST /predictions/probe/1.0",
        "POST /predictions/probe/1.0/more/path",
        "POST /explanations/probe",
        "POST /invocations?model_name=probe&n=1",
        "POST /models/probe/invoke",
        "POST /probe/predict?n=1",
        "GET /ping",
        "POST /predictions/absent",
        "POST /predictions/probe/9.0",
        "POST /invocations",
    ],
)
def test_each_route(both, route):
    same(both, *route.split(), b"x")


@pytest.mark.parametrize("order", ["bytes", "text", "empty", "none", "number", "nested", "headers", "status"])
def test_each_result(both, order):
    same(both, "POST", "/predictions/probe", b"x", {"X-Do": order})


def test_a_tensor_the_phrase_and_the_requests_id(both):
    for server in both:
        tensor, made, named = (
            server.request("POST", "/predictions/probe", b"x", {"X-Do": action})
            for action in ("tensor", "headers", "id")
        )
        assert torch.load(io.BytesIO(tensor.body)).tolist() == [0, 1, 2]
        assert (made.phrase, named.body.decode()) == ("Made it", named.headers["x-request-id"])


@pytest.mark.parametrize("order", ["raise", "memory", "cuda", "refuse", "large", "no list", "too many", "unsendable"])
def test_each_failure(both, order):
    assert same(both, "POST", "/predictions/probe", b"x", {"X-Do": order}).status >= 400
    both[0].wait_for(lambda: both[0].request("POST", "/predictions/probe", b"x").status == 200)


def test_a_base_handler_and_a_transformers_handler(both):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (28, 28), np.uint8)).save(png := io.BytesIO(), "PNG")
    assert len(same(both, "PUT", "/predictions/digits", png.getvalue()).json) == 10
    assert len(same(both, "POST", "/predictions/digits", *multipart(("data", png.getvalue(), "image/png"))).json) == 10
    assert same(both, "POST", "/predictions/sentences", b"the cat sat", {"Content-Type": "text/plain"}).json["logits"]
    assert "cat" in same(both, "POST", "/explanations/sentences", b"the cat").json["tokens"]


def pieces(server, order, tenant):
    with closing(http.client.HTTPConnection("127.0.0.1", server.http, timeout=60)) as connection:
        connection.request("POST", "/predictions/probe", b"x", {"X-Do": order, "X-Tenant": tenant})
        reply = connection.getresponse()
        assert reply.getheader("Transfer-Encoding") == "chunked"
        return list(iter(reply.read1, b""))


def test_streams_in_a_batch(both):
    for server in both:
        streams = together([partial(pieces, server, "stream", tenant) for tenant in "abc"])
        assert streams == [[f"{tenant}{step} ".encode() for step in range(3)] + [b"end"] for tenant in "abc"]


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("Ping", {}),
        ("Predictions", {"model_name": "probe", "input": {"data": b"\xff", "more": b"[1]", "do": b"row"}}),
        ("Predictions", {"model_name": "probe", "input": {"do": b"nested"}}),
        ("Predictions", {"model_name": "probe", "model_version": "1.0", "input": {"do": b"bytes"}}),
        ("Predictions", {"model_name": "probe", "input": {"do": b"raise"}}),
        ("Predictions", {"model_name": "absent"}),
        ("Predictions", {"model_name": "sentences", "input": {"data": b"the cat"}}),
        ("StreamPredictions", {"model_name": "probe", "input": {"do": b"stream"}}),
    ],
)
def test_grpc(both, method, fields):
    real, ours = (call_torchserve(server, method, **fields) for server in both)
    assert ours == real


def test_management(both):
    manage = partial(same, both, manage=True)
    manage("GET", "/models")
    assert manage("GET", "/models?limit=2&next_page_token=1").json["models"][0]["modelName"] == "probe"
    assert manage("POST", "/models?url=probe2.mar&batch_size=2&max_batch_delay=5").status == 200
    same_kind_of_error(both, "POST", "/predictions/probe/2.0")
    assert manage("PUT", "/models/probe/2.0?min_worker=1&synchronous=true").status == 200
    for path in ("/models/probe?customized=true", "/models/probe/2.0", "/models/probe/all"):
        real, ours = (
            sorted(server.request("GET", path, port=server.management).json, key=lambda m: m["modelVersion"])
            for server in both
        )
        assert list(map(settled, ours)) == list(map(settled, real))
    assert same(both, "POST", "/predictions/probe", b"x").json["version"] == "1.0"
    manage("PUT", "/models/probe/2.0/set-default")
    assert same(both, "POST", "/predictions/probe", b"x").json["version"] == "2.0"
    for call in [
        "DELETE /models/probe/2.0",
        "POST /models?url=probe2.mar",
        "POST /models?url=absent.mar",
        "POST /models",
        "GET /models/absent",
        "GET /models/probe/9.0",
        "PUT /models/probe?min_worker=2&max_worker=1",
        "PUT /models/absent/1.0/set-default",
        "DELETE /models/absent",
    ]:
        assert manage(*call.split()).status >= 400
    manage("PUT", "/models/probe/1.0/set-default")
    assert manage("PUT", "/models/probe/2.0?min_worker=0").status == 202
    manage("DELETE", "/models/probe/2.0")
    manage("POST", "/models", {"url": "probe2.mar", "model_name": "other"}, JSON)
    manage("DELETE", "/models/other")
    same_kind_of_error(both, "GET", "/no/such/route")


def settled(described):
    """Less what is of the moment, and what has another default here."""
    workers = [(sorted(worker), worker["status"]) for worker in described["workers"]]
    return described | {"workers": workers, "startupTimeout": None}


def test_metrics(both):
    for server in both:
        for tenant in "aab":
            server.request("POST", "/predictions/probe/1.0", b"x", {"X-Do": "metrics", "X-Tenant": tenant})

    def series(server):
        text = server.request("GET", "/metrics", port=server.metrics).body.decode()
        lines = [
            line.rpartition(" ") for line in text.splitlines() if not line.startswith(("#", "v2serve_", "process_"))
        ]
        return {
            name.replace(",}", "}"): float(value)
            for name, _, value in lines
            if "2.0" not in name and "absent" not in name
        }

    def of_the_handler(server):
        return {name: value for name, value in series(server).items() if name.startswith(("Rows", "Wait"))}

    wait_until(lambda: [sorted(of_the_handler(server).values()) for server in both] == [[2, 4, 7.5]] * 2, 20)
    assert series(both[1]).keys() == series(both[0]).keys()


def test_on_purpose_a_bad_request_fails_alone(both):
    for server, outcome in zip(both, ([503, 503, 503], [200, 200, 503]), strict=True):
        calls = [
            partial(server.request, "POST", "/predictions/probe", b"x", {"X-Do": action})
            for action in ("text", "text", "raise")
        ]
        wait_until(lambda calls=calls, outcome=outcome: [answer.status for answer in together(calls)] == outcome, 20)


def test_on_purpose_a_url_is_not_fetched(both):
    ours = both[1]
    answer = ours.request("POST", f"/models?url=http://127.0.0.1:{ours.http}/a.mar", port=ours.management)
    assert (answer.status, "fetches no URL" in answer.json["message"]) == (400, True)


def test_on_purpose_ping_tells_the_truth(both):
    """It leaves the model broken, so it comes last."""
    for server in both:
        assert server.request("POST", "/predictions/probe", b"x", {"X-Do": "die for good"}).status >= 500
    real, ours = both
    wait_until(lambda: "READY" not in [worker["status"] for worker in real.workers("probe")])
    assert (real.get("/ping").json, ours.get("/ping").json) == ({"status": "Healthy"}, {"status": "Unhealthy"})
