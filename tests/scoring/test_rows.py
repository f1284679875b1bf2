"""Each row gets what a request of that row alone gets. These tests run the engine in their own process."""

import base64

import numpy as np
import pyarrow as pa
import pytest
import torch

from v2serve.archives.context import new_context
from v2serve.common.worker_config import WorkerConfig
from v2serve.handlers import Handler, Ragged, Spec
from v2serve.handlers.loading.model import wrap_handler
from v2serve.handlers.testing import Harness
from v2serve.scoring import ScoreError
from v2serve.scoring.columns import Task
from v2serve.scoring.rows import RowRunner


class Sum(Handler):
    inputs = {"x": Spec("FP32", [-1, 2], maximum=1000), "bias": Spec("INT64", [-1], optional=True)}
    outputs = {"sum": Spec("FP32", [-1])}
    forwards = []

    def forward(self, batch):
        self.forwards.append(batch.rows)
        if (batch["x"] == 13).any():
            raise ValueError("unlucky")
        return {"sum": batch["x"].sum(1) + batch.get("bias", 0)}


@pytest.fixture
def run(tmp_path):
    def run(kind, table, schema=None, **task):
        context, handler, task = (
            new_context(tmp_path, {"model": {"modelName": "m", "modelVersion": "1"}}, {}, None, 64),
            kind(),
            Task(**task),
        )
        handler.initialize(context)
        table, model = pa.table(table), wrap_handler(handler, context, WorkerConfig(batch_size=64))
        runner = RowRunner(model, task, task.feeds(handler.inputs, table.column_names), 64, lambda: None)
        return runner.score(table, schema)[0]

    return run


def test_bad_rows_cost_no_other_and_the_rest_share_forwards(run):
    rows = [[float(n % 10), 0.5] for n in range(5000)]
    bad = {3: None, 700: [1.0], 701: [13.0, 0.0], 2500: [1.0, None], 4999: [2000.0, 0.0]}
    for place, row in bad.items():
        rows[place] = row
    Sum.forwards.clear()
    scored = run(Sum, {"x": rows})
    assert scored.schema == pa.schema({"sum": pa.float32(), "error": pa.string()})
    assert scored["sum"].to_pylist() == [None if place in bad else sum(row) for place, row in enumerate(rows)]
    errors = scored["error"].drop_null().to_pylist()
    for error, cause in zip(errors, ["missing", "shape", "unlucky", "missing", "at most 1000"], strict=True):
        assert cause in error
    assert len(Sum.forwards) < 200


def test_text_cells_become_numbers_and_an_optional_input_may_be_empty(run):
    scored = run(Sum, {"X": ["[1, 2]", " [3,4] ", "5,1", "", "[1, 1]"], "bias": ["10", "", "1", "1", "2.0"]})
    assert scored["sum"].to_pylist() == [13, 7, None, None, 4]
    assert "got '5,1'. If that comma is a decimal one" in scored["error"][2].as_py()


def test_with_decimal_commas_a_point_is_not_guessed_at(run):
    scored = run(Sum, {"a": ["1,5", "1.000"], "b": ["2", "2"]}, columns={"x": "a,b"}, decimal_comma=True)
    assert scored["sum"].to_pylist() == [3.5, None] and "'1.000' has no clear meaning" in scored["error"][1].as_py()


def test_several_columns_make_one_input(run):
    assert run(Sum, {"a": [1, 2], "b": ["0.5", "1e1"]}, columns={"x": "a,b"})["sum"].to_pylist() == [1.5, 12]


class Centred(Handler):
    inputs = {"x": Spec("FP32", [-1])}

    def prepare(self, request):
        return {"x": request["x"] - request["x"].mean()}

    def forward(self, batch):
        return {"y": batch["x"]}


class CountsItsRequest(Handler):
    inputs = {"x": Spec("FP32", [-1])}

    def forward(self, batch):
        return {"y": [len(request["x"]) for request in batch.row_requests]}


class Counting(Handler):
    inputs = {"x": Spec("FP32", [-1])}

    def forward(self, batch):
        return {"y": Ragged([torch.arange(int(n)) for n in batch["x"]])}


class Spelling(Handler):
    inputs = {"x": Spec("FP32", [-1])}

    def forward(self, batch):
        for step in range(5):
            batch.done |= (batch["x"] <= step).numpy()
            yield {"y": [str(step)] * batch.rows}


@pytest.mark.parametrize("kind", [Centred, CountsItsRequest, Counting, Spelling])
def test_a_row_never_sees_the_others(run, kind):
    numbers = [2.0] * 10 + [1.0, 4.0, 3.0]
    harness = Harness(kind)
    alone = [{name: value.tolist()[0] for name, value in harness.infer({"x": [n]}).items()} for n in numbers]
    assert run(kind, {"x": numbers}).to_pylist() == [row | {"error": None} for row in alone]


class Unbatched(Handler):
    batched = False
    inputs = {"x": Spec("INT64", [-1])}
    outputs = {"outer": Spec("INT64", [-1, -1])}

    def forward(self, batch):
        return torch.outer(batch["x"], batch["x"])


def test_with_no_axis_of_rows_a_cell_is_the_whole_tensor(run):
    assert run(Unbatched, {"x": [[3], [1, 2]]})["outer"].to_pylist() == [[[9]], [[1, 2], [2, 4]]]


class Reverse(Handler):
    inputs = {"file": Spec("BYTES", [-1], encoding="base64")}
    outputs = {"back": Spec("BYTES", [-1], encoding="base64"), "half": Spec("BF16", [-1, 1])}

    def forward(self, batch):
        return {"back": [data[::-1] for data in batch["file"]], "half": np.full((batch.rows, 1), 0.5)}


def test_a_file_may_be_bytes_or_base64_text(run):
    files = [b"ab", b"\xff\0"]
    for column in (files, [base64.b64encode(file).decode() for file in files]):
        scored = run(Reverse, {"file": column})
        assert scored["back"].to_pylist() == [b"ba", b"\0\xff"] and scored["half"].to_pylist() == [[0.5]] * 2


def test_an_output_that_does_not_fit_its_column_is_an_error_and_is_not_rounded(run):
    class Halves(Handler):
        def forward(self, batch):
            return {"y": batch["x"] / 2}

    scored = run(Halves, {"x": [2, 4, 3, 6]}, pa.schema({"y": pa.int64(), "error": pa.string()}))
    assert scored["y"].to_pylist() == [1, 2, None, 3] and "declare it" in scored["error"][2].as_py()


@pytest.mark.parametrize(
    ("columns", "chosen", "message"),
    [
        (["y"], {}, r"no column 'x', only \['y'\]. Choose one with --column x=COLUMN"),
        (["x"], {"z": "x"}, "no such input"),
        (["a"], {"x": "a,b"}, "no column 'b'"),
        (["X", " x"], {}, "could be any"),
    ],
)
def test_a_missing_or_unclear_column_is_refused(columns, chosen, message):
    with pytest.raises(ScoreError, match=message):
        Task(chosen).feeds(Sum.inputs, columns)
