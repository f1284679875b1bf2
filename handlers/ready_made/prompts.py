"""A generation request's texts as token ids: plain, as chats in the model's template, or given as ids."""

import json
from typing import Any

from v2serve.envelopes.codecs.json_fields import BadField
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

    def read(self, texts: list[str], form: str, limit: int, setting: str | None = None) -> list[list[int]]:
        """A chat is given as its template wrote it. `setting` names the model's setting that `limit` comes from."""
        if form == "token_ids":
            rows = [parse_list(index, text, int) for index, text in enumerate(texts)]
        else:
            # A template writes the special tokens itself. Two tokens more show an excess, even once a start is dropped.
            rows = tokenize(self._tokenizer, texts, limit + 2, truncate=True, specials=form == "text")
            start = self._added if form == "text" else self._tokenizer.bos_token_id
            rows = [row[1:] if row[:2] == [start, start] else row for row in rows]
        self.check_lengths(rows, form, limit, setting)
        return rows

    @staticmethod
    def check_lengths(rows: list[list[Any]], form: str, limit: int, setting: str | None) -> None:
        for index, row in enumerate(rows):
            if len(row) > limit:
                cause = "which is all that its maximum context length leaves for a prompt: shorten it"
                if setting:
                    cause = f"the maximum context length that its setting {setting} allows: shorten it, or raise that"
                problem = f"input 'text': text {index} is longer than the model's {limit} tokens, {cause}"
                raise BadField("messages" if form == "chat" else "prompt", problem, "context_length_exceeded")


def parse_list(index: int, text: str, kind: type) -> list[Any]:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not items or not isinstance(items, list) or set(map(type, items)) != {kind}:
        expected = "messages" if kind is dict else "token ids"
        raise InvalidRequest(f"input 'text': expected text {index} as a JSON list of {expected}, got {show(text)}")
    return items
