"""Decides which columns feed which inputs, and converts between Arrow's columns and V2's tensors."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from v2serve.envelopes.datatypes import DATATYPES, DTYPES, FLOATS, Array, objects, widen
from v2serve.envelopes.errors import Mismatch, show
from v2serve.envelopes.messages import Tensor
from v2serve.envelopes.outputs import to_array
from v2serve.envelopes.signature import Spec

from .errors import ScoreError
from .formats import CONTENT, PATH, PROBLEM

ERROR = "error"
Feeds = dict[str, list[str]]
"""The columns of each input. Several columns are the elements of its row."""


@dataclass(frozen=True)
class Task:
    """What is asked of the model for each row."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's choice of a column for an input, or of several with commas between."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    """This goes before the name of each column that is added."""
    decimal_comma: bool = False
    hint: str = ""
    """This is added to the message about a missing column."""

    def feeds(self, inputs: Mapping[str, Spec], table_columns: list[str]) -> Feeds:
        """Empty `inputs` are undeclared: the model then gets the chosen columns, or else all."""
        names = [name for name in table_columns if name not in (PROBLEM, CONTENT)]
        feeds = {}
        for name, chosen in self.columns.items():
            if inputs and name not in inputs:
                raise ScoreError(f"--column {name}={chosen}: the model has no such input, only {list(inputs)}")
            wanted = [chosen] if _find(chosen, names) else chosen.split(",")
            feeds[name] = [self._require(column, names, f"--column {name}={chosen}") for column in wanted]
        if CONTENT in table_columns:
            return _file_feeds(inputs, feeds)
        if not inputs:
            return feeds or {name: [name] for name in names}
        for name, spec in inputs.items():
            if name not in feeds and (not spec.optional or _find(name, names)):
                feeds[name] = [self._require(name, names, f"the model's input {name!r}", name)]
        if not feeds:
            first = next(iter(inputs))
            self._require(first, names, f"the model takes one of {list(inputs)}", first)
        return feeds

    def check_clashes(self, outputs: Iterable[str], table_columns: Collection[str]) -> None:
        """Letter case does not set two columns apart, as many readers of tables ignore it."""
        taken = {name.casefold() for name in table_columns}
        for name in outputs:
            if (self.prefix + name).casefold() in taken:
                raise ScoreError(
                    f"the table has a column {self.prefix + name!r}, and the results need that name too: "
                    "rename it, or give the results' columns a prefix, as in --prefix out_"
                )

    def _require(self, wanted: str, names: list[str], context: str, input: str = "") -> str:
        found = _find(wanted, names)
        if not found:
            cure = f"Choose one with --column {input}=COLUMN. " if input else ""
            raise ScoreError(f"{context}: the table has no column {wanted!r}, only {names}. {cure}{self.hint}".strip())
        return found


def _find(wanted: str, names: list[str]) -> str | None:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if len(alike) > 1:
        raise ScoreError(f"{wanted!r} could be any of the columns {alike}: choose one with --column")
    return alike[0] if alike else None


def _file_feeds(inputs: Mapping[str, Spec], chosen: Feeds) -> Feeds:
    """The input that is given the column `path` gets each file's bytes."""
    if chosen:
        return {name: [CONTENT] for name in chosen}
    takers = [name for name, spec in inputs.items() if spec.datatype == "BYTES" and spec.encoding != "utf-8"]
    required = [name for name, spec in inputs.items() if not spec.optional]
    if inputs and (len(takers) != 1 or required not in ([], takers)):
        raise ScoreError(
            f"the rows are files, but the model's inputs are {list(inputs)}: "
            f"if one of them takes a file's bytes, name it with --column INPUT={PATH}"
        )
    return {takers[0] if inputs else "data": [CONTENT]}


