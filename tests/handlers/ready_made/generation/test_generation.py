import json
from functools import cache, partial

import numpy as np
import openai
import pytest
import torch
import transformers

from support.bodies import body, tensor
from support.packing import pack, pack_by_command, v2serve
from support.servers import Server, events
from support.tiny_models import tiny_causal, tiny_decoder, tiny_text_model
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.testing import Harness

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUTS = ("text", "finish_reason", "prompt_tokens", "completion_tokens")
PROMPTS = [
    "Once upon a time",
    "Translate to German: The house is small and the garden is large.",
    "Hi",
    "Q: What colour is the sky? A:",
]
PARAMETERS = [
    {"max_new_tokens": 12},
    {"max_new_tokens": 3},
    {"max_new_tokens": 9, "temperature": 0.8, "seed": 1},
    {"max_new_tokens": 7, "temperature": 1.3, "top_p": 0.6, "seed": 2},
    {"max_new_tokens": 12, "stop": ["e", "never said"]},
    {"max_new_tokens": 8, "temperature": 1.0, "top_k": 5, "seed": -3, "repetition_penalty": 1.4},
    {"max_new_tokens": 10, "repetition_penalty": 2.0},
]


@cache
def reference(model):
    seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(model), transformers.AutoTokenizer.from_pretrained(model), seq2seq


def alone(name, prompt, max_new_tokens, temperature=0, top_p=1.0, seed=0, stop=(), top_k=0, repetition_penalty=1.0):
    """transformers' own `generate`, with its own sampling, on one prompt."""
    model, tokenizer, seq2seq = reference(name)
    encoded = tokenizer(prompt, return_tensors="pt")
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": top_k}
        if temperature
        else {"do_sample": False}
    )
    torch.manual_seed(seed)
    tokens = model.generate(
        **encoded, max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty, **sampling
    )[0, 1 if seq2seq else encoded.input_ids.shape[1] :]
    before = [] if seq2seq else encoded.input_ids[0].tolist()
    for count in range(1, len(tokens) + 1):
        text = tokenizer.decode(before + tokens[:count].tolist(), skip_special_tokens=True)
        text = text.removeprefix(tokenizer.decode(before, skip_special_tokens=True)).rstrip("\ufffd")
        if cuts := [text.index(word) for word in stop if word in text]:
            return text[: min(cuts)], "stop", encoded.input_ids.shape[1], count
    return text, "stop" if tokens[-1] == tokenizer.eos_token_id else "length", encoded.input_ids.shape[1], len(tokens)


def rows(outputs):
    return list(zip(*(outputs[name].tolist() for name in OUTPUTS), strict=True))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    mamba = tiny_causal(tmp_path_factory.mktemp("mamba"), "Mamba")
    return {"gpt2": "distilbert/distilgpt2", "t5": "google/flan-t5-small", "mamba": mamba, "chat": CHAT}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    store, settings = tmp_path_factory.mktemp("generation") / "store", {"handler": {"max_new_tokens": 16}}
    pack_by_command(store, "mamba", "--handler", "generation", "--model", models["mamba"], settings=settings)
    for name in ("gpt2", "t5", "chat"):
        pack(store, name, "generation", settings, model=models[name])
    with Server(store) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5", "mamba"])
def test_greedy_and_seeded_results_match_the_request_run_alone(server, models, name):
    asked = [((PROMPTS * 2)[n % 4 : n % 4 + 1 + n % 2], PARAMETERS[n % 7]) for n in range(10)]
    answers = server.share_forwards(
        name, [partial(server.infer, name, body(tensor("text", texts), **p)) for texts, p in asked]
    )
    for (texts, parameters), answer in zip(asked, answers, strict=True):
        assert rows(answer) == [alone(models[name], text, **parameters) for text in texts]


@pytest.mark.slow
def test_the_servers_cap_and_the_models_context(server):
    assert "at most 16" in server.infer("gpt2", body(tensor("text", ["a"]), max_new_tokens=17)).error
    assert "longer than the model's 1023" in server.infer("gpt2", body(tensor("text", ["a " * 2000]))).error
    unseeded = server.infer("gpt2", body(tensor("text", ["", ""]), temperature=5))["text"]
    assert unseeded[0] != unseeded[1]


