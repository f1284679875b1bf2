"""The saved generation config, start and end tokens, against transformers' `generate` on each prompt alone."""

import json
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from support.batch_checks import alone_and_together, refusal
from support.tiny_models import sentencepiece_tokenizer, tiny_decoder
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.ready_made.generation.sampling import draw
from v2serve.handlers.ready_made.text.pipeline import PipelineHandler
from v2serve.handlers.testing import Harness

PROMPTS = ["the cat", "a cat sat on the mat. the cat sat", "a"]
EAGER_TO_END = {"sequence_bias": [[[2], 6.0]]}
REPEATING = {"sequence_bias": [[[261], 9.0]]}
CONFIGS = {
    "none": {"do_sample": True, "temperature": 0.6, "top_k": 3, "use_cache": False, "return_dict_in_generate": True},
    "repetition": {"repetition_penalty": 0.3},
    "n-grams": REPEATING | {"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2, "repetition_penalty": 1.2},
    "bans": REPEATING | {"bad_words_ids": [[261, 261]], "suppress_tokens": [*range(4, 200)]},
    "beginning": REPEATING | {"begin_suppress_tokens": [261], "encoder_repetition_penalty": 1.5},
    "min_length": EAGER_TO_END | {"min_length": 7},
    "min_new_tokens": EAGER_TO_END | {"min_new_tokens": 3},
    "forced": {"forced_bos_token_id": 262, "forced_eos_token_id": 2, "renormalize_logits": True},
    "decay": {"exponential_decay_length_penalty": [1, 3.0], "remove_invalid_values": True},
    "warpers": {"do_sample": True, "min_p": 0.2, "typical_p": 0.7, "eta_cutoff": 0.01, "top_h": 0.9},
    "watermark": {"watermarking_config": {"bias": 5.0}},
    "beams": EAGER_TO_END | {"num_beams": 3, "length_penalty": 2.0, "min_length": 5, "early_stopping": True},
    "long beams": {"num_beams": 4, "no_repeat_ngram_size": 2, "forced_eos_token_id": 2},
}


def tiny_bart(folder):
    torch.manual_seed(0)
    tokenizer = sentencepiece_tokenizer()
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": None}
    config = transformers.BartConfig(vocab_size=len(tokenizer), d_model=16, init_std=0.5, **sizes, **tokens)
    transformers.BartForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def saved_with(folder, encoding="utf-8", **fields):
    file = Path(folder, "generation_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields), encoding)
    return folder


def library(folder):
    is_causal = not transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = auto.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)

    @cache
    def generate(prompt, seed=0, **options):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        sampling = {"do_sample": "temperature" in options, "top_k": 0, "return_dict_in_generate": False}
        torch.manual_seed(seed)
        stream = np.random.default_rng(seed)
        # With our noise in the place of torch's, equal probabilities draw equal tokens. Beams keep torch's.
        with_our_noise = patch.object(torch, "multinomial", lambda chances, **_: draw(chances, [stream])[:, None])
        with nullcontext() if options.get("num_beams", model.generation_config.num_beams or 1) > 1 else with_our_noise:
            tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **sampling | options)
        return tokens[0, ids.shape[1] if is_causal else 1 :].tolist()

    return generate


def tokens_of(outputs):
    return [json.loads(token)["id"] for token in outputs["tokens"][0]]


def ask(harness, prompt, **parameters):
    return harness.infer({"text": [prompt]}, {"logprobs": True, **parameters})


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        *((architecture, name) for architecture in ("Llama", "Bart") for name in CONFIGS),
        # Bloom runs in static batches, as Bart does. It adds only padding on the left, which these could count.
        *(("Bloom", name) for name in ("repetition", "n-grams", "min_length", "beams")),
    ],
)
def test_each_row_gets_what_generate_gives_it_alone(tmp_path, architecture, name):
    folder = tiny_bart(tmp_path) if architecture == "Bart" else tiny_decoder(tmp_path, architecture)
    harness, generate = Harness(GenerationHandler, saved_with(folder, **CONFIGS[name])), library(folder)
    outranking = {"repetition_penalty": 1.0, "num_beams": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 1}
    asked = [(prompt, {"max_new_tokens": 9 - index}) for index, prompt in enumerate(PROMPTS)]
    asked += [(PROMPTS[0], {"max_new_tokens": 6, **more}) for more in (outranking, {"temperature": 1.5, "seed": 3})]

    def check(inputs, parameters, reply):
        options = {key: value for key, value in parameters.items() if key != "logprobs"}
        assert tokens_of(reply.outputs) == generate(inputs["text"][0], **options), options

    alone_and_together(harness, [({"text": [text]}, {"logprobs": True, **more}) for text, more in asked], check)


@pytest.mark.parametrize("name", ["none", "repetition", "n-grams", "min_length", "beams"])
def test_the_pipeline_follows_it_too(tmp_path, name):
    folder = saved_with(tiny_decoder(tmp_path), max_new_tokens=6 if name == "beams" else None, **CONFIGS[name])
    pipeline = transformers.pipeline("text-generation", folder)
    parameters = {} if name == "beams" else {"max_new_tokens": 6}

    def check(inputs, parameters, reply):
        expected = pipeline(inputs["text"][0], max_new_tokens=6, do_sample=False, return_dict_in_generate=False)
        assert json.loads(reply.outputs["json"][0]) == expected

    alone_and_together(Harness(PipelineHandler, folder), [({"text": [text]}, parameters) for text in PROMPTS], check)


