"""Brings a forward's outputs to the CPU, and gives each request its own rows."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import BadOutput, Mismatch
from v2serve.envelopes.outputs import to_array
from v2serve.envelopes.signature import LENGTHS_SUFFIX, Signature

from .job import Job, Piece
from .ragged import Cut, Ragged, fill_padded, unify
from .transfer import Transfer, to_torch

_ARRAYS = (torch.Tensor, np.ndarray)


def check_rows(outputs: Mapping[str, Any], rows: int) -> None:
    for name, value in outputs.items():
        is_array = isinstance(value, _ARRAYS) and value.ndim > 0
        if not is_array and not isinstance(value, list | tuple | Ragged):
            raise BadOutput(name, f"expected a tensor, array, list or Ragged of rows, got one {type(value).__name__}")
        if (value.shape[0] if is_array else len(value)) != rows:
            error = BadOutput(name, "expected one entry for each row of the batch, forward returned another count")
            error.add_note(f"{len(value)} entries for {rows} rows")  # for the log only: the counts depend on the batch
            raise error


class PendingOutputs:
    """A forward's outputs on their way to the CPU, in one transfer for each."""

    __slots__ = ("_arrays", "_event", "_outputs", "_places")

    def __init__(self, outputs: Mapping[str, Any], transfer: Transfer, ends_launch: bool = True) -> None:
        """Without `ends_launch`, outputs that hold no tensor do not wait for the device."""
        self._outputs: dict[str, Any] = {}
        self._places: list[tuple[str, list[tuple[int, torch.Size]] | None]] = []
        """For each tensor that is fetched: its output, and if it joins rows of that, their numbers and shapes."""
        tensors = []
        for name, value in outputs.items():
            self._outputs[name] = value.copy() if isinstance(value, np.ndarray) else value
            if isinstance(value, torch.Tensor) or _is_uncut(value):
                tensors.append(value if isinstance(value, torch.Tensor) else value.rows.whole)
                self._places.append((name, None))
            elif not isinstance(value, np.ndarray) and isinstance(value, list | tuple | Ragged):
                tensors += self._join_rows(name, value)
        try:
            self._arrays, self._event = transfer.fetch(tensors) if tensors or ends_launch else ([], None)
        except Mismatch as error:
            raise BadOutput(", ".join(dict(self._places)), str(error)) from None

    def has_arrived(self) -> bool:
        try:
            return self._event is None or self._event.query()
        except RuntimeError:  # the device has failed, which `on_host` will raise
            return True

    def on_host(self, as_tensors: bool) -> dict[str, Any]:
        """Waits for the outputs. Tensors come back as arrays, which slice faster, unless `as_tensors` is set."""
        arrays, outputs = self._arrays, self._outputs
        if self._event:
            self._event.synchronize()
            arrays = [array.copy() for array in arrays]
        for (name, joined), array in zip(self._places, arrays, strict=True):
            host, value = to_torch(array) if as_tensors else array, outputs[name]
            if joined is not None:
                rows: Any = value.rows if isinstance(value, Ragged) else value
                start = 0
                for row, shape in joined:
                    rows[row] = host[start : start + shape.numel()].reshape(shape)
                    start += shape.numel()
            elif isinstance(value, Ragged) and isinstance(value.rows, Cut):
                outputs[name] = replace(value, rows=[host[span] for span in value.rows.spans])
            else:
                outputs[name] = host
        return outputs

    def _join_rows(self, name: str, value: Any) -> list[torch.Tensor]:
        """Only rows of one dtype are joined, or a request's would depend on its neighbours'."""
        rows: list[Any] = [row.copy() if isinstance(row, np.ndarray) else row for row in value]  # it may be reused
        kinds: dict[object, list[int]] = {}
        for index, row in enumerate(rows):
            if isinstance(row, torch.Tensor):
                kinds.setdefault((row.dtype, row.device), []).append(index)
        if isinstance(value, Ragged):
            self._outputs[name] = replace(value, rows=rows)
        elif kinds or isinstance(value, list):
            self._outputs[name] = rows
        self._places += [(name, [(index, rows[index].shape) for index in indices]) for indices in kinds.values()]
        return [torch.cat([rows[index].reshape(-1) for index in indices]) for indices in kinds.values()]


