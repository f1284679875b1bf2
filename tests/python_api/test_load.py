"""`v2serve.load`: a model in the caller's process."""

import asyncio
import gc
import logging
import signal
import subprocess
import sys
import threading
import time
import weakref
from functools import partial

import numpy as np
import psutil
import pytest
import torch

import v2serve
from support import MODELS
from support.packing import archive_for_torchserve, pack
from support.servers import together, wait_until
from v2serve.archives.errors import ArchiveError
from v2serve.envelopes import V2Error
from v2serve.handlers import Handler, InvalidRequest, Param, Response, Spec
from v2serve.handlers.testing import Harness


class Scale(Handler):
    inputs = {"x": Spec("INT64", [-1])}
    params = {"by": Param(2, per_row=True)}

    def load(self):
        self.thread = threading.get_ident()

    def forward(self, batch):
        time.sleep(0.02 if batch["x"].max() >= 100 else 0)
        if (batch["x"] == -1).any():
            raise ZeroDivisionError("minus one")
        if (batch["x"] == -2).any():
            raise InvalidRequest("minus two")
        return {"y": batch["x"] * batch.column("by"), "rows": [batch.rows] * batch.rows}


class Count(Handler):
    inputs = {"n": Spec("INT64", [-1])}
    steps = closed = 0

    def forward(self, batch):
        try:
            for number in range(int(batch["n"].max())):
                type(self).steps += 1
                batch.done |= batch["n"] <= number
                yield {"i": [number] * batch.rows}
        finally:
            type(self).closed += 1


UNCHECKED = {"batching": {"check": False}}


@pytest.fixture(scope="module")
def scale():
    with v2serve.load(Scale, config=UNCHECKED) as model:
        yield model


def test_importing_the_package_imports_no_torch():
    code = "import sys, v2serve; assert 'load' in dir(v2serve) and not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["load", "harness"])
def test_threads_share_forwards_and_each_gets_its_own_answer(scale, kind):
    model = scale if kind == "load" else Harness(Scale)
    answers = together([partial(model.infer, {"x": [100 + n]}, {"by": n}) for n in range(16)])
    assert [answer["y"].tolist() for answer in answers] == [[(100 + n) * n] for n in range(16)]
    assert max(answer["rows"].item() for answer in answers) > 4
    assert all(answer["y"].base is None for answer in answers)  # a view would hold the other callers' rows


def test_coroutines_share_forwards_and_a_failure_reaches_only_its_caller(scale):
    async def ask_all():
        return await asyncio.gather(
            *(scale.ainfer({"x": [x]}) for x in (100, 101, -1, 102, -2)), return_exceptions=True
        )

    first, second, crashed, third, refused = asyncio.run(ask_all())
    assert [answer["y"].item() for answer in (first, second, third)] == [200, 202, 204]
    assert "ZeroDivisionError in forward: minus one" in str(crashed) and type(crashed.__cause__) is ZeroDivisionError
    assert (refused.kind.http, refused.message) == (400, "minus two")


def test_the_check_of_batching_runs_at_load():
    with v2serve.load(Scale) as model:  # its output `rows` depends on the batch
        answers = together([partial(model.infer, {"x": [100]})] * 8)
    assert [answer["rows"].item() for answer in answers] == [1] * 8


def test_a_stream_pauses_for_its_reader_and_ends_when_it_is_let_go():
    with v2serve.load(Count) as model:
        assert [chunk.outputs["i"].item() for chunk in model.stream({"n": [200]})] == list(range(200))
        assert model.infer({"n": [3]})["i"].tolist() == [[0, 1, 2]]
        Count.steps = Count.closed = 0
        endless = model.stream({"n": [10**12]})
        assert next(endless).outputs["i"].item() == 0
        assert model.infer({"n": [500]})["i"].size == 500
        assert Count.steps < 500 + 100
        del endless
        wait_until(lambda: Count.closed == 2, 10)


def test_closing_fails_open_and_later_calls_and_ends_the_thread():
    threads = threading.active_count()
    with v2serve.load(Count) as model:
        endless = model.stream({"n": [10**12]})
    for call in (partial(list, endless), partial(model.infer, {"n": [1]})):
        with pytest.raises(V2Error, match="'count' has been closed"):
            call()
    v2serve.load(Count)
    gc.collect()
    assert threading.active_count() == threads


HANDLER = """import logging, torch
import helper
from v2serve.handlers import Handler, Spec
class H(Handler):
    inputs = {"x": Spec("FP32", [-1])}
    def load(self):
        self.offset = float((self.model_dir / "offset.txt").read_text())
        torch.set_float32_matmul_precision("medium")
        logging.getLogger().setLevel(logging.DEBUG)
    def forward(self, batch):
        if batch["x"].max() > 50:
            import late
            return {"y": batch["x"] * late.FACTOR}
        return {"y": batch["x"] * helper.FACTOR + self.offset + self.config.get("more", 0)}
"""


