"""What `forward` sees: one filled buffer for each input."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array, objects
from v2serve.envelopes.messages import Request
from v2serve.envelopes.params import Param

from .job import Piece
from .ragged import Ragged, fill_padded
from .transfer import Transfer

_COLUMN_DTYPES: dict[object, Any] = {bool: np.bool_, int: np.int64, float: np.float32}


class Batch(Mapping[str, Any]):
    """Maps each input's name to a tensor on the device, or for BYTES to a numpy object array."""

    def __init__(
        self,
        pieces: list[Piece],
        rows: int,
        declared: Mapping[str, Param],
        transfer: Transfer,
        *,
        batched: bool = True,
        width_step: int = 1,
    ) -> None:
        self.rows = rows
        """How many rows there are, with any filler. `forward` returns as many."""
        first = pieces[0].job
        self.params = _SharedParams({n: first.request.params[n] for n, p in declared.items() if not p.per_row})
        """The parameters that all the rows share."""
        self._pieces = pieces
        self._declared = declared
        self._transfer = transfer
        self._real_rows = sum(len(piece.rows) for piece in pieces)
        self._ragged: dict[str, tuple[list[int], int, str]] = {}
        self._read_on_host = False
        self._values: dict[Hashable, Any] = {}
        for name, example in first.inputs.items():
            if isinstance(example, Ragged):
                buffer = self._fill_ragged(name, example, width_step)
            elif batched:
                buffer = self._buffer(name, (rows, *example.shape[1:]), example.dtype)
                if len(pieces) == 1:
                    buffer[: self._real_rows] = pieces[0].select(example)
                else:
                    parts = [piece.select(piece.job.inputs[name]) for piece in pieces]
                    np.concatenate(parts, out=buffer[: self._real_rows])
                self._add_filler(buffer)
            else:
                buffer = self._buffer(name, example.shape, example.dtype)
                buffer[...] = example
            self._values[name] = self._place(buffer)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces[0].job.inputs)

    def __len__(self) -> int:
        return len(self._pieces[0].job.inputs)

    @property
    def requests(self) -> list[Request]:
        """The requests that have rows here, in the order of their rows."""
        self._read_on_host = True
        return [piece.job.request for piece in self._pieces]

    @property
    def row_requests(self) -> list[Request]:
        """The request that each row came from."""
        requests = [request for request, piece in zip(self.requests, self._pieces, strict=True) for _ in piece.rows]
        return requests + requests[:1] * (self.rows - len(requests))

    def column(self, name: str) -> Any:
        """A parameter's value for each row: a tensor, or an object array for strings, lists and a default of None."""
        if name not in self._declared:
            raise KeyError(f"{name!r} is not among the handler's params, {list(self._declared)}")
        dtype = _column_dtype(self._declared[name])
        self._read_on_host |= dtype is None
        if ("column", name) not in self._values:
            values = objects([piece.job.request.params[name] for piece in self._pieces])
            buffer = self._buffer(("column", name), (self.rows,), np.dtype(dtype or object))
            buffer[: self._real_rows] = np.repeat(values, [len(piece.rows) for piece in self._pieces])
            self._add_filler(buffer)
            self._values["column", name] = self._place(buffer)
        return self._values["column", name]

    def mask(self, name: str) -> torch.Tensor:
        """A bool tensor of rows by length: true where the input is real, false where it is padding."""
        if name not in self._ragged:
            return torch.ones(self[name].shape[:2], dtype=torch.bool, device=self._transfer.device)
        if ("mask", name) not in self._values:
            lengths, width, side = self._ragged[name]
            positions = np.arange(width) if side == "right" else np.arange(width)[::-1]
            buffer = self._buffer(("mask", name), (self.rows, width), np.dtype(np.bool_))
            np.less(positions, np.array(lengths, np.int64)[:, None], out=buffer)
            self._values["mask", name] = self._place(buffer)
        mask: torch.Tensor = self._values["mask", name]
        return mask

    def unpad(self, name: str, rows: Any) -> Ragged:
        """Cuts a result that has one entry for each position of a ragged input back to each row's own length."""
        self._read_on_host = True
        lengths, width, side = self._ragged[name]
        spans = [slice(0, length) if side == "right" else slice(width - length, width) for length in lengths]
        return Ragged([row[span] for row, span in zip(rows, spans, strict=True)])

    def _fill_ragged(self, name: str, example: Ragged, width_step: int) -> Array:
        rows: list[Array] = []
        for piece in self._pieces:
            rows += piece.select(piece.job.inputs[name])
        rows += rows[:1] * (self.rows - len(rows))
        lengths = [len(row) for row in rows]
        width = -(-max(lengths, default=0) // width_step) * width_step
        first = rows[0] if rows else np.empty(0, np.int64)
        buffer = self._buffer(name, (len(rows), width, *first.shape[1:]), first.dtype)
        fill_padded(buffer, rows, example.pad, example.side)
        self._ragged[name] = (lengths, width, example.side)
        return buffer

    def _add_filler(self, buffer: Array) -> None:
        # A copy of a real row, as zeros can be out of a model's domain.
        if self.rows > self._real_rows:
            buffer[self._real_rows :] = buffer[:1]

    def _buffer(self, slot: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, object) if dtype.kind == "O" else self._transfer.buffer(("in", slot), shape, dtype)

    def _place(self, buffer: Array) -> Any:
        return buffer if buffer.dtype.kind == "O" else self._transfer.send(buffer)


class _SharedParams(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(f"{name!r} is not a splitting parameter; one declared per_row is read with batch.column")


def cells(batch: Batch) -> tuple[int, int]:
    """How much of the batch is real, and its whole size: in tokens where it is ragged, else in rows."""
    if not batch._ragged:
        return batch._real_rows, batch.rows
    ragged = batch._ragged.values()
    return sum(sum(lengths[: batch._real_rows]) for lengths, _, _ in ragged), sum(batch.rows * w for _, w, _ in ragged)


def device_values(batch: Batch) -> dict[Hashable, Any]:
    """The batch's own store of values, with every mask and numeric column made: all that a forward can read."""
    for name in batch._ragged:
        batch.mask(name)
    for name, param in batch._declared.items():
        if _column_dtype(param):
            batch.column(name)
    return batch._values


def was_read_on_host(batch: Batch) -> bool:
    return batch._read_on_host


def _column_dtype(param: Param) -> Any:
    return None if param.default is None else _COLUMN_DTYPES.get(param.type)