def _is_uncut(value: object) -> bool:
    return isinstance(value, Ragged) and isinstance(value.rows, Cut)


def only_wanted(outputs: Mapping[str, Any], wanted: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if name in wanted or f"{name}{LENGTHS_SUFFIX}" in wanted}


def scatter(outputs: dict[str, Any], pieces: list[Piece], has_finish: bool, signature: Signature) -> list[Job]:
    """Gives each job its rows, and returns the jobs that now have them all.

    With no `finish`, the outputs are checked here, once for the whole forward.
    """
    checked = None if has_finish else signature.check_batch(outputs)
    is_complete = bool(checked) and signature.required_outputs <= set(checked or ())
    ended, end = [], 0
    for piece in pieces:
        job, start = piece.job, end
        end += len(piece.rows)
        wanted = job.request.outputs
        if job.closed:
            continue
        if checked and end - start == job.rows and (wanted.keys() <= checked.keys() if wanted else is_complete):
            job.closed, job.checked_outputs = True, {}
            for name in wanted or checked:
                job.checked_outputs[name] = checked[name][start:end]
            ended.append(job)
            continue
        part = {name: _slice(value, start, end) for name, value in outputs.items()}
        if wanted and not has_finish:  # an output that only its neighbours asked for could fail the request
            part = only_wanted(part, wanted)
        job.parts = job.parts or []
        job.parts.append((piece.rows, part))
        if job.count_done(end - start):
            ended.append(job)
    return ended


def _slice(rows: Any, start: int, end: int) -> Any:
    return replace(rows, rows=rows.rows[start:end]) if isinstance(rows, Ragged) else rows[start:end]


def pick(outputs: Mapping[str, Any], places: list[int]) -> dict[str, Any]:
    """Returns these rows of each output."""
    picked: dict[str, Any] = {}
    for name, value in outputs.items():
        if isinstance(value, _ARRAYS):
            picked[name] = value[places]
        else:
            rows = [value[place] for place in places]
            picked[name] = replace(value, rows=rows) if isinstance(value, Ragged) else rows
    return picked


def assemble(job: Job) -> dict[str, Any]:
    """The job's outputs, with its rows in the order in which they came."""
    if job.checked_outputs is not None:
        return job.checked_outputs
    assert job.parts
    if len(job.parts) == 1:
        return job.parts[0][1]
    parts = sorted(job.parts, key=lambda part: part[0][0])
    in_order = all(isinstance(rows, range) for rows, _ in parts)
    order = None if in_order else np.argsort([row for rows, _ in parts for row in rows])
    outputs = {}
    for name in job.parts[0][1]:
        if all(name in part for _, part in parts):
            outputs[name] = _join(name, [part[name] for _, part in parts], order)
    return outputs


def pad_ragged(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Pads each ragged output to this request's own longest row, and adds its lengths."""
    padded = {}
    for name, value in outputs.items():
        if not isinstance(value, Ragged):
            padded[name] = value
            continue
        try:
            rows = unify([to_array(row) for row in value])
        except (Mismatch, ValueError) as error:
            raise BadOutput(name, str(error)) from None
        lengths = np.array([len(row) for row in rows], np.int64)
        padded[name] = _pad(rows, int(lengths.max(initial=0)), value)
        padded[name + LENGTHS_SUFFIX] = lengths
    return padded


def _pad(rows: list[Array], width: int, ragged: Ragged) -> Any:
    if not width and not any(isinstance(row, np.ndarray | torch.Tensor) for row in ragged):
        return [[] for _ in rows]  # empty lists have no dtype: the output's Spec will say
    buffer = np.empty((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
    fill_padded(buffer, rows, b"" if buffer.dtype.kind == "O" and ragged.pad == 0 else ragged.pad, ragged.side)
    return buffer


def _join(name: str, parts: list[Any], order: Array | None) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray | torch.Tensor):
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            raise BadOutput(name, "its shape changes from one forward to the next: return Ragged(rows)")
        joined = np.concatenate(parts) if isinstance(first, np.ndarray) else torch.cat(parts)
        return joined if order is None else joined[order]
    rows = [row for part in parts for row in part]
    rows = rows if order is None else [rows[position] for position in order]
    return replace(first, rows=rows) if isinstance(first, Ragged) else rows
