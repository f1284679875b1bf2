"""One request's chunks: each is finished, and then passed on or kept to be joined."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from v2serve.batching.job import Job
from v2serve.batching.ragged import Ragged
from v2serve.batching.scatter import pad_ragged, pick
from v2serve.envelopes.datatypes import DTYPES, Array, objects
from v2serve.envelopes.errors import BadOutput, Kind, Mismatch, V2Error
from v2serve.envelopes.isolation import HANDLER_FAULTS
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import ROWS_PARAMETER, STREAM_END, Request, Response, Tensor
from v2serve.envelopes.outputs import to_array
from v2serve.envelopes.signature import LENGTHS_SUFFIX, Signature, Spec

Finish = Callable[[Request, dict[str, Any]], Response]

# Python's objects take this much for one output of one chunk, and for each text in it, however little they hold.
_OUTPUT_BYTES, _TEXT_BYTES = 256, 48


class Chunks(ABC):
    def __init__(self, job: Job, signature: Signature, finish: Finish) -> None:
        self.count = 0
        self.has_failed = False
        self._request, self._rows = job.request, job.rows
        self._signature = signature
        self._finish = finish

    @abstractmethod
    def add(self, rows: list[int], outputs: dict[str, Any]) -> Response | None:
        """Returns the chunk, if the caller is to have it now."""

    @abstractmethod
    def begin_again(self, rows: list[int]) -> None:
        """A step has failed, and these rows are run anew from their start."""

    @abstractmethod
    def result(self) -> Response: ...

    def _finished(self, rows: list[int], outputs: dict[str, Any]) -> Response:
        """Where only some rows go on, `finish` sees a request of those."""
        request = self._request
        if len(rows) < self._rows:
            inputs = dict(request.inputs)
            for name, tensor in request.inputs.items():
                if tensor.shape[:1] == (self._rows,):
                    inputs[name] = replace(tensor, data=tensor.data[rows])
            request = replace(request, inputs=inputs)
        return self._finish(request, outputs)


@dataclass
class _Digest:
    """Stands for all of a row's chunks so far."""

    count: int = 0
    value: int = 0


class Streamed(Chunks):
    """A row that begins again goes on from where its caller is, provided that it repeats its chunks exactly."""

    def __init__(self, job: Job, signature: Signature, finish: Finish) -> None:
        super().__init__(job, signature, finish)
        self._sent = [_Digest() for _ in range(job.rows)]
        self._repeated: dict[int, _Digest] = {}

    def add(self, rows: list[int], outputs: dict[str, Any]) -> Response | None:
        new = [place for place, row in enumerate(rows) if self._is_new(row, outputs, place)]
        if not new:
            return None
        if len(new) < len(rows):
            rows, outputs = [rows[place] for place in new], pick(outputs, new)
        response = self._finished(rows, outputs)
        if len(rows) < self._rows:
            response.parameters = {**(response.parameters or {}), ROWS_PARAMETER: ",".join(map(str, rows))}
        self.count += 1
        return response

    def begin_again(self, rows: list[int]) -> None:
        self._repeated |= {row: _Digest() for row in rows if self._sent[row].count}

    def result(self) -> Response:
        if self._repeated:
            raise _not_repeatable()
        return STREAM_END

    def _is_new(self, row: int, outputs: dict[str, Any], place: int) -> bool:
        digest, batched = self._repeated.get(row, self._sent[row]), self._signature.batched
        digest.count += 1
        for name, value in outputs.items():
            digest.value = hash((digest.value, name, _exact_form(value[place] if batched else value)))
        if row not in self._repeated:
            return True
        if digest.count == self._sent[row].count and self._repeated.pop(row) != self._sent[row]:
            raise _not_repeatable()
        return False


def _exact_form(value: Any) -> object:
    """Something to hash that differs wherever the value does. Numbers become text, as Python hashes -1 and -2 alike."""
    if isinstance(value, str | bytes):
        return value
    if value is None or isinstance(value, int | float):
        return repr(value)
    with suppress(Mismatch):
        array = to_array(value)
        return array.dtype.str, array.shape, tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()
    try:
        return pickle.dumps(value)  # it is something for `finish` alone
    except HANDLER_FAULTS:
        return np.random.default_rng().bytes(8)  # a repeat of it cannot be confirmed


def _not_repeatable() -> V2Error:
    problem = "a step that this stream shared has failed, and when it was run again it did not give the same chunks"
    return V2Error(Kind.UNAVAILABLE, f"{problem}: try again")


class _Part(NamedTuple):
    """One output of one chunk."""

    rows: tuple[int | None, ...]
    """The request's row for each entry. None is one that has since begun again."""
    data: Array
    lengths: Array | None


