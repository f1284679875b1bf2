"""Load, dying workers and model control, on both engines."""

import os
import re
import signal
import socket
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support import grpc_client
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, is_running, wait_until

pytestmark = pytest.mark.slow

QUEUE_SIZE = 6
# Then both engines meet a death alike. test_crashes has what the embedded one does otherwise.
NO_RETRY = {"batching": {"retry": False}}


def send(server, model="lab", value=1, headers=None, **parameters):
    return server.infer(model, body(tensor("x", [value]), **parameters), headers)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


@pytest.fixture(scope="module")
def folder(engine, tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(engine, folder):
    store = folder / "store"
    handler = {
        "trace": str(folder / "trace"),
        "broken_if": str(folder / "broken"),
        "wait_for": str(folder / "may-load"),
    }
    (folder / "may-load").touch()
    pack(store, "lab", "lab.py", {"jobQueueSize": QUEUE_SIZE, "handler": handler, **NO_RETRY})
    with Server(store, "--model-control", "--max-queue-bytes", 1_000_000, engine=engine) as running:
        yield running


@contextmanager
def busy(server, folder):
    """Holds the worker inside a forward. Yields a pool for other calls, and the held call."""
    gate = folder / f"gate-{time.monotonic_ns()}"
    with ThreadPoolExecutor(32) as pool:
        held = pool.submit(send, server, id=gate.name, hold=str(gate))
        wait_until(lambda: gate.name in (folder / "trace").read_text())
        try:
            yield pool, held
        finally:
            gate.touch()


def queued(server, count):
    wait_until(lambda: server.metric("queue_depth", model="lab") == count)


def test_large_requests_hold_no_shared_memory_once_answered_refused_or_lost(server):
    def send_large(**parameters):
        values = list(range(60_000))  # many forwards' worth of rows, and some 400 kB
        answer = server.infer("lab", body(tensor("x", values), **parameters))
        return answer.status if answer.status != 200 else answer["y"].tolist() == [2 * value for value in values]

    def pages():
        links = Path(f"/proc/{server.process.pid}/fd").iterdir()
        return next(link.stat().st_blocks for link in links if "v2serve-bodies" in str(link.resolve()))

    assert send_large() is True
    one = pages()
    assert send_large(act="die") == 503
    wait_until(lambda: send(server).status == 200)
    assert [send_large(), send_large(sleep="no number"), *(send_large() for _ in range(10))] == [
        True,
        400,
        *[True] * 10,
    ]
    assert 0 < pages() <= 2 * one


def test_a_full_queue_is_a_quick_503_and_the_queued_are_served(server, folder):
    with busy(server, folder) as (pool, _):
        waiting = [pool.submit(send, server, value=n) for n in range(QUEUE_SIZE)]
        queued(server, QUEUE_SIZE)
        refused = send(server)
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert "full" in refused.error
        assert grpc_client.failure(server, "ModelInfer", model_name="lab")[0] == "UNAVAILABLE"
    assert [call.result()["y"][0] for call in waiting] == [2 * n for n in range(QUEUE_SIZE)]
    queued(server, 0)


def test_the_queue_is_bounded_in_bytes(server, folder):
    with busy(server, folder) as (pool, _):
        first = pool.submit(send, server, filler="a" * 600_000)
        queued(server, 1)
        assert send(server, filler="a" * 600_000).status == 503
    assert first.result().status == 200
    assert send(server, filler="a" * 600_000).status == 200
    queued(server, 0)


def test_openais_route_has_the_same_limits_and_deadline(server, folder):
    def embed(size, **headers):
        return server.request("POST", "/v1/embeddings", {"input": "a" * size, "model": "lab"}, headers)

    with busy(server, folder) as (pool, _):
        first = pool.submit(embed, 600_000)
        queued(server, 1)
        full, late = embed(600_000), embed(1, **{"X-Request-Timeout-Ms": "100"})
        assert (full.status, full.error["type"], late.status, late.error["type"]) == (
            503,
            "server_error",
            504,
            "server_error",
        )
    assert "no embedding model" in first.result().error["message"]
    queued(server, 0)


def test_a_passed_deadline_or_a_caller_who_left_is_not_computed(server, folder):
    with busy(server, folder):
        assert send(server, id="late", headers={"X-Request-Timeout-Ms": "100"}).status == 504
        inputs = [{"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [1]}}]
        late = grpc_client.failure(server, "ModelInfer", timeout=0.2, model_name="lab", id="late", inputs=inputs)
        assert late[0] == "DEADLINE_EXCEEDED"
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 1)
        sent = b'{"id": "left", "inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [1]}]}'
        with socket.create_connection(("127.0.0.1", server.http)) as connection:
            connection.sendall(
                b"POST /v2/models/lab/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(sent) + sent
            )
            wait_until(lambda: server.metric("requests_in_flight", model="lab") == 2)
        wait_until(lambda: server.metric("requests_in_flight", model="lab") == 1)
    assert send(server, id="after").status == 200
    assert send(server, headers={"X-Request-Timeout-Ms": "soon"}).status == 400
    if server.engine == "embedded":  # TorchServe's queue is its own
        assert not {"late", "left"} & set((folder / "trace").read_text().split())
    queued(server, 0)


def test_a_killed_worker_fails_its_window_and_the_queue_is_served_by_the_next(server, folder):
    pid, restarts = send(server)["pid"][0], server.metric("worker_restarts_total", model="lab")
    with busy(server, folder) as (pool, held):
        waiting = [pool.submit(send, server, value=n) for n in range(3)]
        queued(server, 3)
        (folder / "may-load").unlink()
        os.kill(pid, signal.SIGKILL)
        assert held.result().status == 503
        wait_until(lambda: server.get("/v2/health/ready").status == 503)
        (folder / "may-load").touch()
    assert [call.result()["y"][0] for call in waiting] == [0, 2, 4]
    assert waiting[0].result()["pid"][0] != pid
    wait_until(lambda: server.get("/v2/health/ready").status == 200)
    wait_until(lambda: server.metric("worker_restarts_total", model="lab") == restarts + 1)


def test_when_a_worker_cannot_come_back_nothing_hangs_and_it_recovers(server, folder):
    (folder / "broken").touch()
    try:
        assert send(server, act="die").status == 503
        assert "the weights are scrambled" in send(server).error
    finally:
        (folder / "broken").unlink()
        wait_until(lambda: send(server).status == 200)
    wait_until(lambda: server.get("/v2/health/ready").status == 200)


def test_of_two_workers_one_that_cannot_load_takes_no_request_and_both_give_the_real_error(engine, tmp_path):
    trace, broken = tmp_path / "trace", tmp_path / "broken"
    trace.touch()
    handler = {"trace": str(trace), "broken_if": str(broken)}
    pack(tmp_path / "store", "lab", "lab.py", {"handler": handler, "shareWeights": False, **NO_RETRY})
    pack(tmp_path / "store", "scrambled", "lab.py", {"handler": {"broken_if": "/"}})
    with Server(tmp_path / "store", engine=engine, workers=2) as server:
        assert server.index()["scrambled"]["reason"] == "RuntimeError: the weights are scrambled"
        with busy(server, tmp_path) as (pool, held):
            assert send(server).status == 200  # so the other worker has loaded too
            broken.touch()
            assert send(server, act="die").status == 503
            waiting = pool.submit(send, server, value=21)
            queued(server, 1)
            earlier = len(trace.read_text())
            failed = wait_until(lambda: re.search(r"broken:(\d+)\n", trace.read_text()[earlier:]))
            wait_until(lambda: not psutil.pid_exists(int(failed[1])))
        assert (waiting.result()["y"][0], waiting.result()["pid"][0]) == (42, held.result()["pid"][0])
        assert send(server, act="die").status == 503
        assert "the weights are scrambled" in send(server).error


def test_a_hung_worker_is_replaced(server, folder):
    pack(folder / "store", "hangs", "lab.py", {"responseTimeout": 1, **NO_RETRY})
    assert server.control("hangs", "load").status == 200
    worker = psutil.Process(send(server, "hangs")["pid"][0])
    assert send(server, "hangs", sleep=100).status == 503
    assert send(server, "hangs", 4)["y"].tolist() == [8]
    assert not worker.is_running()
    assert server.control("hangs", "unload").status == 200


def test_a_request_is_answered_if_its_worker_dies_while_the_window_fills(server, folder):
    pack(folder / "store", "fills", "lab.py", {"responseTimeout": 1, "maxBatchDelay": 1500})
    assert server.control("fills", "load").status == 200
    pid = send(server, "fills")["pid"][0]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(send, server, "fills", 21, {"X-Request-Timeout-Ms": "60000"})
        wait_until(lambda: waiting.done() or server.metric("requests_in_flight", model="fills") == 1)
        time.sleep(0.3)
        os.kill(pid, signal.SIGKILL)
    answer = waiting.result()
    if server.engine == "torchserve" and answer.status == 503:  # a stalled machine may miss the moment
        assert "died or hung" in answer.error
    else:
        assert answer["y"].tolist() == [42]
    assert server.control("fills", "unload").status == 200


def test_a_reload_drops_no_request_and_a_failed_one_changes_nothing(server, folder):
    store = folder / "store"
    pack(store, "swap", "lab.py")
    assert server.index()["swap"]["state"] == "UNAVAILABLE"
    grpc_client.call(server, "RepositoryModelLoad", model_name="swap")
    old_worker = psutil.Process(send(server, "swap")["pid"][0])
    stop = threading.Event()

    def keep_sending():
        return [send(server, "swap", sleep=0.02)["y"][0] for _ in range(5000) if not stop.is_set()]

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_sending) for _ in range(4)]
        try:
            pack(store, "swap", "lab.py", {"handler": {"factor": 3}}, version="2.0")
            assert server.control("swap", "load").status == 200
            (store / "swap.mar").write_bytes(b"not a zip")
            assert "damaged" in server.control("swap", "load").error
            time.sleep(0.3)
        finally:
            stop.set()
    for client in clients:
        assert client.result() == sorted(client.result())
        assert set(client.result()) == {2, 3}
    wait_until(lambda: not old_worker.is_running())
    new_worker = psutil.Process(send(server, "swap")["pid"][0])
    assert server.control("swap", "unload").status == 200
    assert send(server, "swap").status == 404
    wait_until(lambda: not new_worker.is_running())