def in_one_batch(folder, asked):
    harness = Harness(GenerationHandler, folder)
    calls = []
    harness.handler.lm.model.register_forward_hook(lambda *_: calls.append(1))
    results = harness.infer_batch(
        [{"inputs": {"text": [text]}, "parameters": {"max_new_tokens": count}} for text, count in asked]
    )
    return [rows(result.outputs)[0] for result in results], len(calls)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "loops"), [("GPT2", 1), ("Mamba", 1), ("Rwkv", 2)])
def test_prompts_of_different_lengths_share_one_loop_where_the_model_can_ignore_padding(tmp_path, architecture, loops):
    folder, asked = tiny_causal(tmp_path, architecture), [(PROMPTS[0], 5), (PROMPTS[2], 5)]
    assert in_one_batch(folder, asked) == ([alone(folder, *request) for request in asked], 5 * loops)


@pytest.mark.slow
def test_a_long_prompt_and_a_long_answer_do_not_overflow_the_context_together(tmp_path):
    folder, long = tiny_causal(tmp_path, "GPT2"), " a" * 28
    assert in_one_batch(folder, [(long, 20), ("Hi", 20)])[0] == [alone(folder, long, 4), alone(folder, "Hi", 20)]


def test_an_unsuitable_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="text generation"):
        Harness(GenerationHandler, tiny_text_model(tmp_path, "BertForSequenceClassification"))


def ask(text, **parameters):
    return {"inputs": {"text": [text]}, "parameters": parameters}


def tokens_alone(folder, prompt, count):
    model, tokenizer, _ = reference(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()


def ids_of(chunks):
    return [json.loads(token)["id"] for chunk in chunks for token in chunk.outputs["tokens"].flat]


ARCHITECTURES = {
    "Llama": {},
    "Mistral": {"sliding_window": 6},
    "Gemma3Text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8},
    "GPTNeoX": {},
}


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "Bloom"])
def test_rows_join_between_steps_and_get_the_tokens_that_they_get_alone(tmp_path, architecture, caplog):
    folder = tiny_decoder(tmp_path, architecture, **ARCHITECTURES.get(architecture, {}))
    harness = Harness(GenerationHandler, folder, {"handler": {"prompt_piece": 7}})
    assert ("running without continuous batching" in caplog.text) == (architecture == "Bloom"), caplog.text
    prompts, streams = ["the cat", "a cat sat on the mat. " * 4, "a", "the mat on a cat"], []
    for prompt in prompts:
        stream = harness.stream(**ask(prompt, max_tokens=12, logprobs=True))
        streams.append((stream, [next(stream)]))
    streams.pop(2)[0].close()
    for prompt, (stream, first) in zip([*prompts[:2], prompts[3]], streams, strict=True):
        assert ids_of([*first, *stream]) == tokens_alone(folder, prompt, 12)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_decoder(tmp_path_factory.mktemp("llama"), max_position_embeddings=8192)


def test_a_long_prompt_is_read_in_pieces_while_others_go_on(llama):
    harness = Harness(GenerationHandler, llama, {"handler": {"prompt_piece": 8}})
    running = harness.stream(**ask("the cat", max_tokens=100))
    next(running)
    sizes = []
    harness.handler.lm.model.lm_head.register_forward_hook(lambda _, given, __: sizes.append(given[0].shape[1]))
    harness.infer(**ask("a " * 79, max_tokens=1))
    assert sizes == [1] * 10 + [2]  # the running row had a token in every step


def test_a_request_that_does_not_fit_the_cache_waits_and_one_that_never_could_is_refused(llama):
    harness = Harness(GenerationHandler, llama, {"handler": {"cache_mb": 1}})  # 4096 tokens
    long = "a " * 1500
    results = harness.infer_batch([ask(long, max_tokens=40)] * 3)
    assert max(harness.forwards) == 2 and rows(results[2].outputs) == rows(results[0].outputs)
    (refused,) = harness.infer_batch([ask("a " * 4000, max_tokens=200)])
    assert refused.kind.http == 400 and "cache_mb" in refused.message


def test_scores_that_are_not_finite_fail_their_own_request(llama):
    harness = Harness(GenerationHandler, llama)
    with torch.inference_mode():
        harness.handler.lm.model.get_input_embeddings().weight[harness.handler.lm.tokenizer("mat").input_ids[1]] = (
            torch.nan
        )
    broken, sound = harness.infer_batch([ask("the mat", temperature=1), ask("the cat", max_tokens=5, logprobs=True)])
    assert "not finite" in broken.message and ids_of([sound]) == tokens_alone(llama, "the cat", 5)


