import io
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.pipelines.document_question_answering import select_starts_ends

from support.batch_checks import alone_and_together, cut_rows, refusal
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server
from support.tiny_models import from_the_hub, labels, letter_tokenizer, tiny_bert, tiny_causal, tiny_text_model
from v2serve.envelopes import V2Error
from v2serve.handlers.ready_made.text.pipeline import PipelineHandler
from v2serve.handlers.testing import Harness

NER = "dslim/bert-base-NER"
TEXTS = ["Ada Lovelace lived in London.", "nothing here", "Acme Corp hired Grace in New York.", "Hello from Paris"]
RAINY = "It rained all day long. " * 100 + "Later we met Maria Keller in Oslo."
LONG = " ".join(TEXTS * 2)
"""For the models with a token for each letter."""


def run_counting(folder, texts_and_parameters, name="text", **options):
    """One batch's results, and how often the model itself was called for it."""
    harness = Harness(PipelineHandler, folder, {"handler": options})
    calls = []
    harness.handler.model.register_forward_hook(lambda *_: calls.append(1))
    results = harness.infer_batch([{"inputs": {name: texts}, "parameters": p} for texts, p in texts_and_parameters])
    return [result if isinstance(result, V2Error) else result.outputs for result in results], len(calls)


def same_table(outputs, expected, **keys):
    for row, entries in enumerate(expected):
        for name, key in keys.items():
            count = outputs[f"{name}_lengths"][row] if key == "ragged" else None
            wanted = [entry[name if count is not None else key] for entry in entries]
            assert outputs[name][row][:count].tolist() == (
                pytest.approx(wanted, abs=1e-4) if name == "score" else wanted
            )


@pytest.mark.slow
def test_token_classification_on_a_server(tmp_path):
    pack(tmp_path / "store", "ner", "pipeline", model=from_the_hub(NER))
    asked = [((TEXTS * 2)[n % 4 : n % 4 + 1 + n % 3], ["simple", "none"][n % 2]) for n in range(12)]
    with Server(tmp_path / "store") as server:
        assert "entity" in [spec["name"] for spec in server.get("/v2/models/ner").json["outputs"]]
        calls = [
            partial(server.infer, "ner", body(tensor("text", texts), aggregation_strategy=how)) for texts, how in asked
        ]
        answers = server.share_forwards("ner", calls)
        late = server.infer("ner", body(tensor("text", [RAINY]), aggregation_strategy="simple", truncate=False))
    assert (late["word"].tolist(), late["start"].tolist()) == ([["Maria Keller", "Oslo"]], [[2413, 2429]])
    reference = transformers.pipeline("token-classification", from_the_hub(NER))
    for (texts, how), answer in zip(asked, answers, strict=True):
        expected = [
            [{"entity": e.get("entity_group"), **e} for e in reference(text, aggregation_strategy=how)]
            for text in texts
        ]
        same_table(answer, expected, **dict.fromkeys(("entity", "word", "score", "start", "end"), "ragged"))
    assert answers[0]["word"].tolist() == [["Ada Lovelace", "London"]]


@pytest.mark.slow
def test_token_classification_is_one_call(tmp_path):
    folder = tiny_bert(tmp_path, "BertForTokenClassification", **labels("O", "B-X"))
    results, calls = run_counting(folder, [(TEXTS[:2], {"ignore_labels": []}), ([""], {"ignore_labels": []})])
    assert calls == 1
    assert [result["word_lengths"].tolist() for result in results] == [[7, 2], [0]]


@pytest.mark.slow
def test_text_classification_is_one_call_whatever_the_top_k(tmp_path):
    folder = tiny_bert(tmp_path, "BertForSequenceClassification", **labels("a", "b", "c"))
    asked = [(TEXTS[:1], {}), (TEXTS[1:], {"top_k": 2}), (TEXTS[:1], {"top_k": 9, "device": "not an allowed option"})]
    results, calls = run_counting(folder, asked)
    assert calls == 1
    reference = transformers.pipeline("text-classification", folder)
    for (texts, parameters), outputs in zip(asked, results, strict=True):
        same_table(
            outputs, [reference(text, top_k=parameters.get("top_k", 1)) for text in texts], label="label", score="score"
        )
    (raw, long), _ = run_counting(
        folder, [(TEXTS[:1], {}), (["word " * 900], {})], defaults={"function_to_apply": "none"}
    )
    same_table(raw, [reference(TEXTS[0], top_k=1, function_to_apply="none")], score="score")
    assert long["label"].shape == (1, 1)


