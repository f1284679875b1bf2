"""`embedding` and `rerank` against sentence-transformers, for each module and setting that it saves."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support.batch_checks import alone_and_together, cut_rows, refusal
from support.tiny_models import letter_tokenizer, tiny_text_model
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.text.rerank import RerankHandler
from v2serve.handlers.ready_made.text.special_tokens import Template, fit
from v2serve.handlers.testing import Harness

TEXTS = ["A Cat.", "", "  the Quick fox ", "été 猫 [SEP] x", "Long Words " * 30, "no"]
PROMPTS = {"query": "Query: ", "passage": "the text is"}
PROMPTINGS = [
    {},
    {"prompt_name": "query"},
    {"prompt": "Own, "},
    {"prompt": ""},
    {"prompt": "a", "prompt_name": "query"},
]
CHAT = "{% for message in messages %}{{ message.role[0] }}: {{ message.content }} [SEP] {% endfor %}{{ ending }} yes?"
PARTS = CHAT.replace("message.content", "message.content[0].text")
SETTINGS, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
QWEN = {"num_key_value_heads": 1, "head_dim": 8}


def edit(file, **changes):
    """A value of None takes its key out."""
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if changes.get(key, 0) is not None}))


def decoders_tokenizer(template=None, **options):
    tokenizer = letter_tokenizer(model_input_names=["input_ids", "attention_mask"], **options)
    tokenizer.chat_template = template
    return tokenizer


def save(folder, *after, head="BertModel", tokenizer=None, config=None, first=None, **general):
    transformer = modules.Transformer(tiny_text_model(folder / "base", head, tokenizer, **config or {}), **first or {})
    model = SentenceTransformer(modules=[transformer, *after], device="cpu", **{"prompts": PROMPTS, **general})
    for layer in list(model)[1:]:
        for weights in layer.parameters():
            torch.nn.init.normal_(weights, std=0.5)
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def same_vectors(folder, promptings=PROMPTINGS, packs=True):
    library = SentenceTransformer(str(folder), device="cpu")
    asked = [({"text": (TEXTS * 2)[n : n + 1 + n % 4]}, promptings[n % len(promptings)]) for n in range(8)]
    expected = {repr(request): library.encode(request[0]["text"], batch_size=1, **request[1]) for request in asked}

    def check(inputs, parameters, reply):
        np.testing.assert_allclose(reply.outputs["embedding"], expected[repr((inputs, parameters))], atol=2e-4)
        assert cut_rows(reply) == [row for row, text in enumerate(inputs["text"]) if text == TEXTS[4]]

    for unpad in (True, False)[: 1 + packs]:
        harness = Harness(EmbeddingHandler, folder, {"handler": {"unpad": unpad}})
        assert harness.handler.encoder.unpadded == (unpad and packs)
        forwards = alone_and_together(harness, asked, check)
        assert len(forwards) <= (1 if harness.handler.encoder.unpadded else 4), "only padding may split a batch"


def mean():
    return modules.Pooling(16, "mean")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling(tmp_path, include_prompt):
    pooling = modules.Pooling(16, modules.Pooling.POOLING_MODES[::-1], include_prompt=include_prompt)
    same_vectors(save(tmp_path, pooling, default_prompt_name="passage"))


def test_every_module_that_is_followed(tmp_path):
    folder = save(
        tmp_path,
        modules.Dense(16, 16, module_input_name="token_embeddings", activation_function=torch.nn.GELU()),
        modules.Normalize("token_embeddings"),
        mean(),
        modules.Dropout(0.5),
        modules.Dense(16, 16, use_residual=True),
        modules.Normalize(),
        modules.Dense(16, 8, bias=False, use_residual=True, activation_function=None, module_output_name="other"),
        modules.Dense(8, 8, module_input_name="other", module_output_name="sentence_embedding"),
        modules.LayerNorm(8),
        modules.Normalize(),
        truncate_dim=5,
    )
    same_vectors(folder)
    harness, library = Harness(EmbeddingHandler, folder), SentenceTransformer(str(folder), device="cpu")
    np.testing.assert_allclose(
        harness.infer({"text": TEXTS}, {"dimensions": 7})["embedding"],
        library.encode(TEXTS, truncate_dim=7, normalize_embeddings=True),
        atol=1e-4,
    )


def test_files_as_older_releases_wrote_them(tmp_path):
    folder = save(tmp_path, mean(), modules.Dense(32, 4))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16, **flags}))
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(modules.Dense(32, 4).state_dict(), folder / "2_Dense/pytorch_model.bin")
    (folder / SETTINGS).unlink()
    (folder / "sentence_roberta_config.json").write_text('{"max_seq_length": 30, "do_lower_case": true}')
    edit(folder / GENERAL, model_type=None)
    listed = json.loads((folder / "modules.json").read_text())
    for module in listed:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
    (folder / "modules.json").write_text(json.dumps(listed))
    same_vectors(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_seq_length": 40, "tokenizer_args": {"model_max_length": 30, "truncation_side": "left"}},
        {"config_kwargs": {"hidden_act": "relu"}, "model_args": {"attn_implementation": "eager"}},
        {"processing_kwargs": {"text": {"max_length": 30, "truncation": True}}, "unpad_inputs": False},
        {"query_length": 4, "document_length": 5},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_the_transformers_settings(tmp_path, settings):
    edit((folder := save(tmp_path, mean())) / SETTINGS, **settings)
    same_vectors(folder)


def test_no_special_tokens(tmp_path):
    folder = save(tmp_path, mean(), first={"processing_kwargs": {"text": {"add_special_tokens": False}}})
    same_vectors(folder, PROMPTINGS[1:3])
    assert "text 0 has no tokens" in refusal(Harness(EmbeddingHandler, folder), {"text": ["a"]}, {"text": [""]})


def test_the_models_own_pooler(tmp_path):
    way = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    same_vectors(
        save(tmp_path, first={"modality_config": way, "module_output_name": "sentence_embedding"}), packs=False
    )


@pytest.mark.parametrize(
    ("head", "config", "tokenizer", "first"),
    [
        ("RobertaModel", {}, {"model_max_length": 46}, {}),
        ("T5EncoderModel", {"d_kv": 8, "d_ff": 16}, {"model_max_length": 40}, {}),
        ("Qwen3Model", QWEN, {"padding_side": "left"}, {}),
        ("Qwen3Model", QWEN | {"is_causal": False}, {}, {}),
        ("Qwen3Model", QWEN, {"template": CHAT}, {"processing_kwargs": {"chat_template": {"ending": "x"}}}),
        ("Qwen3Model", QWEN, {"template": PARTS}, {}),
    ],
    ids=["roberta", "t5", "decoder", "bidirectional", "chat", "chat-in-parts"],
)
def test_other_architectures(tmp_path, head, config, tokenizer, first):
    pooling = modules.Pooling(16, ("lasttoken", "mean"), include_prompt=False)
    folder = save(tmp_path, pooling, head=head, config=config, tokenizer=decoders_tokenizer(**tokenizer), first=first)
    same_vectors(folder, packs=False)


def test_a_plain_encoder(tmp_path):
    same_vectors(Path(tiny_text_model(tmp_path, "BertForMaskedLM")), [{}, {"prompt": "a "}, {"prompt_name": "query"}])


def test_bad_requests_for_vectors(tmp_path):
    harness, good = Harness(EmbeddingHandler, save(tmp_path, mean())), {"text": ["a"]}
    assert "one of ['query', 'document', 'passage'], got 'x'" in refusal(harness, good, good, prompt_name="x")
    assert "text 4 is longer than the model's 48 tokens" in refusal(harness, good, {"text": TEXTS}, truncate=False)
    many = {"text": [str(n) for n in range(100)]}
    assert "the prompt, once for each of 100 texts" in refusal(harness, good, many, prompt="a" * 100_000)


def add_custom_module(folder):
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed, {"path": "", "type": "custom.Pooling"}]))


def claim_trust(folder):
    listed = json.loads((folder / "modules.json").read_text())
    (folder / listed[1]["path"] / "v2serve.json").write_text('{"format": 1, "handler": "module"}')


def setting(file, **changes):
    return lambda folder: edit(folder / file, **changes)


REFUSALS = {
    "code of its own (custom.Pooling": add_custom_module,
    "code of its own (own.BertModel": setting("config.json", auto_map={"AutoModel": "own.BertModel"}),
    "code of its own (own.Words": setting("tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Words", None]}),
    "only `pack` writes": claim_trust,
    "own.Swish": setting("2_Dense/config.json", activation_function="own.Swish"),
    "with the rerank handler": setting(GENERAL, model_type="CrossEncoder"),
    "lacks 1_Pooling/config.json": lambda folder: shutil.rmtree(folder / "1_Pooling"),
    "lacks 2_Dense/config.json": lambda folder: shutil.rmtree(folder / "2_Dense"),
    "names no Pooling": lambda folder: (folder / "modules.json").write_text(
        json.dumps(json.loads((folder / "modules.json").read_text())[:1])
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_followed_is_named(tmp_path, words):
    REFUSALS[words](folder := save(tmp_path, mean(), modules.Dense(16, 4)))
    with pytest.raises(ValueError) as error:
        Harness(EmbeddingHandler, folder)
    assert words in str(error.value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_saved_in_half_precision_gives_the_librarys_fp32_vectors(tmp_path, dtype):
    folder = str(tmp_path / "half")
    SentenceTransformer(str(save(tmp_path, mean(), modules.Dense(16, 4))), device="cpu").to(dtype).save(folder)
    expected = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": torch.float32}).float().encode(TEXTS)
    np.testing.assert_allclose(
        Harness(EmbeddingHandler, folder).infer({"text": TEXTS})["embedding"], expected, atol=2e-4
    )


def same_scores(folder, promptings=({}, {"prompt": "Own, "}), packs=False):
    library, queries = CrossEncoder(str(folder), device="cpu"), ["Where?", TEXTS[4], "a b"]
    asked = [
        ({"query": [queries[n % 3]], "document": (TEXTS * 2)[n : n + 1 + n % 4]}, promptings[n % len(promptings)])
        for n in range(7)
    ]
    asked.append(({"query": ["a", "b", "c"], "document": TEXTS[:3]}, {}))

    def check(inputs, parameters, reply):
        pairs = list(zip(*np.broadcast_arrays(*(np.array(texts, object) for texts in inputs.values())), strict=True))
        np.testing.assert_allclose(
            reply.outputs["score"], library.predict(pairs, batch_size=1, **parameters), atol=2e-4
        )
        assert cut_rows(reply) == [row for row, pair in enumerate(pairs) if TEXTS[4] in pair]

    for unpad in (True, False)[: 1 + packs]:
        harness = Harness(RerankHandler, folder, {"handler": {"unpad": unpad}})
        assert harness.handler.encoder.unpadded == (unpad and packs)
        assert len(alone_and_together(harness, asked, check)) <= (1 if harness.handler.encoder.unpadded else 4)


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ("Bert", {}),
        ("Bert", {"num_labels": 3}),
        ("Bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("Bert", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
        ("XLMRoberta", {}),
        ("Qwen3", QWEN),
    ],
)
def test_a_classifier_as_a_cross_encoder(tmp_path, head, config):
    tokenizer = None if head == "Bert" else decoders_tokenizer(model_max_length=45)
    tiny_text_model(tmp_path, f"{head}ForSequenceClassification", tokenizer, **{"num_labels": 1, **config})
    same_scores(tmp_path, packs=head == "Bert")


def test_a_saved_cross_encoder(tmp_path):
    base = tiny_text_model(tmp_path / "base", "BertForSequenceClassification", num_labels=1)
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": torch.nn.Softplus()}
    CrossEncoder(base, device="cpu", max_length=41, **options).save(str(tmp_path / "saved"), create_model_card=False)
    same_scores(tmp_path / "saved", [*PROMPTINGS, {"prompt_name": "passage"}], packs=True)


def test_a_cross_encoder_made_of_modules(tmp_path):
    parts = [modules.Transformer(tiny_text_model(tmp_path / "base", "BertModel")), modules.Pooling(16, "cls")]
    parts.append(modules.Dense(16, 1, activation_function=None, module_output_name="scores"))
    CrossEncoder(modules=parts, device="cpu").save(str(tmp_path / "saved"), create_model_card=False)
    same_scores(tmp_path / "saved", packs=True)


@pytest.mark.parametrize("template", [None, CHAT])
def test_a_language_model_that_says_yes_or_no(tmp_path, template):
    base = tiny_text_model(tmp_path / "base", "Qwen3ForCausalLM", decoders_tokenizer(template), **QWEN)
    CrossEncoder(base, device="cpu").save(str(tmp_path / "saved"), create_model_card=False)
    for folder in ("base", "saved"):
        same_scores(tmp_path / folder)


def test_bad_requests_for_scores(tmp_path):
    harness = Harness(RerankHandler, tiny_text_model(tmp_path, "BertForSequenceClassification", num_labels=1))
    good, long = {"query": ["a"], "document": ["b"]}, {"query": ["a"], "document": TEXTS}
    assert "got 2 and 6" in refusal(harness, good, long | {"query": ["a", "b"]})
    assert "missing input 'query'" in refusal(harness, good, {"document": ["a"]})
    assert "with its query, text 4 is longer than the model's 48" in refusal(harness, good, long, truncate=False)
    assert "got 1 and 0" in refusal(harness, good, good | {"document": np.array([], object)})
    assert harness.infer(dict.fromkeys(good, np.array([], object)))["score"].shape == (0,)
    with pytest.raises(ValueError, match="no weights for reranking"):
        Harness(RerankHandler, tiny_text_model(tmp_path / "bare", "BertModel"))


def test_one_callers_side_of_truncation_is_not_anothers(tmp_path):
    folder = tiny_text_model(tmp_path, "BertForSequenceClassification", num_labels=1)
    pair = {"query": ["a"], "document": ["Long Words " * 9 + "end"]}

    def check(inputs, parameters, reply):
        side = {"truncation_side": parameters.get("truncation_direction", "right")}
        expected = CrossEncoder(folder, device="cpu", processor_kwargs=side).predict([("a", *pair["document"])])
        np.testing.assert_allclose(reply.outputs["score"], expected, atol=1e-4)

    alone_and_together(Harness(RerankHandler, folder), [(pair, {"truncation_direction": "left"}), (pair, {})], check)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_fast", [True, False])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(side, is_fast):
    tokenizer = (letter_tokenizer if is_fast else transformers.ByT5Tokenizer)(truncation_side=side)
    frame, draw = Template(tokenizer, 2), random.Random(0)
    for _ in range(300):
        first, second = ("".join(draw.choices("abcdefg", k=draw.randint(1, 16))) for _ in range(2))
        ((texts, was_cut),) = fit(tokenizer, {"a": [first], "b": [second]}, room := draw.randint(2, 14))
        assert frame.ids(texts) == tokenizer(first, second, truncation=True, max_length=room + frame.size).input_ids
        assert was_cut == (len(first + second) > room)