def test_a_model_loaded_later_affects_only_its_own_readiness(server, folder):
    pack(folder / "store", "later", "lab.py", {"handler": {"wait_for": str(folder / "go"), "broken_if": "/"}})
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(server.control, "later", "load")
        wait_until(lambda: server.index()["later"]["state"] == "LOADING")
        assert (server.get("/v2/models/later/ready").status, server.get("/v2/health/ready").status) == (503, 200)
        (folder / "go").touch()
    assert "RuntimeError: the weights are scrambled" in loading.result().error
    assert "scrambled" in send(server, "later").error
    assert server.get("/v2/health/ready").status == 200


def test_control_takes_only_names_inside_the_store(server, folder):
    pack(folder / "outside", "secret", "lab.py")
    for name in ("..%2Foutside%2Fsecret", "%2E%2E", "file:%2F%2Fsecret.mar", "a%00b"):
        assert server.control(name, "load").status == 400
    assert [server.control("secret", action).status for action in ("load", "unload")] == [404, 404]


def test_the_workers_parent_is_restarted_too(server):
    worker = psutil.Process(send(server)["pid"][0])
    assert (worker.parent().name() == "java") == (server.engine == "torchserve")
    worker.parent().kill()
    wait_until(lambda: server.get("/v2/health/ready").status == 503)
    wait_until(lambda: server.get("/v2/health/ready").status == 200)
    assert send(server, value=21)["y"].tolist() == [42]
    wait_until(lambda: not is_running(worker))


