"""`precision: bf16` on a CPU. Where the instructions are only played, torch emulates them."""

import numpy as np
import pytest
import torch

from support.tiny_models import tiny_text_model
from v2serve.handlers import Handler, Spec
from v2serve.handlers.handler import describe
from v2serve.handlers.ready_made.module.handler import ModuleHandler
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.testing import Harness
from v2serve.runtime import precision


class Product(Handler):
    inputs = {"input": Spec("FP32", [-1, 4])}
    outputs = {"y": Spec("FP32", [-1, 4])}

    def forward(self, batch):
        return batch["input"] @ torch.eye(4)


def save_module(folder):
    torch.manual_seed(0)
    torch.jit.script(torch.nn.Linear(4, 3)).save(folder / "net.pt")


ROWS = {"input": [[0.123, 0.456, -0.789, 1.001]]}
KINDS = {
    "a handler": (Product, lambda folder: None, {}, ROWS),
    "module": (ModuleHandler, save_module, {"inputs": {"input": {"datatype": "FP32", "shape": [-1, 4]}}}, ROWS),
    "embedding": (
        EmbeddingHandler,
        lambda f: tiny_text_model(f, "BertModel", initializer_range=0.1),
        {},
        {"text": ["a"]},
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", KINDS)
def test_it_applies_on_request_where_the_processor_has_it(tmp_path, monkeypatch, caplog, kind):
    handler, save, options, inputs = KINDS[kind]
    save(tmp_path)

    def answer(setting, has_bf16):
        monkeypatch.setattr(precision, "cpu_has_bf16", lambda: has_bf16)
        harness = Harness(handler, tmp_path, {"precision": setting, "handler": options})
        return describe(harness.handler).precision, harness.infer(inputs).popitem()[1]

    name, exact = answer("auto", True)
    assert name == "fp32"
    name, rounded = answer("bf16", True)
    assert (name, rounded.dtype) == ("bf16", np.float32)
    assert 1e-5 < np.abs(rounded - exact).max() < 0.05
    name, unchanged = answer("bf16", False)
    assert name == "fp32" and (unchanged == exact).all()
    assert "needs instructions that this processor lacks" in caplog.text
