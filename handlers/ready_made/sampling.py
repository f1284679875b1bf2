"""Lets each row of one `generate` call have its own length, stop strings, temperature and random stream."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Row:
    budget: int
    temperature: float
    top_p: float
    stop: tuple[str, ...]
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)
    finish_reason: str = ""


class Sampler:
    """`choose` is the call's logits processor, and `finished` its stopping criterion. The call itself is greedy."""

    def __init__(self, rows: list[Row], tokenizer: Any, end_tokens: set[int]) -> None:
        self._rows = rows
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    def choose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for row, logits in zip(self._rows, scores, strict=True):
            if row.temperature > 0 and not row.finish_reason:
                token = _sample(logits, row)
                logits.fill_(-torch.inf).index_fill_(0, token, 0.0)
        return scores

    def finished(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        for row, token in zip(self._rows, ids[:, -1].tolist(), strict=True):
            if not row.finish_reason:
                row.tokens.append(token)
                if token in self._end_tokens or (row.stop and self._stop_index(row, self._decode(row)) is not None):
                    row.finish_reason = "stop"
                elif len(row.tokens) >= row.budget:
                    row.finish_reason = "length"
        return torch.tensor([bool(row.finish_reason) for row in self._rows], device=ids.device)

    def text(self, row: Row) -> str:
        """Up to the first stop string."""
        text = self._decode(row)
        return text[: self._stop_index(row, text)]

    def _decode(self, row: Row) -> str:
        return str(self._tokenizer.decode(row.tokens, skip_special_tokens=True))

    @staticmethod
    def _stop_index(row: Row, text: str) -> int | None:
        return min((text.index(stop) for stop in row.stop if stop in text), default=None)


def _sample(logits: torch.Tensor, row: Row) -> torch.Tensor:
    # Shifted first and bounded below, so that no temperature overflows.
    logits = (logits - logits.max()) / max(row.temperature, 1e-6)
    if row.top_p < 1:
        ascending, order = logits.sort()
        outside = ascending.softmax(-1).cumsum(-1) <= 1 - row.top_p
        outside[-1] = False
        logits = logits.masked_fill(outside.scatter(0, order, outside), -torch.inf)
    return torch.multinomial(logits.softmax(-1), 1, generator=row.generator)
