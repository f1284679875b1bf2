"""The ready-made handlers' half precision, packed rows and graphs: on the stand-in, and on CUDA where there is one."""

import json

import numpy as np
import pytest
import torch
import transformers

from devtools import made_up
from support.tiny_models import tiny_decoder, tiny_text_model
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.ready_made.module.handler import ModuleHandler
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.text.pipeline import PipelineHandler
from v2serve.handlers.ready_made.text.rerank import RerankHandler
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.testing import Harness

TEXTS = made_up.texts(24)
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SIZES = {**made_up.TINY_BERT, "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 32}
MODEL_FILE = """
import torch
class Net(torch.nn.Sequential):
    def __init__(self, stubborn=False):
        super().__init__(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
        self.stubborn = stubborn
    def forward(self, x):
        assert not self.stubborn or self[0].weight.dtype == torch.float32
        return super().forward(x.log1p())
"""


def dtypes_of(model):
    return {weight.dtype for weight in model.parameters()}


@pytest.mark.parametrize("unpad", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2), ("bf16", 1e-1)])
def test_embedding(gpu, tmp_path, caplog, precision, tolerance, unpad):
    folder = made_up.bert(tmp_path, SIZES)
    expected = Harness(EmbeddingHandler, folder, {"handler": {"unpad": False}}).infer({"text": TEXTS})["embedding"]
    graphs = {"buckets": [4], "cuda_graphs": True} if unpad else {}
    harness = Harness(
        EmbeddingHandler, folder, {"precision": precision, "batching": graphs, "handler": {"unpad": unpad}}, gpu
    )
    assert (dtypes_of(harness.handler.model), harness.handler.encoder.unpadded) == ({DTYPES[precision]}, unpad)
    for _ in range(3):
        results = harness.infer_batch([{"inputs": {"text": TEXTS[n : n + 3]}} for n in range(0, len(TEXTS), 3)])
        np.testing.assert_allclose(
            np.concatenate([result.outputs["embedding"] for result in results]), expected, atol=tolerance
        )
    assert "without CUDA graphs" not in caplog.text
    assert ("without flash" in caplog.text) == (unpad and precision != "fp32" and harness.handler.device.type == "cpu")


@pytest.mark.parametrize("unpad", [True, False])
def test_reranking(gpu, tmp_path, caplog, unpad):
    folder = tiny_text_model(tmp_path, "BertForSequenceClassification", num_labels=1)
    settings = {
        "precision": "fp32",
        "batching": {"buckets": [4], "cuda_graphs": True} if unpad else {},
        "handler": {"unpad": unpad},
    }
    plain, harness = Harness(RerankHandler, folder), Harness(RerankHandler, folder, settings, gpu)
    for query in ("Where?", "A cat", "Why?"):  # a graph is recorded, checked and replayed
        inputs = {"query": [query], "document": TEXTS}
        np.testing.assert_allclose(harness.infer(inputs)["score"], plain.infer(inputs)["score"], atol=1e-3)
    assert harness.handler.encoder.unpadded == unpad and "running without" not in caplog.text


@pytest.mark.slow
def test_images_cross_as_uint8(gpu, tmp_path, monkeypatch):
    folder, files = made_up.resnet(tmp_path, made_up.TINY_RESNET), [made_up.jpeg(n) for n in range(2)]
    expected = Harness(ImageHandler, folder).infer({"image": files}, {"top_k": 1000})["score"]
    harness = Harness(ImageHandler, folder, {"precision": "fp16"}, gpu)
    seen, normalize = [], harness.handler._pixels.normalize
    monkeypatch.setattr(
        harness.handler._pixels, "normalize", lambda pixels: seen.append(pixels.dtype) or normalize(pixels)
    )
    np.testing.assert_allclose(harness.infer({"image": files}, {"top_k": 1000})["score"], expected, rtol=2e-2)
    assert (seen, dtypes_of(harness.handler.model)) == ([torch.uint8], {torch.float16})