def to_tensor(name: str, table: pa.Table, spec: Spec | None, decimal_comma: bool = False) -> Tensor | None:
    """Makes one input of the table's rows. Returns None if it is optional and they leave it empty.

    Raises Mismatch if a row is bad, or if the rows differ in shape.
    """
    arrays, is_text = [], False
    for column_name, chunked in zip(table.column_names, table.columns, strict=True):
        column = chunked.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        try:
            if spec and spec.datatype != "BYTES" and _is_text(column.type):
                column = _parse_numbers(column, spec.datatype, decimal_comma)
            if spec and spec.optional and table.num_columns == 1 and column.null_count == len(column):
                return None
            array, is_text = _to_numpy(column)
        except (Mismatch, pa.ArrowException) as error:
            raise Mismatch(f"column {column_name!r}: {error}") from None
        arrays.append(array)
    try:
        data = np.stack(arrays, axis=1) if len(arrays) > 1 else arrays[0].copy()  # a handler may write to it
    except ValueError:
        raise Mismatch(f"the columns {table.column_names} differ in shape") from None
    row_shape = spec.shape[1:] if spec else []
    if data.ndim <= 2 and row_shape and -1 not in row_shape and data.size == len(data) * math.prod(row_shape):
        data = data.reshape(len(data), *row_shape)  # a flat row fills the declared shape, as in V2's JSON
    return Tensor(name, DATATYPES[data.dtype], data, from_json=is_text)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _parse_numbers(column: pa.Array, datatype: str, decimal_comma: bool) -> pa.Array:
    """A cell of text holds a number, or a list of them as JSON."""
    texts = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    try:
        if pc.any(pc.starts_with(texts, "[")).as_py():
            return pa.array([text and json.loads(text) for text in texts.to_pylist()])
        if decimal_comma:
            if pc.any(pc.match_substring(texts, ".")).as_py():
                raise Mismatch(f"with --decimal-comma, the point in {show(column[0].as_py())} has no clear meaning")
            texts = pc.replace_substring(texts, ",", ".")
        if datatype in FLOATS:
            return texts.cast(pa.float64())
        whole = pc.replace_substring_regex(texts, r"\.0*$", "")
        return whole.cast({"BOOL": pa.bool_(), "UINT64": pa.uint64()}.get(datatype, pa.int64()))
    except (ValueError, OverflowError, RecursionError, pa.ArrowException):
        cell = column[0].as_py() or ""
        cure = (
            ". If that comma is a decimal one, give --decimal-comma" if re.fullmatch(r"\s*-?\d+,\d+\s*", cell) else ""
        )
        raise Mismatch(f"expected {datatype} values, as a number or a JSON list, got {show(cell)}{cure}") from None


def _to_numpy(column: pa.Array) -> tuple[Array, bool]:
    """Also returns whether the elements are text. An input for files then reads them as base64."""
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return column.to_numpy_ndarray(), False
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    shape = [len(column)]
    while _is_list(column.type) and not column.null_count:
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) > 1:
            raise Mismatch("its lists differ in length")
        shape.append(lengths[0] if lengths else 0)
        column = column.flatten()
    kind = column.type
    if column.null_count:
        raise Mismatch("a value is missing")
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return column.cast(pa.float64()).to_numpy().reshape(shape), False
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.to_numpy(zero_copy_only=False).reshape(shape), False
    if pa.types.is_struct(kind):
        return to_array(column.to_pylist()).reshape(shape), False
    if pa.types.is_temporal(kind):
        raise Mismatch(f"V2 has no datatype for {kind}")
    return objects(column.cast(pa.large_binary()).to_pylist()).reshape(shape), _is_text(kind)


def to_arrow(rows: Array, kind: pa.DataType | None = None) -> pa.Array:
    """Makes a column with one value for each entry of the first axis. Further axes become nested lists."""
    flat = widen(rows).reshape(-1)
    column = pa.array(flat.tolist() if flat.dtype == object else flat)
    for axis in reversed(range(1, rows.ndim)):
        offsets = np.arange(math.prod(rows.shape[:axis]) + 1) * rows.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    if kind is None or column.type == kind:
        return column
    if not rows.size and rows.ndim > 1 and _is_list(kind):
        return pa.array(rows.tolist(), kind)
    if _depth(column.type) != _depth(kind) or (flat.dtype == object) != _holds_bytes(kind):
        raise pa.ArrowInvalid(f"it is {column.type}")
    return column.cast(kind)


def fit_output(output: Array, rows: int, kind: pa.DataType) -> pa.Array:
    """The output of a request of so many rows, as a column. A lone row's output need not have an axis of rows."""
    has_rows = output.shape[:1] == (rows,) and output.ndim > _depth(kind)
    return to_arrow(output if has_rows else output[np.newaxis], kind)


def output_type(spec: Spec | None, seen: Sequence[Array], has_rows: bool) -> pa.DataType:
    """Chooses a column's type, from the output's declaration and from what it was for the first rows."""
    if spec is None:
        samples = [array if has_rows else array[np.newaxis] for array in seen if array.size] or [np.zeros((1, 0))]
        types = [pa.schema({"": to_arrow(sample).type}) for sample in samples]
        try:
            return pa.unify_schemas(types, promote_options="permissive")[0].type
        except pa.ArrowException:
            return types[0][0].type
    if spec.datatype != "BYTES":
        kind = pa.from_numpy_dtype(widen(np.empty(0, DTYPES[spec.datatype])).dtype)
    elif spec.encoding == "base64" or any(isinstance(item, bytes) for array in seen for item in array.flat):
        kind = pa.binary()
    else:
        kind = pa.string()
    for _ in spec.shape[int(has_rows) :]:
        kind = pa.list_(kind)
    return kind


def _depth(kind: pa.DataType) -> int:
    return 1 + _depth(kind.value_type) if _is_list(kind) else 0


def _holds_bytes(kind: pa.DataType) -> bool:
    return _holds_bytes(kind.value_type) if _is_list(kind) else kind in (pa.string(), pa.binary())


def serialize(table: pa.Table) -> bytes:
    """Pickling a slice would copy the whole table that it was cut from."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def deserialize(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
