"""A real server, whose budget holds only one large model at a time."""

import sys
from contextlib import closing
from functools import partial

import pytest

from benchmarks.processes import memory_of
from support import grpc_client
from support.bodies import body, tensor
from support.packing import archive_for_torchserve, pack, v2serve
from support.servers import Server, events, together, wait_until

pytestmark = pytest.mark.slow

MB = 10**6
# With such estimates only one model loads at the start, and the others meet each route before they have ever loaded.
OVERESTIMATING = """
from v2serve.cli.main import main
from v2serve.server.models import model_sizes

model_sizes._PROCESS_BYTES = 10**9
main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("memory") / "store"
    for name, mb in {"a": 400, "b": 400, "meta": 1, "config": 1}.items():
        pack(store, name, "ballast.py", {"handler": {"mb": mb}})
    pack(store, "ticking", "ticking.py")
    pack(store, "total", "totals.py")
    for name in ("stock", "stock-grpc"):
        archive_for_torchserve(store, name, "probe_handler.py")
    (store / "README.md").write_text("Models go here.")
    command = [sys.executable, "-c", OVERESTIMATING, "start", "--drain-delay", 0]
    with Server(store, "--max-memory", "1GB", command=command) as running:
        yield running


def ask(server, model, grow=0):
    return server.infer(model, body(tensor("n", [1]), grow=grow))


def loads(server, model):
    return server.metric("model_loads_total", model=model)


def test_cold_models_are_ready_and_asking_that_loads_none(server):
    assert server.log.count("on demand") == 7 and "skipping" not in server.log
    for name, row in server.index().items():
        assert row["state"] == "READY" and server.get(f"/v2/models/{name}/ready").status == 200
        assert grpc_client.call(server, "ModelReady", name=name).ready
    assert server.get("/v2/health/ready").status == server.get("/ping").status == server.get("/health").status == 200
    assert all(f"/v2/models/{name}/infer" in server.get("/openapi.json").json["paths"] for name in server.index())
    assert server.request("POST", "/embed", {"inputs": "a"}).status == 422
    assert server.metric("model_loads_total") == 1


def test_each_api_loads_a_model_that_has_never_loaded(server):
    assert grpc_client.call(server, "ModelMetadata", name="meta").inputs[0].name == "n"
    assert server.get("/v2/models/config/config").json["input"][0]["name"] == "n"
    assert server.request("POST", "/predictions/stock", b"x", {"X-Do": "text"}).body.decode() == "café\n"
    replies = grpc_client.call_torchserve(server, "Predictions", model_name="stock-grpc", input={"do": b"text"})
    assert replies == ["café\n".encode()]
    starts = [body(tensor("n", [n]), sequence_id=n, sequence_start=True, sequence_end=True) for n in (1, 2, 3)]
    replies = together([partial(server.infer, "total", start) for start in starts])
    assert [reply["total"].item() for reply in replies] == [1, 2, 3] and loads(server, "total") == 1


def test_two_large_models_take_turns_and_are_counted_as_the_system_counts_them(server):
    def keep_asking(model):
        answers = set()
        while min(loads(server, "a"), loads(server, "b")) < 2:
            answers.add(ask(server, model)["mb"].item())
        return answers

    assert together([partial(keep_asking, model) for model in "aabb"]) == [{400}] * 4
    assert ask(server, "a").status == 200
    assert 400 * MB < server.metric("model_memory_bytes", model="a") < 470 * MB
    assert server.metric("model_memory_bytes", model="b") == 0
    assert server.metric("model_evictions_total", model="b", cause="memory") == loads(server, "b")
    assert server.metric("memory_used_bytes") == pytest.approx(memory_of(server.process.pid), rel=0.1)

    before = loads(server, "b")
    assert server.get("/v2/models/b").json["inputs"][0]["name"] == "n" and loads(server, "b") == before
    shown = v2serve("status", "--url", f"http://127.0.0.1:{server.http}", "--seconds", 0.1).stdout
    assert "on demand" in shown and " MB on cpu" in shown and "of 1000 MB on cpu" in shown


def test_a_model_that_grows_evicts_others_but_none_with_a_session_or_a_stream(server):
    stream = body(tensor("n", [10**9]), sequence_id=1, sequence_start=True)
    for name in ("a", "meta", "ticking", "total"):  # Once they are measured, they fit together.
        assert server.get(f"/v2/models/{name}").status == 200
    assert server.infer("total", body(tensor("n", [5]), sequence_id=9, sequence_start=True))["total"] == [5]
    with closing(events(server, "/v2/models/ticking/infer", stream, {"Accept": "text/event-stream"})) as chunks:
        assert next(chunks)
        assert ask(server, "a").status == 200 and ask(server, "meta", grow=400)["mb"] == [401]
        wait_until(lambda: server.metric("model_loaded", model="a") == 0)
        wait_until(lambda: server.metric("model_memory_bytes", model="meta") > 400 * MB)
        assert server.metric("model_loaded", model="ticking") == 1 and next(chunks)
    assert server.infer("total", body(tensor("n", [5]), sequence_id=9, sequence_end=True))["total"] == [10]
