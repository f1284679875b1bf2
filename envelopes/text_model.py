"""What a ready-made model of text tells clients about how it reads text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

Tokenize = Callable[[list[str], bool, str | None], list[list[dict[str, Any]]]]
"""Takes texts, whether to add special tokens, and a prompt's name. Returns each text's tokens, in TEI's form."""


class TextFacts(TypedDict):
    max_length: int | None
    max_batch_tokens: int
    pooling: str | None
    labels: list[str]
    lists_tokens: bool
    has_chat_template: bool


@dataclass(frozen=True)
class TextModel:
    tokenize: Tokenize | None
    max_length: int | None
    pooling: str | None = None
    labels: tuple[str, ...] = ()
    """A reranker's classes."""
    has_chat_template: bool = False

    def facts(self, max_batch_tokens: int) -> TextFacts:
        return {
            "max_length": self.max_length,
            "max_batch_tokens": max_batch_tokens,
            "pooling": self.pooling,
            "labels": list(self.labels),
            "lists_tokens": self.tokenize is not None,
            "has_chat_template": self.has_chat_template,
        }
