"""What the models of one server share: a fork server, each one's weights, and the cores. And what they must not."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import psutil
import pytest

from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, is_running, together, wait_until
from support.tiny_models import tiny_bert
from v2serve.server.models.machine import Machine

pytestmark = pytest.mark.slow

MODELS = {
    "plain": {},
    "thread": {"keeps": "thread"},
    "connection": {"keeps": "connection"},
    "apart": {},
    "lone": {},
    "other": {},
}
CORES = Machine.detect().cores


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharing")


@pytest.fixture(scope="module")
def server(folder):
    store = folder / "store"
    for name, config in MODELS.items():
        handler = {"loads": str(folder / f"{name}.loads"), "variable": f"HOLDER_{name}", **config}
        settings = {"minWorkers": 1 if name in ("lone", "other") else 2, "batchSize": 1, "handler": handler}
        pack(store, name, "holder.py", settings | {"shareWeights": name != "apart", "batching": {"check": False}})
    pack(store, "bert", "embedding", {"minWorkers": 1}, model=tiny_bert(folder / "bert", "BertModel"))
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with Server(store, "--model-control", workers=None, env=environment | {"TMPDIR": str(folder)}) as server:
        assert "did not load" not in server.log
        yield server


def ask(server, model, **parameters):
    answer = server.infer(model, body(tensor("x", [1]), **parameters))
    return {name: output["data"][0] for name, output in answer.outputs.items()}


def ask_both(server, folder, model, **parameters):
    answers = together([partial(ask, server, model, meet=mkdtemp(dir=folder), **parameters)] * 2)
    assert answers[0]["pid"] != answers[1]["pid"]
    return answers


def loads(folder, model):
    return len((folder / f"{model}.loads").read_text().split())


def workers(server, model):
    described = server.get(f"/models/{model}").json[0]["workers"]
    return [psutil.Process(worker["pid"]) for worker in described if worker["status"] == "READY"]


def embed(server):
    return server.infer("bert", body(tensor("text", ["a few words " * 100] * 8)))["embedding"].tolist()


def test_two_workers_hold_one_copy_of_the_weights(server, folder):
    answers = ask_both(server, folder, "plain")
    assert loads(folder, "plain") == 1
    assert all(psutil.Process(answer["pid"]).memory_full_info().uss < 48e6 for answer in answers)


def test_they_share_no_random_state_and_no_file_offset(server, folder):
    first, second = ask_both(server, folder, "plain", act="read")
    assert first["digit"] == second["digit"] == "1"
    assert not set(first["drawn"].split()) & set(second["drawn"].split())


def test_a_write_to_the_weights_and_a_crash_stay_in_their_worker(server, folder):
    writer = ask(server, "plain", act="write")["pid"]
    sums = {answer["pid"]: answer["sum"] for answer in ask_both(server, folder, "plain")}
    assert sums.pop(writer) == 1 and list(sums.values()) == [0]
    psutil.Process(writer).kill()
    after = {answer["pid"]: answer["sum"] for answer in ask_both(server, folder, "plain")}
    assert sums.keys() < after.keys() and list(after.values()) == [0, 0]
    for _ in range(2):  # both are replaced, whichever was the first
        assert server.infer("plain", body(tensor("x", [_]), act="die")).status == 500
    assert [answer["sum"] for answer in ask_both(server, folder, "plain")] == [0, 0]
    assert loads(folder, "plain") == 1


@pytest.mark.parametrize(("model", "logged"), [("thread", "a thread"), ("connection", "notes.db"), ("apart", "")])
def test_each_worker_loads_if_the_load_leaves_a_thread_or_a_connection_or_if_asked(server, folder, model, logged):
    answers = ask_both(server, folder, model)
    assert loads(folder, model) == 2 and logged in server.log
    assert all(answer["pool"] == (answer["pid"] if model == "thread" else 0) for answer in answers)


def test_models_share_a_fork_server_but_no_imports_and_no_environment(server):
    seen = {model: ask(server, model) for model in ("lone", "other")}
    assert [answer["variables"] for answer in seen.values()] == ["HOLDER_lone", "HOLDER_other"]
    assert not any(answer["has_transformers"] for answer in seen.values())
    tops = {worker.parents()[worker.parents().index(psutil.Process(server.process.pid)) - 1]
            for model in (*MODELS, "bert") for worker in workers(server, model)}  # fmt: skip
    assert len(tops) == 1


def test_a_ready_made_models_replacement_is_forked_and_computes_on_all_its_threads(server):
    expected, (first,) = embed(server), workers(server, "bert")
    first.kill()
    wait_until(lambda: workers(server, "bert") not in ([], [first]))
    assert embed(server) == expected
    assert workers(server, "bert")[0].parent().parent().cwd() == workers(server, "bert")[0].cwd()  # the forker's
    assert "model bert: each worker loads" not in server.log


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_a_busy_model_gives_up_cores_only_while_another_is_busy(server, folder):
    wait_until(lambda: ask(server, "lone")["threads"] == CORES)
    (folder / "spin").touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            spinning = pool.submit(ask, server, "other", act="spin")
            wait_until(lambda: ask(server, "lone")["threads"] == CORES // 2)
        finally:
            (folder / "spin").unlink()
        assert spinning.result()["threads"] == CORES
    wait_until(lambda: ask(server, "lone")["threads"] == CORES)


def test_the_death_of_a_template_or_of_the_fork_server_costs_no_other_model_a_worker(server, folder):
    lone = psutil.Process(ask(server, "lone")["pid"])
    lone.parent().parent().kill()
    forked = max(workers(server, "plain"), key=lambda worker: len(worker.parents()))
    forked.parent().kill()
    wait_until(lambda: not is_running(forked))
    assert [answer["sum"] for answer in ask_both(server, folder, "plain")] == [0, 0]
    assert ask(server, "lone")["pid"] == lone.pid and loads(folder, "plain") == 2


def test_no_process_of_a_model_outlives_its_unload(server):
    forker = min(workers(server, "plain"), key=lambda worker: len(worker.parents())).parent()
    home, family = forker.cwd(), [forker, *forker.children(recursive=True)]
    assert len(family) == 4 and server.control("plain", "unload").status == 200
    wait_until(lambda: not any(map(is_running, family)) and not Path(home).exists(), 10)
