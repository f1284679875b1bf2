from functools import cache

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.tiny_models import SST2, sentencepiece_tokenizer
from v2serve.handlers.ready_made.generation.detokenizer import Detokenizer, Vocabulary

PARTS = st.lists(
    st.sampled_from([*"猫犬🙂é\n .,'?", " the", " cat", "sat", "  ", " n't", " 's", "\ufffd a"]), max_size=8
).map("".join)


def downloaded(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@cache
def loaded(name):
    if name == "sentencepiece":
        tokenizer = sentencepiece_tokenizer()
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=name == SST2)
    return tokenizer, Vocabulary(tokenizer)


def pieces(vocabulary, prompt, tokens, stops=()):
    text, given = Detokenizer(vocabulary, prompt, stops), []
    for count, token in enumerate(tokens, 1):
        given.append(text.add(token, count == len(tokens)))
        if text.has_stopped:
            break
    return given


@pytest.mark.parametrize("name", ["sentencepiece", *downloaded("distilbert/distilgpt2", "google/flan-t5-small", SST2)])
@settings(max_examples=150)
@example("the 🙂🙂", "\n\n🙂 cat", [])
@given(PARTS, PARTS, st.lists(PARTS.filter(bool), max_size=2))
def test_the_pieces_are_what_the_tokenizer_makes_of_the_whole_text(name, prompt, answer, stops):
    tokenizer, vocabulary = loaded(name)
    prompt = "the" if name == SST2 else prompt  # its tidying could reach back into the prompt
    before, tokens = tokenizer(prompt).input_ids, tokenizer(answer, add_special_tokens=False).input_ids
    whole, start = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (before + tokens, before))
    assert "".join(pieces(vocabulary, before, tokens)) == (expected := whole.removeprefix(start))
    if len(stops) == 1 and name != SST2:
        assert "".join(pieces(vocabulary, before, tokens, stops)) == expected.partition(stops[0])[0]


@pytest.mark.parametrize("name", ["sentencepiece", *downloaded("distilbert/distilgpt2")])
def test_an_unfinished_character_is_left_out_and_a_real_replacement_is_not(name):
    tokenizer, vocabulary = loaded(name)
    prompt, tokens = tokenizer("猫猫猫").input_ids, tokenizer("a 猫犬\ufffd", add_special_tokens=False).input_ids
    texts = ["".join(pieces(vocabulary, prompt, tokens[:count])).strip() for count in range(1, len(tokens) + 1)]
    assert list(dict.fromkeys(texts)) == ["a", "a 猫", "a 猫犬", "a 猫犬\ufffd"]


def test_a_stop_may_hold_a_special_token_and_a_plain_one_does_not_match_inside_it():
    tokenizer, vocabulary = loaded("sentencepiece")
    tokens = tokenizer("a cat.<|end|> sat", add_special_tokens=False).input_ids
    assert "".join(pieces(vocabulary, [], tokens, [".<|end|> s"])) == "a cat"
    assert "".join(pieces(vocabulary, [], tokens, ["end"])) == "a cat. sat"
