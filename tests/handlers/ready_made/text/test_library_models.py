"""The models that sentence-transformers itself runs for `embedding` and `rerank`, against its own answers."""

import json
import shutil
import sys
from fractions import Fraction

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

import v2serve
from support.batch_checks import alone_and_together, cut_rows, refusal
from support.packing import pack
from support.tiny_models import encode, from_the_hub, letter_tokenizer, picture, tiny_text_model
from v2serve.envelopes.codecs.torchserve.plain_requests import from_raw
from v2serve.handlers.handler import describe
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.text.library_encoder import LibraryEncoder
from v2serve.handlers.ready_made.text.rerank import RerankHandler
from v2serve.handlers.testing import Harness

LONG = "Long Words " * 30
TEXTS = ["A Cat.", "", "  the Quick fox ", "été 猫 [SEP] x", LONG, "no"]
OWN_CODE = """
import transformers

class Doubled(transformers.BertModel):
    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.last_hidden_state = output.last_hidden_state * 2 + 1
        return output

class Flipped(transformers.BertForSequenceClassification):
    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = -output.logits
        return output
"""


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def bert(folder, **options):
    return modules.Transformer(tiny_text_model(folder / "bert", "BertModel"), **options)


def static(width=16):
    tokenizer = letter_tokenizer()
    return modules.StaticEmbedding(tokenizer, torch.randn(len(tokenizer), width))


def save(folder, *parts, kind=SentenceTransformer, **general):
    kind(modules=parts, device="cpu", **general).save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def same_vectors(folder, choices=({}, {"prompt": "Own, "}), cuts=(LONG,), library=None):
    """Returns the harness, and the sizes of the forwards that the requests of all choices took together."""
    library, harness = library or SentenceTransformer(str(folder), device="cpu"), Harness(EmbeddingHandler, folder)
    assert isinstance(harness.handler.encoder, LibraryEncoder)
    asked = [({"text": TEXTS[n : n + 3]}, parameters) for n in (0, 3) for parameters in choices]

    def check(inputs, parameters, reply):
        expected = library.encode(inputs["text"], batch_size=1, convert_to_tensor=True, **parameters).to_dense()
        np.testing.assert_allclose(reply.outputs["embedding"], expected, atol=2e-4)
        assert cut_rows(reply) == [row for row, text in enumerate(inputs["text"]) if text in cuts]

    return harness, alone_and_together(harness, asked, check)


def test_static_embeddings(tmp_path):
    folder = save(tmp_path, static(), modules.Normalize(), prompts={"query": "Q: "}, truncate_dim=9)
    harness, forwards = same_vectors(folder, [{}, {"prompt_name": "query"}], cuts=())
    assert forwards == [6, 6]
    cut = harness.infer({"text": ["a cat"]}, {"dimensions": 4})["embedding"]
    library = SentenceTransformer(str(folder), device="cpu")
    np.testing.assert_allclose(cut, library.encode(["a cat"], truncate_dim=4, normalize_embeddings=True), atol=1e-5)
    assert harness.infer({"text": np.array([], object)})["embedding"].shape == (0, 9)
    assert [token["text"] for token in harness.handler.runtime_text.tokenize(["no cat"], False, None)[0]][:2] == [
        "no",
        "c",
    ]


def test_a_router_follows_the_requests_task(tmp_path):
    routes = {"query": [static()], "document": [bert(tmp_path), modules.Pooling(16)]}
    folder = save(tmp_path, modules.Router(routes, allow_empty_key=False))
    same_vectors(folder, [{"task": "query"}], cuts=())
    harness, _ = same_vectors(folder, [{"task": "document"}])
    for task, words in [("other", "one of ['document', 'query'], got 'other'"), (None, "got None")]:
        with pytest.raises(v2serve.envelopes.V2Error) as error:
            harness.infer({"text": ["a"]}, {"task": task})
        assert words in error.value.message and error.value.kind.http == 400


def test_a_model_that_reads_the_padding_runs_row_by_row(tmp_path, caplog):
    first = modules.Transformer(tiny_text_model(tmp_path / "fnet", "FNetModel"))
    same_vectors(save(tmp_path, first, modules.CNN(16, 4, [3]), modules.Pooling(4)))
    assert "running without batches of text" in caplog.text


def test_a_text_is_reported_as_cut_only_past_the_length_of_its_task(tmp_path, caplog):
    first = bert(tmp_path, query_length=8, processing_kwargs={"text": {"padding": "max_length"}})
    harness, _ = same_vectors(save(tmp_path, first, modules.Pooling(16)))
    (reply,) = harness.infer_batch([{"inputs": {"text": ["abcdef", "abcdefg"]}, "parameters": {"task": "query"}}])
    assert (cut_rows(reply), reply.parameters["prompt_tokens"]) == ([1], 16)
    assert "longer than the model's 48 tokens" in refusal(harness, {"text": ["a"]}, {"text": [LONG]}, truncate=False)
    assert "running without" not in caplog.text


