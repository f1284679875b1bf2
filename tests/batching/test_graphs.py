"""CUDA graphs. On the stand-in, as on CUDA, a replay runs no Python and reads only the buffers that were recorded."""

import numpy as np
import pytest
import torch

from support.affine import Affine, batch_of, check
from v2serve.batching import cuda as transfers
from v2serve.handlers import Handler, Ragged
from v2serve.handlers.testing import Harness

GRAPHED = {"buckets": [2, 8], "cuda_graphs": True}


def warnings_of(caplog):
    return [record.message for record in caplog.records if record.name == "v2serve"]


def test_each_bucket_and_parameter_is_recorded_proven_and_then_only_replayed(gpu, caplog):
    harness = Harness(Affine, settings={"batching": GRAPHED}, gpu_id=gpu)
    for start, count in enumerate([5, 7, 2, 1, 8, 2, 24, 1]):
        check(harness.infer_batch(batch_of(count, 3 * start)), 3 * start)
    assert len(harness.handler.dtypes) == 2 * 3  # for each graph: eager, recorded, and eager on other rows
    assert harness.infer({"x": [[1] * 4], "w": [1]}, {"scale": 5})["y"].tolist() == [[10] * 4]
    assert (len(harness.handler.dtypes), warnings_of(caplog)) == (8, [])


class Sums(Handler):
    """Each row's sum, and its running sums."""

    def load(self):
        self.shapes = []

    def prepare(self, request):
        return {"x": Ragged([np.arange(1, n + 1) * n for n in request["n"]], pad=-1, **self.config)}

    def forward(self, batch):
        self.shapes.append(tuple(batch["x"].shape))
        if self.config.get("packed"):
            running = torch.nn.functional.pad(batch["x"].cumsum(0), (1, 0))
            return {"sum": running[batch.offsets("x").long()].diff(), "each": batch.unpad("x", batch["x"] * 2)}
        return {"sum": (batch["x"] * batch.mask("x")).sum(1), "each": batch.unpad("x", batch["x"] * 2)}


def check_sums(harness, *requests):
    for lengths, result in zip(requests, harness.infer_batch([{"inputs": {"n": n}} for n in requests]), strict=True):
        assert result.outputs["sum"].tolist() == [n * n * (n + 1) // 2 for n in lengths]
        assert result.outputs["each_lengths"].tolist() == lengths
        for n, row in zip(lengths, result.outputs["each"], strict=True):
            assert row[:n].tolist() == [2 * n * (place + 1) for place in range(n)]


@pytest.mark.parametrize("form", [{}, {"side": "left"}, {"packed": True}], ids=str)
def test_ragged_rows_of_any_length_share_a_few_graphs(gpu, caplog, form):
    harness = Harness(Sums, settings={"batching": GRAPHED, "handler": form}, gpu_id=gpu)
    random = np.random.default_rng(0)
    for _ in range(100):
        check_sums(harness, *(random.integers(1, 30, random.integers(1, 3)).tolist() for _ in range(2)))
    shapes = harness.handler.shapes
    assert all(shape[-1] % 16 == 0 for shape in shapes)
    assert (len(shapes) < 60, warnings_of(caplog)) == (True, [])


def test_length_buckets_are_the_only_widths_and_a_longer_row_runs_eagerly(gpu):
    harness = Harness(Sums, settings={"batching": {**GRAPHED, "length_buckets": [5, 77]}}, gpu_id=gpu)
    for length in (1, 2, 3, 4, 6, 70, 77, 77, 78, 78, 78, 78):
        check_sums(harness, [length])
    assert harness.handler.shapes == [(2, 5)] * 3 + [(2, 77)] * 3 + [(2, 78)] * 4


def test_a_row_that_fits_the_model_only_unrounded_is_still_answered(gpu):
    class Short(Sums):
        def forward(self, batch):
            assert batch["x"].shape[1] <= 20
            return super().forward(batch)

    check_sums(Harness(Short, settings={"batching": GRAPHED}, gpu_id=gpu), [19], [3])


def reads_requests(self, batch):
    return 0 * len(batch.requests)


def reads_a_value(self, batch):
    return 0 * batch["x"].sum().item()


def waits_for_the_device(self, batch):
    transfers.cuda.synchronize()
    return 0


def counts_its_calls(self, batch):
    return int(len(self.dtypes) == 2)  # only while it is recorded


def raises_while_recorded(self, batch):
    if len(self.dtypes) == 2:
        raise ValueError("not now")
    return 0


@pytest.mark.parametrize(
    "habit", [reads_requests, reads_a_value, waits_for_the_device, counts_its_calls, raises_while_recorded]
)
def test_a_capture_that_fails_or_differs_leaves_a_working_eager_model_and_one_line(gpu, caplog, habit):
    class Awkward(Affine):
        def forward(self, batch):
            outputs, extra = super().forward(batch), habit(self, batch)
            return {**outputs, "y": outputs["y"] + extra + 0 * torch.rand_like(outputs["y"])}

    harness = Harness(Awkward, settings={"batching": GRAPHED}, gpu_id=gpu)
    for start in (0, 10, 20, 30):
        check(harness.infer_batch(batch_of(5, start)), start)
    (line,) = warnings_of(caplog)
    assert line.startswith("running without CUDA graphs: ") and "\n" not in line


def test_a_value_that_prepare_left_on_the_host_is_not_frozen_into_a_graph(gpu, caplog):
    class Stale(Handler):
        def prepare(self, request):
            self.last = int(request["x"][0])
            return super().prepare(request)

        def forward(self, batch):
            return batch["x"] + self.last

    harness = Harness(Stale, settings={"batching": GRAPHED}, gpu_id=gpu)
    assert [harness.infer({"x": [n]})["predictions"].item() for n in range(5)] == [0, 2, 4, 6, 8]
    assert "differs from the plain path's by 1" in caplog.text


def test_a_handler_with_side_effects_is_never_recorded(gpu):
    harness = Harness(Affine, settings={"batching": {**GRAPHED, "retry": False}}, gpu_id=gpu)
    check(harness.infer_batch(batch_of(2)))
    assert len(harness.handler.dtypes) == 1
