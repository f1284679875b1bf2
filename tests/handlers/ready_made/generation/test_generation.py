import json
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers

from support.bodies import body, tensor
from support.packing import pack, pack_by_command, v2serve
from support.servers import Server, events, together
from support.tiny_models import tiny_causal, tiny_decoder, tiny_text_model
from v2serve.envelopes.messages import CALLER_HEADER
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.testing import Harness

KEYS = ("Qx7fK2mZp9Lw4RtB8nVc3HsD", "j5YgN1uEa6TbW0dMr8XkP4zC")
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


def alone(name, prompt, max_new_tokens, stop=(), repetition_penalty=1.0):
    """transformers' own greedy `generate`, on one prompt."""
    model, tokenizer, seq2seq = reference(name)
    encoded = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(
        **encoded, max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty, do_sample=False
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
    return {"gpt2": "distilbert/distilgpt2", "t5": "google/flan-t5-small", "mamba": mamba}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    store, settings = (
        tmp_path_factory.mktemp("generation") / "store",
        {"handler": {"max_new_tokens": 16}, "minWorkers": 1},
    )
    pack_by_command(store, "mamba", "--handler", "generation", "--model", models["mamba"], settings=settings)
    for name in ("gpt2", "t5"):
        pack(store, name, "generation", settings, model=models[name])
    tiny = tiny_decoder(tmp_path_factory.mktemp("tiny"))
    pack(store, "two_workers", "generation", {"minWorkers": 2, "feeders": 1}, model=tiny)
    (store.parent / "keys").write_text("\n".join(KEYS))
    with Server(store, "--admin-key-file", store.parent / "keys", workers=None) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5", "mamba"])
def test_greedy_and_seeded_results_match_the_request_run_alone(server, models, name):
    asked = [((PROMPTS * 2)[n % 4 : n % 4 + 1 + n % 2], given) for n, given in enumerate(PARAMETERS)]
    answers = server.share_forwards(
        name, [partial(server.infer, name, body(tensor("text", texts), **p)) for texts, p in asked]
    )
    for (texts, parameters), answer in zip(asked, answers, strict=True):
        if "seed" in parameters:
            expected = [rows(server.infer(name, body(tensor("text", [text]), **parameters)))[0] for text in texts]
        else:
            expected = [alone(models[name], text, **parameters) for text in texts]
        assert rows(answer) == expected


@pytest.mark.slow
def test_the_servers_cap_and_the_models_context(server):
    assert server.infer("gpt2", body(tensor("text", ["a"]), max_new_tokens=17))["completion_tokens"] == 16
    assert "1023" in server.infer("gpt2", body(tensor("text", ["a " * 2000]))).error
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


def cached_in_chat(server, turns, key=None, **fields):
    messages = [{"role": "user", "content": turn} for turn in turns]
    asked = {"model": "two_workers", "messages": messages, "max_tokens": 8, **fields}
    usage = server.request("POST", "/v1/chat/completions", asked, key and {"Authorization": f"Bearer {key}"}).json[
        "usage"
    ]
    return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]


@pytest.mark.slow
def test_each_turn_of_each_chat_finds_its_prefix_among_two_workers(server):
    def converse(name):
        turns = [f"{name} sat on the mat, and then {name} left. " * 3, " the cat", " a mat on a cat" * 6, " the"]
        counts = [cached_in_chat(server, turns[:end]) for end in range(1, 5)]
        return [cached // 16 for cached, _ in counts[1:]], [prompt // 16 for _, prompt in counts[:-1]]

    for found, written in together([partial(converse, name) for name in ("Ann", "Bo", "Cy", "Di", "Ed", "Flo")]):
        assert found == written


@pytest.mark.slow
@pytest.mark.parametrize("route", ["chat", "v2/models/two_workers/generate", "predictions/two_workers"])
def test_a_prefix_is_shared_only_under_one_key(server, route):
    text = f"{route}: the cat sat on a mat. " * 4

    def cached(key, **fields):
        if route == "chat":
            return cached_in_chat(server, [text], key, **fields)[0]
        asked = {"text_input": text, "cached_tokens": True, **fields}
        if route.startswith("predictions"):
            asked = {"text": text, "cached_tokens": True, **fields}
        headers = {CALLER_HEADER: "the same for all"} | ({"Authorization": f"Bearer {key}"} if key else {})
        reply = server.request("POST", f"/{route}", asked, headers | {"Content-Type": "application/json"})
        return reply.json["cached_tokens"]

    assert [cached(key) > 0 for key in (*KEYS, None, *KEYS, None)] == [False] * 3 + [True] * 3
    assert [cached(KEYS[0], cache_salt=salt) > 0 for salt in "aba"] == [False, False, True]
