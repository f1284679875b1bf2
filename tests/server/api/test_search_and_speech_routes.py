"""Reranking, prompts and transcription on one server, with the hub's models and the real clients."""

import io
import json
import runpy
from functools import partial

import cohere
import numpy as np
import openai
import pytest
import torch
import transformers
from openai.types.audio import TranscriptionVerbose, TranslationVerbose
from sentence_transformers import CrossEncoder, SentenceTransformer

from support import ROOT
from support.bodies import body, multipart, tensor
from support.openapi import send_examples
from support.packing import pack
from support.servers import Server
from support.sounds import RATE, WHISPER, as_file, as_recorded, spoken, tone
from support.tiny_models import from_the_hub

pytestmark = pytest.mark.slow

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Oslo?"
DOCUMENTS = ["Cats sleep all day.", "Oslo has 720,000 people.", "", "Oslo lies by a fjord. " * 100, 'A "model": "x" 猫']
SENTENCE = "Please open the door and come in."


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(from_the_hub(MINILM), device="cpu", prompts={"query": "query: "})


@pytest.fixture(scope="module")
def logits():
    return CrossEncoder(from_the_hub(MARCO), device="cpu").predict([(QUERY, item) for item in DOCUMENTS], batch_size=1)


@pytest.fixture(scope="module")
def server(tmp_path_factory, embedder):
    folder = tmp_path_factory.mktemp("search")
    embedder.save(str(folder / "prompted"), create_model_card=False)
    pack(folder / "store", "embed", "embedding", model=str(folder / "prompted"))
    pack(folder / "store", "rerank", "rerank", model=from_the_hub(MARCO))
    pack(folder / "store", "whisper", "speech", {"handler": {"num_beams": 1}}, model=from_the_hub(WHISPER))
    with Server(folder / "store") as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.http}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def test_the_search_example(server):
    search = runpy.run_path(str(ROOT / "examples/search/search.py"))["search"]
    (best, document), (second, _) = search(f"http://127.0.0.1:{server.http}", QUERY)
    assert document == "Oslo has a population of about 720,000." and 1 > best > second > 0


def test_prompts_on_openais_route(server, client, embedder):
    def embed(texts, **options):
        return client.embeddings.create(model="embed", input=texts, extra_body=options)

    asked = [{}, {"prompt_name": "query"}, {"prompt": "passage: "}] * 4
    replies = server.share_forwards("embed", [partial(embed, [QUERY], **item) for item in asked])
    for options, reply in zip(asked, replies, strict=True):
        np.testing.assert_allclose(reply.data[0].embedding, embedder.encode(QUERY, **options), atol=1e-5)
    assert embed(DOCUMENTS).model_extra == {"truncated": True, "truncated_rows": "3"}
    for texts, options, words in [
        ("a", {"prompt_name": "other"}, r"one of \W+query\W+document"),
        ("a", {"prompt": 1}, "as a string"),
        ([[101, 102]], {}, "check_embedding_ctx_length=False"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            embed(texts, **options)


def test_every_form_of_reranking_shares_forwards_and_gives_the_librarys_scores(server, logits):
    order, chances = np.argsort(-logits).tolist(), torch.tensor(logits).double().sigmoid().numpy()
    url = f"http://127.0.0.1:{server.http}"

    def same(pairs, expected, count=5):
        assert [index for index, _ in pairs] == order[:count]
        np.testing.assert_allclose([score for _, score in pairs], expected[order[:count]], rtol=1e-3)

    def by_v2():
        answer = server.infer("rerank", body(tensor("query", QUERY), tensor("document", DOCUMENTS)))
        np.testing.assert_allclose(answer["score"], logits, atol=1e-4)
        assert answer.json["parameters"]["truncated_rows"] == "3"

    def by_cohere(kind, **options):
        with kind(base_url=url, api_key="unused") as client:
            results = client.rerank(model="rerank", query=QUERY, documents=DOCUMENTS, top_n=2, **options).results
        same([(item.index, item.relevance_score) for item in results], chances, 2)

    def as_vllm(path, **fields):
        sent = {"query": QUERY, "documents": [{"text": item} for item in DOCUMENTS], "top_n": 0, "user": "a", **fields}
        reply = server.request("POST", path, sent).json
        same([(item["index"], item["relevance_score"]) for item in reply["results"]], chances)
        assert [item["document"]["text"] for item in reply["results"]] == [DOCUMENTS[index] for index in order]
        assert (reply["model"], reply["truncated_rows"], reply["ignored_parameters"]) == ("rerank", "3", "user")
        assert reply["usage"]["total_tokens"] == reply["usage"]["prompt_tokens"] > 512

    def as_tei(expected, **fields):
        results = server.request("POST", "/rerank", {"query": QUERY, "texts": DOCUMENTS, **fields}).json
        same([(item["index"], item["score"]) for item in results], expected)
        assert [item.get("text") for item in results] == [DOCUMENTS[index] if fields else None for index in order]
        assert [item["index"] for item in results if item.get("truncated")] == [3]

    calls = [by_v2, partial(by_cohere, cohere.ClientV2), partial(by_cohere, cohere.Client, return_documents=False)]
    calls += [partial(as_vllm, path, model="rerank") for path in ("/rerank", "/v1/rerank", "/openai/v1/rerank")]
    calls += [partial(as_vllm, "/v1/rerank", model=None), partial(as_tei, chances)]
    calls.append(partial(as_tei, logits, raw_scores=True, return_text=True, truncation_direction="Right"))
    server.share_forwards("rerank", calls)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "embed"}, 400, "is no reranker"),
        ({"model": "absent"}, 404, "no model named"),
        ({"model": 1}, 400, "the name of a model"),
        ({"query": None}, 400, '"query" as a string'),
        ({"query": "\ud800"}, 400, "lone surrogate"),
        ({"documents": []}, 400, "got none"),
        ({"documents": ["a"] * 2049}, 400, "1 to 2048, got 2049"),
        ({"documents": ["a", {"title": "b"}]}, 400, "documents[1]"),
        ({"top_n": -1}, 400, '"top_n"'),
        ({"max_tokens_per_doc": 0}, 400, "at least 1"),
        ({"max_chunks_per_doc": 9}, 400, "not supported"),
        ({"truncate": False}, 400, "text 3 is longer than the model's 512 tokens"),
    ],
)
def test_refusals_of_reranking(server, fields, status, words):
    answer = server.request("POST", "/v1/rerank", {"model": "rerank", "query": QUERY, "documents": DOCUMENTS, **fields})
    assert answer.status == status and words in answer.error["message"]


