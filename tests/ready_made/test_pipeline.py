import io
import json
from functools import partial

import numpy as np
import pytest
import transformers
from PIL import Image

from support.bodies import body, tensor
from support.packing import pack_by_command
from support.servers import Server
from support.tiny_models import labels, tiny_bert, tiny_causal
from v2serve.envelopes import V2Error
from v2serve.handlers.ready_made.pipeline import PipelineHandler
from v2serve.handlers.testing import Harness

NER = "dslim/bert-base-NER"
TEXTS = ["Ada Lovelace lived in London.", "nothing here", "Acme Corp hired Grace in New York.", "Hello from Paris"]


def run_counting(folder, texts_and_parameters, name="text", **options):
    """One window's results, and how often the model itself was called for it."""
    harness = Harness(PipelineHandler, folder, {"handler": options})
    calls = []
    harness.handler.pipeline.model.register_forward_hook(lambda *_: calls.append(1))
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


def test_token_classification_on_a_server(tmp_path):
    pack_by_command(tmp_path / "store", "ner", "--handler", "pipeline", "--model", NER)
    asked = [((TEXTS * 2)[n % 4 : n % 4 + 1 + n % 3], ["simple", "none"][n % 2]) for n in range(12)]
    with Server(tmp_path / "store") as server:
        assert "entity" in [spec["name"] for spec in server.get("/v2/models/ner").json["outputs"]]
        calls = [
            partial(server.infer, "ner", body(tensor("text", texts), aggregation_strategy=how)) for texts, how in asked
        ]
        answers = server.share_forwards("ner", calls)
    reference = transformers.pipeline("token-classification", NER)
    for (texts, how), answer in zip(asked, answers, strict=True):
        expected = [
            [{"entity": e.get("entity_group"), **e} for e in reference(text, aggregation_strategy=how)]
            for text in texts
        ]
        same_table(answer, expected, **dict.fromkeys(("entity", "word", "score", "start", "end"), "ragged"))
    assert answers[0]["word"].tolist() == [["Ada Lovelace", "London"]]


def test_token_classification_is_one_call(tmp_path):
    folder = tiny_bert(tmp_path, "BertForTokenClassification", **labels("O", "B-X"))
    results, calls = run_counting(folder, [(TEXTS[:2], {"ignore_labels": []}), ([""], {"ignore_labels": []})])
    assert calls == 1
    assert [result["word_lengths"].tolist() for result in results] == [[7, 2], [0]]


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
    folder = tiny_bert(tmp_path, "BertForMaskedLM")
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
        run_counting(tiny_bert(tmp_path, "BertModel"), [], task="sentiment-analysis")
