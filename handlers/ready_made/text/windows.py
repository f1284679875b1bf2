"""A long text as overlapping windows. Each is a row, so other requests pass between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.handlers import Batch
from v2serve.handlers.ready_made.tokens import shorten

from .special_tokens import Ids, TokenizedRows
from .task_runner import TaskRunner

# A request may have this many windows beyond one for each text.
_MAX_EXTRA_WINDOWS = 1024
USUAL_OVERLAP = 128
_DEFAULT_LENGTH = 512


@dataclass(slots=True)
class Window:
    text: int
    ids: Ids
    offsets: list[tuple[int, int]]
    words: list[int | None]
    place: int = 0
    """Where its tokens begin in its row."""


class Windowed(TaskRunner):
    def load(self) -> None:
        if not self.tokenizer.is_fast:
            raise ValueError(f"a {type(self.tokenizer).__name__} cannot say where its tokens are in a text")
        self.length: int = self.context or _DEFAULT_LENGTH

    def windows(self, name: str, texts: list[str], rooms: Sequence[int], overlap: int) -> Iterator[Window]:
        """Each window of a text holds that text's `room` of tokens, of which `overlap` repeat the window before."""
        spare = _MAX_EXTRA_WINDOWS
        for index, (text, room) in enumerate(zip(shorten(self.tokenizer, texts, None, name), rooms, strict=True)):
            (encoded,) = self.tokenizer(text, add_special_tokens=False, return_attention_mask=False).encodings
            if len(encoded) > room <= overlap:
                raise V2Error(
                    Kind.INVALID,
                    f"input {name!r}: text {index} needs several windows, but each has room for {room} of its tokens "
                    f"and they overlap by {overlap}: shorten the question or the overlap",
                )
            starts = range(0, len(encoded) - overlap, room - overlap) if len(encoded) > room else range(1)
            spare -= len(starts) - 1
            if spare < 0:
                raise V2Error(
                    Kind.TOO_LARGE,
                    f"input {name!r}: the texts need more than the limit of {_MAX_EXTRA_WINDOWS} windows, "
                    "beyond one each: send them in several requests",
                )
            ids, offsets, words = encoded.ids, encoded.offsets, encoded.word_ids
            for start in starts:
                span = slice(start, start + room)
                yield Window(index, ids[span], offsets[span], words[span])

    def prepared(self, name: str, rows: TokenizedRows, windows: list[Window]) -> dict[str, Any]:
        return rows.prepared(name, self.pad) | {"window": objects(windows)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {"logits": batch.unpad("ids", self.logits(batch, by_token=True)), "window": batch["window"]}


def by_text(outputs: Mapping[str, Any]) -> list[list[tuple[Window, Any]]]:
    """Groups the windows, each with its logits, by their text."""
    texts: dict[int, list[tuple[Window, Any]]] = {}
    for window, logits in zip(outputs["window"], outputs["logits"], strict=True):
        texts.setdefault(window.text, []).append((window, logits))
    return list(texts.values())