def write_model(folder, factor):
    folder.mkdir()
    (folder / "handler.py").write_text(HANDLER)
    (folder / "helper.py").write_text(f"FACTOR = {factor}")
    (folder / "late.py").write_text(f"FACTOR = {-factor}")
    (folder / "offset.txt").write_text("0.5")
    return folder / "handler.py"


def state_of_the_process():
    root = logging.getLogger()
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    ours = {name: sys.modules.get(name) for name in ("handler", "helper", "late")}
    return sys.path[:], root.level, root.handlers[:], signals, torch.get_float32_matmul_precision(), ours


def test_models_with_files_of_the_same_names_are_open_at_once_and_leave_the_process_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", type(sys)("helper"))  # the host's own
    two, three = write_model(tmp_path / "two", 2), write_model(tmp_path / "three", 3)
    archive = pack(tmp_path / "store", "three", three, extra_files=[three.with_name("offset.txt")])
    before, children = state_of_the_process(), psutil.Process().children()
    with v2serve.load(two, config={"handler": {"more": 10}}) as first, v2serve.load(archive) as second:
        assert [model.infer({"x": [1]})["y"].item() for model in (first, second)] == [12.5, 3.5]
        assert [model.infer({"x": [100]})["y"].item() for model in (first, second)] == [-200, -300]
        assert (second.name, second.inputs) == ("three", [{"name": "x", "datatype": "FP32", "shape": [-1]}])
        assert psutil.Process().children() == children
    assert state_of_the_process() == before


def test_a_class_gets_its_model_as_serve_gives_it(tmp_path):
    class Reads(Handler):
        def forward(self, batch):
            return {"y": batch["x"] + np.load(self.model_dir / "bias.npy").item()}

    np.save(tmp_path / "bias.npy", 5)
    with v2serve.load(Reads, model=tmp_path / "bias.npy") as model:
        assert model.infer({"x": [1, 2]})["y"].tolist() == [6, 7]


def test_an_archive_that_was_made_for_torchserve_loads(tmp_path):
    archive = archive_for_torchserve(tmp_path, "pairs", "pairs_handler.py")
    (tmp_path / "h.py").write_text("def handle(data, context):\n    return data and [sum(row['data']) for row in data]")
    with v2serve.load(archive_for_torchserve(tmp_path, "sums", tmp_path / "h.py")) as model:
        assert model.infer({"x": [1, 2, 4]})["x"].tolist() == [7]
    with pytest.raises(ArchiveError, match="is packed, with its own handler"):
        v2serve.load(archive, config={"batchSize": 2})


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        ("absent.py", {}, ArchiveError, "no such file"),
        (Scale, {"config": {"batchsize": 2}}, ArchiveError, "did you mean 'batchSize'"),
        (MODELS / "lab.py", {"config": {"handler": {"broken_if": "/"}}}, RuntimeError, "the weights are scrambled"),
    ],
)
def test_a_model_that_does_not_load_raises_its_cause(target, options, error, words):
    with pytest.raises(error, match=words):
        v2serve.load(target, **options)


def test_closing_frees_the_weights():
    class Heavy(Count):
        def load(self):
            type(self).watched = weakref.ref(self)

    with v2serve.load(Heavy) as model:
        stream = model.stream({"n": [10**12]})
        next(stream)
    gc.collect()
    assert Heavy.watched() is None


def test_a_call_behind_endless_streams_gets_a_503_that_says_why():
    class Slow(Count):
        def finish(self, request, outputs):
            time.sleep(0.03)  # so that it has not paused, and given up its place, within a second
            return outputs

    config = {"batchSize": 1, "batching": {"max_wait": 1, "check": False}}
    with v2serve.load(Slow, config=config) as model:
        endless = model.stream({"n": [10**12]})
        next(endless)
        with pytest.raises(V2Error, match="open streams hold every place"):
            model.infer({"n": [1]})


def test_a_chunk_that_cannot_be_sent_fails_its_stream_alone():
    class Careless(Count):
        def finish(self, request, outputs):
            return Response(outputs, [1] if request["n"][0] == 5 else None)

    with v2serve.load(Careless) as model:
        with pytest.raises(V2Error):
            list(model.stream({"n": [5]}))
        assert model.infer({"n": [2]})["i"].tolist() == [[0, 1]]


def test_settings_come_back_whichever_model_is_closed_first():
    class Setter(Scale):
        def load(self):
            torch.manual_seed(0)
            torch.set_float32_matmul_precision(self.config["precision"])

    before, random_state = state_of_the_process(), torch.get_rng_state()
    models = [v2serve.load(Setter, config={"handler": {"precision": name}}) for name in ("high", "medium")]
    for model in models:
        model.close()
    assert state_of_the_process() == before and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (lambda _: v2serve.load(Scale), "open the inner model first"),
        (lambda _: torch.set_default_dtype(torch.float64), "default dtype"),
    ],
)
def test_what_cannot_work_in_the_callers_process_is_refused(load, words):
    with pytest.raises((RuntimeError, ValueError), match=words):
        v2serve.load(type("Mine", (Scale,), {"load": load}))
    assert torch.get_default_dtype() == torch.float32
