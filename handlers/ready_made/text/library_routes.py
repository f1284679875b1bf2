"""How sentence-transformers reads texts for one task: the form in which it is given them, and where it cuts them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from v2serve.handlers.ready_made.pretrained import context_length, within_positions

from .sentence_texts import DEFAULT_LENGTH

_UNCUT = {"processing_kwargs": {"text": {"truncation": False, "padding": False}}}
_NO_LIMIT = 1_000_000
_MEDIA = {"image", "audio", "video"}


@dataclass
class Route:
    model: Any
    routing: Mapping[str, Any]
    """The arguments with which the model chooses this route."""
    tokenizer: Any
    """That of transformers, or None if the texts are read by another kind of module."""
    labels_texts: bool
    """The library would fetch a text that looks like an image's URL or path, unless it is labelled as text."""
    can_batch: bool
    limit: int | None = None
    counts_past_limit: bool = False

    def item(self, texts: Sequence[str]) -> Any:
        """Returns what the library takes for a text or a pair."""
        parts = [{"text": text} for text in texts] if self.labels_texts else texts
        return parts[0] if len(parts) == 1 else tuple(parts)

    def count(self, item: Any, prompt: str | None, uncut: bool = True) -> int:
        options = _UNCUT if uncut and self.tokenizer else {}
        ids = self.model.preprocess([item], prompt=prompt, **self.routing, **options).get("input_ids")
        return 0 if ids is None else int(ids.numel())

    def is_cut(self, count: int) -> bool:
        if self.limit is None:
            return False
        return count > self.limit if self.counts_past_limit else count >= self.limit


def text_route(model: Any, module: Any, is_transformer: bool, in_pairs: bool, routing: Mapping[str, Any]) -> Route:
    """`module` is the one that reads the texts. Many settings can cut a text, so the limit is found by trying."""
    reads_media = bool(_MEDIA.intersection(model.modalities))
    labels_texts = is_transformer and reads_media
    if in_pairs and is_transformer:  # only in a chat of parts is each text of a pair looked at
        labels_texts = "message" in module.modalities and module.input_formatter.message_format != "flat"
    # A router of several modalities takes an unlabelled URL for an image, and refuses it beside other texts.
    can_batch = is_transformer or not (reads_media and "modality" in routing)
    route = Route(model, routing, module.tokenizer if is_transformer else None, labels_texts, can_batch)
    stated = getattr(module, "max_seq_length", None)
    words = 2 * int(stated if stated and stated < _NO_LIMIT else DEFAULT_LENGTH)
    long, longer = (route.item(["a " * count] * (2 if in_pairs else 1)) for count in (words, words + 8))
    kept = route.count(long, None, uncut=False)
    if kept and kept == route.count(longer, None, uncut=False):
        route.limit, route.counts_past_limit = kept, route.count(long, None) > kept
    return route


def transformer_length(module: Any) -> int:
    """The library passes on a length that is more than the model's positions, and has none for some models."""
    stated = module.max_seq_length
    if not (stated and 0 < stated < _NO_LIMIT):
        stated = context_length(module.model.config, module.tokenizer)
    return within_positions(module.model, stated) or DEFAULT_LENGTH
