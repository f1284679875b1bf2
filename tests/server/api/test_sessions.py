"""Sessions on a real server."""

import gzip
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import tritonclient.http as triton

from support import ROOT
from support.bodies import body, tensor
from support.packing import pack, v2serve
from support.servers import Server, events, together, wait_until

pytestmark = pytest.mark.slow

ALICE, BOB = "vQ7xk2LmP9sWd4HjR8tYb3Nc", "Zr5Fg8Kp1Xe6Ua0Tn7Mw2Ldq"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("sessions") / "store"
    pack(store, "total", "totals.py", {"minWorkers": 2})
    pack(store, "fed", "totals.py", {"minWorkers": 1, "feeders": 2, "maxSequenceJobQueueSize": 1})
    pack(
        store,
        "ticking",
        "ticking.py",
        {"minWorkers": 1, "feeders": 1, "maxNumSequence": 3, "sequenceMaxIdleMSec": 3000},
    )
    with Server(store, "--model-control", "--stream-grace", 4, workers=0) as running:
        yield running


def send(server, model, name, n=1, headers=None, **parameters):
    return server.infer(model, body(tensor("n", [n]), sequence_id=name, **parameters), headers)


def total(*arguments, **parameters):
    return send(*arguments, **parameters)["total"].item()


@pytest.mark.parametrize(("model", "workers"), [("total", 2), ("fed", 1)])
def test_counters_share_forwards_and_spread_over_the_workers(server, model, workers):
    def count(name):
        with triton.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
            for n in range(1, 21):
                inputs = [triton.InferInput("n", [1], "INT64").set_data_from_numpy(np.int64([n]), binary_data=n % 2)]
                reply = client.infer(model, inputs, sequence_id=name, sequence_start=n == 1, sequence_end=n == 20)
                yield reply.as_numpy("total").item(), reply.as_numpy("pid").item()

    names = [1, 2, 3, 4, "five", "sí 6", "seven", 8]
    counters = server.share_forwards(model, [partial(list, count(name)) for name in names])
    assert [[total for total, _ in counter] for counter in counters] == [list(accumulate(range(1, 21)))] * 8
    assert [len({pid for _, pid in counter}) for counter in counters] == [1] * 8
    assert len({counter[0][1] for counter in counters}) == workers
    last = send(server, model, 1, sequence_start=True, sequence_end=True, count_states=True)
    assert last["states"].item() == 1, "an ended session's state was not freed"


def test_tritonclient_over_grpc_and_its_stream(server):
    subprocess.run([sys.executable, ROOT / "tests/support/triton_sessions_check.py", str(server.grpc)], check=True)


def test_every_way_to_name_a_session(server):
    assert total(server, "total", "ways", sequence_start=True) == 1
    document = body(tensor("n", [1], parameters={"sequence_id": "other"}), sequence_id="ways")
    assert (
        server.infer("total", gzip.compress(json.dumps(document).encode()), {"Content-Encoding": "gzip"})["total"] == 2
    )
    assert server.infer("total", json.dumps(document, indent=1).encode("utf-8-sig"))["total"] == 3
    assert server.request("POST", "/v2/models/total/generate", {"n": 1, "sequence_id": "ways"}).json["total"] == 4
    assert server.request("POST", "/predictions/total", {"n": 1}, {"TS_Request_Sequence_ID": "ways"}).json["total"] == 5
    assert server.request("POST", "/predictions/total?sequence_id=ways", {"n": 1}).json["total"] == 6
    typed = v2serve(
        "infer", "total", "n=1", "--sequence-id=ways", "--sequence-end", "--json", f"--url=127.0.0.1:{server.http}"
    )
    assert json.loads(typed.stdout)["outputs"][0]["data"] == [7], typed.stderr
    assert (send(server, "total", "ways").status, send(server, "total", "never").status) == (404, 404)
    assert "needs the parameter sequence_id" in server.infer("total", body(tensor("n", [1]))).error
    assert "expected a JSON request" in server.infer("total", b"{").error
    assert "sequence_id" in send(server, "total", {"a": 1}).error


@pytest.mark.parametrize("model", ["total", "fed"])
def test_only_a_failure_from_the_forward_on_loses_the_session(server, model):
    assert total(server, model, "f", sequence_start=True) == 1
    assert send(server, model, "f", fault="prepare", sequence_end=True).error == "refused in prepare"
    assert server.infer(model, body(tensor("n", ["text"]), sequence_id="f")).status == 400
    assert total(server, model, "f") == 2
    failed, later = send(server, model, "f", fault="forward"), send(server, model, "f")
    assert [(answer.status, "'f' was lost" in answer.error) for answer in (failed, later)] == [(500, True), (404, True)]


