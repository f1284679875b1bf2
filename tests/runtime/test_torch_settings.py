"""torch's switches hold for the model that asked for them, and only while its code runs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.backends import cuda, cudnn

from support.tiny_models import tiny_decoder
from v2serve.envelopes.errors import V2Error
from v2serve.handlers import Handler
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.testing import Harness
from v2serve.runtime.torch_settings import TorchSettings


def switches():
    return [cuda.matmul.allow_tf32, cudnn.allow_tf32, cuda.cudnn_sdp_enabled()]


class Returns(Handler):
    def forward(self, batch):
        assert not batch.requests[0].parameters.get("fail")
        return {"seen": [switches()] * batch.rows}


class Yields(Handler):
    def forward(self, batch):
        yield {"seen": [switches()] * batch.rows}


class Steps(Handler):
    def join(self, batch):
        self.rows = list(batch.row_ids)

    def step(self):
        return self.rows, {"seen": [switches()]}, [True]

    def leave(self, rows):
        pass


class Handles(Returns):
    def handle(self, data, context):
        return [{"seen": [switches()]} for _ in data]


@pytest.mark.parametrize("handler", [Returns, Yields, Steps, Handles])
def test_each_model_has_its_precision_and_the_process_keeps_its_switches(gpu, handler):
    before = switches()
    models = {name: Harness(handler, settings={"precision": name}, gpu_id=gpu) for name in ("fp32", "tf32")}
    models["cpu"] = Harness(handler, settings={"precision": "tf32"})
    seen = {name: model.infer({"x": [1]})["seen"].tolist() for name, model in models.items()}
    assert seen == {"fp32": [[False, False, True]], "tf32": [[True, True, True]], "cpu": [before]}
    assert switches() == before == [False, True, True]


def test_a_forward_that_fails_puts_the_switches_back(gpu):
    with pytest.raises(V2Error):
        Harness(Returns, gpu_id=gpu).infer({"x": [1]}, {"fail": True})
    assert switches() == [False, True, True]


def test_a_ready_made_model_never_sees_cudnns_attention(gpu, tmp_path):
    seen = set()
    folder = tiny_decoder(tmp_path)
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.add(tuple(switches()))):
        Harness(GenerationHandler, folder, {}, gpu).infer({"text": ["a cat"]}, {"max_tokens": 3})
    assert (seen, switches()) == ({(False, False, False)}, [False, True, True])


def test_calls_that_overlap_get_the_stricter_switches_and_may_end_in_any_order():
    entered, may_leave = threading.Event(), threading.Event()

    def strict_model():
        with TorchSettings(cudnn_attention=False).applied():
            entered.set()
            assert may_leave.wait(60)
            return switches()

    with ThreadPoolExecutor(1) as pool:
        with TorchSettings(tf32=True).applied():
            strict = pool.submit(strict_model)
            assert entered.wait(60)
            both = switches()
        may_leave.set()
    assert (both, strict.result(), switches()) == ([False] * 3, [False] * 3, [False, True, True])


HOST = """
import torch
from torch import backends
from torch._native import registry
from v2serve.runtime import torch_settings

def state():
    parts = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [part.fp32_precision for part in parts]

for choice in (
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
):
    exec(choice)
    before = state()
    with torch_settings.TorchSettings().applied():
        assert state() == ["ieee"] * 4 and torch.get_float32_matmul_precision() == "highest", choice
        assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32, choice
    assert state() == before, choice

cpu, column = torch.device("cpu"), torch.ones(1, 2, 1)
torch_settings.drop_broken_native_jit(cpu)
assert torch_settings.native_jit_enabled()

def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler")

registry.register_op_override("triton", "aten", "bmm", "CPU", lambda a, b: a.shape[2] == 1, no_compiler)
registry._register_all_overrides()
torch_settings.drop_broken_native_jit(cpu)
assert torch.bmm(column, column.mT).sum() == 4
torch_settings.enable_native_jit(True)
with torch_settings.TorchSettings().applied():
    assert torch.bmm(column, column.mT).sum() == 4
"""


@pytest.mark.slow
def test_in_a_process_that_chose_tf32_in_either_form_and_has_no_compiler():
    done = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "running without torch's Triton kernels: RuntimeError: Failed to find C compiler" in done.stderr


@pytest.mark.gpu
def test_a_convolution_in_fp32_is_exact_to_fp32():
    torch.manual_seed(0)
    images, kernel = torch.randn(16, 64, 32, 32), torch.randn(64, 64, 3, 3)

    class Convolves(Handler):
        def forward(self, batch):
            return {"y": torch.conv2d(batch["x"], kernel.to(self.device))}

    exact = torch.conv2d(images.double(), kernel.double()).numpy()
    result = Harness(Convolves, gpu_id=0).infer({"x": images})["y"]
    np.testing.assert_allclose(result, exact, rtol=0, atol=3e-5 * np.abs(exact).max())


OUTER_PRODUCT = """
from v2serve.handlers import Handler
from v2serve.handlers.testing import Harness

class Outer(Handler):
    def forward(self, batch):
        return {"y": batch["x"][:, :, None].bmm(batch["x"][:, None])}

assert Harness(Outer, gpu_id=0).infer({"x": [[1.0, 2.0]]})["y"].tolist() == [[[1, 2], [2, 4]]]
"""


@pytest.mark.gpu
def test_an_outer_product_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", OUTER_PRODUCT], check=True)
