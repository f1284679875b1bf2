"""One request's chunks: each is finished, and then passed on or kept to be joined."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from v2serve.batching.job import Job
from v2serve.batching.ragged import Ragged
from v2serve.batching.scatter import pad_ragged, pick
from v2serve.envelopes.datatypes import DTYPES, FLOATS, Array, objects, widen
from v2serve.envelopes.errors import BadOutput, Kind, V2Error
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import ROWS_PARAMETER, STREAM_END, Request, Response, Tensor
from v2serve.envelopes.outputs import to_tensor
from v2serve.envelopes.signature import LENGTHS_SUFFIX, Signature, Spec

Finish = Callable[[Request, dict[str, Any]], Response]

# What Python's objects for one output of one chunk take, however little it holds.
_OVERHEAD_BYTES = 256
_REPEAT_TOLERANCE = 2e-2


class Chunks:
    def __init__(self, job: Job, signature: Signature, finish: Finish) -> None:
        self.count = 0
        self.has_failed = False
        self._request, self._rows = job.request, job.rows
        self._signature = signature
        self._finish = finish

    def add(self, rows: list[int], outputs: dict[str, Any]) -> Response | None:
        """Returns the chunk, if the caller is to have it now."""
        raise NotImplementedError

    def begin_again(self, rows: list[int]) -> None:
        """A step has failed, and these rows are run anew to see whose fault it was."""
        raise NotImplementedError

    def result(self) -> Response:
        raise NotImplementedError

    def _finished(self, rows: list[int], outputs: dict[str, Any]) -> Response:
        """Where only some rows go on, `finish` sees a request of those."""
        request = self._request
        if len(rows) < self._rows:
            whole = {name: own for name, own in request.inputs.items() if own.shape[:1] == (self._rows,)}
            narrowed = {name: replace(own, data=own.data[rows]) for name, own in whole.items()}
            request = replace(request, inputs=request.inputs | narrowed)
        return self._finish(request, outputs)


class Rounded(str):
    """Text that holds floats, and so may differ when its row is run again in other company."""


class _Trace:
    """Enough of a row's chunks to tell whether a second run gives the same."""

    def __init__(self) -> None:
        self.count = self._exact = 0
        self._sum = self._size = 0.0

    def add(self, value: Any) -> None:
        if type(value) is list and value and type(value[0]) is Rounded:
            return
        if isinstance(value, str | bytes | int):
            self._exact = hash((self._exact, value))
            return
        tensor = to_tensor("a chunk", value)
        if tensor.datatype in FLOATS:
            finite = np.nan_to_num(widen(tensor.data).astype(np.float64), posinf=0, neginf=0)
            self._sum, self._size = self._sum + finite.sum(), self._size + math.sqrt(np.square(finite).sum())
        else:
            exact = tuple(tensor.data.flat) if tensor.datatype == "BYTES" else tensor.data.tobytes()
            self._exact = hash((self._exact, exact))

    def matches(self, other: "_Trace") -> bool:
        gap = abs(self._sum - other._sum) + abs(self._size - other._size)
        return self._exact == other._exact and gap <= _REPEAT_TOLERANCE * self._size / math.sqrt(self.count)


class Streamed(Chunks):
    """A row that begins again goes on from where its caller is, provided that it comes the same way."""

    def __init__(self, job: Job, signature: Signature, finish: Finish) -> None:
        super().__init__(job, signature, finish)
        self._sent: dict[int, _Trace] = {}
        self._repeated: dict[int, _Trace] = {}

    def add(self, rows: list[int], outputs: dict[str, Any]) -> Response | None:
        news = [place for place, row in enumerate(rows) if self._is_news(row, outputs, place)]
        if not news:
            return None
        if len(news) < len(rows):
            rows, outputs = [rows[place] for place in news], pick(outputs, news)
        response = self._finished(rows, outputs)
        if len(rows) < self._rows:
            response.parameters = {**(response.parameters or {}), ROWS_PARAMETER: ",".join(map(str, rows))}
        self.count += 1
        return response

    def begin_again(self, rows: list[int]) -> None:
        self._repeated |= {row: _Trace() for row in rows if row in self._sent}

    def result(self) -> Response:
        if self._repeated:
            raise _not_repeatable()
        return STREAM_END

    def _is_news(self, row: int, outputs: dict[str, Any], place: int) -> bool:
        trace = self._repeated.get(row) or self._sent.get(row) or self._sent.setdefault(row, _Trace())
        trace.count += 1
        for name, value in outputs.items():
            if name not in self._signature.outputs or self._signature.outputs[name].join != "last":
                try:
                    trace.add(value[place] if self._signature.batched else value)
                except BadOutput:  # it is something for `finish` alone
                    continue
        if row not in self._repeated:
            return True
        if trace.count == self._sent[row].count and not self._repeated.pop(row).matches(self._sent[row]):
            raise _not_repeatable()
        return False


