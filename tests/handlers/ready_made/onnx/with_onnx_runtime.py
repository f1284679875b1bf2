"""ONNX models against ONNX Runtime itself. test_onnx.py runs this file, with no network."""

import importlib
import json
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest
import torch
import transformers

import v2serve
from support.tiny_models import encode, from_the_hub, labels, picture, tiny_resnet, tiny_text_model
from v2serve.archives.errors import ArchiveError
from v2serve.archives.kinds import guess_kind
from v2serve.archives.writer import Recipe, pack
from v2serve.envelopes import V2Error
from v2serve.handlers.loading.finding import find_handler
from v2serve.handlers.ready_made.onnx.session import Session
from v2serve.handlers.testing import Harness
from v2serve.runtime import precision

assert [name for _, name in socket.if_nameindex()] == ["lo"] and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
onnxruntime = importlib.import_module("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = ["What a lovely day.", "no", "The cat sat on the mat, and then it left. " * 2]
ROWS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def graph(file, text, **saving):
    """`text` is in ONNX's own syntax. It may use W, a matrix of 4 by 300."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1]> g {text}')
    weights = np.random.default_rng(1).normal(size=(4, 300)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "W"))
    onnx.save(model, file, **saving)
    return file


def direct(file, inputs):
    session = onnxruntime.InferenceSession(file)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def harness_for(folder, settings=None, **more):
    return Harness(find_handler(guess_kind(folder).kind, folder), folder, settings, **more)


def shapes(specs):
    return {name: (spec.datatype, spec.shape) for name, spec in specs.items()}


PRODUCT = "(float[N,4] x) => (float[N,300] y, int64[N] best) {y = MatMul(x, W) best = ArgMax<axis=1, keepdims=0>(y)}"


def test_a_graph_gives_its_signature_and_is_batched(tmp_path):
    expected = direct(graph(tmp_path / "m.onnx", PRODUCT), {"x": ROWS})
    harness = harness_for(tmp_path)
    assert shapes(harness.handler.inputs) == {"x": ("FP32", [-1, 4])}
    assert shapes(harness.handler.outputs) == {"y": ("FP32", [-1, 300]), "best": ("INT64", [-1])}
    replies = harness.infer_batch([{"inputs": {"x": part}} for part in (ROWS[:2], ROWS[2:])])
    assert harness.forwards == [5]
    for name, values in expected.items():
        np.testing.assert_allclose(np.concatenate([reply.outputs[name] for reply in replies]), values, atol=1e-5)
    assert harness.check_batching() == []
    assert list(harness_for(tmp_path, {"handler": {"outputs": ["best"]}}).infer({"x": ROWS})) == ["best"]


@pytest.mark.parametrize(
    ("text", "is_batched"),
    [
        ("(float[A,4] x, float[B,4] z) => (float[C,4] y) {y = Add(x, z)}", True),
        ("(float[N,4] x) => (float[1,4] y) {y = Relu(x)}", True),
        ("(float[N,L] x) => (float[] y) {y = Relu(x)}", True),
        ("(float[5,4] x) => (float[5,4] y) {y = Relu(x)}", False),
        ("(float[N,4] x) => (float y) {y = ReduceSum<keepdims=0>(x)}", False),
        ("(float[A,4] x, float[B,4] z) => (float[A,B] y) {y = Gemm<transB=1>(x, z)}", False),
        ("(float[N,4] x) => (uint8[N,4] y) {y, scale, zero = DynamicQuantizeLinear(x)}", False),
    ],
    ids=["axes of two names", "a stale shape", "no shape", "fixed rows", "a scalar", "pairs", "dynamic quantization"],
)
def test_only_a_graph_with_an_axis_of_rows_is_batched(tmp_path, text, is_batched):
    file = graph(tmp_path / "m.onnx", text)
    harness = harness_for(tmp_path)
    assert harness.handler.batched == is_batched
    requests = [dict.fromkeys(harness.handler.inputs, ROWS * scale) for scale in (1, 30)]
    for inputs, reply in zip(requests, harness.infer_batch([{"inputs": each} for each in requests]), strict=True):
        np.testing.assert_array_equal(reply.outputs["y"], direct(file, inputs)["y"])


def test_a_graph_that_mixes_its_rows_is_found_out_at_load(tmp_path):
    file = graph(tmp_path / "m.onnx", "(float[N,4] x) => (float[N,4] y) {y = Softmax<axis=0>(x)}")
    with v2serve.load(file, config={"maxBatchDelay": 50}) as model, ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda row: model.infer({"x": row[None]})["y"].tolist(), ROWS))
    assert answers == [[[1, 1, 1, 1]]] * 5


def test_strings_and_the_class_maps_of_scikit_learn(tmp_path):
    body = "y = Identity(s) p = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3]>(x)"
    graph(tmp_path / "m.onnx", f"(string[N] s, float[N,4] x) => (string[N] y, seq(map(int64, float)) p) {{{body}}}")
    outputs = harness_for(tmp_path).infer({"s": ["été", "猫"], "x": ROWS[:2]})
    assert outputs["y"].tolist() == ["été", "猫"]
    np.testing.assert_array_equal(outputs["p"], ROWS[:2])


def test_a_bad_id_fails_only_its_own_request(tmp_path):
    graph(tmp_path / "m.onnx", "(int64[N] ids) => (float[N,300] y) {y = Gather(W, ids)}")
    good, bad = harness_for(tmp_path).infer_batch([{"inputs": {"ids": [id]}} for id in (1, 99)])
    assert good.outputs["y"].shape == (1, 300)
    assert isinstance(bad, V2Error) and "the model refuses the input" in str(bad)


@pytest.mark.parametrize("padding", [0, 2 << 20], ids=["copied", "linked"])
def test_external_data_goes_with_its_graph(tmp_path, padding):
    (tmp_path / "parts").mkdir()
    file = graph(tmp_path / "m.onnx", PRODUCT, save_as_external_data=True, location="parts/m.data")
    with (tmp_path / "parts/m.data").open("ab") as data:
        data.write(bytes(padding))
    expected = direct(file, {"x": ROWS})["y"]
    archive = pack(Recipe(name="m", model=str(file)), tmp_path / "store", lambda folder: None)
    for target in (file, archive):
        with v2serve.load(target) as model:
            np.testing.assert_array_equal(model.infer({"x": ROWS})["y"], expected)
    (tmp_path / "parts/m.data").unlink()
    with pytest.raises(ArchiveError, match=r"parts/m\.data, which is missing"):
        pack(Recipe(name="n", model=str(file)), tmp_path / "store", lambda folder: None)


def test_what_cannot_be_served_is_refused_with_its_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    file = graph(tmp_path / "m.onnx", PRODUCT, save_as_external_data=True, location="m.data")
    with pytest.raises(ValueError, match="onnxruntime-gpu"):
        Session(file, torch.device("cuda", 0))
    with pytest.raises(ValueError, match="remove `precision: bf16`"):
        harness_for(tmp_path, {"precision": "bf16"})
    with pytest.raises(ValueError, match=r"names \['z'\], but the graph has"):
        harness_for(tmp_path, {"handler": {"outputs": ["z"]}})
    file.write_bytes(file.read_bytes().replace(b"m.data", b"../abc"))
    with pytest.raises(ValueError, match="outside its folder"):
        harness_for(tmp_path)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="cut short"):
        harness_for(tmp_path)
    shutil.copy(file, tmp_path / "other.onnx")
    with pytest.raises(ArchiveError, match="several ONNX files"):
        guess_kind(tmp_path)


def test_it_takes_the_workers_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    file, before = graph(tmp_path / "m.onnx", PRODUCT), set(os.listdir("/proc/self/task"))
    session = Session(file, torch.device("cpu"))
    assert len(set(os.listdir("/proc/self/task")) - before) == 2  # the caller is the third
    assert session.run({"x": torch.from_numpy(ROWS)}, ["best"])["best"].shape == (5,)


def test_a_server_answers_for_a_file(tmp_path):
    file = graph(tmp_path / "m.onnx", PRODUCT, save_as_external_data=True, location="m.data")
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [5, 4], "data": ROWS.tolist()}]}
    with v2serve.serve(file, config={"minWorkers": 2}) as server:
        outputs = httpx.post(f"{server.url}/v2/models/m/infer", json=request).json()["outputs"]
        described = httpx.get(f"{server.url}/openapi.json").json()["paths"]["/v2/models/m/infer"]["post"]
        example = described["requestBody"]["content"]["application/json"]["examples"]["m"]["value"]
        assert httpx.post(f"{server.url}/v2/models/m/infer", json=example).json()["outputs"][0]["shape"][1] == 300
    assert outputs[1]["data"] == direct(file, {"x": ROWS})["best"].tolist()


def test_a_hub_repository_of_only_onnx_is_an_embedding_model():
    folder = Path(from_the_hub("Xenova/all-MiniLM-L6-v2"))
    harness, tokenizer = harness_for(folder), transformers.AutoTokenizer.from_pretrained(folder)
    replies = harness.infer_batch([{"inputs": {"text": [text]}} for text in (TEXTS[0], "It is a day.", *TEXTS[1:])])
    assert max(harness.forwards) > 1
    vectors = np.concatenate([reply.outputs["embedding"] for reply in (replies[0], *replies[2:])])
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    expected = [session.run(None, dict(tokenizer([text], return_tensors="np")))[0][0].mean(0) for text in TEXTS]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    original = harness_for(Path(from_the_hub("sentence-transformers/all-MiniLM-L6-v2")))
    np.testing.assert_allclose(vectors, original.infer({"text": TEXTS}, {"normalize": False})["embedding"], atol=1e-4)
    assert harness.check_batching() == []


def export(saved, folder, auto_class, inputs, output="logits", free_rows=True):
    """Leaves a folder as Optimum does: the same settings, and a graph in the place of the weights."""
    model = getattr(transformers, auto_class).from_pretrained(saved, attn_implementation="eager")

    class Positional(torch.nn.Module):
        def forward(self, *values):
            return self.model(**dict(zip(inputs, values, strict=True)))[0]

    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (wrapper := Positional()).model = model
    free = ({0: "rows"} if free_rows else {}) | ({} if "pixel_values" in inputs else {1: "tokens"})
    names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": dict.fromkeys(inputs, free)}
    torch.onnx.export(wrapper.eval(), tuple(inputs.values()), folder / "model.onnx", dynamo=False, **names)
    return folder


IDS = torch.tensor([[2, 5, 6, 3, 0]])
TOKENS = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "token_type_ids": IDS * 0}


@pytest.mark.parametrize("kind", ["rerank", "pipeline", "image", "embedding of one row"])
def test_an_export_answers_as_its_original(tmp_path, kind):
    saved, folder, inputs = tmp_path / "saved", tmp_path / "exported", {"text": ["the cat", "no", "yes, the cat"]}
    if kind == "image":
        pixels = {"pixel_values": torch.randn(1, 3, 224, 224)}
        export(tiny_resnet(saved), folder, "AutoModelForImageClassification", pixels)
        inputs = {"image": [encode(picture(40, 30, seed)) for seed in (0, 1)]}
    elif kind.startswith("embedding"):
        export(tiny_text_model(saved, "BertModel"), folder, "AutoModel", TOKENS, "token_embeddings", free_rows=False)
    else:
        classes = labels("LABEL_0") if kind == "rerank" else labels("bad", "good")
        tiny_text_model(saved, "BertForSequenceClassification", **classes)
        export(saved, folder, "AutoModelForSequenceClassification", TOKENS)
        inputs = {"query": ["cat"], "document": inputs["text"]} if kind == "rerank" else inputs
    assert guess_kind(folder).kind == kind.split()[0]
    outputs, expected = (harness_for(each).infer(inputs) for each in (folder, saved))
    for name, values in expected.items():
        if values.dtype == object:
            assert outputs[name].tolist() == values.tolist()
        else:
            np.testing.assert_allclose(outputs[name], values, atol=1e-4)


def test_an_exported_image_encoder_gives_the_vector_of_its_original(tmp_path):
    saved, sizes = tmp_path / "saved", {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **sizes)).save_pretrained(saved)
    transformers.ViTImageProcessorPil(size=28).save_pretrained(saved)
    pixels = {"pixel_values": torch.randn(1, 3, 28, 28)}
    folder = export(saved, tmp_path / "exported", "AutoModel", pixels, "last_hidden_state")
    ours, original = (harness_for(each).infer({"image": [encode(picture(40, 30, 0))]}) for each in (folder, saved))
    np.testing.assert_allclose(ours["embedding"], original["embedding"], atol=1e-4)


def test_a_quantized_encoder_runs_each_text_alone_and_its_own_pooling_is_used(tmp_path):
    tiny_text_model(tmp_path, "BertModel")
    (tmp_path / "model.safetensors").unlink()
    body = """
        four = Constant<value_int=4>() ids = Mod(input_ids, four) tokens = Gather(W, ids)
        scaled = Cast<to=1>(input_ids) bytes, scale, zero = DynamicQuantizeLinear(scaled)
        token_embeddings = Mul(tokens, scale) sentence_embedding = ReduceMax<axes=[1], keepdims=0>(token_embeddings)
    """
    outputs = "float[N,L,300] token_embeddings, float[N,300] sentence_embedding"
    file = graph(tmp_path / "model_quantized.onnx", f"(int64[N,L] input_ids) => ({outputs}) {{{body}}}")
    texts, tokenizer = ["no", "the Zebra 99"], transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = [direct(file, {"input_ids": np.array([tokenizer.encode(t)])})["sentence_embedding"][0] for t in texts]
    np.testing.assert_array_equal(harness_for(tmp_path).infer({"text": texts})["embedding"], expected)


def test_a_language_models_graph_is_served_as_tensors(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    graph(tmp_path / "model.onnx", "(int64[N,L] input_ids) => (float[N,L,300] logits) {logits = Gather(W, input_ids)}")
    assert harness_for(tmp_path).infer({"input_ids": [[1, 2]]})["logits"].shape == (1, 2, 300)
    with pytest.raises(ValueError, match="--handler module"):
        Harness(find_handler("generation", tmp_path), tmp_path)
