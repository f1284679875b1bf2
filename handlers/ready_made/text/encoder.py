"""What `embedding` and `rerank` need of a model, whether our fast path runs it or sentence-transformers does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from v2serve.envelopes.text_model import TextModel
from v2serve.handlers import Batch, Param, Request


class Encoder:
    model: Any
    tokenizer: Any = None
    """That of transformers, if the model has one."""
    max_length: int | None = None
    text_model: TextModel | None = None
    params: Mapping[str, Param]
    batching: Mapping[str, Any] = {}
    example_parameters: Mapping[str, Any] = {}
    modalities: Sequence[str] = ("text",)

    width: int
    """The length of an embedding, or a cross-encoder's count of labels."""
    equal_to_the_bit = False
    normalizes = False
    """Whether the model ends by normalising. `run` leaves that step to the caller."""
    saved_dimensions: int | None = None
    is_multi_vector = False
    """Whether a row's result has a vector for each token."""
    activation: torch.nn.Module
    """What makes a cross-encoder's scores from its logits."""

    def prepare_texts(self, request: Request, columns: dict[str, list[str]]) -> Mapping[str, Any]:
        """`columns` has the texts of one input, or for a cross-encoder of two."""
        raise NotImplementedError

    def prepare_images(self, request: Request) -> Mapping[str, Any]:
        raise NotImplementedError

    def run(self, batch: Batch) -> tuple[Any, torch.Tensor]:
        """Returns each row's result, and its count of tokens."""
        raise NotImplementedError


def too_long(columns: Mapping[str, object], row: int, limit: int | None) -> str:
    name = list(columns)[-1]
    where = f"input {name!r}: with its query," if len(columns) > 1 else f"input {name!r}:"
    return f"{where} text {row} is longer than the model's {limit} tokens"
