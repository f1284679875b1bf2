"""A text or a pair between its special tokens, cut as its tokenizer would cut it.

Left to itself a tokenizer does not say whether it cut, and builds every combination of what it cut from a pair.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from v2serve.handlers import InvalidRequest, Ragged, Request
from v2serve.handlers.ready_made.tokens import check_repeats, tokenize

_PROBES = ("the cat sat on 1 mat", "a dog")
Ids = list[int]


class Template:
    """The special tokens that a tokenizer puts around one text or two, learnt from an example."""

    def __init__(self, tokenizer: Any, count: int, specials: bool = True) -> None:
        whole = tokenizer(*_PROBES[:count], add_special_tokens=specials)
        ids, types = whole["input_ids"], whole.get("token_type_ids") or [0] * len(whole["input_ids"])
        self.has_types = "token_type_ids" in whole
        self.gaps: list[Ids] = []
        self._gap_types: list[Ids] = []
        self._text_types: Ids = []
        end = 0
        for bare in tokenizer(list(_PROBES[:count]), add_special_tokens=False)["input_ids"]:
            start = next((at for at in range(end, len(ids)) if ids[at : at + len(bare)] == bare), None)
            if start is None:
                raise ValueError(f"a {type(tokenizer).__name__} does more to a text than add special tokens around it")
            self.gaps.append(ids[end:start])
            self._gap_types.append(types[end:start])
            self._text_types.append(types[start])
            end = start + len(bare)
        self.gaps.append(ids[end:])
        self._gap_types.append(types[end:])
        self.size = sum(map(len, self.gaps))
        self.has_one_type = not any(types)

    def ids(self, texts: Sequence[Ids]) -> Ids:
        return _between(self.gaps, texts)

    def types(self, texts: Sequence[Ids]) -> Ids:
        return _between(
            self._gap_types, [[kind] * len(text) for kind, text in zip(self._text_types, texts, strict=True)]
        )


def _between(gaps: list[Ids], texts: Sequence[Ids]) -> Ids:
    joined = gaps[0]
    for place, text in enumerate(texts, 1):
        joined = joined + text + gaps[place]
    return joined


@dataclass
class TokenizedRows:
    with_types: bool
    ids: list[Ids] = field(default_factory=list)
    types: list[Ids] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)

    def add(self, template: Template, texts: Sequence[Ids], was_cut: bool = False) -> None:
        if was_cut:
            self.cut.append(len(self.ids))
        self.ids.append(template.ids(texts))
        if self.with_types:
            self.types.append(template.types(texts))

    def prepared(self, name: str, pad: int, packed: bool = False) -> dict[str, Any]:
        if not all(self.ids):
            raise InvalidRequest(f"input {name!r}: text {self.ids.index([])} has no tokens")
        inputs = {"ids": Ragged([np.array(row, np.int64) for row in self.ids], pad=pad, packed=packed)}
        if self.with_types:
            inputs["types"] = Ragged([np.array(row, np.int64) for row in self.types], pad=0, packed=packed)
        return inputs


def read_columns(request: Request, *names: str) -> dict[str, list[str]]:
    """The texts of these inputs, side by side. Where one has a single text, that goes with each of the other's."""
    columns = {name: request[name].tolist() for name in names}
    counts = {len(texts) for texts in columns.values()}
    if len(counts - {1}) > 1 or counts == {0, 1}:
        got = " and ".join(str(len(texts)) for texts in columns.values())
        raise InvalidRequest(
            f"inputs {names[0]!r} and {names[1]!r}: expected as many of each, or one for several, got {got}"
        )
    rows = max(counts)
    return {name: texts * rows if len(texts) == 1 else texts for name, texts in columns.items()}


def fit(tokenizer: Any, columns: Mapping[str, list[str]], room: int | None) -> list[tuple[Sequence[Ids], bool]]:
    """Returns each row's tokens, at most `room` for its text or pair, and whether any were left out."""
    each = [_tokens(tokenizer, name, texts, room and room + 1) for name, texts in columns.items()]
    rows: list[tuple[Sequence[Ids], bool]] = [(row, False) for row in zip(*each, strict=True)]
    if room is None:
        return rows
    doubly_long = [index for index, (row, _) in enumerate(rows) if len(row) == 2 and min(map(len, row)) > room]
    if doubly_long:  # an odd token goes to the longer text, so these must be counted to their ends
        whole = [_tokens(tokenizer, name, [texts[i] for i in doubly_long], None) for name, texts in columns.items()]
        for index, pair in zip(doubly_long, zip(*whole, strict=True), strict=True):
            rows[index] = pair, False
    on_left = tokenizer.truncation_side == "left"
    for index, (row, _) in enumerate(rows):
        if sum(map(len, row)) > room:
            shares = [room] if len(row) == 1 else _shares(len(row[0]), len(row[1]), room, tokenizer.is_fast)
            kept = [ids[len(ids) - n :] if on_left else ids[:n] for ids, n in zip(row, shares, strict=True)]
            rows[index] = kept, True
    return rows


def _tokens(tokenizer: Any, name: str, texts: list[str], limit: int | None) -> list[Ids]:
    if len(texts) < 2 or any(text is not texts[0] for text in texts):
        return tokenize(tokenizer, texts, limit, truncate=True, specials=False, name=name)
    (ids,) = tokenize(tokenizer, texts[:1], limit, truncate=True, specials=False, name=name)
    check_repeats(len(ids), len(texts), f"input {name!r}")
    return [ids] * len(texts)


def _shares(first: int, second: int, room: int, is_fast: bool) -> list[int]:
    """The longer text is cut first. A tokenizer that is written in Python always gives an odd token to the first."""
    kept = min(first, second, room // 2)
    first_gets_rest = first > second or (not is_fast and first > kept and second > kept)
    return [room - kept, kept] if first_gets_rest else [kept, room - kept]