def test_beams_give_the_models_log_probabilities_and_let_other_rows_pass(tmp_path):
    folder = saved_with(tiny_decoder(tmp_path), num_beams=3, forced_eos_token_id=2)
    harness = Harness(GenerationHandler, folder)
    outputs, prompt = ask(harness, "the cat", max_tokens=5), harness.handler.lm.tokenizer("the cat").input_ids
    said = tokens_of(outputs)
    logits = harness.handler.lm.model(torch.tensor([prompt + said])).logits[0, len(prompt) - 1 : -1].detach()
    np.testing.assert_allclose(outputs["logprobs"][0], logits.log_softmax(1)[range(5), said], atol=1e-4)
    assert (said[-1], outputs["finish_reason"][0]) == (2, "length")
    long, calls = harness.stream({"text": ["a"]}, {"max_tokens": 200, "min_new_tokens": 199}), []
    harness.handler.lm.model.register_forward_hook(lambda *_: calls.append(1))
    assert len(list(harness.stream({"text": ["a"]}, {"max_tokens": 3, "num_beams": 1}))) == 3 and len(calls) < 10
    long.close()
    assert tokens_of(ask(harness, "the cat", max_tokens=5)) == said
    assert "at most 3" in refusal(harness, {"text": ["a"]}, {"text": ["a"]}, num_beams=4)


@pytest.mark.parametrize("beams", [1, 2])
def test_saved_stop_strings_hold_unless_the_request_has_its_own(tmp_path, beams):
    folder = saved_with(tiny_decoder(tmp_path, says="the cat sat on a mat</s>"), stop_strings=[" a"], num_beams=beams)
    harness = Harness(GenerationHandler, folder)
    assert [ask(harness, "the cat", **given)["text"][0] for given in ({}, {"stop": " mat"})] == [" sat on", " sat on a"]
    (result,) = json.loads(Harness(PipelineHandler, folder).infer({"text": ["the cat"]})["json"][0])
    assert result["generated_text"].endswith("sat on a")


def test_the_request_outranks_the_yaml_and_that_the_saved_length(tmp_path):
    folder = saved_with(tiny_decoder(tmp_path), "utf-8-sig", max_length=8, suppress_tokens=[2])
    saved, configured = (
        Harness(GenerationHandler, folder, {"handler": given}) for given in ({}, {"default_max_new_tokens": 2})
    )
    answers = [ask(saved, "the cat"), ask(configured, "the cat"), ask(configured, "the cat", max_tokens=9)]
    assert [answer["completion_tokens"][0] for answer in answers] == [5, 2, 9]
    assert "saved max_length of 8" in refusal(saved, {"text": ["a"]}, {"text": [PROMPTS[1]]})


@pytest.mark.parametrize("kind", [GenerationHandler, PipelineHandler])
@pytest.mark.parametrize(
    "fields",
    [
        {"guidance_scale": 2.0},
        {"penalty_alpha": 0.6},
        {"max_time": 5.0},
        {"token_healing": True},
        {"dola_layers": "high"},
        {"force_words_ids": [[5]]},
        {"num_beam_groups": 2, "num_beams": 4},
        {"num_return_sequences": 2, "num_beams": 2},
        {"cache_implementation": "quantized"},
        {"bad_words_ids": [[9999]]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_followed_is_refused_with_a_cure_that_works(tmp_path, kind, fields):
    folder, name = saved_with(tiny_decoder(tmp_path), **fields), next(iter(fields))
    with pytest.raises(ValueError, match=f"generation_config: {{{name}: null}}"):
        Harness(kind, folder)
    assert Harness(kind, folder, {"handler": {"generation_config": {name: None}}}).infer(
        {"text": ["a"]}, {"max_new_tokens": 1}
    )


def test_a_request_cannot_change_a_field_that_has_no_parameter(tmp_path):
    folder, good = saved_with(tiny_decoder(tmp_path), typical_p=0.5), {"text": ["a"]}
    for kind in (GenerationHandler, PipelineHandler):
        harness = Harness(kind, folder, {"handler": {"generation_config": {"max_new_tokens": 2}}})
        for name, value in [("typical_p", 1.0), ("bad_words_ids", [[5]]), ("do_sample", True)]:
            assert name in refusal(harness, good, good, **{name: value})
        assert harness.infer(good, {"typical_p": 0.5, "min_p": 0, "do_sample": False, "use_cache": True})


def test_a_chat_also_ends_at_the_tokenizers_end_token(tmp_path):
    folder = saved_with(tiny_decoder(tmp_path, says="the cat sat</s>.<|end|>"), eos_token_id=3)
    harness, chat = Harness(GenerationHandler, folder), json.dumps([{"role": "user", "content": "the cat"}])
    assert ask(harness, chat, prompt_format="chat")["text"][0] == " sat"
    assert ask(harness, "the cat")["text"][0] == " sat."


def test_a_prompt_gets_no_second_start_token(tmp_path):
    folder = tiny_decoder(tmp_path)
    harness = Harness(GenerationHandler, folder, {"handler": {"max_prompt_tokens": 3}})
    chat = json.dumps([{"role": "user", "content": "<s> the cat"}])
    for answer in (ask(harness, "<s> the cat", max_tokens=4), ask(harness, chat, max_tokens=4, prompt_format="chat")):
        assert (answer["prompt_tokens"][0], tokens_of(answer)) == (3, library(folder)("the cat", max_new_tokens=4))
    assert "longer than the model's 3" in refusal(harness, {"text": ["a"]}, {"text": ["<s> the cat sat"]})
    options = {"max_new_tokens": 8, "return_full_text": False}
    with_start, without = Harness(PipelineHandler, folder).infer({"text": ["<s> the cat", "the cat"]}, options)["json"]
    assert with_start == without
