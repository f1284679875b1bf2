"""Sessions with no server: through `Harness` and `v2serve.load`."""

import asyncio
import random
import runpy
import subprocess
import sys
import time
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import v2serve
from support import MODELS, ROOT
from v2serve.common.archive_info import ArchiveInfo
from v2serve.common.worker_config import WorkerConfig
from v2serve.envelopes import V2Error
from v2serve.handlers import Handler, Ragged, Spec
from v2serve.handlers.loading.model import check_here, load_model
from v2serve.handlers.testing import Harness

Total = runpy.run_path(MODELS / "totals.py")["Total"]


class Sessions(Handler):
    sessions = True
    inputs = {"n": Spec("INT64", [-1])}


class Stacked(Sessions):
    """Reads all states, computes, and writes them back, as a recurrent model does."""

    def forward(self, batch):
        totals = torch.stack([state.get("total", torch.tensor(0)) for state in batch.states]) + batch["n"]
        for state, total in zip(batch.states, totals, strict=True):
            state["total"] = total
        return {"total": totals}


class Padded(Stacked):
    def prepare(self, request):
        return {"n": request["n"], "noise": Ragged([[0] * (n % 5 + 1) for n in request["n"]])}


class Yielding(Sessions):
    """Counts on by n, one chunk at a time. It keeps writing the states of rows that have ended."""

    def forward(self, batch):
        totals, left = torch.tensor([state.get("total", 0) for state in batch.states]), batch["n"].clone()
        while True:
            batch.done |= left <= 0
            totals, left = totals + (left > 0), left - 1
            for state, total in zip(batch.states, totals.tolist(), strict=True):
                state["total"] = total
            yield {"total": totals[:, None]}


class Stepping(Sessions):
    def load(self):
        self.rows = {}

    def join(self, batch):
        for row, state, n in zip(batch.row_ids, batch.states, batch["n"].tolist(), strict=True):
            self.rows[row] = state, state.get("total", 0) + n

    def step(self):
        for state, _ in self.rows.values():
            state["total"] = state.get("total", 0) + 1
        totals = [[state["total"]] for state, _ in self.rows.values()]
        return list(self.rows), {"total": totals}, [state["total"] >= goal for state, goal in self.rows.values()]

    def leave(self, rows):
        for row in rows:
            self.rows.pop(row, None)


def sample(name, numbers, **parameters):
    return {"inputs": {"n": numbers}, "parameters": {"sequence_id": name, **parameters}}


def total(model, name, n, **parameters):
    return model.infer(**sample(name, [n], **parameters))["total"].ravel()[-1]


@pytest.mark.parametrize("batching", [{}, {"buckets": [4, 8]}, {"max_rows": 2}])
@pytest.mark.parametrize("handler", [Total, Stacked, Padded, Yielding, Stepping])
def test_totals_are_right_however_rows_are_batched(handler, batching):
    chance, harness = random.Random(1), Harness(handler, settings={"batching": batching})
    sent = {name: [] for name in range(1, 6)}
    requests, expected = [], []
    for _ in range(40):
        name, numbers = chance.choice(list(sent)), [chance.randint(1, 9) for _ in range(chance.choice([1, 1, 3]))]
        requests.append(sample(name, numbers, sequence_start=not sent[name]))
        sent[name] += numbers
        expected.append(list(accumulate(sent[name]))[-len(numbers) :])
    answers = [answer.outputs["total"] for answer in harness.infer_batch(requests)]
    assert [rows.reshape(len(rows), -1).max(1).tolist() for rows in answers] == expected
    assert max(harness.forwards) > 1


def test_a_session_goes_on_while_a_stream_that_it_shared_a_forward_with_never_ends():
    harness = Harness(Yielding)
    endless = harness.stream(**sample("endless", [10**15], sequence_start=True))
    assert total(harness, "short", 2, sequence_start=True) == 2
    assert [total(harness, "short", 3) for _ in range(3)] == [5, 8, 11]
    assert next(endless).outputs["total"].item() == 1
    endless.close()
    with pytest.raises(V2Error, match="'endless' was lost"):
        total(harness, "endless", 1)


def test_an_output_that_is_part_of_the_state_is_not_changed_by_the_next_row():
    class Seen(Sessions):
        def forward(self, batch):
            for state, n in zip(batch.states, batch["n"].tolist(), strict=True):
                state.setdefault("last", [0])[0] = n
            return {"last": [state["last"] for state in batch.states]}

    assert Harness(Seen).infer(**sample(1, [4, 5], sequence_start=True))["last"].tolist() == [[4], [5]]


def test_a_refusal_before_the_forward_leaves_the_session_as_it_was():
    harness = Harness(Total)
    with pytest.raises(V2Error, match=r"refused in prepare$"):
        total(harness, 1, 5, sequence_start=True, fault="prepare")
    with pytest.raises(V2Error, match="'1' is unknown"):
        total(harness, 1, 5)
    assert total(harness, 1, 5, sequence_start=True) == 5
    for bad in ({"fault": "prepare", "sequence_end": True}, {"sequence_start": True}, {"sequence_end": "maybe"}):
        with pytest.raises(V2Error, match=r"refused in prepare|already open|true or false"):
            total(harness, 1, 100, **bad)
    assert total(harness, "1", 1, sequence_end=True) == 6
    with pytest.raises(V2Error, match="'1' has ended"):
        total(harness, 1, 1)
    assert not harness.handler.runtime_stages.steps.states
    assert total(harness, 1, 2, sequence_start=True) == 2