@pytest.mark.parametrize(("task", "head"), [("text-classification", "Sequence"), ("token-classification", "Token")])
def test_pipelines(gpu, tmp_path, task, head):
    made_up.bert(tmp_path, SIZES)
    getattr(transformers, f"BertFor{head}Classification")(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    plain, half = Harness(PipelineHandler, tmp_path), Harness(PipelineHandler, tmp_path, {"precision": "bf16"}, gpu)
    assert (half.handler.name, dtypes_of(half.handler.model)) == (task, {torch.bfloat16})
    np.testing.assert_allclose(*(harness.infer({"text": TEXTS[:3]})["score"] for harness in (half, plain)), atol=2e-2)


def test_generation_follows_its_checkpoint(gpu, tmp_path):
    made_up.bert(tmp_path, SIZES)
    config = transformers.LlamaConfig(**{**SIZES, "vocab_size": 18}, initializer_range=0.5, eos_token_id=None)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path)
    settings, request = {"precision": "auto"}, ({"text": ["the city", "a small open garden"]}, {"max_new_tokens": 2})
    plain, half = (Harness(GenerationHandler, tmp_path, settings, gpu_id) for gpu_id in (None, gpu))
    assert [dtypes_of(harness.handler.lm.model) for harness in (plain, half)] == [{torch.float32}, {torch.bfloat16}]
    assert half.handler.lm.can_pad
    assert half.infer(*request)["text"].tolist() == plain.infer(*request)["text"].tolist()


@pytest.mark.parametrize(
    ("form", "precision", "weights"),
    [
        ("eager", "fp16", torch.float16),
        ("exported", "bf16", torch.bfloat16),
        ("saved in half", "auto", torch.float16),
        ("stubborn", "fp16", torch.float32),
    ],
)
def test_a_modules_weights_are_converted_unless_its_code_cannot_take_that(
    gpu, tmp_path, caplog, form, precision, weights
):
    exec(MODEL_FILE, names := {})
    model, rows = names["Net"]().eval(), torch.rand(5, 4) * 1e6  # more than FP16 holds
    expected = model(rows).detach()
    handler = {"inputs": {"x": {"datatype": "FP32", "shape": [-1, 4]}}, "init": {"stubborn": form == "stubborn"}}
    if form == "exported":
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            program = torch.export.export(model, (rows,), dynamic_shapes=({0: torch.export.Dim("rows")},))
        torch.export.save(program, tmp_path / "net.pt2")
    else:
        (tmp_path / "MAR-INF").mkdir()
        (tmp_path / "MAR-INF/MANIFEST.json").write_text(json.dumps({"model": {"modelFile": "halved_net.py"}}))
        (tmp_path / "halved_net.py").write_text(MODEL_FILE)
        torch.save((model.half() if form == "saved in half" else model).state_dict(), tmp_path / "net.pt")
    harness = Harness(ModuleHandler, tmp_path, {"precision": precision, "handler": handler}, gpu)
    result = harness.infer({"x": rows})["predictions"]
    np.testing.assert_allclose(result, expected, atol=1e-1)
    assert (dtypes_of(harness.handler.model), result.dtype) == ({weights}, np.float32)
    assert (form == "stubborn") == ("running without weights in" in caplog.text)


def test_decoding_steps_are_replayed_from_graphs(gpu, tmp_path, caplog):
    folder, settings = tiny_decoder(tmp_path), {"handler": {"prompt_piece": 16}}
    plain, harness = (Harness(GenerationHandler, folder, settings, gpu_id) for gpu_id in (None, gpu))
    asked = [("the cat", 9), ("a cat sat on the mat. " * 3, 5), ("a", 14), ("the mat", 1)]
    requests = [{"inputs": {"text": [text]}, "parameters": {"max_tokens": n, "logprobs": True}} for text, n in asked]
    harness.infer_batch(requests)
    calls = []
    harness.handler.lm.model.register_forward_hook(lambda *_: calls.append(1))
    for result, request in zip(harness.infer_batch(requests), requests, strict=True):
        expected = plain.infer(**request)
        assert result.outputs["tokens"].tolist() == expected["tokens"].tolist()
        np.testing.assert_allclose(result.outputs["logprobs"], expected["logprobs"], atol=1e-3)
    assert len(calls) <= 2 and "running without" not in caplog.text  # only the prompts were read eagerly
    sampling = {"temperature": 1.0, "seed": 3, "top_k": 9, "top_p": 0.9, "frequency_penalty": 1, "max_tokens": 6}
    seeded = {"inputs": {"text": ["the cat"]}, "parameters": sampling}
    assert harness.infer_batch([*requests, seeded])[-1].outputs["text"] == harness.infer(**seeded)["text"]
