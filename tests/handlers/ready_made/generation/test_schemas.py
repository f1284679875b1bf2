import json
import sys
import threading
from unittest.mock import patch

import jsonschema
import pytest

from support.batch_checks import refusal
from support.chat_models import END, chat, tiny_chat, wanting_to_say
from support.tiny_models import tiny_decoder
from v2serve.handlers.ready_made.generation.grammars import Grammars
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.testing import Harness

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 12},
        "toys": {"type": "array", "items": {"$ref": "#/$defs/toy"}, "maxItems": 2},
    },
    "required": ["name", "age", "toys"],
    "additionalProperties": False,
    "$defs": {"toy": {"enum": ["ball", "猫 .", None]}},
}
GOOD = {"text": ["a"]}


def by(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    folder = tiny_chat(tmp_path_factory.mktemp("chat"))
    return Harness(GenerationHandler, folder, {"handler": {"default_max_new_tokens": 2}})


@pytest.mark.parametrize("kind", ["bytes", "static batches", "sentencepiece"])
def test_finished_answers_are_valid_and_the_same_beside_free_rows(harness, tmp_path, kind):
    if kind != "bytes":
        folder = tiny_decoder(tmp_path) if kind == "sentencepiece" else tiny_chat(tmp_path, architecture="Bloom")
        harness = Harness(GenerationHandler, folder)
    options = {"temperature": 1.5, "max_tokens": 120}
    asked = [
        chat("a", response_format=by(PET), seed=1, samples=3, **options),
        {"inputs": GOOD, "parameters": {"response_format": json.dumps(by(PET)), "no_repeat_ngram_size": 50, "seed": 2}},
        chat("a", seed=3, min_new_tokens=40, temperature=1, max_tokens=40),
    ]
    asked[1]["parameters"] |= options
    results = harness.infer_batch(asked)
    assert kind == "static batches" or max(harness.forwards) == 5
    for result in results[:2]:
        assert set(result.outputs["finish_reason"]) == {"stop"}
        for text in result.outputs["text"]:
            jsonschema.validate(json.loads(text), PET)
    for request, result in zip(asked, results, strict=True):
        assert harness.infer(**request)["text"].tolist() == result.outputs["text"].tolist()


def test_json_object_allows_any_object_and_a_cut_answer_says_so(harness):
    with wanting_to_say(harness, '{"a": [1, "猫 ."]} and more'):
        assert (
            harness.infer(**chat("a", response_format={"type": "json_object"}, max_tokens=32))["text"][0]
            == '{"a": [1, "猫 ."]}'
        )
    with wanting_to_say(harness, "[1]"):
        cut = harness.infer(**chat("a", response_format="json_object", max_tokens=1))
    assert (cut["text"][0][0], cut["finish_reason"][0]) == ("{", "length")


def test_a_stop_string_inside_the_json_counts_as_a_cut(harness):
    for stop, expected in [(["\nObservation:", END, "]!"], ('["a b"]', "stop")), (" b", ('["a', "length"))]:
        outputs = harness.infer(**chat("a", response_format=by({"const": ["a b"]}), stop=stop, max_tokens=20))
        assert (outputs["text"][0], outputs["finish_reason"][0]) == expected


def test_the_vocabulary_is_read_at_load_even_with_no_chat_template(tmp_path):
    folder = tiny_chat(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    harness = Harness(GenerationHandler, folder)
    with patch("llguidance.hf.from_tokenizer", side_effect=AssertionError("this holds up the running streams")):
        assert harness.infer(GOOD, {"response_format": by({"const": 7})})["text"][0] == "7"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"response_format": by({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": by({"not": {}, "x-guidance": {"lenient": True}})}, '"not"'),
        ({"response_format": by({"oneOf": [{"type": "integer"}, {"type": "number"}]})}, "oneOf"),
        ({"response_format": by({"type": "string", "pattern": "(?=a)b"})}, '"pattern"'),
        ({"response_format": by({"$ref": "other.json"})}, '"$ref"'),
        ({"response_format": by({"type": "object", "minProperties": 2})}, "minProperties"),
        ({"response_format": by({"$ref": "#"})}, "no text"),
        ({"response_format": by({"description": "a" * 300_000})}, "at most 262144"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, '"schema"'),
        ({"response_format": {"type": "regex"}}, "regex"),
        ({"cache_salt": "a" * 5000}, "at most 4096"),
        ({"response_format": by({"const": 1}), "min_new_tokens": 5}, "min_new_tokens"),
        ({"guided_json": {}}, "guided_json"),
        ({"ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(harness, options, named):
    assert named in refusal(harness, GOOD, GOOD, **options)


def test_a_long_chain_of_references_does_not_overflow_the_stack(harness):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(7000)} | {"7000": {"const": 4}}
    assert harness.infer(GOOD, {"response_format": by({"$ref": "#/$defs/0", "$defs": chain})})["text"][0] == "4"


def test_other_rows_go_on_while_a_schema_is_compiled(harness):
    began, may_end, compile = threading.Event(), threading.Event(), Grammars.compile

    def slowly(*arguments):
        began.set()
        assert may_end.wait(60)
        return compile(*arguments)

    with patch.object(Grammars, "compile", slowly):
        held = harness.stream(GOOD, {"response_format": by({"const": 7})})
        try:
            free = harness.infer(GOOD, {"max_tokens": 20, "min_new_tokens": 20})
            assert began.wait(60) and free["completion_tokens"][0] == 20
        finally:
            may_end.set()
        assert "".join(chunk.outputs["text"][0] for chunk in held) == "7"


def test_without_llguidance_only_schemas_are_refused(tmp_path):
    with patch.dict(sys.modules, {"llguidance": None}):
        harness = Harness(GenerationHandler, tiny_chat(tmp_path))
        assert "pip install '.[transformers]'" in refusal(harness, GOOD, GOOD, response_format="json_object")


def test_beams_follow_a_bias_and_refuse_a_schema(tmp_path):
    harness = Harness(GenerationHandler, tiny_chat(tmp_path), {"handler": {"generation_config": {"num_beams": 2}}})
    ids = harness.handler.lm.tokenizer.convert_tokens_to_ids
    for beams in (1, 2):
        options = {"logit_bias": {str(ids("x")): 100, str(ids(END)): -100}, "max_tokens": 3, "num_beams": beams}
        assert harness.infer(GOOD, options)["text"][0] == "xxx"
    assert "'num_beams' to 1" in refusal(harness, GOOD, GOOD, response_format="json_object")