def test_a_documents_own_fields_do_not_choose_the_model_or_the_form(server):
    def ask(**fields):
        sent = {"query": QUERY, "documents": [{"text": DOCUMENTS[0], **fields}]}
        return server.request("POST", "/v1/rerank", sent).json["results"]

    assert ask(model="embed", texts=["a"]) == ask()
    refused = server.request("POST", "/v1/rerank", {"query": QUERY, "documents": [{"texts": ["a"]}]})
    assert refused.status == 400 and "documents[0]" in refused.error["message"]


def test_refusals_in_teis_form(server):
    for fields, status, kind in [
        ({"texts": []}, 400, "empty"),
        ({"truncate": False}, 422, "validation"),
        ({"documents": ["a"]}, 422, "validation"),
        ({"model": "absent"}, 404, "validation"),
    ]:
        answer = server.request("POST", "/rerank", {"query": QUERY, "texts": DOCUMENTS, **fields})
        assert (answer.status, answer.json["error_type"], type(answer.error)) == (status, kind, str)


def test_haystacks_reranker_and_its_limit_on_documents(server, logits, monkeypatch):
    monkeypatch.setenv("HAYSTACK_TELEMETRY_ENABLED", "False")  # it is read at the import
    from haystack import Document
    from haystack.utils import Secret
    from haystack_integrations.components.rankers.cohere import CohereRanker

    def scores(texts, **options):
        url, key = f"http://127.0.0.1:{server.http}", Secret.from_token("unused")
        ranker = CohereRanker("rerank", api_key=key, api_base_url=url, **options)
        ranked = ranker.run(QUERY, [Document(content=text) for text in texts])["documents"]
        return [next(found.score for found in ranked if found.content == text) for text in texts]

    np.testing.assert_allclose(scores(DOCUMENTS), torch.tensor(logits).sigmoid(), rtol=1e-3)
    assert scores(DOCUMENTS[:2], max_tokens_per_doc=3) == pytest.approx(scores(["Cats sleep all", "Oslo has 720"]))
    sent = {"query": QUERY, "documents": ["a b c", "a b c d"], "max_tokens_per_doc": 3}
    assert server.request("POST", "/v2/rerank", sent).json["truncated_rows"] == "1"


def test_llamaindexs_client_for_tei(server, embedder):
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference

    url = f"http://127.0.0.1:{server.http}"
    plain, named = (TextEmbeddingsInference(MINILM, base_url) for base_url in (url, f"{url}/tei/embed"))
    calls = [partial(client.get_text_embedding_batch, DOCUMENTS) for client in (plain, named) * 3]
    for vectors in server.share_forwards("embed", calls):
        np.testing.assert_allclose(vectors, embedder.encode(DOCUMENTS), atol=1e-5)
    np.testing.assert_allclose(plain.get_query_embedding(QUERY), embedder.encode(QUERY), atol=1e-5)


