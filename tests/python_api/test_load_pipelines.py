"""`v2serve.load` and `score` run a pipeline with its models from a store."""

import json
import threading
from functools import partial

import pytest

import v2serve
from support import MODELS
from support.flows import pack_flows
from support.packing import pack
from support.packing import v2serve as command
from support.servers import together
from v2serve.archives.errors import ArchiveError
from v2serve.envelopes import V2Error
from v2serve.scoring.parts import RECORD_FILE


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return pack_flows(tmp_path_factory.mktemp("flows") / "store")


def test_an_archive_finds_its_models_beside_it_and_closes_them(store):
    threads = threading.active_count()
    with v2serve.load(store / "flow.mar") as model:
        answers = together([partial(model.infer, {"x": [[n]]}) for n in range(8)])
        assert [answer["y"].item() for answer in answers] == [6 * n for n in range(8)]
        assert model.infer({"x": [[0]]}, {"do": "fan_out", "n": 50})["y"].ravel().tolist() == list(range(0, 150, 3))
        assert model.infer({"x": [[0]]}, {"do": "listen", "n": 3})["text"].item() == "3 "
        with pytest.raises(V2Error, match="the call to 'scale' failed: no such x"):
            model.infer({"x": [[0]]}, {"fault": "refuse"})
    assert threading.active_count() <= threads


def test_a_file_streams_through_pipelines_that_share_a_model(store):
    with v2serve.load(f"{MODELS}/flows.py:Relay", model_store=store) as model:
        assert [chunk.outputs["text"].item() for chunk in model.stream({"to": [3]})] == ["0 ", "1 ", "2 "]
        assert model.infer({"to": [3]})["wide"].tolist() == ["."]
        endless = model.stream({"to": [-1]})
        assert next(endless).outputs["text"].item() == "0 "
    with pytest.raises(V2Error, match="has been closed"):
        list(endless)


@pytest.mark.parametrize(("name", "message"), [("lonely", "uses 'absent', but"), ("ping", "pong -> ping -> pong")])
def test_a_missing_model_and_a_cycle_are_refused_by_name(store, name, message):
    with pytest.raises(ArchiveError, match=message):
        v2serve.load(store / f"{name}.mar")


@pytest.mark.slow
def test_score_runs_a_pipeline_of_pipelines_whose_models_are_in_its_fingerprint(tmp_path):
    store = tmp_path / "store"
    pack(store, "scale", "flows.py:Scale")
    pack(store, "inner", "flows.py:Forward", {"handler": {"to": "scale"}})
    (tmp_path / "outer.yaml").write_text("handler: {to: inner}")
    flags = ["--handler", f"{MODELS}/flows.py:Forward", "--config=outer.yaml", "--model-store=store"]
    assert "`run` was not run, as it needs its models (inner)" in command("pack", "outer", *flags, cwd=tmp_path).stderr
    outer = store / "outer.mar"
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"x": [n, 1]}) + "\n" for n in range(50)))
    arguments = ["score", outer, tmp_path / "rows.jsonl", "--out", tmp_path / "out", "--format=jsonl", "--column=x=x"]
    done = command(*arguments)
    assert done.returncode == 0 and "runpy" not in done.stderr, done.stderr
    (part,) = (tmp_path / "out").glob("*.jsonl")
    assert [json.loads(line)["y"] for line in part.read_text().splitlines()] == [[2 * n, 2] for n in range(50)]
    assert "scale.mar" in (tmp_path / "out" / RECORD_FILE).read_text()
