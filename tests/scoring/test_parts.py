"""The output folder."""

import datetime
import json
from contextlib import closing

import pyarrow as pa
import pytest
from msgspec.structs import replace

from support.scoring import parts, results
from v2serve.scoring import ScoreError
from v2serve.scoring.parts import Identity, OutputFolder, Part

IDENTITY = Identity("input", {"weights.pt": "1"}, "{}", {}, "", "parquet")


def add(folder, *tables, identity=IDENTITY):
    with closing(OutputFolder(folder, identity)) as out:
        for table in map(pa.table, tables):
            out.add(table, Part(len(table), 0, 0, ""))
        return out.rows


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"input": "other"}, "the input"),
        ({"model": {"weights.pt": "2"}}, r"the model \(weights.pt\)"),
        ({"parameters": '{"k": 1}'}, "the parameters"),
        ({"columns": {"x": "y"}}, "--column"),
        ({"format": "jsonl"}, "--format"),
    ],
)
def test_results_of_different_runs_are_never_mixed(tmp_path, change, named):
    add(tmp_path, {"n": [1]})
    with pytest.raises(ScoreError, match=f"as {named} changed"):
        add(tmp_path, identity=replace(IDENTITY, **change))


def test_a_part_that_never_appeared_is_scored_again_and_a_gap_is_refused(tmp_path):
    add(tmp_path, {"n": [1]}, {"n": [2, 3]}, {"n": [4]})
    parts(tmp_path)[2].unlink()
    assert add(tmp_path) == 3
    parts(tmp_path)[0].unlink()
    with pytest.raises(ScoreError, match=r"part-000000\.parquet is missing"):
        add(tmp_path)


def test_a_folder_that_is_another_runs_or_the_users_is_left_alone(tmp_path):
    with closing(OutputFolder(tmp_path, IDENTITY)), pytest.raises(ScoreError, match="another run"):
        add(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/part-000000.parquet").write_text("mine")
    with pytest.raises(ScoreError, match="give --out an empty folder"):
        add(tmp_path / "mine")


def test_a_full_disk_keeps_the_finished_parts(tmp_path):
    with closing(OutputFolder(tmp_path, IDENTITY)) as out:
        out.add(pa.table({"n": [1]}), Part(1, 0, 0, ""))
        (tmp_path / ".partial-part").symlink_to("/dev/full")
        with pytest.raises(ScoreError, match=r"the disk is full\. The 1 rows of the finished parts are kept"):
            out.add(pa.table({"n": [2]}), Part(1, 0, 0, ""))
    assert add(tmp_path, {"n": [2]}) == 2 and results(tmp_path) == [{"n": 1}, {"n": 2}]


def test_json_lines_are_valid_json_whatever_the_columns_hold(tmp_path):
    table = {"x": [[float("nan"), 1.5]], "file": [b"\xff"], "day": [datetime.date(2024, 1, 2)]}
    add(tmp_path, table, identity=replace(IDENTITY, format="jsonl"))
    row = json.loads(parts(tmp_path)[0].read_text(), parse_constant=pytest.fail)
    assert row == {"x": ["NaN", 1.5], "file": "/w==", "day": "2024-01-02"}