def test_a_deadline_loses_the_session_only_once_a_worker_has_the_request(server, tmp_path):
    gate, soon = tmp_path / "gate", {"X-Request-Timeout-Ms": "300"}
    total(server, "fed", "d", sequence_start=True)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(total, server, "fed", "d", hold=str(gate))
        wait_until(gate.with_suffix(".reached").exists)
        late = send(server, "fed", "d", headers=soon)
        pair = [pool.submit(send, server, "fed", "d") for _ in range(2)]
        wait_until(lambda: any(call.done() for call in pair))
        gate.touch()
    assert (late.status, "lost" in late.error, held.result()) == (504, False, 2)
    answered, refused = sorted((call.result() for call in pair), key=lambda answer: answer.status)
    assert (answered["total"].item(), "maxSequenceJobQueueSize" in refused.error) == (3, True)
    gate.unlink()
    late = send(server, "fed", "d", headers=soon, hold=str(gate))
    gate.touch()
    assert (late.status, "was lost" in late.error, "was lost" in send(server, "fed", "d").error) == (504, True, True)


def test_a_feeders_death_loses_only_the_session_whose_request_it_held(server):
    for name in ("stays", "goes"):
        total(server, "fed", name, sequence_start=True)
    assert "was lost" in send(server, "fed", "goes", fault="exit in prepare").error
    assert total(server, "fed", "stays", sequence_end=True) == 2


def test_streams_limits_and_expiry(server):
    def counts(name, n, **parameters):
        sent = body(tensor("n", [n]), sequence_id=name, **parameters)
        for event in events(server, "/v2/models/ticking/infer", sent, {"Accept": "text/event-stream"}):
            yield event["outputs"][0]["data"][0]

    with closing(counts("endless", 10**12, sequence_start=True)) as endless:
        assert next(endless) == 1
        assert "a stream of session 'endless' is still open" in send(server, "ticking", "endless").error
        assert [list(counts("a", 2, sequence_start=True)), list(counts("a", 3))] == [[1, 2], [3, 4, 5]]
        assert send(server, "ticking", "b", sequence_start=True).status == 200
        full = send(server, "ticking", "c", sequence_start=True)
        assert (full.status, "limit of 3 open sessions" in full.error) == (503, True)
        wait_until(lambda: server.metric("sessions_open", model="ticking") == 1)
        assert "has expired" in send(server, "ticking", "a").error
    assert "was lost" in send(server, "ticking", "endless").error
    closed = [server.metric("sessions_closed_total", model="ticking", ending=ending) for ending in ("expired", "lost")]
    assert (closed, server.metric("sessions_refused_total", model="ticking")) == ([2, 1], 1)


def test_a_workers_death_loses_only_its_own_sessions(server):
    pids = {name: send(server, "total", name, sequence_start=True)["pid"].item() for name in "wxyz"}
    os.kill(pids["w"], signal.SIGKILL)
    wait_until(lambda: server.metric("worker_restarts_total", model="total"))
    assert len(set(pids.values())) == 2
    for name, answer in zip(
        pids, together([partial(send, server, "total", name, sequence_end=True) for name in pids]), strict=True
    ):
        assert "its worker died" in answer.error if pids[name] == pids["w"] else answer["total"].item() == 2


def test_open_sessions_finish_on_the_old_workers_within_the_grace(server):
    old = {name: send(server, "total", name, sequence_start=True)["pid"].item() for name in ("finishes", "lingers")}
    config = server.get("/v2/models/total/config").json
    assert server.control("total", "load", config=json.dumps(config)).status == 200
    assert send(server, "total", "new", sequence_start=True)["pid"].item() not in old.values()
    last = send(server, "total", "finishes", sequence_end=True)
    assert (last["total"].item(), last["pid"].item()) == (2, old["finishes"])
    wait_until(lambda: send(server, "total", "lingers").status != 200)
    assert "was lost, as model 'total' closed it: it was replaced" in send(server, "total", "lingers").error
    assert total(server, "total", "new") == 2


def test_a_session_belongs_to_the_key_that_began_it(tmp_path):
    (tmp_path / "keys").write_text(f"{ALICE}\n{BOB}\n")
    store = pack(tmp_path / "store", "total", "totals.py").parent
    pack(store, "stock", "stock/sequence_handler.py", {"sequenceBatching": True})
    alice, bob = ({"Authorization": f"Bearer {key}"} for key in (ALICE, BOB))
    with Server(store, "--api-key-file", tmp_path / "keys") as server:
        assert total(server, "total", 1, 10, alice, sequence_start=True) == 10
        assert "is unknown" in send(server, "total", 1, 1, bob, sequence_end=True).error
        assert total(server, "total", 1, 1, bob, sequence_start=True) == 1
        assert total(server, "total", 1, 10, alice) == 20
        assert [send(server, "stock", 1, "1", key).status for key in (alice, bob, alice)] == [200, 403, 200]


def test_the_torchserve_engine_refuses_such_models_by_name(java, tmp_path):
    store = pack(tmp_path / "store", "total", "totals.py").parent
    pack(store, "stock", "stock/sequence_handler.py", {"sequenceBatching": True})
    pack(store, "flow", "flows.py:Flow")
    with Server(store, engine="torchserve") as server:
        index = server.index()
    assert "a Pipeline cannot reach other models" in index["flow"]["reason"]
    assert "sessions = True" in index["total"]["reason"]
    assert "sequenceBatching" in index["stock"]["reason"]
