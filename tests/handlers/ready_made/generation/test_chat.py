"""OpenAI's routes for text, through the real `openai` client and LangChain."""

import json
import runpy
import sys
from functools import partial
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers
from langchain_openai import ChatOpenAI

from support import ROOT
from support.bodies import body, tensor
from support.chat_models import END, tiny_chat
from support.packing import pack
from support.servers import Server
from support.tiny_models import from_the_hub, tiny_decoder

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLS = [f'{{"name": "Weather", "arguments": {{"city": "{city}"}}}}' for city in ("Paris", "Oslo")]
CALLING = [
    "<|ask|>",
    f"Well. <tool_call>{CALLS[0][:30]}",
    CALLS[0][30:],
    f"</tool_call> <tool_call>{CALLS[1]}</tool_call>",
]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


class Weather(pydantic.BaseModel):
    """Gets the weather in a city."""

    city: Literal["Paris", "Oslo"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`caller` asks for the weather in two cities, and then says that it is sunny. `random` says anything."""
    folder = tmp_path_factory.mktemp("chat")
    says = [[*CALLING, END], ["<|told|>", "Sunny", END]]
    pack(folder / "store", "caller", "generation", model=tiny_chat(folder / "caller", has_parser=True, says=says))
    pack(folder / "store", "random", "generation", model=tiny_chat(folder / "random"))
    tiny_decoder(folder / "plain", says="the cat sat on a mat</s>")
    (folder / "plain/chat_template.jinja").unlink()
    pack(folder / "store", "plain", "generation", {"handler": {"max_prompt_tokens": 19}}, model=str(folder / "plain"))
    pack(folder / "store", "smol", "generation", model=SMOL)
    with Server(folder / "store") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.http}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def test_chats_in_a_batch_get_what_transformers_gives(server, client):
    create = partial(client.chat.completions.create, model=SMOL, temperature=0)
    as_parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    calls = [
        partial(create, messages=FRANCE, max_tokens=100_000, stop="."),
        lambda: list(create(messages=as_parts, stop=".", stream=True, stream_options={"include_usage": True})),
    ]
    reply, streamed = server.share_forwards("smol", calls)
    tokenizer = transformers.AutoTokenizer.from_pretrained(from_the_hub(SMOL))
    model = transformers.AutoModelForCausalLM.from_pretrained(from_the_hub(SMOL), dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=reply.usage.completion_tokens)[0, reply.usage.prompt_tokens :]
    assert reply.choices[0].message.content + "." == tokenizer.decode(expected) == "The capital of France is Paris."
    assert "".join(chunk.choices[0].delta.content for chunk in streamed[:-1]) == reply.choices[0].message.content
    assert streamed[0].choices[0].delta.role == "assistant"
    assert streamed[-1].usage.total_tokens == reply.usage.total_tokens
    assert [chunk.choices[0].finish_reason for chunk in streamed[:-1]] == [None] * (len(streamed) - 2) + ["stop"]


def test_parse_and_langchains_structured_output(server, client):
    asked = [{"role": "user", "content": "Which city is in France, Paris or Oslo?"}]
    parsed = client.chat.completions.parse(model="smol", messages=asked, response_format=Weather, temperature=0, n=2)
    assert [choice.message.parsed for choice in parsed.choices] == [Weather(city="Paris")] * 2
    model = ChatOpenAI(model="random", base_url=str(client.base_url), api_key="none")
    for options in ({}, {"method": "function_calling"}):
        assert isinstance(model.with_structured_output(Weather, **options).invoke("Where?"), Weather)


def test_langchains_bind_tools(client):
    model = ChatOpenAI(model="caller", base_url=str(client.base_url), api_key="none").bind_tools([Weather])
    reply, (first, *rest) = model.invoke("Weather?"), model.stream("Weather?")
    for message in (reply, sum(rest, first)):
        assert message.content == "Well."
        assert [call["args"] for call in message.tool_calls] == [{"city": "Paris"}, {"city": "Oslo"}]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "20"} for call in reply.tool_calls]
    assert model.invoke(["Weather?", reply, *results]).content == "Sunny"


@pytest.mark.parametrize("model", ["caller", "random"])
def test_a_streamed_tool_loop(client, model):
    messages, tools = [{"role": "user", "content": "Weather?"}], [openai.pydantic_function_tool(Weather)]
    options = {"model": model, "messages": messages, "tools": tools, "seed": 1, "n": 2}
    if model == "random":
        options |= {"tool_choice": "required", "parallel_tool_calls": False}
    else:
        tools[0]["function"]["strict"] = False  # so that transformers' parser reads the calls
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    whole = client.chat.completions.create(**options)
    if model == "random":
        assert isinstance(streamed.choices[0].message.tool_calls[0].function.parsed_arguments, Weather)
    ids = set()
    for choices in zip(streamed.choices, whole.choices, strict=True):
        one, other = (
            [Weather.model_validate_json(call.function.arguments) for call in each.message.tool_calls]
            for each in choices
        )
        assert one == other and len(one) == (2 if model == "caller" else 1)
        assert {choice.finish_reason for choice in choices} == {"tool_calls"}
        ids |= {call.id for choice in choices for call in choice.message.tool_calls}
    assert len(ids) == 4 * len(one) and whole.choices[0].message.content == {"caller": "Well.", "random": None}[model]
    messages.append(streamed.choices[0].message)
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "20"} for call in messages[1].tool_calls]
    last = client.chat.completions.create(**options | {"tool_choice": "auto", "max_tokens": 2})
    assert last.usage.prompt_tokens > whole.usage.prompt_tokens and last.choices[0].message.tool_calls is None
    assert model == "random" or last.choices[0].message.content == "Sunny"


def test_a_model_whose_template_ignores_tools_calls_one_when_it_helps(client):
    def get_weather(city: str):
        """Get the current weather in a city."""

    options = {"base_url": str(client.base_url), "api_key": "none", "temperature": 0, "max_tokens": 40}
    model, asked = ChatOpenAI(model="smol", **options).bind_tools([get_weather]), "What is the weather in Paris?"
    reply = model.invoke(asked)
    assert [call["args"] for call in reply.tool_calls] == [{"city": "Paris"}]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Sunny, 20 C"}
    assert "20" in model.invoke([asked, reply, result], max_completion_tokens=12).content
    assert model.invoke("Hello!", max_completion_tokens=2).content.startswith("Hello")


def test_the_agent_example(server, monkeypatch):
    queries = []

    def search(url, query):
        queries.append(query)
        return [(1.0, "Oslo has a population of about 720,000.")]

    monkeypatch.setitem(sys.modules, "search", SimpleNamespace(search=search))  # it has its own test
    answer = runpy.run_path(str(ROOT / "examples/search/agent.py"))["answer"]
    assert "720,000" in answer(f"http://127.0.0.1:{server.http}", "How many people live in Oslo?", "smol", print)
    assert len(queries) == 1


def test_samples_seeds_and_the_bytes_of_split_characters(client):
    schema = {"type": "json_schema", "json_schema": {"name": "cat", "schema": {"const": "猫"}}}
    create = partial(client.chat.completions.create, messages=FRANCE, max_tokens=8, logprobs=True, top_logprobs=2)
    (choice,) = create(model="random", response_format=schema).choices
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes) == f'"猫"{END}'.encode()
    assert all(other.bytes is not None for token in choice.logprobs.content for other in token.top_logprobs)
    both = [choice.message.content for choice in create(model="random", n=2, seed=4).choices]
    assert both == [create(model="random", seed=seed).choices[0].message.content for seed in (4, 5)]
    assert both[0] != both[1]


def test_cached_tokens_on_the_wire_and_in_the_metrics(server, client):
    def counts():
        return [server.metric("tokens_total", model="random", kind=kind) for kind in ("prompt", "cached", "generated")]

    def usage(salt):
        return client.completions.create(model="random", prompt="a" * 200, n=2, extra_body={"cache_salt": salt}).usage

    first = usage("one")
    server.wait_for(lambda: server.metric("tokens_total", model="random"))
    before, usages = counts(), [usage("one"), usage("two")]
    cached = [each.prompt_tokens_details.cached_tokens for each in (first, *usages)]
    assert cached[0] == cached[2] == 0 and 100 < cached[1] < 200
    grown = [400, cached[1], sum(each.completion_tokens for each in usages)]
    server.wait_for(
        lambda: all(now - then >= least for now, then, least in zip(counts(), before, grown, strict=True)), 20
    )
    assert counts()[1] - before[1] == cached[1]


def test_a_chat_may_fill_the_context_and_no_more(server, client):
    create = partial(client.chat.completions.create, model="random", logit_bias={"256": -100})
    reply = create(messages=[{"role": "user", "content": "a" * 1700}])
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")
    for call, field, words in [
        (partial(create, messages=[{"role": "user", "content": "a" * 2048}], stream=True), "messages", "2047 tokens"),
        (partial(client.completions.create, model="plain", prompt=[5] * 20), "prompt", "19 tokens.*max_prompt_tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            call()
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", field)


def test_a_schema_on_v2_and_on_completions(server, client):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}
    for given in (wanted, json.dumps(wanted)):
        assert server.infer("plain", body(tensor("text", ["a"]), response_format=given))["text"].tolist() == ["[1]"]
    generated = server.request("POST", "/v2/models/random/generate", {"text_input": "a", "response_format": wanted})
    completed = client.completions.create(model="random", prompt="a", extra_body={"response_format": wanted})
    assert generated.json["text_output"] == completed.choices[0].text == "[1]"


def test_completions_and_the_list_of_models(server, client):
    other = client.with_options(base_url=f"http://127.0.0.1:{server.http}/openai/v1")
    assert [model.id for model in other.models.list()] == ["caller", "plain", "random", "smol"]
    assert client.models.retrieve(SMOL).id == other.models.retrieve(SMOL).id == "smol"
    create = partial(other.completions.create, model="plain", temperature=0)
    assert [choice.text for choice in create(prompt=["the cat", "a"]).choices] == [" sat on a mat", " mat"]
    assert "".join(chunk.choices[0].text for chunk in create(prompt=[1], stream=True)) == "the cat sat on a mat"
    logprobs = create(prompt="the cat", logprobs=1, max_tokens=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" sat", " on"], [0, 4])
    for call, code in [
        (partial(create, model="other/smol", prompt="a"), "model_not_found"),
        (partial(client.responses.create, model="smol", input="a"), "unknown_url"),
        (other.files.list, "unknown_url"),
    ]:
        with pytest.raises(openai.NotFoundError) as refusal:
            call()
        assert refusal.value.code == code


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}, "stream": True}, "not"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "image_url"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
        ({"messages": []}, "messages"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"extra_body": {"ignore_eos": True}}, "ignore_eos"),
        ({"extra_body": {"bad_words_ids": [[5]]}}, "bad_words_ids"),
        ({"model": "plain"}, "no chat template"),
        ({"model": "plain", "stream": True}, "no chat template"),
        ({"temperature": 3}, "temperature"),
        ({"n": 0}, '"n"'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, options, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "random", "messages": FRANCE} | options)
    assert named in refusal.value.body["message"]
