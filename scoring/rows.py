"""Runs a table's rows through an engine. Each row gets the answer that a request of that row alone would."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from v2serve.envelopes.datatypes import Array, widen
from v2serve.envelopes.errors import Mismatch, V2Error
from v2serve.envelopes.extensions import take_extensions
from v2serve.envelopes.messages import Request, Response, Tensor
from v2serve.envelopes.signature import LENGTHS_SUFFIX
from v2serve.envelopes.stats import BatchStats
from v2serve.handlers import Handler
from v2serve.handlers.loading.model import LoadedModel
from v2serve.runtime.calls import Call

from .columns import ERROR, Feeds, Task, fit_output, output_type, to_tensor
from .errors import ScoreError
from .formats import PROBLEM

_GROUP_ROWS = 2048
_SPLIT_WAYS = 8
_TRIAL_ROWS = 8


class Result(NamedTuple):
    rows: range
    outcome: Response | str
    """A string is the error of a single row."""


class RowRunner:
    """Where only `forward` sees the rows, many go in one request. If that fails, it is split until a row is alone."""

    def __init__(self, model: LoadedModel, task: Task, feeds: Feeds, batch_size: int, on_step: Callable[[], object]):
        self._shared, self._info = model.share(), model.info
        self._task, self._feeds, self._on_step = task, feeds, on_step
        handler = model.handler
        self._inputs, self._outputs = (handler.inputs, handler.outputs) if handler else ({}, {})
        self._ids = itertools.count()
        may_share = self._info.batched and self._info.retry and not self._info.unbatched_reason and batch_size > 1
        self._may_join = bool(
            may_share and model.stages and isinstance(handler, Handler) and _has_only_forward(handler)
        )
        self._has_tried_joining = False

    def score(self, table: pa.Table, schema: pa.Schema | None) -> tuple[pa.Table, int]:
        """Returns the columns of the outputs and of `error`, and how many rows the model cut short.

        With no `schema`, the columns' types are chosen from these rows.
        """
        if self._may_join and not self._has_tried_joining:
            self._try_joining(table.slice(0, _TRIAL_ROWS))
        results = self._run(table, joins=self._may_join and self._has_tried_joining)
        schema = schema or self._choose_schema(results)
        pieces = [piece for result in results for piece in self._as_columns(result, schema)]
        replies = [outcome.parameters or {} for _, outcome in results if isinstance(outcome, Response)]
        truncated = sum(1 for parameters in replies if parameters.get("truncated"))
        return pa.table(list(map(pa.concat_arrays, zip(*pieces, strict=True))), schema), truncated

    def _try_joining(self, table: pa.Table) -> None:
        """A forward can tell requests apart, so joining must first give the answers that single rows get."""
        alone = {rows[0]: outcome for rows, outcome in self._run(table, False) if isinstance(outcome, Response)}
        if len(alone) < 2:
            return
        expected = list(alone.values())
        for rows, outcome in self._run(table.take(list(alone)), True):
            self._has_tried_joining |= len(rows) > 1
            if isinstance(outcome, str) or not _agree(outcome, [expected[row] for row in rows]):
                self._may_join = False

    def _run(self, table: pa.Table, joins: bool) -> list[Result]:
        results: list[Result] = []
        pending = _cut(range(len(table)), _GROUP_ROWS)
        while pending:
            calls: dict[Call, range] = {}
            for group in pending:
                for rows, request in self._requests(table, group, joins and self._may_join):
                    if isinstance(request, str):
                        results.append(Result(rows, request))
                    else:
                        calls[Call(next(self._ids), request, False)] = rows
            self._shared.stats = BatchStats()  # nobody reads them, so they must not grow
            self._shared.submit(list(calls))
            pending = []
            for call, rows in calls.items():
                outcome = self._wait_for(call)
                if len(rows) == 1:
                    results.append(Result(rows, outcome))
                elif isinstance(outcome, str):
                    pending += _split(rows)
                elif _has_plain_rows(outcome, len(rows)):
                    results.append(Result(rows, outcome))
                else:
                    self._may_join = False
                    pending.append(rows)
        return sorted(results, key=lambda result: result.rows.start)

    def _wait_for(self, call: Call) -> Response | str:
        is_first_step = True
        while call.outcome is None:
            if is_first_step or not self._info.uses:  # a pipeline takes steps even while one of its models hangs
                self._on_step()
            is_first_step = False
            self._shared.turn()
        return call.outcome.message if isinstance(call.outcome, V2Error) else call.outcome

    def _requests(self, table: pa.Table, rows: range, joins: bool) -> Iterator[tuple[range, Request | str]]:
        """Yields requests that cover these rows, and the error of each row that cannot be made into one."""
        try:
            tensors = self._tensors(table.slice(rows.start, len(rows)))
            self._request(tensors, slice(1))  # a parameter may be refused
        except (Mismatch, V2Error) as error:
            if len(rows) == 1:
                yield rows, str(error)
                return
            for part in _split(rows):
                yield from self._requests(table, part, joins)
            return
        specs = self._inputs
        if joins and all(tensor.name not in specs or specs[tensor.name].fits(tensor.shape) for tensor in tensors):
            yield rows, self._request(tensors, slice(None))
        else:
            for place, row in enumerate(rows):
                yield range(row, row + 1), self._request(tensors, slice(place, place + 1))

    def _tensors(self, table: pa.Table) -> list[Tensor]:
        if PROBLEM in table.column_names and table[PROBLEM].null_count < len(table):
            raise Mismatch(table[PROBLEM][0].as_py())
        made = [
            to_tensor(name, table.select(columns), self._inputs.get(name), self._task.decimal_comma)
            for name, columns in self._feeds.items()
        ]
        return [tensor for tensor in made if tensor]

    def _request(self, tensors: list[Tensor], rows: slice) -> Request:
        inputs = {}
        for tensor in tensors:
            data, spec = tensor.data[rows], self._inputs.get(tensor.name)
            if not self._info.batched and not (spec and len(spec.shape) == data.ndim):
                data = data[0, ...]  # with no axis of rows, the cell is the whole tensor
            inputs[tensor.name] = Tensor(tensor.name, tensor.datatype, data, from_json=tensor.from_json)
        request = Request(inputs, None, dict(self._task.parameters))
        take_extensions(request, "", self._info)
        request.layout = tuple((name, each.datatype, each.shape, each.from_json) for name, each in inputs.items())
        return request

    def _choose_schema(self, results: list[Result]) -> pa.Schema:
        answered = [(len(rows), outcome.outputs) for rows, outcome in results if isinstance(outcome, Response)]
        types = {}
        for name in dict.fromkeys([*self._outputs, *(name for _, outputs in answered for name in outputs)]):
            seen = [(count, outputs[name]) for count, outputs in answered if name in outputs]
            spec = self._outputs.get(name)
            has_rows = self._info.batched and all(array.shape[:1] == (count,) for count, array in seen)
            types[self._task.prefix + name] = output_type(spec, [array for _, array in seen], has_rows)
        if self._task.prefix + ERROR in types:
            raise ScoreError(f"the model has an output named {ERROR!r}, which is the column for failures: rename it")
        return pa.schema({**types, self._task.prefix + ERROR: pa.string()})

    def _as_columns(self, result: Result, schema: pa.Schema) -> Iterator[list[pa.Array]]:
        """Yields the result's rows, as an array for each column."""
        rows, outcome = result
        found = {}
        if isinstance(outcome, str):
            found[self._task.prefix + ERROR] = pa.array([outcome])
        else:
            for name, output in outcome.outputs.items():
                column = self._task.prefix + name
                try:
                    found[column] = fit_output(output, len(rows), schema.field(column).type)
                except (KeyError, pa.ArrowException):
                    for single in _singles(rows, outcome) if len(rows) > 1 else [Result(rows, _misfit(name, output))]:
                        yield from self._as_columns(single, schema)
                    return
        yield [found[field.name] if field.name in found else pa.nulls(len(rows), field.type) for field in schema]