@pytest.mark.slow
def test_zero_shot_is_one_call_for_each_set_of_labels(tmp_path):
    folder = tiny_bert(tmp_path, "BertForSequenceClassification", **labels("contradiction", "neutral", "entailment"))
    three = {"candidate_labels": ["x", "travel", "work"]}
    asked = [(TEXTS[:2], three), (TEXTS[2:], three), (TEXTS[:1], {"candidate_labels": "a, b", "multi_label": True})]
    bad = [(TEXTS, {}), (TEXTS, {**three, "hypothesis_template": "{0.__class__}"})]
    results, calls = run_counting(folder, asked + bad)
    assert calls == 2
    reference = transformers.pipeline("zero-shot-classification", folder)
    for (texts, parameters), outputs in zip(asked, results, strict=False):
        expected = [reference(text, **parameters) for text in texts]
        assert outputs["label"].tolist() == [row["labels"] for row in expected]
        np.testing.assert_allclose(outputs["score"], [row["scores"] for row in expected], atol=1e-4)
    assert [error.kind.http for error in results[3:]] == [400, 400]


def test_fill_mask(tmp_path):
    folder = tiny_text_model(tmp_path, "BertForMaskedLM")
    asked = [
        (["The [MASK] sat."], {"top_k": 2}),
        (["[MASK]", "A [MASK] b c d"], {}),
        (["[MASK]!"], {"targets": ["cat", "dog"]}),
    ]
    (*results, unmasked), calls = run_counting(folder, [*asked, (["none"], {})])
    assert (calls, unmasked.kind.http) == (2, 400)
    reference = transformers.pipeline("fill-mask", folder)
    for (texts, parameters), outputs in zip(asked, results, strict=True):
        same_table(outputs, [reference(text, **parameters) for text in texts], **{name: name for name in outputs})


@pytest.mark.slow
def test_other_tasks_answer_in_json_without_a_trace_of_padding(tmp_path):
    folder = tiny_bert(tmp_path / "bert", "BertModel")
    results, calls = run_counting(folder, [([text], {}) for text in TEXTS])
    assert calls == 1
    for text, outputs in zip(TEXTS, results, strict=True):
        np.testing.assert_allclose(
            json.loads(outputs["json"][0]), transformers.pipeline("feature-extraction", folder)(text), atol=1e-4
        )

    folder = tiny_causal(tmp_path / "gpt", "GPT2")
    results, calls = run_counting(folder, [([text], {"max_new_tokens": 4}) for text in TEXTS])
    assert calls == 4  # one for each new token
    reference = transformers.pipeline("text-generation", folder)
    assert [json.loads(o["json"][0]) for o in results] == [
        reference(text, max_new_tokens=4, do_sample=False) for text in TEXTS
    ]


