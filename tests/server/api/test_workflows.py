"""The same workflow archives and calls on a real TorchServe and on v2serve."""

import base64
import json
from functools import partial

import pytest

from devtools.workflows import archive_workflow
from support import MODELS
from support.bodies import multipart
from support.packing import archive_for_torchserve, pack
from support.servers import InPlaceOfTorchServe, PlainTorchServe, together

pytestmark = pytest.mark.slow

# Each node costs TorchServe a process that imports torch, so few workflows show all the shapes.
SPECS = {
    "pets": """
models:
    batch-size: 4
    max-batch-delay : 20
    species:
      url: node.mar
    breed:
      url: node.mar
      batch-size: 2
dag:
  encode: [species, breed]
  species: [breed]
""",
    "fork": "models: {}\ndag:\n  first: [left, right]",
    "retries": "models: {retry-attempts: 2, timeout-ms: 1200}\ndag:\n  unreliable: []",
}
ONLY_OURS = {
    "native": "models: {words: {url: words.mar}}\ndag: {shout: [words]}",
    "no_function": "models: {m: {url: node.mar}}\ndag: {encode: [m], m: [absent]}",
    "no_model": "models: {m: {url: absent.mar}}\ndag: {encode: [m]}",
    "cycle": "models: {}\ndag: {a: [b], b: [c], c: [b]}",
}


def manage(server, method, path, body=None):
    headers = {"Content-Type": "application/json"} if body else {}
    return server.request(method, path, body, headers, port=server.management)


def same(both, call):
    real, ours = together([partial(call, server) for server in both])
    assert (ours.status, ours.json) == (real.status, real.json)
    return ours


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workflows")
    store, functions = folder / "store", (MODELS / "stock/workflow_functions.py").read_text()
    archive_for_torchserve(store, "node", "workflow_model_handler.py")
    pack(store, "words", "words.py")
    for name, spec in (SPECS | ONLY_OURS).items():
        archive_workflow(folder / "flows", name, spec, functions)
    return store, {"workflow_store": str(folder / "flows"), "load_models": "standalone", "enable_model_api": "false"}


@pytest.fixture(scope="module")
def ours(files):
    store, properties = files
    with InPlaceOfTorchServe(store, **properties) as server:
        server.wait_until_loaded()
        yield server


@pytest.fixture(scope="module")
def both(java, files, ours):
    store, properties = files
    with PlainTorchServe(store, wait_for=[], **properties) as real:
        real.wait_for(lambda: manage(real, "GET", "/workflows").status == 200)
        for name in SPECS:
            assert same((real, ours), partial(manage, method="POST", path=f"/workflows?url={name}.war")).status == 200
        yield real, ours


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/workflows"),
        ("GET", "/workflows?limit=2"),
        ("GET", "/workflows?limit=2&next_page_token=2"),
        ("GET", "/workflows/pets"),
        ("GET", "/workflows/absent"),
        ("DELETE", "/workflows/absent"),
        ("POST", "/workflows"),
        ("POST", "/workflows?url=pets.war"),
        ("POST", "/workflows?url=absent.war"),
    ],
)
def test_management_answers_alike(both, method, path):
    same(both, lambda server: manage(server, method, path))


def test_the_nodes_are_listed_as_models(both):
    real, ours = ([model["modelName"] for model in manage(one, "GET", "/models").json["models"]] for one in both)
    assert ours == real and "pets__breed" in ours


def test_branches_are_joined_by_name_and_callers_share_batches(both):
    def ask(number, server):
        return server.request("PUT", "/wfpredict/pets", b"\xff\0picture %d" % number)

    reply = same(both, partial(ask, 0))
    assert reply.headers["content-type"] == "application/json"
    ours = both[1]
    for number, reply in enumerate(ours.share_forwards("pets__species", [partial(ask, n, ours) for n in range(12)])):
        breed, encoded = reply.json, base64.b64encode(b"\xff\0picture %d" % number).decode()
        species = {"model": "pets__species", "batch_size": 4, "row": {"body": encoded}}
        assert (breed["batch_size"], breed["row"]["encode"]) == (2, encoded)
        assert json.loads(breed["row"]["species"]) == species


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{"a": [1, "\xc3\xa9"]}', {"Content-Type": "application/json"}),
        (b"some text", {"Content-Type": "text/plain"}),
        (b"\x00\xff", {}),
        (b"data=1&more=two", {"Content-Type": "application/x-www-form-urlencoded"}),
        multipart(("data", b"\x00file", "image/png")),
    ],
)
def test_nodes_get_the_same_rows_and_several_last_nodes_give_one_object(both, body, headers):
    headers = headers | {"X-Tenant": "acme"}
    reply = same(both, lambda server: server.request("POST", "/wfpredict/fork?ignored=1", body, headers))
    assert set(reply.json) == {"left", "right"} and reply.json["left"]["tenant"] == "acme"


@pytest.mark.parametrize(
    ("plan", "attempts", "answer"),
    [
        (["raise", "raise", "fine"], 3, b"fine"),
        (["status"], 1, b"status"),
        (["raise"], 3, None),
        (["slow", "fine"], 2, b"fine"),
    ],
)
def test_a_node_is_tried_again_after_a_failure_or_its_timeout(both, tmp_path, plan, attempts, answer):
    def ask(server):
        counter = tmp_path / str(server.http)
        body = {"counter": str(counter), "plan": plan}
        return server.request("POST", "/wfpredict/retries", body, {"Content-Type": "application/json"}), counter

    (real, real_counter), (ours, our_counter) = together([partial(ask, server) for server in both])
    if answer:
        assert (ours.status, ours.body) == (real.status, real.body) == (200, answer)
    else:
        assert (ours.status, ours.json) == (real.status, real.json)
        assert ours.json["message"] == "Error executing unreliable" and "a secret" in both[1].log
    assert len(our_counter.read_text()) == attempts
    assert len(real_counter.read_text()) >= attempts  # TorchServe also runs an attempt that timed out in the queue.


def test_an_unknown_workflow_is_not_found(both):
    assert same(both, lambda server: server.request("POST", "/wfpredict/absent", b"x")).status == 404


def test_a_packed_model_can_be_a_node_and_a_workflow_can_be_renamed_and_unregistered(ours):
    for _ in range(2):
        assert manage(ours, "POST", "/workflows", {"url": "native.war", "workflow_name": "words"}).status == 200
        assert ours.request("POST", "/wfpredict/words", b"seven").json["length"] == 5
        assert "/wfpredict/words" in ours.get("/openapi.json").json["paths"]
        assert manage(ours, "DELETE", "/workflows/words").json == {"status": 'Workflow "words" unregistered'}
        assert ours.request("POST", "/wfpredict/words", b"seven").status == 404
        assert not [name for name in ours.index() if name.startswith(("words_", "words."))]


@pytest.mark.parametrize(
    ("url", "status", "cause"),
    [
        ("no_function.war", 500, "no class or function named 'absent'"),
        ("no_model.war", 500, "Model not found at: absent.mar"),
        ("cycle.war", 400, "a cycle"),
        ("../store/node.mar", 400, "by their file's name"),
        ("pets.war&workflow_name=a/b", 400, "model name"),
    ],
)
def test_a_failed_registration_says_why_and_leaves_nothing(ours, url, status, cause):
    before = ours.index(), manage(ours, "GET", "/workflows").json
    reply = manage(ours, "POST", f"/workflows?url={url}")
    assert reply.status == status and cause in reply.json["message"]
    assert (ours.index(), manage(ours, "GET", "/workflows").json) == before