def _singles(rows: range, joined: Response) -> Iterator[Result]:
    for place, row in enumerate(rows):
        outputs = {name: array[place : place + 1] for name, array in joined.outputs.items()}
        yield Result(range(row, row + 1), Response(outputs))


def _misfit(name: str, output: Array) -> str:
    return (
        f"output {name!r}, of {output.dtype} {list(output.shape)}, does not fit the columns that the first rows "
        "gave: declare it in the handler's `outputs`, with encoding='base64' for bytes that are not text"
    )


def _has_only_forward(handler: Handler) -> bool:
    """`prepare` and `finish` see a whole request, so they could mix its rows."""
    hooks = ("prepare", "finish")
    return all(name not in vars(handler) and getattr(type(handler), name) is getattr(Handler, name) for name in hooks)


def _has_plain_rows(outcome: Response, rows: int) -> bool:
    """A ragged output is padded to the request's longest row, so it differs from what each row gets alone."""
    outputs = outcome.outputs
    return all(array.shape[:1] == (rows,) and name + LENGTHS_SUFFIX not in outputs for name, array in outputs.items())


def _agree(joined: Response, alone: list[Response]) -> bool:
    if any(single.outputs.keys() != joined.outputs.keys() for single in alone):
        return False
    for name, array in joined.outputs.items():
        for row, single in enumerate(alone):
            ours, theirs = widen(array[row : row + 1] if len(alone) > 1 else array), widen(single.outputs[name])
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                return False
            is_close = ours.dtype.kind == "f" and np.allclose(ours, theirs, 1e-3, 1e-4, equal_nan=True)
            if not (is_close or np.array_equal(ours, theirs)):
                return False
    return True


def _cut(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _split(rows: range) -> list[range]:
    return _cut(rows, -(-len(rows) // _SPLIT_WAYS))