def test_penalties_and_log_probabilities_are_each_requests_own(llama):
    harness, (model, tokenizer, _) = Harness(GenerationHandler, llama), reference(llama)
    penalised = ask("the cat", max_tokens=40, presence_penalty=-2, frequency_penalty=0.5, top_logprobs=2)
    result, plain = harness.infer_batch([penalised, ask("the cat", max_tokens=40)])
    assert list(plain.outputs) == list(OUTPUTS)
    prompt, said = tokenizer("the cat").input_ids, ids_of([result])
    logits = model(torch.tensor([prompt + said])).logits[0, len(prompt) - 1 : -1].detach()
    for step, token in enumerate(said):
        counts = torch.bincount(torch.tensor(said[:step], dtype=torch.int64), minlength=logits.shape[1])
        assert token == (logits[step] + 2 * (counts > 0) - 0.5 * counts).argmax()
    assert said != tokens_alone(llama, "the cat", 40)
    np.testing.assert_allclose(result.outputs["logprobs"][0], logits.log_softmax(1)[range(len(said)), said], atol=1e-4)
    best = json.loads(result.outputs["tokens"][0, 0])["top"]
    assert [top["id"] for top in best] == logits[0].topk(2).indices.tolist()


def test_the_continuation_is_decoded_with_its_prompt(tmp_path):
    harness = Harness(GenerationHandler, tiny_decoder(tmp_path, says="the cat sat on a mat<|end|>.</s>"))
    asked = [{}, {"stop": " sat"}, {"stop": "<|end|>"}, {"stop": "on a dog", "max_tokens": 3}]
    results = harness.infer_batch([ask("the cat", **given) for given in asked])
    assert [rows(result.outputs)[0][:2] for result in results] == [
        (" sat on a mat.", "stop"),
        ("", "stop"),
        (" sat on a mat", "stop"),
        (" sat on a", "length"),
    ]
    chunks = harness.stream(**ask("the cat", stop="on a dog"))
    assert [chunk.outputs["text"][0] for chunk in chunks][:4] == [" sat", " ", "", "on a mat"]


@pytest.mark.slow
def test_max_tokens_and_the_parameters_that_were_not_used(server):
    answer = server.infer("gpt2", body(tensor("text", ["a"], parameters={"own": 1}), max_tokens=3, colour=4))
    assert answer["completion_tokens"].tolist() == [3]
    assert answer.json["parameters"] == {"ignored_parameters": "colour,own"}
    assert "but differ" in server.infer("gpt2", body(tensor("text", ["a"]), max_tokens=3, max_new_tokens=4)).error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5", "mamba"])
def test_generate_and_generate_stream(server, models, name):
    asked = {"id": "7", "text_input": PROMPTS[1], "parameters": {"max_tokens": 6, "details": True}}
    text, reason, _, count = alone(models[name], PROMPTS[1], 6)
    whole = server.request("POST", f"/v2/models/{name}/generate", asked).json
    assert (whole["id"], whole["model_name"], whole["text_output"], whole["finish_reason"]) == ("7", name, text, reason)
    chunks = list(events(server, f"/v2/models/{name}/versions/1/generate_stream", asked))
    assert len(chunks) == count and "".join(chunk["text_output"] for chunk in chunks) == text
    assert [chunk["details"]["token"] for chunk in chunks] == whole["details"]["logprobs"]
    assert chunks[-1]["details"]["finish_reason"] == whole["details"]["finish_reason"] == "length"
    assert server.metric("time_to_first_token_seconds_count", model=name) >= 1
    assert server.metric("time_between_tokens_seconds_count", model=name) >= count - 1


@pytest.mark.slow
def test_the_command_prints_the_text(server, models):
    done = v2serve("infer", "gpt2", f"text={PROMPTS[0]}", "-p", "max_tokens=5", "--url", f"127.0.0.1:{server.http}")
    assert done.stdout.startswith(f"{alone(models['gpt2'], PROMPTS[0], 5)[0]}\nfinish_reason  BYTES [1]\n  ['length']")


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.http}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def chat_alone(messages, count, seed=None):
    model, tokenizer, _ = reference(CHAT)
    encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(seed or 0)
    sampling = {"do_sample": seed is not None, "top_k": 0}
    tokens = model.float().generate(**encoded, max_new_tokens=count, **sampling)[
        0, (length := encoded.input_ids.shape[1]) :
    ]
    return tokenizer.decode(tokens, skip_special_tokens=True), length, len(tokens)


