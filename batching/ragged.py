"""Rows of different lengths."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from v2serve.envelopes.datatypes import BF16, Array, cast, objects, widen


@dataclass(frozen=True)
class Ragged:
    """Rows that differ in their first axis: lists, arrays or tensors. `pad` fills them out on the given side.

    With `packed`, `forward` gets them end to end instead, and `batch.offsets` says where each starts.
    """

    rows: Sequence[Any]
    pad: Any = 0
    side: Literal["left", "right"] = "right"
    packed: bool = False

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise ValueError(f"Ragged: expected side 'left' or 'right', got {self.side!r}")
        if type(self.rows) is not Cut:
            object.__setattr__(self, "rows", list(self.rows))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


class Cut(Sequence[Any]):
    """Rows that are still one tensor, which a graph can return. Reading a row is noted, as a replay would not do it."""

    def __init__(self, input: str, whole: Any, spans: list[Any], host_reads: set[str]) -> None:
        self.input = input
        self.whole = whole
        self.spans = spans
        self._host_reads = host_reads

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        self._host_reads.add("lengths")
        spans = self.spans[index]
        return [self.whole[span] for span in spans] if isinstance(index, slice) else self.whole[spans]


@dataclass(slots=True)
class Joined:
    """A prepared `Ragged`: its rows in one array, which crosses to another process in one piece."""

    values: Array
    offsets: list[int]
    pad: Any
    side: str
    packed: bool

    @classmethod
    def of(cls, rows: list[Array], ragged: Ragged) -> "Joined":
        values = rows[0] if len(rows) == 1 else np.concatenate(rows) if rows else np.empty(0, np.int64)
        return cls(values, [0, *accumulate(map(len, rows))], ragged.pad, ragged.side, ragged.packed)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def pick(self, rows: Iterable[int]) -> list[Array]:
        values, offsets = self.values, self.offsets
        return [values[offsets[row] : offsets[row + 1]] for row in rows]


def unify(rows: list[Array]) -> list[Array]:
    """Arrays with one dtype and one shape after the first axis. An empty row has no say in either."""
    if len(rows) == 1 and rows[0].ndim:
        return rows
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


def as_filling(pad: Any, dtype: np.dtype[Any]) -> Any:
    return cast(np.array(pad), "BF16") if dtype == BF16 else objects([pad]) if dtype.kind == "O" else pad


def fill_padded(buffer: Array, rows: Sequence[Array], pad: Any, side: str) -> None:
    buffer[...] = as_filling(pad, buffer.dtype)
    width = buffer.shape[1]
    for target, row in zip(buffer, rows, strict=False):
        start = 0 if side == "right" else width - len(row)
        target[start : start + len(row)] = row
