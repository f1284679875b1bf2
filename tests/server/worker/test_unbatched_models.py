"""A model that mixes rows gets a forward for each request, and a stock handler runs a request at most once."""

import json
import zipfile
from collections import Counter
from functools import partial

import pytest

from support.bodies import body, tensor
from support.packing import archive_for_torchserve, pack, pack_by_command
from support.servers import Server, together

pytestmark = pytest.mark.slow

SCALE = """import os, time
from v2serve.handlers import Handler, Spec
class Scale(Handler):
    inputs = {"x": Spec("FP32", [-1, 2])}
    def forward(self, batch):
        if self.config.get("fragile") and (batch["x"] < 0).any():
            os._exit(1)
        with open(self.config["log"], "a") as log:
            log.write(".")
        return {"y": batch["x"] / batch["x"].abs().max()}
"""
OWN_HANDLE = """from v2serve.handlers import Handler, Spec
class Scale(Handler):
    inputs = {"x": Spec("FP32", [-1, 2])}
    def forward(self, batch): ...
    def handle(self, requests, context):
        return [{"y": request["x"] / max(other["x"].max() for other in requests)} for request in requests]
"""
LEDGER = """import os
def handle(data, context):
    for row in data or ():
        order = bytes(row["body"]).decode()
        if order == "raise":
            raise ValueError(order)
        if order == "die":
            os._exit(1)
        with open(context.model_yaml_config["handler"]["log"], "a") as log:
            log.write(order + "\\n")
    return data and ["done"] * len(data)
"""
WAITS_FOR_FOUR = {"batchSize": 4, "maxBatchDelay": 5000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("unbatched")


@pytest.fixture(scope="module")
def server(folder):
    store = folder / "store"
    for name, source in {"scale.py": SCALE, "own_handle.py": OWN_HANDLE, "ledger.py": LEDGER}.items():
        (folder / name).write_text(source)

    def settings(name, fragile=False, **more):
        return {**WAITS_FOR_FOUR, "handler": {"log": str(folder / f"{name}.log"), "fragile": fragile}, **more}

    store.mkdir()
    pack_by_command(store, "packed", "--handler", folder / "scale.py", settings=settings("packed"))
    (folder / "packed.log").unlink()
    with zipfile.ZipFile(store / "packed.mar") as archive:
        archive.extractall(store / "edited")
    (store / "edited/scale.py").write_text(SCALE.replace('batch["x"].abs().max()', "2"))
    (store / "edited/model-config.yaml").write_text(json.dumps(settings("edited")))
    manifest = store / "edited/MAR-INF/MANIFEST.json"
    manifest.write_text(manifest.read_text().replace('"packed"', '"edited"'))
    pack(store, "unchecked", folder / "scale.py", settings("unchecked", feeders=1))
    pack(store, "own_handle", folder / "own_handle.py", WAITS_FOR_FOUR)
    pack(store, "overruled", folder / "scale.py", settings("overruled", batching={"check": False}))
    pack(store, "fragile", folder / "scale.py", settings("fragile", fragile=True))
    archive_for_torchserve(store, "once", folder / "ledger.py", settings("once"))
    archive_for_torchserve(store, "again", folder / "ledger.py", settings("again", retry=True))
    with Server(store) as server:
        yield server


def first_of_four(server, name):
    rows = [[1.0, 2.0], [1000.0, 4000.0], [5.0, 5.0], [7.0, 1.0]]
    answers = together([partial(server.infer, name, body(tensor("x", [row], "FP32"))) for row in rows])
    return answers[0]["y"].tolist()


def test_an_archive_that_pack_checked_is_not_checked_again(server, folder):
    assert (folder / "packed.log").read_text() == "."  # the warm-up


@pytest.mark.parametrize("name", ["packed", "unchecked", "own_handle"])
def test_a_model_that_mixes_rows_gives_each_request_its_own_answer(server, name):
    assert first_of_four(server, name) == [[0.5, 1.0]]
    assert f"model {name} gets a forward for each request, as output 'y' differs" in server.log


def test_the_yaml_overrules_the_check(server):
    assert first_of_four(server, "overruled") == [[pytest.approx(1 / 4000), pytest.approx(2 / 4000)]]


def test_an_edited_model_is_checked_again(server):
    assert first_of_four(server, "edited") == [[0.5, 1.0]]
    assert server.metric("forward_requests_count", model="edited") == 1


def test_a_model_that_made_up_requests_kill_still_loads(server):
    assert server.index()["fragile"]["state"] == "READY"
    assert "a made-up request hung or ended the handler's process" in server.log


def order(server, name, last):
    orders = [f"{last}{number}" for number in range(3)] + [last]
    headers = {"Content-Type": "application/octet-stream"}
    answers = together([partial(server.request, "POST", f"/predictions/{name}", text, headers) for text in orders])
    return [answer.status for answer in answers]


@pytest.mark.parametrize("fault", ["raise", "die"])
def test_a_stock_handler_runs_a_request_at_most_once(server, folder, fault):
    (log := folder / "once.log").write_text("")
    assert 200 not in order(server, "once", fault)
    assert set(Counter(log.read_text().split()).values()) <= {1}


def test_with_retry_a_stock_handlers_innocent_requests_are_answered(server):
    assert order(server, "again", "raise") == [200, 200, 200, 503]
