"""A generation request's texts as token ids: plain, as chats in the model's own template, or given as ids."""

import json
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, show

from .tokens import tokenize

FORMATS = ("text", "chat", "token_ids")


def read_prompts(tokenizer: Any, texts: list[str], form: str, limit: int) -> list[list[int]]:
    if form == "text":
        return tokenize(tokenizer, texts, limit, truncate=False)
    if form == "chat" and not tokenizer.chat_template:
        raise InvalidRequest("this model has no chat template, so it cannot chat: send it a plain prompt")
    lists = [_parse(index, text, dict if form == "chat" else int, limit) for index, text in enumerate(texts)]
    if form == "token_ids":
        return lists
    # The template writes the special tokens itself.
    return tokenize(tokenizer, [_render(tokenizer, chat) for chat in lists], limit, truncate=False, specials=False)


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