@pytest.mark.parametrize(
    ("task", "head", "parameters", "calls"),
    [
        ("image-classification", "ViTForImageClassification", {"top_k": 2}, 1),
        ("image-feature-extraction", "ViTModel", {}, 1),
        ("object-detection", "YolosForObjectDetection", {"threshold": 0.0}, 2),
    ],
)
def test_image_tasks_answer_in_json(tmp_path, task, head, parameters, calls):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "patch_size": 16,
    }
    if head.startswith("ViT"):
        config, processor = transformers.ViTConfig(**sizes, image_size=32), transformers.ViTImageProcessorPil(size=32)
    else:
        config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=2)
        processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    getattr(transformers, head)(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    images = [
        Image.new("RGB", size, colour) for size, colour in [((40, 40), "red"), ((80, 40), "blue"), ((40, 40), "green")]
    ]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    results, counted = run_counting(tmp_path, [([file.getvalue()], parameters) for file in files], "image", task=task)
    assert counted == calls
    reference = transformers.pipeline(task, str(tmp_path))
    rounded = partial(json.loads, parse_float=lambda text: pytest.approx(float(text), abs=1e-4))
    assert [rounded(outputs["json"][0]) for outputs in results] == [reference(image, **parameters) for image in images]


def test_a_model_without_weights_for_the_task_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no weights for text-classification"):
        run_counting(tiny_text_model(tmp_path, "BertModel"), [], task="sentiment-analysis")


def test_pairs(tmp_path):
    folder = tiny_text_model(
        tmp_path, "BertForSequenceClassification", letter_tokenizer(model_max_length=48), **labels("a", "b", "c")
    )
    harness, library = Harness(PipelineHandler, folder), transformers.pipeline("text-classification", folder)
    asked = [
        {"text": TEXTS[:2]},
        {"text": ["a", "b c", LONG], "text_pair": ["d", "", "e"]},
        {"text": ["one for all"], "text_pair": ["f", LONG]},
        {"anything": [LONG, "g"]},
    ]

    def check(inputs, parameters, reply):
        rows = list(zip(*np.broadcast_arrays(*(np.array(texts, object) for texts in inputs.values())), strict=True))
        given = [dict(zip(("text", "text_pair"), row, strict=False)) for row in rows]
        same_table(
            reply.outputs, [library(row, top_k=3, truncation=True) for row in given], label="label", score="score"
        )
        assert cut_rows(reply) == [index for index, row in enumerate(rows) if LONG in row]

    assert len(alone_and_together(harness, [(inputs, {"top_k": 3}) for inputs in asked], check)) < len(asked)
    assert "text 1, with its pair, is longer than the model's 48" in refusal(
        harness, asked[0], asked[2], truncate=False
    )
    assert "got 2 and 3" in refusal(harness, asked[0], asked[1] | asked[0])


@pytest.mark.parametrize(
    ("head", "parameters"), [("BertForSequenceClassification", {"candidate_labels": "x,yz"}), ("BertModel", {})]
)
def test_other_tasks_that_cut_say_so_from_the_first_token_lost(tmp_path, head, parameters):
    folder = tiny_text_model(tmp_path, head, **labels("no", "entailment" if parameters else "yes"))
    harness = Harness(PipelineHandler, folder, {"handler": {"defaults": parameters}})
    room = 46 - bool(parameters) * (len(letter_tokenizer().tokenize("This example is yz.")) + 1)
    texts = {"text": ["a" * room, "a" * (room + 1)]}
    assert cut_rows(harness.infer_batch([{"inputs": texts}])[0]) == [1]
    assert "text 1 is longer" in refusal(harness, texts, texts, truncate=False)


def test_entities_of_long_texts_are_those_of_the_pipeline_with_a_stride(tmp_path):
    folder = tiny_text_model(
        tmp_path, "BertForTokenClassification", letter_tokenizer(model_max_length=48), **labels("O", "B-X", "I-X")
    )
    harness, library = Harness(PipelineHandler, folder), transformers.pipeline("token-classification", folder)
    ways = [{"aggregation_strategy": strategy} for strategy in ("simple", "first", "average", "max")]
    ways += [{}, {"stride": 0}, {"stride": 30, "ignore_labels": []}]

    def check(inputs, parameters, reply):
        found = [library(text, **{"stride": 12, **parameters}) for text in inputs["text"]]
        expected = [[{"entity": entity.get("entity_group"), **entity} for entity in row] for row in found]
        same_table(reply.outputs, expected, **dict.fromkeys(("entity", "word", "score", "start", "end"), "ragged"))
        assert reply.outputs["end"].max() > 100 and not cut_rows(reply)

    asked = [({"text": [LONG[n:], TEXTS[n % 4], "a" * (44 + n)]}, way) for n, way in enumerate(ways)]
    assert len(alone_and_together(harness, asked, check)) < len(asked)
    assert "limit of 1024 windows" in refusal(harness, {"text": ["a"]}, {"text": ["a " * 40_000]})
    assert "at most 45" in refusal(harness, {"text": ["a"]}, {"text": ["a"]}, stride=46)


def answers_by_transformers(model, tokenizer, question, context, top_k=1, handle_impossible_answer=False, **given):
    """Its pipeline has gone, but not its windows or its choice of spans."""
    sizes = {"max_length": given.get("max_seq_len", 48), "stride": given.get("doc_stride", 24)}
    windows = tokenizer(question, context, truncation="only_second", return_overflowing_tokens=True, **sizes)
    scores, places, of_none = {}, {}, 1.0
    for window in windows.encodings:
        with torch.inference_mode():
            output = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        barred = [[place > 0 and part != 1 for place, part in enumerate(window.sequence_ids)]]
        *spans, of_none = select_starts_ends(
            output.start_logits,
            output.end_logits,
            barred,
            None,
            of_none,
            top_k * 2 + 10,
            True,
            given.get("max_answer_len", 15),
        )
        for first, last, score in zip(*spans, strict=True):
            start, end = (
                window.word_to_chars(window.word_ids[token], 1)[side] for side, token in enumerate((first, last))
            )
            places.setdefault(key := context[start:end].lower(), (start, end))
            scores[key] = scores.get(key, 0) + score
    if handle_impossible_answer:
        scores[""], places[""] = of_none, (0, 0)
    best = [(*places[key], scores[key]) for key in sorted(scores, key=scores.get, reverse=True)[:top_k]]
    return [{"answer": context[start:end], "start": start, "end": end, "score": score} for start, end, score in best]


def test_answers_in_long_and_short_contexts(tmp_path):
    folder = tiny_text_model(tmp_path, "BertForQuestionAnswering")
    harness, model = Harness(PipelineHandler, folder), transformers.BertForQuestionAnswering.from_pretrained(folder)
    asked = [
        ({"question": ["Who?"], "context": [LONG, TEXTS[0]]}, {"top_k": 3}),
        ({"question": ["Where?", "Why"], "context": [TEXTS[2]]}, {"max_answer_len": 2}),
        ({"question": ["a"], "context": [LONG]}, {"max_seq_len": 30, "doc_stride": 5, "top_k": 2}),
        ({"question": ["b"], "context": [TEXTS[3]]}, {"handle_impossible_answer": True, "top_k": 4}),
    ]

    def check(inputs, parameters, reply):
        pairs = zip(*np.broadcast_arrays(*(np.array(texts, object) for texts in inputs.values())), strict=True)
        expected = [answers_by_transformers(model, letter_tokenizer(), *pair, **parameters) for pair in pairs]
        same_table(reply.outputs, expected, **dict.fromkeys(("answer", "score", "start", "end"), "ragged"))

    calls = []
    harness.handler.model.register_forward_hook(lambda *_: calls.append(1))
    forwards = alone_and_together(harness, asked, check)
    calls.clear()
    harness.infer_batch([{"inputs": inputs, "parameters": parameters} for inputs, parameters in asked])
    assert len(calls) == len(forwards) < len(asked)
    good = asked[3][0]
    assert "input 'context': text 0 is empty" in refusal(harness, good, good | {"context": [""]})
    assert "input 'question': text 0 is longer" in refusal(harness, good, good | {"question": [LONG]})
    assert "shorten the question" in refusal(harness, good, {"question": [TEXTS[0]], "context": [LONG]})


@pytest.mark.slow
def test_the_answers_that_transformers_4s_pipeline_gave():
    harness = Harness(PipelineHandler, from_the_hub("distilbert/distilbert-base-cased-distilled-squad"))
    ada = "Ada Lovelace was born in London in 1815. She worked with Charles Babbage on the Analytical Engine."
    by_tokens = {"align_to_words": False, "max_answer_len": 2, "handle_impossible_answer": True}
    cases = [  # from 4.57
        ("Where was Ada born?", ada, {}, ("London", 0.988803, 25)),
        ("What colour?", ada, by_tokens, ("1815", 0.068319, 35)),
        ("Who?", " ", {}, ("", 0, 0)),
        ("Whom did we meet?", f"{RAINY} {'It was cold. ' * 80}", {"top_k": 3}, ("Maria Keller", 0.991038, 2413)),
    ]
    replies = harness.infer_batch(
        [
            {"inputs": {"question": [question], "context": [context]}, "parameters": parameters}
            for question, context, parameters, _ in cases
        ]
    )
    for (*_, expected), reply in zip(cases, replies, strict=True):
        assert [reply.outputs[name][0, 0] for name in ("answer", "score", "start")] == pytest.approx(expected, abs=1e-4)
