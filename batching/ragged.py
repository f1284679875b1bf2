"""Rows of different lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from v2serve.envelopes.datatypes import BF16, Array, cast, objects, widen


@dataclass(frozen=True)
class Ragged:
    """Rows that differ in their first axis: lists, arrays or tensors. `pad` fills them out on the given side."""

    rows: Sequence[Any]
    pad: Any = 0
    side: Literal["left", "right"] = "right"

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise ValueError(f"Ragged: expected side 'left' or 'right', got {self.side!r}")
        object.__setattr__(self, "rows", list(self.rows))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def unify(rows: list[Array]) -> list[Array]:
    """Arrays with one dtype and one shape after the first axis. An empty row has no say in either."""
    if any(row.ndim == 0 for row in rows):
        raise ValueError("each row of a Ragged must be a list, an array or a tensor")
    telling = [row for row in rows if len(row)] or rows
    if len({row.shape[1:] for row in telling}) > 1:
        raise ValueError("the rows of a Ragged may differ only in their first axis")
    if not rows:
        return rows
    dtypes = {row.dtype for row in telling}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*(widen(row).dtype for row in telling))
    empty = np.empty((0, *telling[0].shape[1:]), dtype)
    return [empty if not len(row) else row if row.dtype == dtype else widen(row).astype(dtype) for row in rows]


def fill_padded(buffer: Array, rows: Sequence[Array], pad: Any, side: str) -> None:
    buffer[...] = (
        cast(np.array(pad), "BF16") if buffer.dtype == BF16 else objects([pad]) if buffer.dtype.kind == "O" else pad
    )
    width = buffer.shape[1]
    for target, row in zip(buffer, rows, strict=False):
        start = 0 if side == "right" else width - len(row)
        target[start : start + len(row)] = row