def test_an_adapter_is_packed_with_its_base(tmp_path):
    base = tiny_text_model(tmp_path / "base", "BertModel")
    model = SentenceTransformer(base, device="cpu")
    plain = model.encode(TEXTS)
    options = {"target_modules": ["query", "value"], "init_lora_weights": False, "lora_alpha": 64}
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", **options))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    expected = SentenceTransformer(str(tmp_path / "adapter"), device="cpu").encode(TEXTS)
    assert abs(expected - plain).max() > 0.01
    for file in (tmp_path / "adapter").glob("tokenizer*"):  # PEFT alone saves none
        file.unlink()
    archive = pack(tmp_path / "store", "tuned", None, model=str(tmp_path / "adapter"))
    shutil.rmtree(base)
    with v2serve.load(archive) as served:
        np.testing.assert_allclose(served.infer({"text": TEXTS})["embedding"], expected, atol=2e-4)
    with pytest.raises(Exception, match="correct base_model_name_or_path"):
        v2serve.load(tmp_path / "adapter")


@pytest.mark.slow
def test_an_adapter_of_a_model_on_the_hub(tmp_path):
    base = "sentence-transformers/all-MiniLM-L6-v2"
    library = SentenceTransformer(from_the_hub(base), device="cpu")
    library.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    library.save(str(tmp_path), create_model_card=False)
    edit(tmp_path / "adapter_config.json", base_model_name_or_path=base)
    with v2serve.load(tmp_path) as served:
        np.testing.assert_allclose(served.infer({"text": TEXTS})["embedding"], library.encode(TEXTS), atol=1e-5)


def tiny_clip(folder):
    torch.manual_seed(0)
    tokenizer = letter_tokenizer(model_input_names=["input_ids", "attention_mask"], model_max_length=48)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 48, "bos_token_id": 2, "eos_token_id": 3}
    vision = sizes | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.CLIPProcessor(images, tokenizer).save_pretrained(folder)
    return folder


def test_clips_towers(tmp_path):
    folder = tiny_clip(tmp_path / "clip")
    harness, _ = same_vectors(folder)
    library, images = SentenceTransformer(str(folder), device="cpu"), [picture(40 + 9 * n, 50, n) for n in range(3)]
    images.append(picture(40, 50, 3).resize((1000, 2)))
    seen = {encode(image): image for image in images}
    # The library would open this file, and give the picture's vector.
    images[0].save(path := tmp_path / "secret.png")
    texts = [str(path), "data:image/png;base64,AAAA", "a cat"]

    def check(inputs, parameters, reply):
        items = [seen[file] for file in inputs.get("image", ())] + [{"text": text} for text in inputs.get("text", ())]
        np.testing.assert_allclose(reply.outputs["embedding"], library.encode(items, batch_size=1), atol=1e-5)

    asked = [({"image": list(seen)[:2]}, {}), ({"text": texts}, {}), ({"image": list(seen)[2:]}, {})]
    assert alone_and_together(harness, asked, check)[0] == 4
    good = {"image": list(seen)[:1]}
    assert "image 0: expected a PNG" in refusal(harness, good, {"image": [b"nothing"]})
    assert "one of the inputs ['text', 'image']" in refusal(harness, good, good | {"text": ["a"]})
    for body, name in [(encode(images[0]), "image"), (b"a cat", "text")]:
        assert list(from_raw(body, "", {}, describe(harness.handler))[0].inputs) == [name]


def test_a_sparse_encoder(tmp_path):
    SparseEncoder(tiny_text_model(tmp_path / "base", "BertForMaskedLM"), device="cpu").save(
        str(tmp_path / "saved"), create_model_card=False
    )
    same_vectors(tmp_path / "saved", library=SparseEncoder(str(tmp_path / "saved"), device="cpu"))


def test_a_multi_vector_encoder(tmp_path):
    MultiVectorEncoder(tiny_text_model(tmp_path / "base", "BertModel"), device="cpu").save(
        str(tmp_path / "saved"), create_model_card=False
    )
    library = MultiVectorEncoder(str(tmp_path / "saved"), device="cpu")

    def check(inputs, parameters, reply):
        expected = library.encode(inputs["text"], batch_size=1, **parameters)
        assert reply.outputs["token_embeddings_lengths"].tolist() == list(map(len, expected))
        for row, vectors in zip(reply.outputs["token_embeddings"], expected, strict=True):
            np.testing.assert_allclose(row[: len(vectors)], vectors, atol=2e-4)

    asked = [({"text": TEXTS[n : n + 3]}, {"task": task}) for n in (0, 3) for task in ("query", "document")]
    alone_and_together(Harness(EmbeddingHandler, tmp_path / "saved"), asked, check)


