from functools import cache, partial

import pytest
import torch
import transformers

from support.bodies import body, tensor
from support.packing import pack, pack_by_command
from support.servers import Server
from support.tiny_models import tiny_bert, tiny_causal
from v2serve.handlers.ready_made.generation import GenerationHandler
from v2serve.handlers.testing import Harness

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
]


@cache
def reference(model):
    seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(model), transformers.AutoTokenizer.from_pretrained(model), seq2seq


def alone(name, prompt, max_new_tokens, temperature=0, top_p=1.0, seed=0, stop=()):
    """transformers' own `generate`, with its own sampling, on one prompt."""
    model, tokenizer, seq2seq = reference(name)
    encoded = tokenizer(prompt, return_tensors="pt")
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
        if temperature
        else {"do_sample": False}
    )
    torch.manual_seed(seed)
    tokens = model.generate(**encoded, max_new_tokens=max_new_tokens, **sampling)[
        0, 1 if seq2seq else encoded.input_ids.shape[1] :
    ]
    for count in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:count], skip_special_tokens=True)
        if cuts := [text.index(word) for word in stop if word in text]:
            return text[: min(cuts)], "stop", encoded.input_ids.shape[1], count
    return text, "stop" if tokens[-1] == tokenizer.eos_token_id else "length", encoded.input_ids.shape[1], len(tokens)


def rows(outputs):
    return list(zip(*(outputs[name].tolist() for name in GenerationHandler.outputs), strict=True))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    mamba = tiny_causal(tmp_path_factory.mktemp("mamba"), "Mamba")
    return {"gpt2": "distilbert/distilgpt2", "t5": "google/flan-t5-small", "mamba": mamba}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    store, settings = tmp_path_factory.mktemp("generation") / "store", {"handler": {"max_new_tokens": 16}}
    pack_by_command(store, "mamba", "--handler", "generation", "--model", models["mamba"], settings=settings)
    for name in ("gpt2", "t5"):
        pack(store, name, "generation", settings, model=models[name])
    with Server(store) as running:
        yield running


@pytest.mark.parametrize("name", ["gpt2", "t5", "mamba"])
def test_greedy_and_seeded_results_match_the_request_run_alone(server, models, name):
    asked = [((PROMPTS * 2)[n % 4 : n % 4 + 1 + n % 2], PARAMETERS[n % 5]) for n in range(10)]
    answers = server.share_forwards(
        name, [partial(server.infer, name, body(tensor("text", texts), **p)) for texts, p in asked]
    )
    for (texts, parameters), answer in zip(asked, answers, strict=True):
        assert rows(answer) == [alone(models[name], text, **parameters) for text in texts]


def test_the_servers_cap_and_the_models_context(server):
    assert "at most 16" in server.infer("gpt2", body(tensor("text", ["a"]), max_new_tokens=17)).error
    assert "longer than the model's 1023" in server.infer("gpt2", body(tensor("text", ["a " * 2000]))).error
    unseeded = server.infer("gpt2", body(tensor("text", ["", ""]), temperature=5))["text"]
    assert unseeded[0] != unseeded[1]


def window(folder, asked):
    harness = Harness(GenerationHandler, folder)
    calls = []
    harness.handler.model.register_forward_hook(lambda *_: calls.append(1))
    results = harness.infer_batch(
        [{"inputs": {"text": [text]}, "parameters": {"max_new_tokens": count}} for text, count in asked]
    )
    return [rows(result.outputs)[0] for result in results], len(calls)


@pytest.mark.parametrize(("architecture", "loops"), [("GPT2", 1), ("Mamba", 1), ("Rwkv", 2)])
def test_prompts_of_different_lengths_share_one_loop_where_the_model_can_ignore_padding(tmp_path, architecture, loops):
    folder, asked = tiny_causal(tmp_path, architecture), [(PROMPTS[0], 5), (PROMPTS[2], 5)]
    assert window(folder, asked) == ([alone(folder, *request) for request in asked], 5 * loops)


def test_a_long_prompt_and_a_long_answer_do_not_overflow_the_context_together(tmp_path):
    folder, long = tiny_causal(tmp_path, "GPT2"), " a" * 28
    assert window(folder, [(long, 20), ("Hi", 20)])[0] == [alone(folder, long, 4), alone(folder, "Hi", 20)]


def test_an_unsuitable_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="text generation"):
        Harness(GenerationHandler, tiny_bert(tmp_path, "BertForSequenceClassification"))