def _not_repeatable() -> V2Error:
    problem = "a step that this stream shared has failed, and when it was run again it did not give the same chunks"
    return V2Error(Kind.UNAVAILABLE, f"{problem}: try again")


class Kept(Chunks):
    """For a route that does not stream. A row's texts are joined end to end, and its arrays along their first axis."""

    def __init__(self, job: Job, signature: Signature, finish: Finish) -> None:
        super().__init__(job, signature, finish)
        self._kept: list[tuple[list[int | None], Mapping[str, Tensor]]] = []
        self._form: Mapping[str, Tensor] = {}
        self._parameters: dict[str, Any] = {}
        self._size = 0

    def add(self, rows: list[int], outputs: dict[str, Any]) -> None:
        if not rows:
            with suppress(BadOutput):  # what is yielded for a row that has ended need not make sense
                self._form = self._signature.check_outputs(pad_ragged(outputs), self._request)
            return
        response = self._finished(rows, outputs)
        self._kept.append(([*rows], response.outputs))
        self._parameters |= response.parameters or {}
        self.count += 1
        for tensor in response.outputs.values():
            data = tensor.data
            self._size += _OVERHEAD_BYTES + (sum(map(len, data.flat)) if tensor.datatype == "BYTES" else data.nbytes)
        if self._size > (limit := active_limits.get().reply_bytes):
            raise V2Error(
                Kind.TOO_LARGE,
                f"joining the chunks takes over {limit} bytes (max_response_size): ask on a route that streams",
            )

    def begin_again(self, rows: list[int]) -> None:
        gone = set(rows)
        marked = [([None if row in gone else row for row in own], outputs) for own, outputs in self._kept]
        self._kept = [(own, outputs) for own, outputs in marked if any(row is not None for row in own)]

    def result(self) -> Response:
        specs, wanted = self._signature.outputs, self._request.outputs
        forms = {name: tensor for _, outputs in self._kept for name, tensor in outputs.items()} or self._form
        if not forms:
            names = [name for name, spec in specs.items() if (name in wanted if wanted else not spec.optional)]
            forms = {name: _blank(name, specs[name], self._signature.batched) for name in names}
        joined: dict[str, Any] = {}
        for name, form in forms.items():
            if not (name.endswith(LENGTHS_SUFFIX) and name.removesuffix(LENGTHS_SUFFIX) in forms):
                joined[name] = self._join(name, form, name in specs and specs[name].join == "last")
        return Response(pad_ragged(joined), self._parameters)

    def _join(self, name: str, form: Tensor, only_last: bool) -> Any:
        kept = [(rows, outputs) for rows, outputs in self._kept if name in outputs]
        if not self._signature.batched or any(outputs[name].shape[:1] != (len(rows),) for rows, outputs in kept):
            parts = [outputs[name].data for _, outputs in kept]
            if form.datatype == "BYTES" and form.shape == (1,):
                return objects(
                    [_join_row(name, [part.reshape(()) for part in parts], form.data[0, ...], only_last)[()]]
                )
            return _join_row(name, parts, form.data, only_last)
        each: list[list[Array]] = [[] for _ in range(self._rows)]
        for rows, outputs in kept:
            data, lengths = outputs[name].data, outputs.get(name + LENGTHS_SUFFIX)
            for place, row in enumerate(rows):
                if row is not None:
                    each[row].append(data[place, : lengths.data[place]] if lengths else data[place, ...])
        whole = [_join_row(name, parts, form.data[0, ...], only_last) for parts in each]
        if not whole:
            return form.data[:0]
        is_even = not whole[0].ndim or (only_last and len({row.shape for row in whole}) == 1)
        return np.stack(whole) if is_even else Ragged(whole)


def _join_row(name: str, parts: list[Array], like: Array, only_last: bool) -> Array:
    is_text = like.dtype.kind == "O"
    if only_last:
        return parts[-1] if parts else np.full_like(like, b"") if is_text else np.zeros_like(like)
    try:
        if is_text and not like.ndim:
            return objects([b"".join([part.item() for part in parts])]).reshape(())
        filled = [np.atleast_1d(part) for part in parts if part.size]
        return np.concatenate(filled) if filled else np.empty((0, *like.shape[1:]), like.dtype)
    except (ValueError, TypeError):
        raise BadOutput(name, "its chunks cannot be joined, as their type or their inner shape changes") from None


def _blank(name: str, spec: Spec, batched: bool) -> Tensor:
    shape = [
        1 if length == -1 and (axis == 0 or not batched) else max(length, 0) for axis, length in enumerate(spec.shape)
    ]
    return Tensor(name, spec.datatype, np.empty(shape, DTYPES[spec.datatype]))
