"""The stages in a real worker, with feeders and without: what hooks are given, cancellation, and deaths."""

import json
import os
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from support import ROOT
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, is_running, together, wait_until
from v2serve.envelopes import Tensor
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.v2.rest import decode_reply

pytestmark = pytest.mark.slow

WEIGHTS_BYTES = 200_000_000
both = pytest.mark.parametrize("model", ["alone", "fed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("feeders")


@pytest.fixture(scope="module")
def server(folder):
    store, each = folder / "store", {"folder": str(folder)}
    pack(store, "alone", "staged.py", {"handler": each})
    pack(store, "fed", "staged.py", {"feeders": 3, "handler": each})
    pack(
        store,
        "heavy",
        "staged.py",
        {"feeders": 2, "responseTimeout": 2, "handler": {**each, "weights": WEIGHTS_BYTES // 4}},
    )
    pack(store, "patient", "lab.py", {"feeders": 2, "batchSize": 3, "maxBatchDelay": 20_000})
    pack(store, "stock", "stock/pairs_handler.py", {"feeders": 2})
    for name, feeders in (("alone", 0), ("fed", 2)):
        graphs = {"buckets": [4], "cuda_graphs": True}
        pack(store, f"{name}-on-gpu", "on_stand_in.py", {"feeders": feeders, "batching": graphs})
    with Server(store, env={**os.environ, "PYTHONPATH": f"{ROOT}/tests"}) as running:
        yield running


def request(rows=((1, 2),), **parameters):
    return body(tensor("x", rows), **{"id": uuid.uuid4().hex, **parameters})


def reached(folder, name):
    """The stages, and their processes."""
    lines = [line.split(":") for line in (folder / "trace").read_text().splitlines()]
    return [(stage, int(pid)) for stage, each, pid in lines if each == name]


def stages(folder, sent):
    return [stage for stage, _ in reached(folder, sent["id"])]


@contextmanager
def leaving(server, model, sent):
    """A caller who leaves at the end of the block."""
    encoded = json.dumps(sent).encode()
    cancelled = server.metric("requests_total", model=model, outcome="cancelled")
    with socket.create_connection(("127.0.0.1", server.http)) as connection:
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(encoded)}\r\n\r\n"
        connection.sendall(head.encode() + encoded)
        yield
    wait_until(lambda: server.metric("requests_total", model=model, outcome="cancelled") > cancelled)


@both
def test_hooks_are_given_the_same_with_feeders_and_each_caller_gets_its_own(server, model):
    sent = [np.arange(n * 100, n * 100 + 6 * (1 + n % 7)).reshape(-1, 6) % 256 for n in range(40)]
    calls = [partial(server.infer, model, request(rows, shift=n, note=[n])) for n, rows in enumerate(sent)]
    answers = server.share_forwards(model, calls)
    for n, (rows, answer) in enumerate(zip(sent, answers, strict=True)):
        assert answer["y"].tolist() == (rows[:, -3:] * 2 + n + 1).tolist()
        assert answer["heads"].tolist() == np.tril(rows)[:, : len(rows)].tolist()
        assert (answer["last"].tolist(), answer.json["parameters"]["note"]) == ([rows[-1, -1]] * len(rows), [n])
    feeders, (runner,) = ({each.json["parameters"][key] for each in answers} for key in ("prepared_by", "computed_by"))
    assert feeders == {runner} if model == "alone" else len(feeders - {runner}) == len(feeders) > 1


@both
@pytest.mark.parametrize("stage", ["prepare", "forward", "finish"])
def test_a_failure_in_any_stage_is_its_requests_alone(server, model, stage):
    sent = [request(act=act, stage=stage) for act in ("", "raise", "", "refuse", "")]
    answers = together([partial(server.infer, model, each) for each in sent])
    assert [answer.status for answer in answers] == [200, 500, 200, 400, 200]
    assert ("ValueError" in answers[1].error, answers[3].error) == (True, f"not in {stage}")
    assert f"ValueError: not in {stage}" in server.log.partition(sent[1]["id"])[2]


@pytest.mark.parametrize("stage", ["prepare", "forward"])
def test_what_cannot_cross_to_another_process_is_named(server, stage):
    bad, good = together([partial(server.infer, "fed", request(act=act, stage=stage)) for act in ("lambda", "")])
    assert (f"all that {stage} returns must be picklable" in bad.error, good.status) == (True, 200)


def test_large_rows_cross_in_shared_memory_which_is_reused_but_for_what_forward_keeps(server):
    def send(value, width=100_000, **parameters):
        answer = server.infer("fed", *encode_request([Tensor("x", "INT64", np.full((2, width), value))], parameters))
        outputs, told = decode_reply(answer.body, answer.headers["inference-header-content-length"])
        assert outputs["y"].data.tolist() == [[2 * value + 1] * 3] * 2
        return outputs["kept"].data[0].tolist(), told

    def shared_bytes(pid):
        links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if "memfd:v2serve" in os.readlink(link)]
        return sum({link.stat().st_ino: link.stat().st_blocks * 512 for link in links}.values())

    runner = send(7, act="keep")[1]["computed_by"]
    assert all(send(value)[0] == [7] for value in range(60))
    assert 1_600_000 < shared_bytes(runner) < 40_000_000
    assert send(9, width=1_000_000)[0] == [7]  # more than the front's slots hold


@both
@pytest.mark.parametrize(
    ("stage", "rows", "expected"),
    [("prepare", 1, ["prepare"]), ("forward", 1, ["prepare", "forward"]), ("forward", 40, ["prepare", "forward"])],
)
def test_a_caller_who_leaves_is_dropped_at_the_next_stage_or_part(server, folder, model, stage, rows, expected):
    sent = request([[1, 2]] * rows, act="hold", stage=stage)
    with leaving(server, model, sent):
        wait_until(lambda: stage in stages(folder, sent))
    wait_until(lambda: server.metric("requests_in_flight", model=model) == 0)
    (folder / sent["id"]).touch()
    assert {answer.status for answer in together([partial(server.infer, model, request())] * 6)} == {200}
    assert stages(folder, sent) == expected


def test_a_prepared_request_that_expires_behind_a_forward_is_not_computed(server, folder):
    first, late = request(act="hold", stage="forward"), request()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.infer, "fed", first)
        wait_until(lambda: "forward" in stages(folder, first))
        assert server.infer("fed", late, {"X-Request-Timeout-Ms": "1000"}).status == 504
        assert server.infer("fed", request(act="refuse", stage="prepare")).status == 400  # feeders do not wait for it
        (folder / first["id"]).touch()
    assert (held.result().status, server.infer("fed", request()).status, stages(folder, late)) == (
        200,
        200,
        ["prepare"],
    )


def test_feeders_share_the_weights_and_one_that_dies_or_hangs_is_replaced_without_a_load(server, folder):
    def family():
        told = server.infer("heavy", request()).json["parameters"]
        return told["computed_by"], psutil.Process(told["prepared_by"])

    runner, feeder = family()
    loads = len(reached(folder, "None"))
    assert feeder.memory_full_info().uss < WEIGHTS_BYTES / 4 < feeder.memory_info().rss
    for act in ("die", "hold"):
        sent = request(act=act, stage="prepare")
        assert server.infer("heavy", sent).status == 500
        wait_until(lambda sent=sent: not psutil.pid_exists(reached(folder, sent["id"])[-1][1]))
    wait_until(lambda: len(family()[1].parent().children()) == 2)
    assert (family()[0], len(reached(folder, "None"))) == (runner, loads)
    assert server.metric("feeder_restarts_total", model="heavy") == 4  # each was tried again, alone


@pytest.mark.parametrize("act", ["die", "hold"])
def test_a_runner_that_dies_or_hangs_is_replaced_with_all_its_feeders(server, act):
    runner = psutil.Process(server.infer("heavy", request()).json["parameters"]["computed_by"])
    old = [runner, *runner.children(recursive=True)]
    assert server.infer("heavy", request(act=act, stage="forward")).status == 500
    wait_until(lambda: not any(map(is_running, old)))
    assert server.infer("heavy", request([[4, 5]]))["y"].tolist() == [[9, 11]]


def test_with_feeders_the_models_delay_gathers_prepared_rows(server):
    answers = together([partial(server.infer, "patient", body(tensor("x", [n]))) for n in range(3)])
    assert [answer["y"].item() for answer in answers] == [0, 2, 4]
    wait_until(lambda: server.metric("forward_rows_sum", model="patient") == 3)
    assert server.metric("forward_rows_count", model="patient") == 1


def test_a_handler_with_no_stages_cannot_have_feeders(server):
    assert "remove `feeders` from its YAML" in server.index()["stock"]["reason"]


@both
def test_an_asynchronous_device_with_graphs_answers_each_caller_rightly(server, model):
    def send(n):
        sent = body(tensor("x", np.full((1 + n % 6, 4), n, np.float32)), tensor("w", [1.0] * (1 + n % 6)), shift=n)
        return server.infer(f"{model}-on-gpu", sent)["y"].tolist() == [[3 * n] * 4] * (1 + n % 6)

    assert send(1) and all(together([partial(send, n) for n in range(48)]))
    assert "running without" not in server.log
