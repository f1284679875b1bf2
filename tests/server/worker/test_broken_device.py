"""A worker is replaced once its CUDA context is broken, whatever kind of handler it runs."""

import os

import pytest
import torch

from devtools.released import COMMAND
from support import ROOT
from support.affine import Affine, batch_of, check
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server
from v2serve.batching.cuda import DeviceBroken
from v2serve.handlers import entry
from v2serve.handlers.testing import Harness
from v2serve.runtime.torch_settings import enable_native_jit, native_jit_enabled


@pytest.mark.slow
@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stock_handler_that_raises_or_hides_a_sticky_error_gets_a_new_worker(tmp_path, device):
    store = pack(tmp_path / "store", "stock", "stock/asserting_handler.py").parent
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([f"{ROOT}/tests", os.environ.get("PYTHONPATH", "")])}
    if device == "stand-in":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with Server(store, env=environment, command=[*COMMAND, "start", "--drain-delay", 0]) as server:

        def ask(act):
            return server.infer("stock", body(tensor("x", [1])), {"Content-Type": "application/json", "Act": act})

        def worker():
            return ask("").json["outputs"][0]["data"][0]

        workers = [worker()]
        for act in ("fail", "raise", "hide"):
            assert ask(act).status >= 500
            workers.append(worker())
    assert workers[0] == workers[1] and len(set(workers)) == 3


def test_a_handler_with_a_handle_of_its_own_cannot_hide_one_either(stand_in):
    class Hides(Affine):
        def handle(self, data, context):
            results = super().handle(data, context)
            stand_in.broken = len(data) == 3
            return results

    harness = Harness(Hides, gpu_id=0)
    check(harness.infer_batch(batch_of(2)))
    with pytest.raises(DeviceBroken):
        harness.infer_batch(batch_of(3))


def test_a_worker_fails_if_it_cannot_use_the_gpu_that_our_server_gave_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(entry, "why_no_gpu", lambda: "the driver is too old")
    with pytest.raises(RuntimeError, match="given GPU 1, but cannot use it: the driver is too old"):
        entry._set_up_gpu(1, is_required=True, is_stock=True)


@pytest.mark.parametrize(
    ("is_stock", "compiler", "kept"), [(True, "sh", True), (True, "", False), (False, "sh", False)]
)
def test_only_a_stock_handler_with_a_compiler_keeps_torchs_triton_kernels(monkeypatch, is_stock, compiler, kept):
    monkeypatch.setenv("CC", compiler and f"/bin/{compiler}")
    monkeypatch.setenv("PATH", "")
    try:
        entry._set_up_gpu(0, is_required=False, is_stock=is_stock)
        assert native_jit_enabled() == kept
    finally:
        enable_native_jit(True)
