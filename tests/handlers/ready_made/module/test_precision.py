"""A `module` runs in half precision only where that gives FP32's results."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import _disable_current_modes

from v2serve.handlers.ready_made.module.exported import _allow_autocast
from v2serve.handlers.ready_made.module.handler import ModuleHandler
from v2serve.handlers.testing import Harness

HALVES = [("fp16", torch.float16), ("bf16", torch.bfloat16)]


class Casts(torch.nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            return super().forward(x).float()


class Llama(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))

    def forward(self, x):
        return self.llama(x, use_cache=False).logits


class Overflows(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + 1e6) / 1e6


class Rotates(torch.nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return x @ x.T


def served(folder, model, rows, precision, gpu):
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # the stand-in cannot be traced
        program = torch.export.export(model.eval(), (rows,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, folder / "net.pt2")
    harness = Harness(ModuleHandler, folder, {"precision": precision}, gpu)
    dtypes = {weight.dtype for weight in harness.handler.model.parameters()}
    return harness.infer({"x": rows})["predictions"], dtypes, harness.handler.runtime_settings.precision.name


@pytest.mark.parametrize(("precision", "half"), HALVES)
def test_a_program_that_casts_is_halved_and_answers(gpu, tmp_path, precision, half):
    torch.manual_seed(0)
    model, rows = Casts(4, 3), torch.rand(5, 4)
    result, *used = served(tmp_path, model, rows, precision, gpu)
    np.testing.assert_allclose(result, model(rows), atol=2e-2)
    assert used == [{half}, precision]


def test_an_exported_llama_is_halved(gpu, tmp_path):
    torch.manual_seed(0)
    model, rows = Llama(), torch.randint(16, (3, 6))
    result, *used = served(tmp_path, model, rows, "bf16", gpu)
    np.testing.assert_allclose(result, model(rows).detach(), atol=1e-2)
    assert used == [{torch.bfloat16}, "bf16"]


def test_a_precision_that_changes_the_results_is_not_used(gpu, tmp_path, caplog):
    torch.manual_seed(0)
    model, rows = Overflows(4, 3), torch.rand(5, 4)
    result, *used = served(tmp_path, model, rows, "fp16", gpu)
    np.testing.assert_allclose(result, model(rows).detach(), atol=1e-6)
    assert used == [{torch.float32}, "fp32"] and "running without fp16" in caplog.text


def test_a_part_that_turns_autocast_off_does_so_on_the_device_that_serves_it():
    program = torch.export.export(Rotates(), (torch.ones(2, 2),))
    _allow_autocast(program.graph_module, torch.device("cuda"))
    (part,) = program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_autocast)
    assert (part.args[0], part.args[2]) == ("cuda", False)
