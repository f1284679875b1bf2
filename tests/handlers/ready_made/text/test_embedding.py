import os
from functools import partial

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, FNetConfig, FNetModel

from support.bodies import body, tensor
from support.exactness import assert_same, checked_claim
from support.grpc_client import call
from support.packing import pack, pack_by_command, v2serve
from support.servers import Server
from support.tiny_models import tiny_text_model
from v2serve.envelopes import V2Error
from v2serve.handlers.ready_made.pretrained import load_tokenizer
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.tokens import shorten, tokenize
from v2serve.handlers.testing import Harness

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat.", "", "  The quick brown fox jumps over the lazy dog. ", "été 猫", "word " * 400, "Rain, again."]


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("embedding") / "store"
    pack_by_command(store, "embed", "--handler", "embedding", "--model", MINILM)
    pack(store, "words", "words.py")
    return store


@pytest.fixture(scope="module")
def server(engine, store):
    with Server(
        store, engine=engine, env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(store.parent / "no-cache")}
    ) as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.http}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


@pytest.mark.slow
def test_the_metadata_and_the_banner_say_whether_answers_are_equal_to_the_bit(server):
    properties = server.get("/v2/models/embed").json["properties"]
    is_exact = checked_claim({"true": True, "false": False}[properties["equal_to_the_bit"]])
    assert call(server, "ModelMetadata", name="embed").properties == properties
    assert "properties" not in server.get("/v2/models/words").json
    equality = "to the bit" if is_exact else "within rounding"
    server.wait_for(lambda: f"embed 1.0: answers alone and in a batch are equal {equality}" in server.log)

    def vector(text):
        return server.infer("embed", body(tensor("text", [text])))["embedding"]

    alone = [vector(text) for text in TEXTS]
    assert_same(server.share_forwards("embed", [partial(vector, text) for text in TEXTS * 4]), alone * 4, is_exact)


@pytest.mark.slow
def test_v2_and_openai_callers_share_forwards_and_each_gets_all_of_its_own(server, client, reference):
    asked = [((TEXTS * 2)[n % 6 : n % 6 + 1 + n % 4], [None, 64, 7][n % 3], n % 4 != 0) for n in range(24)]

    def by_v2(texts, dimensions, normalize):
        return server.infer("embed", body(tensor("text", texts), dimensions=dimensions, normalize=normalize))[
            "embedding"
        ]

    def by_openai(texts, dimensions, normalize, **options):
        reply = client.embeddings.create(model="embed", input=texts, dimensions=dimensions or openai.omit, **options)
        assert [item.index for item in reply.data] == list(range(len(texts)))
        assert (
            reply.usage.prompt_tokens == reply.usage.total_tokens == reference.preprocess(texts)["attention_mask"].sum()
        )
        return [item.embedding for item in reply.data]

    senders = [by_v2, by_openai, by_v2, partial(by_openai, encoding_format="float")]
    results = server.share_forwards("embed", [partial(senders[n % 4], *request) for n, request in enumerate(asked)])
    unnormalized = SentenceTransformer(modules=list(reference)[:2], device="cpu")
    for (texts, dimensions, normalize), vectors in zip(asked, results, strict=True):
        expected = unnormalized.encode(texts, truncate_dim=dimensions, normalize_embeddings=normalize)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert server.metric("padding_share", model="embed") == 0


@pytest.mark.slow
def test_the_defaults_are_the_models_own(server, client, reference):
    np.testing.assert_allclose(
        server.infer("embed", body(tensor("text", TEXTS)))["embedding"], reference.encode(TEXTS), atol=1e-5
    )
    (one,) = client.embeddings.create(model="embed", input="A cat.").data
    np.testing.assert_allclose(one.embedding, reference.encode("A cat."), atol=1e-5)


@pytest.mark.slow
def test_fields_that_have_no_effect_are_named(server, client):
    ask = partial(client.embeddings.create, model="embed", input="a", user="me")
    assert not ask(extra_body={"prompt_name": "query", "prompt": None}).model_extra
    assert ask(extra_body={"trace": "a", "late_chunking": False}).ignored_parameters == "trace,late_chunking"
    for field, words in [("input_type", 'use "prompt_name"'), ("output_dtype", "leave it out")]:
        assert (
            words
            in server.request("POST", "/v1/embeddings", {"model": "embed", "input": "a", field: "b"}).json["error"][
                "message"
            ]
        )
    odd, named = {"\ud800": 1}, {"ignored_parameters": "\\ud800"}
    assert server.infer("embed", body(tensor("text", ["a"]), **odd)).json["parameters"].items() >= named.items()
    assert (
        server.request("POST", "/v1/embeddings", {"model": "embed", "input": "a"} | odd).json.items() >= named.items()
    )


