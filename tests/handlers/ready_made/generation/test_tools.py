import json
from functools import cache

import jsonschema
import pytest

from support.batch_checks import refusal
from support.chat_models import chat, tiny_chat, tool, wanting_to_say
from v2serve.handlers.ready_made.generation.answer_format import read_format
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.testing import Harness

TOOLS = [
    tool("get", city={"type": "string", "maxLength": 16}),
    tool("get_day", days={"type": "integer", "enum": [1, 2]}),
]
FIRST = {"name": "get", "arguments": {"city": '猫"}</tool_call>\\'}}
SECOND = {"name": "get_day", "arguments": {"days": 2}}
ONE, TWO = (json.dumps(call, ensure_ascii=False) for call in (FIRST, SECOND))
HISTORY = [
    "Weather?",
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "call_of_any_length", "function": {"name": "get", "arguments": '{"city": "Oslo"}'}}],
    },
    {"role": "tool", "tool_call_id": "call_of_any_length", "content": "Rain"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def load(template, has_parser=False):
        folder = tiny_chat(tmp_path_factory.mktemp(template), template, has_parser)
        return Harness(GenerationHandler, folder, {"handler": {"prompt_piece": 2048, "default_max_new_tokens": 1}})

    return load


def answer(harness, wanted_text, **parameters):
    with wanting_to_say(harness, wanted_text):
        outputs = harness.infer(**chat("Hi", **{"tools": TOOLS, "max_tokens": 300} | parameters))
    calls = [json.loads(line) for line in outputs["tool_calls"][0].splitlines()]
    return outputs["text"][0], calls, outputs["finish_reason"][0]


def prompt_of(harness, *messages, **parameters):
    params = {name: param.default for name, param in harness.handler.params.items()} | {"prompt_format": "chat"}
    params |= parameters
    (ids,) = harness.handler.rows.read_prompts(chat(*messages)["inputs"]["text"], read_format(params), params)
    return harness.handler.lm.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("template", "said", "calls"),
    [
        ("tags", f"<tool_call>{ONE}</tool_call> <tool_call>{TWO}</tool_call>", [FIRST, SECOND]),
        ("bare", ONE.replace("arguments", "parameters"), [FIRST]),
        ("ids", f'[CALLS][{ONE[:-1]}, "id": "abcDEF123"}}, {TWO[:-1]}, "id": "123456789"}}]', [FIRST, SECOND]),
        ("none", f"<tool_call>[{ONE}, {TWO}]</tool_call>", [FIRST, SECOND]),
    ],
)
def test_calls_are_read_in_the_syntax_that_the_template_shows(model, template, said, calls):
    harness = model(template)
    assert answer(harness, f"<think>Hm</think><|sep|> So.\n{said}") == ("<think>Hm</think> So.", calls, "tool_calls")
    assert answer(harness, said, parallel_tool_calls=False, stop="city") == ("", [FIRST], "tool_calls")
    assert answer(harness, '{"name": "Bob"} <tool_') == ('{"name": "Bob"} <tool_', [], "stop")
    assert answer(harness, "a cat sat", stop=" sat") == ("a cat", [], "stop")


@pytest.mark.parametrize(
    ("template", "said"),
    [("ids", f'[CALLS][{TWO[:-1]}, "id": "123456789"}}]'), ("bare", f"<tool_call>[{TWO}]</tool_call>")],
)
def test_with_tools_and_a_schema_the_answer_is_either(model, template, said):
    harness, as_json = model(template), {"response_format": {"type": "json_object"}}
    assert answer(harness, said, **as_json) == ("", [SECOND], "tool_calls")
    assert answer(harness, '{"a": "<tool_call>"}', **as_json) == ('{"a": "<tool_call>"}', [], "stop")


@pytest.mark.parametrize("kind", [("tags", True), ("bare",), ("ids",), ("xml", True), ("none",)])
def test_a_random_model_makes_only_valid_calls_when_it_must(model, kind):
    harness, schemas = model(*kind), {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    named = {"type": "function", "function": {"name": "get_day"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOLS[0]]}}
    options = {"tools": TOOLS, "temperature": 2, "seed": 1, "samples": 2, "max_tokens": 400}
    asked = [
        chat("Hi", tool_choice=choice, parallel_tool_calls=choice is named, **options)
        for choice in ("required", named, allowed)
    ]
    *results, free = harness.infer_batch([*asked, chat("Hi", tools=TOOLS, tool_choice="none")])
    assert "tool_calls" not in free.outputs
    for result, names in zip(results, (schemas, ["get_day"], ["get"]), strict=True):
        assert set(result.outputs["finish_reason"]) == {"tool_calls"} and not any(result.outputs["text"])
        for call in map(json.loads, result.outputs["tool_calls"]):
            assert call["name"] in names
            jsonschema.validate(call["arguments"], schemas[call["name"]])