class Kept(Chunks):
    """For a route that does not stream. A row's texts are joined end to end, and its arrays along their first axis."""

    def __init__(self, job: Job, signature: Signature, finish: Finish) -> None:
        super().__init__(job, signature, finish)
        self._parts: dict[str, list[_Part]] = {}
        self._forms: dict[str, Tensor] = {}
        """The latest value of each output, which shows its datatype and inner shape."""
        self._last_rows: tuple[int | None, ...] = ()
        self._parameters: dict[str, Any] = {}
        self._size = 0

    def add(self, rows: list[int], outputs: dict[str, Any]) -> None:
        if not rows:
            with suppress(BadOutput):  # what is yielded for a row that has ended need not make sense
                self._forms = self._forms or self._signature.check_outputs(pad_ragged(outputs), self._request)
            return
        response = self._finished(rows, outputs)
        if not self.count:
            self._forms = {}
        self._forms |= response.outputs
        self._parameters |= response.parameters or {}
        self.count += 1
        if self._last_rows != tuple(rows):  # chunks share one tuple while they can
            self._last_rows = tuple(rows)
        for name, tensor in response.outputs.items():
            self._size += _size_of(tensor)
            if not _is_lengths(name, response.outputs):
                lengths = response.outputs.get(name + LENGTHS_SUFFIX)
                # A view would keep its whole batch in memory.
                data = tensor.data if tensor.data.base is None else tensor.data.copy()
                self._parts.setdefault(name, []).append(_Part(self._last_rows, data, lengths and lengths.data))
        limit = active_limits.get().reply_bytes
        if self._size > limit:
            self._parts.clear()
            problem = f"joining the chunks takes over {limit} bytes (max_response_size): ask on a route that streams"
            raise V2Error(Kind.TOO_LARGE, problem)

    def begin_again(self, rows: list[int]) -> None:
        gone = set(rows)
        for name, parts in self._parts.items():
            marked = [part._replace(rows=tuple(None if row in gone else row for row in part.rows)) for part in parts]
            self._parts[name] = [part for part in marked if set(part.rows) != {None}]
        self._size = sum(_OUTPUT_BYTES + part.data.nbytes for parts in self._parts.values() for part in parts)

    def result(self) -> Response:
        specs, wanted, forms = self._signature.outputs, self._request.outputs, self._forms
        if not forms:
            names = [name for name, spec in specs.items() if (name in wanted if wanted else not spec.optional)]
            forms = {name: _blank(name, specs[name], self._signature.batched) for name in names}
        joined: dict[str, Any] = {}
        for name, form in forms.items():
            if not _is_lengths(name, forms):
                joined[name] = self._join(name, form, name in specs and specs[name].join == "last")
        return Response(pad_ragged(joined), self._parameters)

    def _join(self, name: str, form: Tensor, only_last: bool) -> Any:
        parts = self._parts.pop(name, [])
        if not self._signature.batched or any(part.data.shape[:1] != (len(part.rows),) for part in parts):
            return _join_whole(name, [part.data for part in parts], form, only_last)
        by_row: list[list[Array]] = [[] for _ in range(self._rows)]
        for rows, data, lengths in parts:
            for place, row in enumerate(rows):
                if row is not None:
                    by_row[row].append(data[place, ...] if lengths is None else data[place, : lengths[place]])
        whole = [_join_row(name, arrays, form.data[0, ...], only_last) for arrays in by_row]
        if not whole:
            return form.data[:0]
        is_even = not whole[0].ndim or (only_last and len({row.shape for row in whole}) == 1)
        return np.stack(whole) if is_even else Ragged(whole)


def _is_lengths(name: str, outputs: Mapping[str, Any]) -> bool:
    return name.endswith(LENGTHS_SUFFIX) and name.removesuffix(LENGTHS_SUFFIX) in outputs


def _size_of(tensor: Tensor) -> int:
    if tensor.datatype == "BYTES":
        return _OUTPUT_BYTES + sum(_TEXT_BYTES + len(text) for text in tensor.data.flat)
    return _OUTPUT_BYTES + tensor.data.nbytes


def _join_whole(name: str, arrays: list[Array], form: Tensor, only_last: bool) -> Array:
    """Joins an output that has no axis of rows. A list of one text counts as that text."""
    if form.datatype == "BYTES" and form.shape == (1,):
        return _join_row(name, [array.reshape(()) for array in arrays], form.data[0, ...], only_last).reshape(1)
    return _join_row(name, arrays, form.data, only_last)


def _join_row(name: str, arrays: list[Array], like: Array, only_last: bool) -> Array:
    is_text = like.dtype.kind == "O"
    if only_last and arrays:
        return arrays[-1]
    if only_last:
        return np.full_like(like, b"" if is_text else 0)
    try:
        if is_text and not like.ndim:
            return objects([b"".join([array.item() for array in arrays])]).reshape(())
        filled = [np.atleast_1d(array) for array in arrays if array.size]
        return np.concatenate(filled) if filled else np.empty((0, *like.shape[1:]), like.dtype)
    except (ValueError, TypeError):
        raise BadOutput(name, "its chunks cannot be joined, as their type or their inner shape changes") from None


def _blank(name: str, spec: Spec, batched: bool) -> Tensor:
    """Stands in for the form of an output that no chunk had."""
    shape = [max(length, 0) for length in spec.shape]
    for axis, length in enumerate(spec.shape):
        if length == -1 and (axis == 0 or not batched):
            shape[axis] = 1
    return Tensor(name, spec.datatype, np.empty(shape, DTYPES[spec.datatype]))