@pytest.mark.slow
def test_refusals(server, client):
    assert (
        "text 4 is longer than the model's 256"
        in server.infer("embed", body(tensor("text", TEXTS), truncate=False)).error
    )
    for options, field in [
        ({"input": []}, "input"),
        ({"input": [[1, 2]]}, "input"),
        ({"model": "words"}, "model"),
        ({"dimensions": 385}, None),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.embeddings.create(**{"model": "embed", "input": "a", **options})
        assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", field)
    with pytest.raises(openai.NotFoundError) as refusal:
        client.embeddings.create(model="absent", input="a")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize("pooling", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_other_poolings_dense_layers_lengths_and_prompts(tmp_path, pooling):
    transformer = modules.Transformer(tiny_text_model(tmp_path / "bert", "BertModel"), max_seq_length=9)
    parts = [transformer, modules.Pooling(16, pooling), modules.Dense(16, 4)]
    model = SentenceTransformer(modules=parts, prompts={"query": "query: "}, default_prompt_name="query", device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    texts = TEXTS * 30
    for unpad in (True, False):
        harness = Harness(
            EmbeddingHandler, tmp_path / "saved", {"handler": {"unpad": unpad}, "batching": {"max_tokens": 500}}
        )
        assert harness.handler.encoder.unpadded == unpad
        np.testing.assert_allclose(harness.infer({"text": texts})["embedding"], model.encode(texts), atol=1e-5)
        assert harness.infer({"text": np.array([], object)})["embedding"].shape[0] == 0


@pytest.mark.slow
def test_an_unsuitable_model_is_refused_at_pack_time(tmp_path):
    model = tiny_text_model(tmp_path / "bert", "BertForSequenceClassification")
    done = v2serve("pack", "m", "--handler", "embedding", "--model", model, cwd=tmp_path)
    assert done.returncode == 1
    assert "BertForSequenceClassification is not an embedding model" in done.stderr


@pytest.mark.slow
def test_a_missing_extra_is_named_at_pack_time(tmp_path):
    (tmp_path / "hide/transformers").mkdir(parents=True)
    (tmp_path / "hide/transformers/__init__.py").write_text("raise ModuleNotFoundError(name='transformers')")
    (tmp_path / "model").mkdir()
    done = v2serve(
        "pack",
        "m",
        "--handler",
        "embedding",
        "--model",
        "model",
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "hide")},
    )
    assert done.returncode == 1
    assert "pip install '.[transformers]'" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("model", [MINILM, "distilbert/distilgpt2", "google-t5/t5-small"])
def test_the_tokenizers_backend_gives_what_its_wrapper_does_whatever_was_asked_before(tmp_path, monkeypatch, model):
    wrapper = AutoTokenizer.from_pretrained(model, truncation_side="left" if "gpt" in model else "right")
    wrapper.save_pretrained(tmp_path)
    tokenizer, texts = load_tokenizer(tmp_path), [*TEXTS, f"a{wrapper.unk_token}b \0", "\n\n"]
    tokenizer.backend_tokenizer.enable_padding(length=500)
    expected = [wrapper(texts, truncation=bool(limit), max_length=limit).input_ids for limit in (7, None)]
    monkeypatch.setattr(type(tokenizer), "__call__", None)
    assert [tokenize(tokenizer, texts, limit, truncate=True) for limit in (7, None)] == expected


def test_a_tokenizer_that_does_more_than_its_backend_is_called_itself(tmp_path, monkeypatch, caplog):
    kind = type(AutoTokenizer.from_pretrained(tiny_text_model(tmp_path, "BertModel")))
    plain = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, texts, **more: plain(self, [f"a {t}" for t in texts], **more))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenize(tokenizer, ["cat"], None, truncate=True) == plain(tokenizer, ["a cat"]).input_ids
    assert "running without the tokenizer's backend" in caplog.text


def test_a_model_that_padding_changes_is_not_padded(tmp_path):
    tiny_text_model(tmp_path, "BertModel")
    FNetModel(FNetConfig(hidden_size=16, num_hidden_layers=1, intermediate_size=16, vocab_size=30522)).save_pretrained(
        tmp_path
    )
    harness = Harness(EmbeddingHandler, tmp_path)
    assert harness.check_batching() == []
    alone = [harness.infer({"text": [text]})["embedding"][0] for text in TEXTS]
    np.testing.assert_allclose(harness.infer({"text": TEXTS})["embedding"], alone, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model", [MINILM, "distilbert/distilgpt2"])
def test_only_as_much_of_a_long_text_is_tokenised_as_can_matter(model, side):
    tokenizer = AutoTokenizer.from_pretrained(model, truncation_side=side)
    texts = ["short", "a long unbelievable story, " * 3000, " " * 9000 + "late " * 900 + " " * 9000, "猫" * 9000]
    assert tokenize(tokenizer, texts, 20, truncate=True) == tokenizer(texts, truncation=True, max_length=20).input_ids
    assert max(map(len, shorten(tokenizer, [texts[1] * 700], 20))) < 2000


@pytest.mark.parametrize("texts", [[" " * 2_000_000], ["word " * 200] * 9000])
def test_more_text_than_a_worker_should_tokenise_at_once_is_refused(tmp_path, texts):
    with pytest.raises(V2Error, match="would have to be tokenised"):
        Harness(EmbeddingHandler, tiny_text_model(tmp_path, "BertModel")).infer({"text": texts})
