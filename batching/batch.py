"""What `forward` sees: one filled buffer for each input."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array, objects
from v2serve.envelopes.messages import Request
from v2serve.envelopes.params import Param
from v2serve.envelopes.signature import Signature

from .job import Piece
from .plan import bucket_for, round_length, round_width
from .ragged import Cut, Joined, Ragged, as_filling, fill_padded
from .transfer import Transfer

_COLUMN_DTYPES: dict[object, Any] = {bool: np.bool_, int: np.int64, float: np.float32}


@dataclass(slots=True)
class _Form:
    """How a ragged input lies in its buffer."""

    lengths: list[int]
    width: int
    cells: int
    on_left: bool
    packed: bool


def as_list(values: Any) -> list[Any]:
    return list(values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else values)


class _Flags(np.ndarray[Any, np.dtype[np.bool_]]):
    """A bool array whose `|=` also takes a tensor, on any device."""

    def __ior__(self, flags: Any) -> "_Flags":  # type: ignore[override, misc]
        np.logical_or(self, flags.tolist() if isinstance(flags, torch.Tensor) else flags, out=self)
        return self


class NotInBatch(KeyError):
    def __init__(self, name: object, present: list[str]) -> None:
        super().__init__(name, present)
        self.name = name

    def __str__(self) -> str:
        return f"{self.name!r} is not in the batch, which holds what prepare returned: {self.args[1]}"


class Batch(Mapping[str, Any]):
    """Maps each input's name to a tensor on the device, or for BYTES to a numpy object array."""

    row_ids: list[int]
    """For `join`: the number by which `step` and `leave` know each row."""
    _done: "_Flags | None" = None

    def __init__(
        self,
        pieces: list[Piece],
        real_rows: int,
        rows: int,
        signature: Signature,
        transfer: Transfer,
        length_buckets: Sequence[int] = (),
        graphed: bool = False,
    ) -> None:
        declared, batched = signature.params, signature.batched
        self.rows = rows
        """How many rows there are, with any filler. `forward` returns as many."""
        first = pieces[0].job
        self.params = _SharedParams({n: first.request.params[n] for n, p in declared.items() if not p.per_row})
        """The parameters that all the rows share."""
        self._pieces = pieces
        self._declared = declared
        self._transfer = transfer
        self._graphed = graphed
        self._real_rows = real_rows
        # Filler is a copy of a real row, as zeros can be out of a model's domain. Packed, the shortest costs least.
        self._filler = 0
        if first.packed and rows > self._real_rows:
            self._filler = int(np.argmin([piece.job.lengths[row] for piece in pieces for row in piece.rows]))
        self._ragged: dict[str, _Form] = {}
        self._host_reads: set[str] = set()
        self._values: dict[Hashable, Any] = {}
        for name, example in first.inputs.items():
            if isinstance(example, Joined):
                buffer = self._fill_ragged(name, example, length_buckets, batched)
            elif batched:
                buffer = self._buffer(name, (rows, *example.shape[1:]), example.dtype)
                if len(pieces) == 1:
                    buffer[: self._real_rows] = pieces[0].select(example)
                else:
                    parts: list[Any] = [piece.job.inputs[name] for piece in pieces]
                    if sum(map(len, parts)) > real_rows:  # some job runs in parts
                        parts = list(map(Piece.select, pieces, parts))
                    transfer.gather(parts, buffer[: self._real_rows])
                self._add_filler(buffer)
            else:
                buffer = self._buffer(name, example.shape, example.dtype)
                buffer[...] = example
            self._values[name] = self._place(buffer)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[name]
        except KeyError:
            raise NotInBatch(name, list(self)) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces[0].job.inputs)

    def __len__(self) -> int:
        return len(self._pieces[0].job.inputs)

    @property
    def done(self) -> "_Flags":
        """For a `forward` that yields, a bool array: the rows that have ended, or whose caller has left."""
        if self._done is None:
            self._done = np.zeros(self.rows, np.bool_).view(_Flags)
        return self._done

    @done.setter
    def done(self, flags: Any) -> None:
        self.done.__ior__(flags)  # a row that has ended cannot come back

    @property
    def requests(self) -> list[Request]:
        """The requests that have rows here, in the order of their rows."""
        self._host_reads.add("requests")
        return [piece.job.whole_request() for piece in self._pieces]

    @property
    def row_requests(self) -> list[Request]:
        """The request that each row came from."""
        requests = [request for request, piece in zip(self.requests, self._pieces, strict=True) for _ in piece.rows]
        return requests + requests[self._filler : self._filler + 1] * (self.rows - len(requests))

    @cached_property
    def states(self) -> list[dict[str, Any]]:
        """With `sessions = True`, the state of each row's session. Filler rows get empty dicts."""
        states = [piece.job.state for piece in self._pieces if piece.rows]
        if None in states:
            raise AttributeError("batch.states needs `sessions = True` in the handler's class")
        return cast(list[dict[str, Any]], states + [{} for _ in range(self.rows - len(states))])

    def column(self, name: str) -> Any:
        """A parameter's value for each row: a tensor, or an object array for strings, lists and a default of None."""
        if name not in self._declared:
            raise KeyError(f"{name!r} is not among the handler's params, {list(self._declared)}")
        dtype = _column_dtype(self._declared[name])
        if dtype is None:
            self._host_reads.add("column")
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
        form = self._ragged[name]
        if form.packed:
            return torch.arange(form.width, device=self._transfer.device) < self.offsets(name).diff()[:, None]
        if ("mask", name) not in self._values:
            positions = np.arange(form.width)[:: -1 if form.on_left else 1]
            buffer = self._buffer(("mask", name), (len(form.lengths), form.width), np.dtype(np.bool_))
            np.less(positions, np.array(form.lengths, np.int64)[:, None], out=buffer)
            self._values["mask", name] = self._place(buffer)
        mask: torch.Tensor = self._values["mask", name]
        return mask

    def offsets(self, name: str) -> torch.Tensor:
        """For packed rows, an int32 tensor: where each row starts in `batch[name]`, and then where the last ends."""
        if name not in self._ragged or not self._ragged[name].packed:
            raise KeyError(f"{name!r} has no offsets: prepare must return it as Ragged(rows, packed=True)")
        if ("offsets", name) not in self._values:
            lengths = self._ragged[name].lengths
            buffer = self._buffer(("offsets", name), (len(lengths) + 1,), np.dtype(np.int32))
            buffer[:] = [0, *accumulate(lengths)]
            self._values["offsets", name] = self._place(buffer)
        offsets: torch.Tensor = self._values["offsets", name]
        return offsets

    def width(self, name: str) -> int:
        """A length that no row of a ragged input exceeds."""
        return self._ragged[name].width

    def unpad(self, name: str, rows: Any) -> Ragged:
        """Cuts a result that has one entry for each position of a ragged input back to each row's own length."""
        form = self._ragged[name]
        spans: list[Any]
        if form.packed:
            spans = [slice(*ends) for ends in pairwise([0, *accumulate(form.lengths)])]
        else:
            spans = [slice(form.width - n, form.width) if form.on_left else slice(n) for n in form.lengths]
        expected = form.cells if form.packed else len(spans)
        if len(rows) != expected:
            raise ValueError(f"unpad: expected a result as long as batch[{name!r}], {expected}, got {len(rows)}")
        if self._graphed and isinstance(rows, torch.Tensor):
            return Ragged(Cut(name, rows, spans if form.packed else list(enumerate(spans)), self._host_reads))
        self._host_reads.add("lengths")
        if form.packed:
            return Ragged([rows[span] for span in spans])
        return Ragged([row[span] for row, span in zip(rows, spans, strict=True)])

    def _fill_ragged(self, name: str, example: Joined, length_buckets: Sequence[int], batched: bool) -> Array:
        rows: list[Array] = []
        for piece in self._pieces:
            joined = piece.job.inputs[name]
            assert isinstance(joined, Joined)
            rows += joined.pick(piece.rows if batched else range(len(joined)))
        rows += rows[self._filler : self._filler + 1] * (self.rows - len(rows))
        lengths = [len(row) for row in rows]
        width, total, like = max(lengths, default=0), sum(lengths), example.values
        if length_buckets:
            width = bucket_for(width, length_buckets)
        elif self._graphed:  # packed, the width costs little, and coarse steps make for fewer graphs
            width = 1 << max(width - 1, 15).bit_length() if example.packed else round_width(width)
        if example.packed:
            cells = round_length(total) if self._graphed else total
            buffer = self._buffer(name, (cells, *like.shape[1:]), like.dtype)
            self._transfer.gather(rows or [like], buffer[:total])
            buffer[total:] = as_filling(example.pad, like.dtype)
        else:
            cells = len(rows) * width
            buffer = self._buffer(name, (len(rows), width, *like.shape[1:]), like.dtype)
            fill_padded(buffer, rows, example.pad, example.side)
        self._ragged[name] = _Form(lengths, width, cells, example.side == "left", example.packed)
        return buffer

    def _add_filler(self, buffer: Array) -> None:
        if self.rows > self._real_rows:
            buffer[self._real_rows :] = buffer[self._filler : self._filler + 1]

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
    forms = batch._ragged.values()
    return sum(sum(form.lengths[: batch._real_rows]) for form in forms), sum(form.cells for form in forms)


def device_values(batch: Batch) -> dict[Hashable, Any]:
    """The batch's own store of values, with each mask, offset and numeric column made: all that a forward can read."""
    for name, form in batch._ragged.items():
        if form.packed:
            batch.offsets(name)
        else:
            batch.mask(name)
    for name, param in batch._declared.items():
        if _column_dtype(param):
            batch.column(name)
    return batch._values


def shape_key(batch: Batch) -> Hashable:
    """The key is equal for batches that one recording can serve."""
    shapes = frozenset((name, value.dtype, value.shape) for name, value in batch._values.items())
    forms = frozenset((name, form.width, form.on_left) for name, form in batch._ragged.items())
    return shapes, forms, repr(batch.params)


def was_read_on_host(batch: Batch) -> bool:
    return bool(batch._host_reads)


def _column_dtype(param: Param) -> Any:
    return None if param.default is None else _COLUMN_DTYPES.get(param.type)
