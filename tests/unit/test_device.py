"""Placement, transfers and graphs. The tests marked `gpu` need CUDA; the rest run the same code without it."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.bodies import body, tensor
from support.window import Loaded
from v2serve.batching.graphs import GraphedForward
from v2serve.batching.transfer import DeviceBroken, PinnedTransfer
from v2serve.handlers import Handler, Param, Ragged, Spec
from v2serve.handlers import handler as handler_module
from v2serve.handlers.testing import Harness


class Affine(Handler):
    inputs = {"x": Spec("FP32", [-1, 4]), "w": Spec("BF16", [-1])}
    outputs = {"y": Spec("FP32", [-1, 4]), "z": Spec("BF16", [-1]), "r": Spec("FP32", [-1, -1], optional=True)}
    params = {"shift": Param(0.0, per_row=True), "scale": Param(1.0)}

    def load(self):
        self.weight = torch.eye(4, device=self.device) * 2
        self.dtypes = []

    def forward(self, batch):
        product = batch["x"] @ self.weight
        self.dtypes.append(product.dtype)
        outputs = {"y": product * batch.params["scale"] + batch.column("shift")[:, None], "z": batch["w"] + 1}
        return outputs | ({"r": Ragged(list(batch["x"]))} if self.config.get("ragged") else {})


def window(count, start=0, **more):
    inputs = [{"x": np.full((1, 4), n, np.float32), "w": [1.0]} for n in range(start, start + count)]
    return [{"inputs": own, "parameters": {"shift": n + start}, **more} for n, own in enumerate(inputs)]


def check(results, start=0):
    assert [result.outputs["y"].tolist() for result in results] == [
        [[3 * n] * 4] for n in range(start, start + len(results))
    ]


class Copies(TorchDispatchMode):
    """Counts the asynchronous copies each way."""

    def __init__(self):
        super().__init__()
        self.sent = self.fetched = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0]
        asynchronous = any(value is True for value in (*args, (kwargs or {}).get("non_blocking")))
        self.sent += asynchronous and name in ("to", "_to_copy")
        self.fetched += asynchronous and name == "copy_"
        return operator(*args, **(kwargs or {}))


class PinnedOnCpu(PinnedTransfer):
    allocations = waits = 0
    broken = False

    def _allocate(self, size):
        self.allocations += 1
        return torch.empty(size, dtype=torch.uint8)

    def _wait(self):
        self.waits += 1
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")


@pytest.fixture
def pinned(monkeypatch):
    transfer = PinnedOnCpu(torch.device("cpu"))
    monkeypatch.setattr(handler_module, "transfer_for", lambda device: transfer)
    return transfer


def test_one_transfer_for_each_tensor_each_way_and_buffers_are_reused(pinned):
    harness = Harness(Affine, settings={"handler": {"ragged": True}})
    with Copies() as copies:
        first = harness.infer_batch(window(16))
    assert (copies.sent, copies.fetched, pinned.waits) == (3, 3, 1)
    allocations = pinned.allocations
    with Copies() as copies:
        second = harness.infer_batch(window(9, start=50, outputs=["y"]))
    assert (copies.sent, copies.fetched, pinned.allocations) == (3, 1, allocations)
    check(first)
    check(second, start=50)


def test_a_broken_context_ends_the_worker_rather_than_failing_every_later_request(pinned):
    harness = Harness(Affine)
    pinned.broken = True
    with pytest.raises(DeviceBroken):
        harness.infer_batch(window(2))


def test_everything_that_forward_sees_is_on_the_assigned_device(monkeypatch):
    class Where(Handler):
        params = {"p": Param(1, per_row=True)}

        def prepare(self, request):
            return {"x": request["x"], "ids": Ragged([[1, 2]])}

        def forward(self, batch):
            seen = [batch["x"], batch["ids"], batch.mask("ids"), batch.column("p")]
            return [[str(self.device), *(str(value.device) for value in seen)]] * batch.rows

    monkeypatch.setattr(handler_module, "_assigned_device", lambda gpu_id: torch.device("meta"))
    assert Loaded(Where)(body(tensor("x", [1])))[0]["predictions"].tolist() == [["meta"] * 5]


@pytest.mark.parametrize(
    ("available", "gpu_id", "device"), [(True, 1, "cuda:1"), (True, None, "cpu"), (False, 0, "cpu")]
)
def test_the_device_is_the_gpu_that_torchserve_assigns(monkeypatch, available, gpu_id, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    assert str(handler_module._assigned_device(gpu_id)) == device


def graphed(handler):
    """A stand-in recorder that, like a CUDA graph, reads fixed input tensors and writes fixed output tensors."""
    recordings = []

    def record(run):
        outputs = run()
        recordings.append(outputs)
        return lambda: [outputs[name].copy_(value) for name, value in run().items()], outputs

    handler.forward = GraphedForward(handler.forward, record)
    return Harness(handler, settings={"batching": {"buckets": [2, 8]}}), recordings


def test_a_graph_is_recorded_once_for_each_bucket_and_parameter_and_replays_new_values():
    harness, recordings = graphed(Affine())
    for count, start in [(5, 0), (7, 10), (2, 20), (1, 30), (8, 40)]:
        check(harness.infer_batch(window(count, start)), start)
    assert len(recordings) == 2
    assert harness.infer({"x": [[1] * 4], "w": [1]}, {"scale": 5})["y"].tolist() == [[10] * 4]
    assert len(recordings) == 3


def test_a_forward_that_reads_its_requests_is_never_recorded():
    class Reading(Affine):
        def forward(self, batch):
            assert batch.requests
            return super().forward(batch)

    harness, recordings = graphed(Reading())
    check(harness.infer_batch(window(2)))
    assert not recordings


@pytest.mark.gpu
def test_gpu_transfers():
    harness = Harness(Affine, settings={"handler": {"ragged": True}}, gpu_id=0)
    with Copies() as copies:
        check(harness.infer_batch(window(16)))
    assert (copies.sent, copies.fetched) == (3, 3)
    check(harness.infer_batch(window(9, start=50)), start=50)
    assert torch.from_numpy(PinnedTransfer(torch.device("cuda", 0)).buffer("x", (4,), np.dtype("f4"))).is_pinned()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_gpu_half_precision(precision, dtype):
    harness = Harness(Affine, settings={"precision": precision}, gpu_id=0)
    results = harness.infer_batch(window(8))
    check(results)
    assert (harness.handler.dtypes, results[0].outputs["y"].dtype) == ([dtype], np.float32)


@pytest.mark.gpu
def test_gpu_graphs():
    harness = Harness(Affine, settings={"batching": {"buckets": [8], "cuda_graphs": True}}, gpu_id=0)
    for start in (0, 10, 20):
        check(harness.infer_batch(window(5, start)), start)
    assert len(harness.handler.dtypes) == 2  # the warm-up and the recording


@pytest.mark.gpu
def test_gpu_out_of_memory_halves():
    class Hungry(Affine):
        def forward(self, batch):
            torch.empty(torch.cuda.mem_get_info()[1] // 5 * batch.rows, dtype=torch.uint8, device=self.device)
            return super().forward(batch)

    check(Harness(Hungry, gpu_id=0).infer_batch(window(16)))