def test_transformers_parser_reads_a_model_that_has_one(model):
    harness, said = model("xml", True), "<call=get_day><days>2</></call><call=get><city>Oslo</></call>"
    oslo = {"name": "get", "arguments": {"city": "Oslo"}}
    assert answer(harness, f"<think>Hm</think>\nSo<|sep|>. {said}") == ("So.", [SECOND, oslo], "tool_calls")
    assert answer(harness, said, parallel_tool_calls=False) == ("", [SECOND], "tool_calls")
    with wanting_to_say(harness, "<think>Hm</think>Yes"):
        outputs = harness.infer(**chat("Hi", tools=TOOLS, max_tokens=9))
    assert (outputs["reasoning_content"][0], outputs["text"][0]) == ("Hm", "Yes")
    for broken in ("So <call=other></call> on", "So <tool_call>{oops</tool_call> on", 'So <tool_call>{"na'):
        assert answer(model("xml" if "<call" in broken else "tags", True), broken) == (broken, [], "stop")


def test_a_strict_tool_is_held_to_its_schema_even_where_there_is_a_parser(model):
    said, strict = f"<tool_call>{TWO}</tool_call>", [tool("get_day", strict=True, days={"const": 1})]
    assert answer(model("tags", True), said)[1] == [SECOND]
    assert answer(model("tags", True), said, tools=strict)[1] == [{"name": "get_day", "arguments": {"days": 1}}]


def test_a_tool_that_promises_nothing_may_have_any_schema(model):
    loose = [tool("get_day", days={"type": "integer", "not": {"const": 3}})]
    assert answer(model("tags"), f"<tool_call>{TWO}</tool_call>", tools=loose)[1] == [SECOND]


@pytest.mark.parametrize("template", ["tags", "bare", "ids", "xml", "none"])
def test_tools_calls_and_results_reach_the_prompt(model, template):
    harness = model(template)
    prompt = prompt_of(harness, *HISTORY, tools=json.dumps(TOOLS))
    assert all(part in prompt for part in ("get_day", "maxLength", "Oslo", "Rain"))
    assert prompt.startswith("system: You can call" if template in ("xml", "none") else "tools: ")
    without = prompt_of(harness, *HISTORY, tools=json.dumps(TOOLS), tool_choice="none")
    assert "Oslo" in without and "Rain" in without and "get_day" not in without


def test_a_system_message_is_kept_where_the_template_would_drop_it(model):
    earlier = [{"role": "system", "content": "Be brief."}, "Hi", {"role": "assistant", "content": "Yes?"}]
    asking = prompt_of(model("late system"), *earlier, HISTORY[0])
    assert asking == "user: Hi<|end|>assistant: Yes?<|end|>user: Be brief.\n\nWeather?<|end|>"
    assert prompt_of(model("late system"), *earlier, *HISTORY).startswith(asking)
    prompt = prompt_of(model("no system"), *earlier, *HISTORY, tools=json.dumps(TOOLS))
    assert prompt.startswith("user: Be brief.\n\nYou can call") and "\n\nHi<|end|>" in prompt


def test_options_of_the_template(model):
    harness, begun = model("tags"), {"role": "assistant", "content": "It is"}
    assert prompt_of(harness, "a", chat_template_kwargs={"hush": True}) == "user: a<|end|>assistant: ...<|ask|>"
    assert prompt_of(harness, "a", add_generation_prompt=False) == "user: a<|end|>"
    assert prompt_of(harness, "a", begun, continue_final_message=True) == "user: a<|end|>assistant: It is"
    for skips, text in [(True, "ab"), (False, "a<|sep|>b")]:
        for tools in ([], TOOLS):
            with wanting_to_say(harness, "a<|sep|>b"):
                assert (
                    harness.infer(**chat("a", skip_special_tokens=skips, tools=tools, max_tokens=9))["text"][0] == text
                )


@pytest.mark.parametrize(
    ("messages", "options", "named"),
    [
        (["a"], {"tools": [tool("f", strict=True, a={"uniqueItems": True})]}, "uniqueItems"),
        (["a"], {"tools": [tool("f", a={"not": {}})], "tool_choice": "required"}, "'f' cannot be enforced"),
        (["a"], {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "only functions"),
        (["a"], {"tools": TOOLS * 2}, "an earlier tool"),
        (["a"], {"tools": [tool('a"b')]}, "expected a name"),
        (["a"], {"tool_choice": "required"}, "no tools"),
        (["a"], {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "'f' is not in"),
        (["a"], {"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        (["a"], {"tools": TOOLS, "prompt_format": "text"}, "only to a chat"),
        (["a"], {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "'chat_template' is not a variable"),
        (["a"], {"continue_final_message": True, "add_generation_prompt": True}, "contradicts"),
        (["a"], {"logit_bias": {"9999": 1}}, "token ids below"),
        (["a"], {"logit_bias": {"1": 101}}, "from -100 to 100"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], {}, '"arguments"'),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(model, messages, options, named):
    request = chat(*messages, **options)
    assert named in refusal(model("tags"), {"text": ["a"]}, request["inputs"], **request["parameters"])
