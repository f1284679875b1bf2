"""A prepacked layer's weights are in memory once."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from support.tiny_models import tiny_text_model
from v2serve.handlers.ready_made.prepack import join_layers, prepack, prepack_pretrained

SIZES = {"vocab_size": 300, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}


def plain_bytes(model):
    """What the weight matrices hold. Asking a released weight in the usual way would bring it back."""
    with torch._C.DisableTorchFunctionSubclass():
        return sum(weight.untyped_storage().nbytes() for weight in model.parameters() if weight.ndim == 2)


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**SIZES, intermediate_size=300, tie_word_embeddings=True),
        transformers.GPT2Config(**SIZES, n_positions=4, bos_token_id=0, eos_token_id=0),
    ],
    ids=["Llama", "GPT-2"],
)
def test_a_language_model_keeps_no_plain_matrix_even_for_its_tied_embedding(config, saved):
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in plain.parameters():
        weight.data = weight.data.to(saved).float()
    prepack_pretrained(model := copy.deepcopy(plain))
    with torch.no_grad():
        for ids in ([[299]], [[0, 7, 64], [5, 298, 1]]):
            torch.testing.assert_close(model(torch.tensor(ids)).logits, plain(torch.tensor(ids)).logits)
    assert (model.dtype, model.device, model.num_parameters()) == (plain.dtype, plain.device, plain.num_parameters())
    assert plain_bytes(model) < 5000  # GPT-2's positions are left
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-7, rtol=0)


def test_joined_layers_give_their_outputs_side_by_side():
    plain, rows = nn.ModuleList([nn.Linear(40, 7), nn.Linear(40, 90)]), torch.randn(3, 40)
    joined = join_layers(list(layers := copy.deepcopy(plain)))
    with torch.inference_mode():
        torch.testing.assert_close(joined(rows), torch.cat([layer(rows) for layer in plain], 1))
        torch.testing.assert_close(layers[1](rows), plain[1](rows))
    assert plain_bytes(layers) < 100
    assert torch.equal(layers[1].weight, plain[1].weight)


def test_the_pages_of_a_mapped_checkpoint_leave_memory(tmp_path):
    def resident_kb():
        mappings = re.findall(rf"{tmp_path}/model.safetensors\n.*?Rss: +(\d+)", smaps.read_text(), re.DOTALL)
        return sum(map(int, mappings))

    smaps, ids = Path("/proc/self/smaps"), torch.tensor([[5, 6]])
    tiny_text_model(tmp_path, "BertModel", hidden_size=256, intermediate_size=8192)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    with torch.inference_mode():
        expected = model(ids).last_hidden_state
    before = resident_kb()
    prepack_pretrained(model)
    with torch.inference_mode():
        torch.testing.assert_close(model(ids).last_hidden_state, expected, atol=1e-3, rtol=0)
    assert before > 32_000
    assert resident_kb() < before / 3


@pytest.mark.parametrize("exported", [False, True])
def test_a_users_model_lets_go_of_them_at_its_first_call_and_a_wrong_input_does_not_bring_them_back(exported, tmp_path):
    plain, rows = nn.Linear(256, 256), torch.randn(2, 256)
    model = copy.deepcopy(plain)
    if exported:
        torch.export.save(torch.export.export(model, (rows,)), tmp_path / "model.pt2")
        model = torch.export.load(tmp_path / "model.pt2").module()
    prepack(model)
    with torch.inference_mode():
        torch.testing.assert_close(model(rows), plain(rows))
        with pytest.raises((RuntimeError, AssertionError)):
            model(torch.ones(2, 5))
    assert plain_bytes(model) < 100
    assert torch.equal(pickle.loads(pickle.dumps(model.weight)), plain.weight)


def test_a_change_through_another_tensor_on_the_same_memory_is_followed():
    model, rows = nn.Linear(256, 256, bias=False), torch.randn(2, 256)
    alias = model.weight.data
    prepack(model)
    with torch.inference_mode():
        first = model(rows)
        alias.neg_()
        torch.testing.assert_close(model(rows), -first)