def test_at_the_start_failures_are_reported_the_others_serve_and_the_store_is_untouched(engine, tmp_path):
    store = tmp_path / "store"
    archive = pack(store, "slow", "lab.py", {"handler": {"wait_for": str(tmp_path / "go")}})
    pack(store, "scrambled", "lab.py", {"handler": {"broken_if": "/"}})
    with zipfile.ZipFile(pack(tmp_path / "other", "lab", "lab.py")) as opened:
        opened.extractall(store / "folder")
    (store / "cut.mar").write_bytes(archive.read_bytes()[:500])
    with zipfile.ZipFile(pack(store, "escapes", "lab.py"), "a") as opened:
        opened.writestr("../../escaped.txt", "")
    before = listing(store)
    with Server(store, engine=engine, wait=False) as server:
        server.wait_for(lambda: server.get("/v2/models/folder/ready").status == 200)
        assert send(server, "folder", 5)["y"].tolist() == [10]
        assert (send(server, "slow").status, server.index()["slow"]["state"]) == (503, "LOADING")
        assert not grpc_client.call(server, "ServerReady").ready
        (tmp_path / "go").touch()
        server.wait_for(server.has_loaded)
        reasons = {name: row["reason"] for name, row in server.index().items()}
        assert "RuntimeError: the weights are scrambled" in reasons["scrambled"]
        assert "cut.mar: the archive is damaged" in reasons["cut"]
        assert "escapes.mar: the path '../../escaped.txt' leaves" in reasons["escapes"]
        assert all(reason in server.log for reason in reasons.values())
        assert (send(server, "slow").status, server.get("/v2/health/ready").status) == (200, 503)
    assert listing(store) == before