@pytest.mark.slow
def test_chats_in_a_batch_get_what_transformers_gives_each_alone(server, client):
    chats = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "Say hello."}],
        [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Hi!"), ("user", "猫?")]],
    ]
    create = partial(client.chat.completions.create, model="chat", temperature=0, max_completion_tokens=12)
    calls = [partial(create, messages=chat) for chat in chats]
    calls.append(lambda: list(create(messages=chats[0], stream=True, stream_options={"include_usage": True})))
    *replies, streamed = server.share_forwards("chat", calls)
    got = [
        (reply.choices[0].message.content, reply.usage.prompt_tokens, reply.usage.completion_tokens)
        for reply in replies
    ]
    assert got == [chat_alone(chat, 12) for chat in chats] and "Paris" in got[0][0]
    assert "".join(chunk.choices[0].delta.content for chunk in streamed[:-1]) == got[0][0]
    assert streamed[0].choices[0].delta.role == "assistant" and streamed[-1].usage == replies[0].usage
    reasons = [chunk.choices[0].finish_reason for chunk in streamed[:-1]]
    assert reasons == [None] * (len(reasons) - 1) + [replies[0].choices[0].finish_reason]


@pytest.mark.slow
def test_chat_with_n_seed_stop_parts_and_logprobs(client):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]
    as_sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Name a colour."}]},
    ]
    create = partial(client.chat.completions.create, model="chat", messages=as_sent, max_tokens=5, seed=4)
    reply, expected = create(n=2, logprobs=True, top_logprobs=2), [chat_alone(chat, 5, seed) for seed in (4, 5)]
    assert [choice.message.content for choice in reply.choices] == [text for text, _, _ in expected]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected[0][1],
        sum(row[2] for row in expected),
    )
    first = reply.choices[0].logprobs.content[0]
    assert expected[0][0].startswith(first.token) and len(first.top_logprobs) == 2 and first.logprob < 0
    streamed, stop = ["", ""], expected[0][0][3:7]
    for choice in (choice for chunk in create(n=2, stop=stop, stream=True) for choice in chunk.choices):
        streamed[choice.index] += choice.delta.content
    assert streamed == [text.partition(stop)[0] for text, _, _ in expected]


@pytest.mark.slow
def test_completions_and_the_list_of_models(server, client, models):
    other = client.with_options(base_url=f"http://127.0.0.1:{server.http}/openai/v1")
    assert [model.id for model in other.models.list()] == sorted(models) and client.models.retrieve("t5").id == "t5"
    create = partial(other.completions.create, model="gpt2", temperature=0)
    expected = [alone(models["gpt2"], prompt, 16)[0] for prompt in PROMPTS[:2]]
    assert [choice.text for choice in create(prompt=PROMPTS[:2]).choices] == expected
    ids = reference(models["gpt2"])[1](PROMPTS[0]).input_ids
    assert "".join(chunk.choices[0].text for chunk in create(prompt=ids, stream=True)) == expected[0]
    logprobs = create(prompt=PROMPTS[0], logprobs=1).choices[0].logprobs
    assert "".join(logprobs.tokens) == expected[0] and logprobs.text_offset[1] == len(logprobs.tokens[0])
    for count in range(1, 5):  # each of its characters takes two tokens or three
        assert (
            "\ufffd" not in create(prompt="私は猫が好きです。私は猫が好きです。私は", max_tokens=count).choices[0].text
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "s"}}}, "json_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "image_url"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "tool"),
        ({"messages": []}, "messages"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "chat_template_kwargs"),
        ({"extra_body": {"ignore_eos": True}}, "ignore_eos"),
        ({"extra_body": {"bad_words_ids": [[5]]}}, "bad_words_ids"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"model": "gpt2"}, "no chat template"),
        ({"model": "gpt2", "stream": True}, "no chat template"),
        ({"max_tokens": 17}, "max_tokens"),
        ({"temperature": 3}, "temperature"),
        ({"n": 0}, '"n"'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, options, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "chat", "messages": [{"role": "user", "content": "Hi"}]} | options)
    assert named in refusal.value.body["message"]