def test_a_failed_forward_is_not_run_again_and_each_session_in_it_is_told():
    harness = Harness(Total)
    for name in "abc":
        total(harness, name, 1, sequence_start=True)
    answers = harness.infer_batch([sample("a", [1], fault="forward"), sample("b", [1]), sample("b", [1])])
    assert harness.forwards == [2]
    assert [(error.kind.http, error.message.count("was lost")) for error in answers] == [(500, 1), (500, 1), (404, 1)]
    assert total(harness, "c", 1) == 2
    assert len(harness.handler.runtime_stages.steps.states) == 1


@pytest.mark.parametrize("given", [None, 0, "", -1, 1.5, True, [1], "x" * 257, 1 << 64])
def test_a_request_needs_a_usable_id(given):
    with pytest.raises(V2Error, match="sequence_id"):
        total(Harness(Total), given, 1, sequence_start=True)


def test_the_yaml_limits_sessions(monkeypatch):
    harness, now = Harness(Total, settings={"maxNumSequence": 1, "sequenceMaxIdleMSec": 500_000}), time.monotonic()
    total(harness, 1, 1, sequence_start=True)
    with pytest.raises(V2Error, match="limit of 1 open sessions"):
        total(harness, 2, 1, sequence_start=True)
    monkeypatch.setattr("v2serve.runtime.sessions.time", SimpleNamespace(monotonic=lambda: now + 600))
    assert total(harness, 2, 1, sequence_start=True) == 1
    with pytest.raises(V2Error, match="'1' has expired, as it had no request for 500 s"):
        total(harness, 1, 1)


def test_a_model_without_sessions_says_how_to_get_them():
    class Plain(Stacked):
        sessions = False

    with pytest.raises(V2Error, match="sessions = True"):
        total(Harness(Plain), 1, 1)
    with pytest.raises(V2Error, match=r"batch\.states needs `sessions = True`"):
        Harness(Plain).infer({"n": [1]})


def test_the_check_of_batching_passes_sound_handlers_and_finds_mixed_up_states():
    class Mixed(Sessions):
        def forward(self, batch):
            before = [state.get("last", 0) for state in batch.states]
            for state, n in zip(reversed(batch.states), batch["n"].tolist(), strict=True):
                state["last"] = n
            return {"before": before}

    for handler in (Total, Stacked, Yielding, Stepping):
        harness = Harness(handler, settings={"maxNumSequence": 1})
        total(harness, 1, 3, sequence_start=True)
        assert harness.check_batching([sample(1, [n]) for n in (1, 2, 3)]) == []
        assert total(harness, 1, 1) == 4
        assert len(harness.handler.runtime_stages.steps.states) == 1
    assert "differs alone and in a batch" in Harness(Mixed).check_batching()[0]


def test_load_keeps_each_sessions_order_among_concurrent_calls():
    async def count(model):
        calls = [
            sample(name, [n], sequence_start=n == 1, count_states=True) for n in range(1, 21) for name in range(1, 5)
        ]
        return await asyncio.gather(*(model.ainfer(**call) for call in calls))

    with v2serve.load(Total) as model:
        answers = asyncio.run(count(model))
    assert [answer["total"].item() for answer in answers] == np.repeat(list(accumulate(range(1, 21))), 4).tolist()
    assert answers[-1]["states"].item() == 4, "the warm-up or the check left a state behind"


def test_a_driver_that_cannot_keep_sessions_refuses_the_model(tmp_path):
    context = SimpleNamespace(model_name="m", system_properties={"model_dir": tmp_path}, model_yaml_config={})
    with pytest.raises(ValueError, match="sessions = True"):
        load_model(Total, ArchiveInfo(handler="totals.py"), WorkerConfig(), context, check_here)
    handler = Harness(Total).handler
    (reply,) = handler.handle(
        [{"body": b'{"inputs":[{"name":"n","datatype":"INT64","shape":[1],"data":[1]}]}'}], context
    )
    assert b"sessions = True" in reply


def test_the_detector_sees_a_jump_between_two_pieces(tmp_path):
    example = ROOT / "examples/detector"
    subprocess.run([sys.executable, "-B", example / "train.py", tmp_path / "detector.pt"], check=True)
    pieces = np.sin(np.arange(48, dtype=np.float32) * 2 * np.pi / 16).reshape(6, 8)
    jumping = np.concatenate([pieces[:3], np.cos(np.arange(24, dtype=np.float32) * 2 * np.pi / 16).reshape(3, 8)])

    def alarms(model, name, signal):
        marks = [{"sequence_id": name, "sequence_start": place == 0} for place in range(6)]
        return [
            model.infer({"samples": piece[None]}, mark)["alarm"].item()
            for piece, mark in zip(signal, marks, strict=True)
        ]

    with v2serve.load(example / "handler.py", model=tmp_path / "detector.pt") as model:
        assert alarms(model, "steady", pieces) == [False] * 6
        assert alarms(model, "jumping", jumping) == [False, False, False, True, False, False]
