"""`v2serve score` on this machine."""

import re
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from models.unreliable_doubler import CRASHES, HANGS, RAISES

import v2serve
from support.bodies import body, tensor
from support.scoring import DOUBLER, assert_doubled, command, parts, results, score, write_numbers
from support.servers import Server, wait_until
from support.tiny_models import encode, picture, tiny_resnet, tiny_text_model
from v2serve.scoring import ScoreError, Scorer

pytestmark = pytest.mark.slow


def test_a_row_that_is_bad_raises_crashes_or_hangs_costs_no_other(tmp_path):
    numbers = list(range(220))
    bad = {5: "five", 120: RAISES, 150: CRASHES, 210: HANGS}
    for place, value in bad.items():
        numbers[place] = value
    (tmp_path / "quick.yaml").write_text("responseTimeout: 2")
    table = write_numbers(tmp_path / "t.csv", numbers)
    done = score(DOUBLER, table, "--out", tmp_path / "out", "--config", tmp_path / "quick.yaml", "--workers=2")
    assert done.returncode == 3 and "216 scored, 4 failed" in done.stdout and "row 6:" in done.stdout, done.stderr
    rows = results(tmp_path / "out")
    assert_doubled(rows, numbers, bad)
    for place, cause in zip(bad, ["got 'five'", "a bad mood", "SIGKILL", "responseTimeout"], strict=True):
        assert cause in rows[place]["error"]


def test_a_killed_run_goes_on_and_a_changed_one_is_refused(tmp_path):
    numbers, out = list(range(3000)), tmp_path / "out"
    table, handler = write_numbers(tmp_path / "t.csv", numbers), tmp_path / "doubler.py"
    shutil.copy(DOUBLER, handler)
    arguments = [handler, table, "--out", out, "--format=jsonl", "-p", "seconds_per_row=0.001"]
    with subprocess.Popen(command(*arguments, "--workers=1")) as first:
        wait_until(lambda: parts(out))
        first.kill()
    kept = {part: part.stat().st_mtime_ns for part in parts(out)}
    assert 0 < len(results(out)) < len(numbers)

    (tmp_path / "notes.log").write_text("A file beside the handler is no part of the model.")
    done = score(*arguments)
    assert done.returncode == 0 and re.search(r"of 3,000 rows \(\d+%\), [\d,.]+ rows/s, 0:\S+ left", done.stderr)
    assert_doubled(results(out), numbers)
    assert all(part.stat().st_mtime_ns == written for part, written in kept.items())
    assert "3,000 of them were there" in score(*arguments).stdout

    write_numbers(table, [7, *numbers[1:]])
    handler.write_text(DOUBLER.read_text().replace("* 2", "* 3"))
    refused = score(*arguments, "-p", "offset=1")
    assert (
        refused.returncode == 1 and "the input and the model (doubler.py) and the parameters changed" in refused.stderr
    )


def test_a_run_whose_first_rows_all_fail_stops(tmp_path):
    done = score(
        DOUBLER, write_numbers(tmp_path / "t.csv", [RAISES] * 100 + [1]), "--out", tmp_path / "out", "--workers=1"
    )
    assert done.returncode == 1 and re.search(r"first 100 rows all failed.*a bad mood", done.stderr)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("header", "message"), [("m,id", "no column 'n'"), ("n,Double", "--prefix out_"), ("n,error", "--prefix out_")]
)
def test_a_missing_or_clashing_column_is_refused_before_the_load(tmp_path, header, message):
    (tmp_path / "h.py").write_text(DOUBLER.read_text() + "\n    def load(self):\n        raise OSError('it loaded')\n")
    (tmp_path / "t.csv").write_text(f"{header}\n1,2\n")
    done = score("h.py", "t.csv", "--out=out", cwd=tmp_path)
    assert done.returncode == 1 and message in done.stderr and "it loaded" not in done.stderr


def test_embeddings_equal_the_servers(tmp_path):
    model = tiny_text_model(tmp_path / "model", "BertModel")
    texts = [" ".join("abcdefg"[: 1 + n % 7]) * (1 + n % 3) for n in range(149)] + ["a " * 100]
    pq.write_table(pa.table({"review": texts}), tmp_path / "t.parquet")
    options = ["--handler=embedding", "--column", "text=review", "-p", "dimensions=8", "--workers=1"]
    done = score(model, tmp_path / "t.parquet", "--out", tmp_path / "out", *options)
    assert done.returncode == 0 and "1 were too long" in done.stdout, done.stderr
    scored = pq.read_table(tmp_path / "out")
    assert scored["review"].to_pylist() == texts and scored["embedding"].type == pa.list_(pa.float32())
    with Server(None, "--workers=1", command=[*command()[:3], "serve", model, "--handler=embedding"]) as server:
        served = [server.infer("model", body(tensor("text", [text]), dimensions=8))["embedding"][0] for text in texts]
    np.testing.assert_allclose(scored["embedding"].to_pylist(), served, atol=1e-6)


def test_a_folder_of_images(tmp_path):
    model, files = tiny_resnet(tmp_path / "model"), [encode(picture(40, 30, seed)) for seed in range(3)]
    (tmp_path / "photos").mkdir()
    for number, content in enumerate([*files, b"not a picture"]):
        (tmp_path / f"photos/{number}.png").write_bytes(content)
    done = score(model, "photos", "--out=photos/out", "--handler=image", cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    *rows, broken = results(tmp_path / "photos/out")
    assert broken["path"] == "photos/3.png" and broken["error"] and broken["label"] is None
    with v2serve.load(model, handler="image") as loaded:
        for row, content in zip(rows, files, strict=True):
            alone = loaded.infer({"image": [content]})
            assert row["label"] == alone["label"][0].tolist()
            assert row["score"] == pytest.approx(alone["score"][0], abs=1e-5)


def test_a_scorer_runs_a_torchserve_handler_once_for_each_row(tmp_path):
    (tmp_path / "stock.py").write_text(
        "seen = []\n"
        "def handle(rows, context):\n"
        "    seen.extend(rows or [])\n"
        "    return [{'inverse': [1 / row['data'][0]], 'seen': [len(seen)]} for row in rows or []]\n"
    )
    scorer = Scorer(tmp_path / "stock.py", prefix="out_")
    scored = scorer({"x": np.array([2, 0, 4])})
    assert scored["out_inverse"].to_pylist() == [0.5, None, 0.25] and scored["out_seen"].to_pylist() == [1, None, 3]
    assert scorer(pa.table({"x": [0]})).schema == scored.schema
    scorer.close()
    with pytest.raises(ScoreError, match="closed"):
        scorer({"x": [1]})
