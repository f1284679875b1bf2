"""Placement, transfers and the step loop. A test that takes `gpu` runs on the stand-in, and on CUDA if it can."""

import json
import logging

import numpy as np
import pytest
import safetensors.torch
import torch

from support import stand_in as played
from support.affine import Affine, batch_of, check
from support.bodies import body, tensor
from support.torchserve_worker import Loaded
from v2serve.batching.cuda import CudaTransfer, DeviceBroken
from v2serve.batching.transfer import Transfer
from v2serve.envelopes import V2Error
from v2serve.handlers import Handler, Param, Ragged
from v2serve.handlers.testing import Harness
from v2serve.runtime import placement

IN_FOURS = {"batching": {"max_rows": 4}}


def test_one_transfer_for_each_tensor_each_way_and_both_sets_of_buffers_are_reused(stand_in):
    harness = Harness(Affine, settings={"handler": {"ragged": True}}, gpu_id=0)
    first = harness.infer_batch(batch_of(16))
    assert (stand_in.counts["sent"], stand_in.counts["fetched"]) == (3, 3)
    harness.infer_batch(batch_of(16))
    stand_in.counts.clear()
    later = harness.infer_batch(batch_of(9, start=50, outputs=["y"]))
    assert (stand_in.counts["sent"], stand_in.counts["fetched"], stand_in.counts["pinned"]) == (3, 1, 0)
    check(first)
    check(later, start=50)


def test_the_next_forward_is_launched_before_the_last_is_collected(stand_in):
    check(Harness(Affine, settings=IN_FOURS, gpu_id=0).infer_batch(batch_of(16)))
    assert stand_in.log == ["launch", *["launch", "collect"] * 3, "collect"]


def test_the_stand_in_shows_a_buffer_that_is_reused_too_early(stand_in, monkeypatch):
    monkeypatch.setattr(CudaTransfer, "depth", 3)
    with pytest.raises(AssertionError):
        check(Harness(Affine, settings=IN_FOURS, gpu_id=0).infer_batch(batch_of(16)))


def test_the_stand_in_shows_a_forward_that_does_not_wait_for_its_inputs(stand_in, monkeypatch):
    monkeypatch.setattr(played.Stream, "wait_stream", lambda self, other: None)
    assert np.isnan(Harness(Affine, gpu_id=0).infer_batch(batch_of(2))[1].outputs["y"]).all()


def test_a_model_may_write_each_result_over_the_last(gpu):
    class Reusing(Affine):
        def forward(self, batch):
            outputs = super().forward(batch)
            self.kept = getattr(self, "kept", outputs["y"])
            return {**outputs, "y": self.kept.copy_(outputs["y"])}

    check(Harness(Reusing, settings=IN_FOURS, gpu_id=gpu).infer_batch(batch_of(32)))


def test_a_launch_that_fails_spoils_neither_the_one_in_flight_nor_the_next(gpu):
    class Picky(Affine):
        def forward(self, batch):
            outputs = super().forward(batch)
            assert 6 not in [request.params["shift"] for request in batch.requests]
            return outputs

    results = Harness(Picky, settings=IN_FOURS, gpu_id=gpu).infer_batch(batch_of(20))
    check(results[:6])
    check(results[7:], start=7)
    assert isinstance(results[6], V2Error)


def test_large_rows_are_filled_in_their_order_by_several_threads(gpu):
    class Ends(Handler):
        def forward(self, batch):
            return batch["x"][:, [0, -1]]

    rows = [np.full((1 + n % 3, 100_000), n, np.float32) for n in range(11)]
    results = Harness(Ends, gpu_id=gpu).infer_batch([{"inputs": {"x": item}} for item in rows])
    assert [result.outputs["predictions"].tolist() for result in results] == [item[:, :2].tolist() for item in rows]


def test_a_broken_context_ends_the_worker_rather_than_failing_every_later_request(stand_in):
    harness = Harness(Affine, gpu_id=0)
    stand_in.broken = True
    with pytest.raises(DeviceBroken):
        harness.infer_batch(batch_of(2))


def test_everything_that_forward_sees_is_on_the_assigned_device(monkeypatch):
    class Where(Handler):
        params = {"p": Param(1, per_row=True)}

        def prepare(self, request):
            return {"x": request["x"], "ids": Ragged([[1, 2]]), "packed": Ragged([[1]], packed=True)}

        def forward(self, batch):
            seen = [*batch.values(), batch.mask("ids"), batch.offsets("packed"), batch.column("p")]
            return [[str(self.device), *(str(value.device) for value in seen)]] * batch.rows

    monkeypatch.setattr(placement, "transfer_for", lambda *_: Transfer(torch.device("meta")))
    assert Loaded(Where)(body(tensor("x", [1])))[0]["predictions"].tolist() == [["meta"] * 7]


@pytest.mark.parametrize(("gpu_id", "device"), [(1, "cuda:1"), (None, "cpu")])
def test_the_device_is_the_gpu_that_torchserve_assigns(monkeypatch, gpu_id, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(placement, "CudaTransfer", Transfer)
    assert str(placement.transfer_for(gpu_id, None).device) == device


def test_an_assigned_gpu_that_cannot_be_used_is_loud_and_with_devicetype_gpu_an_error(monkeypatch, caplog):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 11040).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with caplog.at_level(logging.WARNING):
        check(Harness(Affine, gpu_id=0).infer_batch(batch_of(2)))
    assert "RUNNING ON THE CPU" in caplog.text and "too old (found version 11040)" in caplog.text
    with pytest.raises(RuntimeError, match=r"deviceType: gpu, but .* too old"):
        Harness(Affine, settings={"deviceType": "gpu"}, gpu_id=0)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_users_handler_runs_under_autocast(gpu, precision, dtype):
    harness = Harness(Affine, settings={"precision": precision}, gpu_id=gpu)
    results = harness.infer_batch(batch_of(8))
    check(results)
    assert (harness.handler.dtypes, results[0].outputs["y"].dtype) == ([dtype], np.float32)


@pytest.mark.parametrize(
    ("config", "saved", "expected"),
    [
        ({"dtype": "bfloat16"}, None, "bf16"),
        ({"torch_dtype": "float16"}, None, "fp16"),
        ({"dtype": "float32"}, torch.float16, "fp32"),
        ({}, torch.bfloat16, "bf16"),
        ({}, None, "fp32"),
    ],
)
def test_auto_follows_the_checkpoint_on_a_gpu_only(stand_in, tmp_path, config, saved, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if saved:
        safetensors.torch.save_file({"a": torch.ones(2), "b": torch.ones(99, dtype=saved)}, tmp_path / "m.safetensors")
    chosen = [
        Harness(Affine, tmp_path, {"precision": "auto"}, gpu_id).handler.runtime_settings.precision.name
        for gpu_id in (0, None)
    ]
    assert chosen == [expected, "fp32"]
    assert Harness(Affine, tmp_path, gpu_id=0).handler.runtime_settings.precision.name == "fp32"


@pytest.mark.gpu
def test_gpu_buffers_are_pinned():
    assert torch.from_numpy(CudaTransfer(torch.device("cuda", 0)).buffer("x", (4,), np.dtype("f4"))).is_pinned()


@pytest.mark.gpu
def test_gpu_out_of_memory_halves():
    class Hungry(Affine):
        def forward(self, batch):
            torch.empty(torch.cuda.mem_get_info()[1] // 5 * batch.rows, dtype=torch.uint8, device=self.device)
            return super().forward(batch)

    check(Harness(Hungry, gpu_id=0).infer_batch(batch_of(16)))
    torch.cuda.empty_cache()
