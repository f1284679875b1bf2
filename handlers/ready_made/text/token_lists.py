"""A text's tokens as clients ask for them: listed with their places, or only the first few."""

import importlib
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error, show
from v2serve.handlers.ready_made.tokens import tokenize

# A listed token takes about 60 bytes of the reply, and no other request runs meanwhile.
_MAX_CHARACTERS = 1 << 18


class TokenLister:
    """Answers `/tokenize`. The tokenizer is one of transformers', or a bare one of the tokenizers library."""

    def __init__(self, tokenizer: Any, prompts: Mapping[str, str], default_prompt_name: str | None) -> None:
        self._tokenizer, self._prompts, self._default_name = tokenizer, prompts, default_prompt_name

    def __call__(self, texts: list[str], specials: bool, prompt_name: str | None) -> list[list[dict[str, Any]]]:
        if prompt_name is not None and prompt_name not in self._prompts:
            raise InvalidRequest(f'expected "prompt_name" as one of {list(self._prompts)}, got {show(prompt_name)}')
        prompt = self._prompts.get(prompt_name or self._default_name or "") or ""
        size = sum(map(len, texts)) + len(prompt) * len(texts)
        if size > _MAX_CHARACTERS:
            raise V2Error(Kind.TOO_LARGE, f"expected at most {_MAX_CHARACTERS} characters to tokenise, got {size}")
        texts = [prompt + text for text in texts]
        return list(map(_listed, texts, self._backend.encode_batch(texts, add_special_tokens=specials)))

    @cached_property
    def _backend(self) -> Any:
        """This is a copy, because the model relies on its tokenizer's truncation and padding."""
        backend = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        if not hasattr(backend, "to_str"):
            raise InvalidRequest(f"a {type(backend).__name__} does not tell the places of its tokens")
        copy = importlib.import_module("tokenizers").Tokenizer.from_str(backend.to_str())
        copy.no_truncation()
        copy.no_padding()
        copy.encode_special_tokens = backend.encode_special_tokens
        return copy


def _listed(text: str, encoded: Any) -> list[dict[str, Any]]:
    """As in TEI, places are counted in bytes of UTF-8."""
    places = [0, *accumulate(len(character.encode()) for character in text)]
    tokens = []
    for id, name, is_special, (start, stop) in zip(
        encoded.ids, encoded.tokens, encoded.special_tokens_mask, encoded.offsets, strict=True
    ):
        if is_special:
            token = {"text": name, "special": True, "start": None, "stop": None}
        else:
            token = {"text": text[start:stop], "special": False, "start": places[start], "stop": places[stop]}
        tokens.append({"id": id, **token})
    return tokens


def first_tokens(tokenizer: Any, texts: list[str], count: int, name: str) -> tuple[list[str], list[int]]:
    """Cuts each text to its first `count` tokens. Returns the texts, and the places of those that were longer."""
    side, tokenizer.truncation_side = tokenizer.truncation_side, "right"
    try:
        rows = tokenize(tokenizer, texts, count + 1, truncate=True, specials=False, name=name)
    finally:
        tokenizer.truncation_side = side
    cut, kept = [index for index, ids in enumerate(rows) if len(ids) > count], list(texts)
    for index in cut:
        # A cut within a character leaves a replacement character, which would be more tokens.
        kept[index] = tokenizer.decode(rows[index][:count], clean_up_tokenization_spaces=False).rstrip("\ufffd")
    return kept, cut
