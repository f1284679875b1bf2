"""A generation request's texts as token ids: plain, as chats in the model's template, or given as ids."""

import json
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, show

from .tokens import tokenize

FORMATS = ("text", "chat", "token_ids")


class Prompts:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        wrapped, bare = (tokenize(tokenizer, ["a"], None, False, specials)[0] for specials in (True, False))
        # Some tokenizers put a start token before each text.
        self._added = wrapped[0] if wrapped[: len(bare)] != bare else None
        self._added_text = None if self._added is None else tokenizer.convert_ids_to_tokens(self._added)

    def has_start(self, text: str) -> bool:
        """Whether the text begins with the token that the tokenizer would add."""
        return bool(self._added_text and text.startswith(self._added_text))

    def read(self, texts: list[str], form: str, limit: int) -> list[list[int]]:
        tokenizer, start = self._tokenizer, self._added
        if form == "token_ids":
            return [_parse(index, text, int, limit) for index, text in enumerate(texts)]
        if form == "chat":
            if not tokenizer.chat_template:
                raise InvalidRequest("this model has no chat template, so it cannot chat: send it a plain prompt")
            texts = [_render(tokenizer, _parse(index, text, dict, limit)) for index, text in enumerate(texts)]
            start = tokenizer.bos_token_id
        # A template writes the special tokens itself. Two tokens more show an excess, even once a start is dropped.
        rows = tokenize(tokenizer, texts, limit + 2, truncate=True, specials=form == "text")
        for index, row in enumerate(rows):
            if row[:2] == [start, start]:
                del row[0]
            if len(row) > limit:
                raise InvalidRequest(f"input 'text': text {index} is longer than the model's {limit} tokens")
        return rows


def _parse(index: int, text: str, kind: type, limit: int) -> list[Any]:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not items or not isinstance(items, list) or set(map(type, items)) != {kind}:
        expected = "messages" if kind is dict else "token ids"
        raise InvalidRequest(f"input 'text': expected text {index} as a JSON list of {expected}, got {show(text)}")
    if len(items) > limit:
        raise InvalidRequest(f"input 'text': text {index} is longer than the model's {limit} tokens")
    return items


def _render(tokenizer: Any, chat: list[dict[str, Any]]) -> str:
    if not all(isinstance(message.get(key), str) for message in chat for key in ("role", "content")):
        raise InvalidRequest("input 'text': expected each message to have a string as its role, and as its content")
    try:
        text = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        text.encode()
    except Exception as error:  # templates refuse a chat by raising, as when its roles do not alternate
        raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None
    return text