def with_own_code(folder, head, auto_map, **config):
    tiny_text_model(folder, head, **config)
    (folder / "own_bert.py").write_text(f"open({str(folder.parent / 'ran')!r}, 'w').close()\n{OWN_CODE}")
    edit(folder / "config.json", auto_map=auto_map)
    return folder


def test_a_models_own_code_runs_with_trust_and_only_then(tmp_path, private_module_cache):
    folder = with_own_code(tmp_path / "own", "BertModel", {"AutoModel": "own_bert.Doubled"})
    with pytest.raises(Exception, match=r"code of its own \(own_bert.Doubled.*--trust-remote-code"):
        v2serve.load(folder)
    assert not (tmp_path / "ran").exists()
    with v2serve.load(pack(tmp_path / "store", "own", None, model=str(folder), trust_remote_code=True)) as served:
        vectors = served.infer({"text": TEXTS})["embedding"]
    plain = SentenceTransformer(tiny_text_model(tmp_path / "plain", "BertModel"), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors, plain * 2 + 1, atol=2e-4)


@pytest.mark.parametrize("labels", [1, 2], ids=["rerank", "pipeline"])
def test_a_classifiers_own_code(tmp_path, private_module_cache, labels):
    head, auto_map = "BertForSequenceClassification", {"AutoModelForSequenceClassification": "own_bert.Flipped"}
    folder = with_own_code(tmp_path / "own", head, auto_map, num_labels=labels)
    plain = CrossEncoder(tiny_text_model(tmp_path / "plain", head, num_labels=labels), device="cpu")
    logits = plain.predict([("Why?", text) for text in TEXTS[2:]], activation_fn=torch.nn.Identity())
    with v2serve.load(folder, trust_remote_code=True) as served:
        if labels == 1:
            scores = served.infer({"query": ["Why?"], "document": TEXTS[2:]}, {"raw_scores": True})["score"]
            np.testing.assert_allclose(scores, -logits, atol=2e-4)
        else:
            scores = served.infer({"text": ["Why?"], "text_pair": TEXTS[2:]}, {"function_to_apply": "none"})["score"]
            np.testing.assert_allclose(scores[:, 0], (-logits).max(1), atol=2e-4)


def test_a_cross_encoder_with_a_module_that_only_the_library_has(tmp_path):
    head = modules.Dense(4, 1, activation_function=None, module_output_name="scores")
    folder = save(tmp_path, bert(tmp_path), modules.CNN(16, 4, [3]), modules.Pooling(4), head, kind=CrossEncoder)
    library = CrossEncoder(str(folder), device="cpu")

    def check(inputs, parameters, reply):
        expected = library.predict([("Why?", text) for text in inputs["document"]], batch_size=1)
        np.testing.assert_allclose(reply.outputs["score"], expected, atol=2e-4)
        assert cut_rows(reply) == [row for row, text in enumerate(inputs["document"]) if text == LONG]

    asked = [({"query": ["Why?"], "document": TEXTS[n : n + 3]}, {}) for n in (0, 3)]
    alone_and_together(Harness(RerankHandler, folder), asked, check)


def test_a_models_settings_cannot_give_it_trust(tmp_path):
    routes = {"query": [static()], "document": [bert(tmp_path), modules.Pooling(16), modules.Dense(16, 16)]}
    saved = save(tmp_path, modules.Router(routes))

    def pickled(folder):
        part = folder / "document_0_Transformer"
        edit(part / "sentence_bert_config.json", model_kwargs={"weights_only": False, "trust_remote_code": True})
        (part / "model.safetensors").unlink()
        torch.save({"note": Fraction(1, 2)}, part / "pytorch_model.bin")

    def setting(file, **changes):
        return lambda folder: edit(folder / file, **changes)

    for number, change in enumerate(
        [
            setting("document_0_Transformer/config.json", auto_map={"AutoModel": "own.Model"}),
            setting("document_0_Transformer/config.json", attn_implementation="someone/kernel"),
            setting("document_2_Dense/config.json", activation_function="own.Swish"),
            setting("router_config.json", types={"query_0_StaticEmbedding": "own.Module"}),
            setting("router_config.json", types={"query_0_StaticEmbedding": "sentence_transformers.base.model.pickle"}),
            pickled,
        ]
    ):
        change(folder := shutil.copytree(saved, tmp_path / str(number)))
        with pytest.raises(ValueError, match="--trust-remote-code"):
            Harness(EmbeddingHandler, folder)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    folder = save(tmp_path, static())
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ImportError, match=r"pip install '.\[sentence-transformers\]'"):
        Harness(EmbeddingHandler, folder)
