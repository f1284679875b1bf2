"""On the embedded engine, a crash is as private as an exception."""

import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from support import grpc_client
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, is_running, together, wait_until
from v2serve.envelopes import Tensor
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.v2.rest import decode_reply

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("model", ["alone", "fed"])
fresh = itertools.count(1000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("crashes")


@pytest.fixture(scope="module")
def server(folder):
    store = folder / "store"
    common = {"responseTimeout": 2, "batchSize": 16, "batching": {"max_rows": 1 << 16}}
    common["handler"] = {"trace": str(folder / "trace")}
    pack(store, "alone", "lab.py", common)
    pack(store, "fed", "lab.py", {**common, "feeders": 2})
    pack(store, "gathering", "lab.py", {**common, "batchSize": 2, "maxBatchDelay": 20_000})
    pack(store, "stock", "stock/fragile_handler.py", {"retry": True})
    with Server(store) as running:
        yield running


def send(server, model, value=1, headers=None, **parameters):
    return server.infer(model, body(tensor("x", [value]), **parameters), headers)


def restarts(server, model):
    return server.metric("worker_restarts_total", model=model)


def spawned(folder):
    pids = re.findall(r"spawned:(.*)", (folder / "trace").read_text())[-1]
    return [psutil.Process(int(pid)) for pid in pids.split(",")]


@both
@pytest.mark.parametrize("act", ["fork", "fork and return", "fork and raise", "native fork"])
def test_a_forked_child_never_answers(server, folder, model, act):
    worker = send(server, model, 5, act=act, id=(name := f"forks-{next(fresh)}"))["pid"].item()
    answers = [send(server, model, n) for n in range(20)]
    assert [(answer["y"].item(), answer["pid"].item()) for answer in answers] == [(2 * n, worker) for n in range(20)]
    assert (folder / "trace").read_text().count(name) == 1


@both
@pytest.mark.parametrize(("act", "words"), [("die", "killed"), ("hang", "hung")])
def test_of_sixteen_the_one_that_ends_the_worker_fails_alone_and_is_then_refused(server, folder, model, act, words):
    gate, bad, before = folder / f"gate-{next(fresh)}", next(fresh), restarts(server, model)
    with ThreadPoolExecutor(17) as pool:
        pool.submit(send, server, model, id=gate.name, hold=str(gate))
        wait_until(lambda: gate.name in (folder / "trace").read_text())
        calls = [pool.submit(send, server, model, bad + n, act=act * (n == 7)) for n in range(16)]
        wait_until(lambda: server.metric("requests_in_flight", model=model) == 17)
        gate.touch()
        while not all(call.done() for call in calls):
            assert server.get("/v2/health/ready").status == 200
            time.sleep(0.02)
    answers = [call.result() for call in calls]
    culprit = answers.pop(7)
    assert [answer["y"].item() for answer in answers] == [2 * (bad + n) for n in range(16) if n != 7]
    assert (culprit.status, f"this request {words} the model's worker" in culprit.error) == (500, True)
    repeat = send(server, model, bad + 7, act=act)
    assert (repeat.status, "was not run" in repeat.error) == (500, True)
    assert send(server, model, bad + 7)["y"].item() == 2 * (bad + 7)
    assert restarts(server, model) == before + 2


def test_a_repeat_is_known_under_new_ids_over_grpc_and_when_it_is_large(server):
    values = np.full(200_000, next(fresh))

    def by_grpc():
        inputs, parameters = [{"name": "x", "datatype": "INT64", "shape": [200_000]}], {"act": {"string_param": "die"}}
        fields = {"inputs": inputs, "raw_input_contents": [values.tobytes()], "parameters": parameters}
        return grpc_client.failure(server, "ModelInfer", model_name="alone", id=str(next(fresh)), **fields)

    before, answers = restarts(server, "alone"), [by_grpc() for _ in range(5)]
    assert {code for code, _ in answers} == {"INTERNAL"}
    assert ["was not run" in message for _, message in answers] == [False, False, True, True, True]
    assert restarts(server, "alone") == before + 4


@both
def test_a_hang_is_remembered_though_its_caller_had_given_up(server, model):
    assert send(server, model).status == 200
    value, before = next(fresh), restarts(server, model)
    assert send(server, model, value, {"X-Request-Timeout-Ms": "700"}, act="hang").status == 504
    wait_until(lambda: restarts(server, model) == before + 2)
    assert "was not run" in send(server, model, value, act="hang").error


def test_a_stock_handlers_crash_may_lie_in_a_header_and_then_spares_the_same_values(server):
    def status(**headers):
        return send(server, "stock", headers=headers).status

    answers = together([partial(status, Act="die"), *[status] * 5])
    assert (answers, status(Act="die"), status(Act="live")) == ([500] + [200] * 5, 500, 200)


@both
def test_a_worker_that_is_killed_from_outside_fails_nobody(server, folder, model):
    gate, worker = folder / f"gate-{next(fresh)}", send(server, model)["pid"].item()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(send, server, model, 21, id=gate.name, hold=str(gate))
        wait_until(lambda: gate.name in (folder / "trace").read_text())
        os.kill(worker, signal.SIGKILL)
        gate.touch()
    assert held.result()["y"].item() == 42


def test_a_request_is_run_again_as_it_came_though_its_handler_had_written_to_it(server):
    request = encode_request([Tensor("x", "INT64", np.arange(20_000))], {"act": "scribble"})
    answer, culprit = together(
        [partial(server.infer, "gathering", *request), partial(send, server, "gathering", act="die")]
    )
    outputs, _ = decode_reply(answer.body, answer.headers["inference-header-content-length"])
    assert (outputs["y"].data.tolist(), culprit.status) == (list(range(2, 40_002, 2)), 500)


@both
def test_a_hung_workers_subprocesses_end_with_it_and_a_sound_ones_do_not(server, folder, model):
    send(server, "stock")
    send(server, model, act="spawn")
    each = spawned(folder)
    if model == "fed":  # a feeder's end is no reason to end the runner's
        max(psutil.Process(send(server, model)["pid"].item()).children(), key=lambda p: len(p.children())).children()[
            0
        ].kill()
        wait_until(lambda: server.metric("feeder_restarts_total", model=model))
    assert all(map(is_running, each))
    assert send(server, model, next(fresh), act="hang").status == 500
    assert not any(map(is_running, each))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_subprocess_outlives_the_server(tmp_path, ending):
    store = pack(tmp_path / "store", "lab", "lab.py", {"handler": {"trace": str(tmp_path / "trace")}}).parent
    with Server(store) as server:
        send(server, "lab", act="spawn")
        each = spawned(tmp_path)
        assert send(server, "lab", headers={"X-Request-Timeout-Ms": "200"}, act="hang").status == 504
        server.process.send_signal(ending)
        wait_until(lambda: not any(map(is_running, each)), 20)


def test_models_that_hang_while_loading_hold_up_no_other(tmp_path):
    for name in ("a", "b"):
        pack(tmp_path / "store", name, "lab.py", {"handler": {"wait_for": str(tmp_path / "never")}})
    (tmp_path / "weights").write_bytes(bytes(50 << 20))  # so that it is the last to be unpacked
    store, cores = (
        pack(tmp_path / "store", "z", "lab.py", model=str(tmp_path / "weights")).parent,
        os.sched_getaffinity(0),
    )
    with Server(store, wait=False, preexec_fn=lambda: os.sched_setaffinity(0, sorted(cores)[:2])) as server:
        server.wait_for(lambda: send(server, "z").status == 200, 60)
        assert [server.index()[name]["state"] for name in "ab"] == ["LOADING"] * 2


@both
def test_a_clients_text_in_an_exception_forges_no_line_of_the_log(server, model):
    forged = f"2026-01-01 00:00:00,000 ERROR forged-{model}"
    assert send(server, model, act="quote", text=f"a\n{forged}\r\x1b[2J\u2028b").status == 500
    (line,) = [line for line in server.log.splitlines() if forged in line]
    assert line.lstrip() == rf"ValueError: a\n{forged}\r\x1b[2J\u2028b"
