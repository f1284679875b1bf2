"""Brings a forward's outputs to the CPU, and gives each request its own rows."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import BadOutput, Mismatch
from v2serve.envelopes.outputs import to_array
from v2serve.envelopes.signature import LENGTHS_SUFFIX

from .job import Job, Piece
from .ragged import Ragged, fill_padded, unify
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


def fetch(outputs: Mapping[str, Any], transfer: Transfer, as_tensors: bool) -> dict[str, Any]:
    """One transfer for each output. Tensors come back as arrays, which slice faster, unless `as_tensors`."""
    tensors = {}
    for name, value in outputs.items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif (
            isinstance(value, list | tuple | Ragged) and len(value) and all(isinstance(r, torch.Tensor) for r in value)
        ):
            tensors[name] = torch.cat([row.reshape(-1) for row in value])
    try:
        arrays = transfer.fetch(tensors)
    except Mismatch as error:
        raise BadOutput(", ".join(tensors), str(error)) from None
    fetched: dict[str, Any] = {}
    for name, value in outputs.items():
        if name not in arrays:
            fetched[name] = value.copy() if isinstance(value, np.ndarray) else value
            continue
        host = to_torch(arrays[name]) if as_tensors else arrays[name]
        if isinstance(value, torch.Tensor):
            fetched[name] = host
        else:
            ends = accumulate(row.numel() for row in value)
            rows = [host[end - row.numel() : end].reshape(row.shape) for row, end in zip(value, ends, strict=True)]
            fetched[name] = replace(value, rows=rows) if isinstance(value, Ragged) else rows
    return fetched


def scatter(outputs: dict[str, Any], pieces: list[Piece]) -> None:
    start = 0
    for piece in pieces:
        own = slice(start, start := start + len(piece.rows))
        part = {n: replace(v, rows=v.rows[own]) if isinstance(v, Ragged) else v[own] for n, v in outputs.items()}
        piece.job.parts.append((piece.rows, part))


def assemble(job: Job) -> dict[str, Any]:
    """The job's outputs, with its rows in the order in which they came."""
    if len(job.parts) == 1:
        return job.parts[0][1]
    order = np.argsort([row for rows, _ in job.parts for row in rows])
    outputs = {}
    for name in job.parts[0][1]:
        # Where only some parts have it, another request in those forwards asked for it.
        if all(name in part for _, part in job.parts):
            outputs[name] = _join(name, [part[name] for _, part in job.parts], order)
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


def _join(name: str, parts: list[Any], order: Array) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray | torch.Tensor):
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            raise BadOutput(name, "its shape changes from one forward to the next: return Ragged(rows)")
        return (np.concatenate(parts) if isinstance(first, np.ndarray) else torch.cat(parts))[order]
    rows = [row for part in parts for row in part]
    rows = [rows[position] for position in order]
    return replace(first, rows=rows) if isinstance(first, Ragged) else rows