def test_each_field_of_teis_embed(server, embedder):
    def embed(inputs, **fields):
        return server.request("POST", "/embed", {"inputs": inputs, **fields})

    short = embedder.encode([QUERY], prompt_name="query", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embed(QUERY, prompt_name="query", dimensions=8, truncate=None).json, short, atol=1e-5)
    assert np.linalg.norm(embed(QUERY, normalize=False).json) > 2
    cut = embed(["cat " * 300 + "dog " * 254], truncation_direction="Left")
    np.testing.assert_allclose(cut.json, embedder.encode(["dog " * 254]), atol=1e-5)
    assert (cut.headers["x-truncated"], cut.headers["x-compute-tokens"]) == ("true", "256")
    for inputs, fields, status, words in [
        ([], {}, 400, "got none"),
        (None, {}, 422, '"inputs" as a string'),
        (["a"] * 2049, {}, 422, "got 2049"),
        ([101, 102], {}, 422, "token ids are not supported"),
        ("\ud800", {}, 422, "lone surrogate"),
        (DOCUMENTS, {"truncate": False}, 422, "text 3 is longer"),
        ("a", {"dimensions": 385}, 422, "at most 384"),
        ("a", {"normalize": "no"}, 422, "true or false"),
        ("a", {"pooling": "cls"}, 422, '"pooling" is not supported'),
        ("a", {"model": "rerank"}, 422, "no embedding model"),
        ("a", {"model": "absent"}, 404, "no model named"),
        ("a" * (17 << 20), {}, 413, "bytes"),
    ]:
        answer = embed(inputs, **fields)
        assert answer.status == status and words in answer.error and answer.json["error_type"]


def test_teis_tokenize_info_and_health(server, embedder):
    def tokenize(inputs, path="/tokenize", **fields):
        return server.request("POST", path, {"inputs": inputs, **fields})

    texts = ["Été à Oslo's fjords", DOCUMENTS[3]]
    listed = tokenize(texts).json
    assert [[token["id"] for token in row] for row in listed] == embedder.tokenizer(texts)["input_ids"]
    assert listed[0][0] == {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None}
    assert [texts[0].encode()[token["start"] : token["stop"]].decode() for token in listed[0][1:-1]] == [
        token["text"] for token in listed[0][1:-1]
    ]
    (bare,) = tokenize("a", add_special_tokens=False, prompt_name="query").json
    assert [token["text"] for token in bare] == ["query", ":", "a"]
    assert tokenize(texts, "/tei/rerank/tokenize").json == listed
    refused = [tokenize("a", prompt_name="other"), tokenize("a", model="whisper"), tokenize("a " * (1 << 18))]
    assert [answer.status for answer in refused] == [422, 422, 413]

    info, reranker = (server.get(f"{path}/info").json for path in ("", "/tei/rerank"))
    shown = [info[name] for name in ("model_id", "model_dtype", "model_type", "max_input_length")]
    assert shown == ["embed", "float32", {"embedding": {"pooling": "mean"}}, 256]
    assert (reranker["model_id"], reranker["max_input_length"], [*reranker["model_type"]]) == (MARCO, 512, ["reranker"])
    assert [server.get(f"{path}/health").status for path in ("", "/tei/embed", "/tei/absent")] == [200, 200, 503]


def test_the_examples_in_the_description(server):
    answers = send_examples(server)
    assert len(answers["/embed", "embed"].json[0]) == 384
    assert answers["/v1/audio/translations", "whisper"].json["usage"]["seconds"] == 1
    assert {("/rerank", "rerank"), ("/tokenize", "embed"), ("/predictions/whisper", "whisper")} <= answers.keys()


def test_verbose_json_of_a_browsers_recording_has_openais_types(client):
    file = as_recorded(spoken(SENTENCE, 48_000), "webm", "libopus", to_pipe=True)
    options = {"model": "whisper", "file": ("a.webm", file), "response_format": "verbose_json"}
    raw = client.audio.transcriptions.with_raw_response.create(
        **options, language="en-US", timestamp_granularities=["word", "segment"]
    )
    reply = TranscriptionVerbose.model_validate_json(raw.text, strict=True)
    assert " ".join(word.word for word in reply.words) == reply.text and "open the door" in reply.text
    assert -1 < reply.segments[0].avg_logprob < 0 < reply.segments[0].no_speech_prob < 0.5
    raw = client.audio.translations.with_raw_response.create(**options)
    assert TranslationVerbose.model_validate_json(raw.text, strict=True).language == "english"


def test_transcriptions_share_steps_and_a_damaged_file_fails_alone(server, client):
    def transcribe(file, **options):
        try:
            return client.audio.transcriptions.create(model="whisper", file=io.BytesIO(file), language="en", **options)
        except openai.BadRequestError as error:
            return error.body["message"]

    stereo = np.stack([spoken(SENTENCE, 44_100)] * 2, 1)
    long = np.concatenate([spoken(SENTENCE), np.zeros(28 * RATE, np.float32), spoken("Thank you very much.")])
    flac = as_file(stereo, 44_100, "FLAC")
    mp3, ogg, timed, damaged = server.share_forwards(
        "whisper",
        [
            partial(transcribe, as_file(stereo, 44_100, "MP3")),
            partial(transcribe, as_file(stereo, 44_100, "OGG"), response_format="text"),
            partial(transcribe, as_file(long, subtype="FLOAT"), response_format="verbose_json"),
            partial(transcribe, flac[: len(flac) // 2]),
        ],
    )
    assert (mp3.text.replace(",", ""), ogg.replace(",", ""), "it is damaged" in damaged) == (
        SENTENCE,
        f"{SENTENCE}\n",
        True,
    )
    library = transformers.pipeline("automatic-speech-recognition", from_the_hub(WHISPER))
    expected = library(long, return_timestamps=True, generate_kwargs={"language": "en", "num_beams": 1})
    assert timed.text == expected["text"].strip() and "Thank you very much" in timed.text
    assert [(item.text, item.start) for item in timed.segments] == [
        (item["text"], pytest.approx(item["timestamp"][0])) for item in expected["chunks"]
    ]
    assert (timed.language, timed.duration) == ("en", pytest.approx(len(long) / RATE))


def test_subtitles_streams_and_translations(server, client):
    file = as_file(spoken(SENTENCE))
    options = {"model": "whisper", "file": ("a.wav", file)}
    srt = client.audio.transcriptions.with_raw_response.create(**options, response_format="srt")
    assert srt.headers["content-type"] == "text/plain; charset=utf-8"
    number, times, text, _ = srt.text.splitlines()
    assert (number, times[:26], text) == ("1", "00:00:00,000 --> 00:00:02,", SENTENCE)
    assert client.audio.translations.create(**options, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    delta, done = client.audio.transcriptions.create(**options, stream=True)
    assert (delta.delta, done.type, done.text) == (SENTENCE, "transcript.text.done", SENTENCE)
    on_v2 = server.request("POST", "/predictions/whisper", file)
    assert on_v2.json["text"].strip() == SENTENCE


def test_silence_is_empty_in_every_format(client):
    create = partial(client.audio.transcriptions.create, model="whisper", file=("a.wav", as_file(np.zeros(40 * RATE))))
    assert [create(response_format=form).strip() for form in ("text", "srt", "vtt")] == ["", "", "WEBVTT"]
    verbose = create(response_format="verbose_json")
    assert (create().text, verbose.text, verbose.segments, verbose.duration) == ("", "", [], 40)
    assert [(event.type, event.text) for event in create(stream=True)] == [("transcript.text.done", "")]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ([("model", b"embed")], "is no speech model"),
        ([], 'one "model" field'),
        ([("model", b"whisper"), ("file", b"another")], 'one "file", got 2'),
        ([("model", b"whisper"), ("response_format", b"diarized_json")], "one of ['json', 'text'"),
        ([("model", b"whisper"), *(("timestamp_granularities[]", item) for item in (b"word", b"segment"))], "of words"),
        ([("model", b"whisper"), ("timestamp_granularities[]", b"letter")], "'letter'"),
        ([("model", b"whisper"), ("stream", b"true"), ("response_format", b"srt")], "a stream has no times"),
        ([("model", b"whisper"), ("temperature", b"warm")], "'temperature'"),
        ([("model", b"whisper"), ("prompt", b"\xff")], "as UTF-8 text"),
    ],
)
def test_refusals_of_transcription(server, fields, words):
    form, headers = multipart(("file", as_file(tone(20)), "audio/wav"), *fields)
    answer = server.request("POST", "/openai/v1/audio/transcriptions", form, headers)
    assert answer.status == 400 and words in answer.error["message"]


def test_json_in_the_place_of_a_form(server):
    answer = server.request("POST", "/v1/audio/transcriptions", json.dumps({"model": "whisper"}))
    assert "expected a multipart form" in answer.error["message"]
