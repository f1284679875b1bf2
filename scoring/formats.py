"""Reads one input file as Arrow tables. A row that cannot be read keeps its place, and says why in `PROBLEM`."""

import csv
import io
import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from v2serve.envelopes.errors import show

from .errors import ScoreError

# These two columns travel with the rows to the model, and are not written out.
PROBLEM, CONTENT = "v2serve:problem", "v2serve:content"
PATH = "path"
_BLOCK_BYTES = 1 << 20
_MAX_CELL_LENGTH = 1 << 28


@dataclass(frozen=True)
class Format:
    """The fields are the command's options for text files."""

    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int = 0
    has_quotes: bool = True

    hint: ClassVar[str] = ""
    """What may have gone wrong, if a column is missing."""

    def survey(self, file: Path) -> tuple[pa.Schema, int]:
        """Returns the file's columns and its count of rows."""
        raise NotImplementedError

    def read(self, file: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        """`schema` is that of all the files together."""
        raise NotImplementedError

    def unify(self, one: pa.Schema, other: pa.Schema) -> pa.Schema:
        if set(one.names) != set(other.names):
            raise ScoreError(f"its columns are {other.names}, but an earlier file has {one.names}: score them apart")
        return pa.unify_schemas([one, other], promote_options="permissive")

    def _encoding_of(self, file: Path) -> str:
        with pa.input_stream(file) as stream:
            return self.encoding or json.detect_encoding(stream.read(4))

    def _lines(self, file: Path) -> Iterator[str]:
        with io.TextIOWrapper(pa.input_stream(file), self._encoding_of(file)) as text:
            yield from text


class Parquet(Format):
    def survey(self, file: Path) -> tuple[pa.Schema, int]:
        with pq.ParquetFile(file) as parquet:
            fields = [column.with_nullable(True) for column in parquet.schema_arrow]
            fields += [pa.field(name, pa.string()) for name in _partition(file, parquet.schema_arrow)]
            return pa.schema(fields), parquet.metadata.num_rows

    def read(self, file: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        with pq.ParquetFile(file, buffer_size=_BLOCK_BYTES, pre_buffer=False) as parquet:
            partition = _partition(file, parquet.schema_arrow)
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                rows = min(8192, 1 + group.num_rows * _BLOCK_BYTES // max(1, group.total_byte_size))
                for batch in parquet.iter_batches(rows, row_groups=[index], use_threads=False):
                    table = pa.table(batch)
                    for name, value in partition.items():
                        table = table.append_column(name, pa.repeat(value, len(table)))
                    yield table.select(schema.names).cast(schema)


def _partition(file: Path, stored: pa.Schema) -> dict[str, str]:
    """A partitioned table keeps some columns only in its folders' names, as in year=2024."""
    pairs = [folder.partition("=") for folder in file.parent.parts]
    return {name: value for name, equals, value in pairs if equals and name not in stored.names}


@dataclass(frozen=True)
class Csv(Format):
    """Every cell stays text, so 007 is not turned into 7. The model's signature says which are numbers."""

    hint = "If a title stands above the header, give --skip-rows 1. --delimiter names the separator."
    _block_bytes: dict[Path, int] = field(default_factory=dict, repr=False)
    """A row must fit in one block, but Arrow reads 32 blocks ahead, so they are no larger than they need to be."""

    def survey(self, file: Path) -> tuple[pa.Schema, int]:
        header, delimiter, above = self._header(file)
        self._block_bytes[file] = max(_BLOCK_BYTES, self._longest_row(file, delimiter, above))
        unnamed = {name for name, written in zip(_named(header), header, strict=True) if not written}
        rows = 0
        for table in self._tables(file):
            rows += len(table)
            unnamed = {name for name in unnamed if not pc.any(_is_filled(table[name])).as_py()}
        # A spreadsheet saves the empty columns that it once had. Those with no name and no value are left out.
        return pa.schema({name: pa.string() for name in [*_named(header), PROBLEM] if name not in unnamed}), rows

    def read(self, file: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        return (table.select(schema.names) for table in self._tables(file))

    def _header(self, file: Path) -> tuple[list[str], str, int]:
        """Returns the names, the delimiter, and the count of lines above the header."""
        for above, line in enumerate(self._lines(file)):
            if above >= self.skip_rows and line.strip(',;"\t\n '):
                try:
                    delimiter = self.delimiter or csv.Sniffer().sniff(line, ",;\t|").delimiter
                except csv.Error:  # the table has one column
                    delimiter = "\t" if ".tsv" in file.suffixes else ","
                return [name.strip() for name in next(csv.reader([line], delimiter=delimiter))], delimiter, above
        raise ScoreError("it has no header")

    def _longest_row(self, file: Path, delimiter: str, above: int) -> int:
        """Returns a bound on a row's bytes. Refuses a stray quote, after which Arrow would read many rows as a cell."""
        csv.field_size_limit(_MAX_CELL_LENGTH)
        lines = islice(self._lines(file), above, None)
        reader = csv.reader(lines, delimiter=delimiter, quotechar='"' if self.has_quotes else None, strict=True)
        line = longest = 0
        try:
            for row in reader:
                line, longest = reader.line_num, max(longest, len(delimiter.join(row)))
        except csv.Error as error:
            raise ScoreError(
                f"line {above + line + 1} has a quote that does not end with its cell ({error}): "
                "correct it, or give --no-quotes if quotes in this file are plain text"
            ) from None
        return 4 * (longest + 1)

    def _tables(self, file: Path) -> Iterator[pa.Table]:
        header, delimiter, above = self._header(file)
        names = _named(header)
        check_unique(names)
        misshapen: deque[Any] = deque()
        number = above + 2  # of the next row, as Arrow counts them

        def set_aside(row: Any) -> str:
            misshapen.append(row)
            return "skip"

        def misshapen_rows() -> Iterator[pa.Table]:
            """Yields those that come next in the file."""
            nonlocal number
            while misshapen and misshapen[0].number == number:
                row = misshapen.popleft()
                number += 1
                if row.text.strip(f"{delimiter}\t "):
                    counts = f"{row.actual_columns} cells, and the header has {row.expected_columns}"
                    yield pa.Table.from_pylist([{PROBLEM: f"{file.name}: {show(row.text)} has {counts}"}], schema)

        schema = pa.schema(dict.fromkeys([*names, PROBLEM], pa.string()))
        encoding = self._encoding_of(file).replace("utf-8-sig", "utf-8")  # Arrow itself drops UTF-8's mark
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=self._block_bytes[file],
            skip_rows=above + 1,
            column_names=names,
            encoding=encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=self.has_quotes and '"',
            newlines_in_values=True,
            invalid_row_handler=set_aside,
        )
        with pyarrow.csv.open_csv(file, reading, parsing, pyarrow.csv.ConvertOptions(column_types=schema)) as batches:
            for batch in batches:
                table = pa.table(batch).append_column(PROBLEM, pa.nulls(len(batch), pa.string()))
                while len(table):
                    yield from misshapen_rows()
                    count = min(len(table), misshapen[0].number - number) if misshapen else len(table)
                    yield _without_empty_rows(table.slice(0, count), names)
                    table, number = table.slice(count), number + count
            yield from misshapen_rows()


def _named(header: list[str]) -> list[str]:
    return [name or f"column_{place}" for place, name in enumerate(header, 1)]


def _is_filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.not_equal(pc.utf8_trim_whitespace(column), "")


def _without_empty_rows(table: pa.Table, names: list[str]) -> pa.Table:
    is_filled = _is_filled(table[names[0]])
    for name in names[1:]:
        if pc.all(is_filled).as_py():
            return table
        is_filled = pc.or_(is_filled, _is_filled(table[name]))
    return table.filter(is_filled)


def check_unique(names: list[str]) -> None:
    repeated = sorted({name for name in names if names.count(name) > 1})
    if repeated:
        raise ScoreError(f"it has more than one column named {repeated[0]!r}: rename one")


class JsonLines(Format):
    """Each line is parsed alone. Arrow's reader gives up on the file at one bad line, and turns text into dates."""

    hint = "Each line of the file must be one JSON object."

    def survey(self, file: Path) -> tuple[pa.Schema, int]:
        schema, count = pa.schema({PROBLEM: pa.string()}), 0
        for rows in self._blocks(file):
            names = dict.fromkeys(name for row in rows for name in row)
            found = pa.schema({name: _type_of([row.get(name) for row in rows]) for name in names})
            schema, count = self.unify(schema, found), count + len(rows)
        return schema, count

    def read(self, file: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        for rows in self._blocks(file):
            yield pa.table([_column([row.get(each.name) for row in rows], each.type) for each in schema], schema)

    def unify(self, one: pa.Schema, other: pa.Schema) -> pa.Schema:
        """A column whose values have no common type holds them as JSON text."""
        types = {column.name: column.type for column in one}
        for column in other:
            both = [pa.schema([column]), pa.schema({column.name: types.get(column.name, column.type)})]
            try:
                types[column.name] = pa.unify_schemas(both[::-1], promote_options="permissive")[0].type
            except pa.ArrowException:
                types[column.name] = pa.string()
        return pa.schema(types)

    def _blocks(self, file: Path) -> Iterator[list[dict[str, Any]]]:
        rows, size = [], 0
        for number, line in enumerate(self._lines(file), 1):
            if number > self.skip_rows and line.strip():
                rows.append(_parse_line(line, f"{file.name}, line {number}"))
                size += len(line)
            if size > _BLOCK_BYTES:
                yield rows
                rows, size = [], 0
        yield rows


def _parse_line(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
        if "\\ud" in line or "\\uD" in line:  # JSON can spell half of a surrogate pair, which is not text
            json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        return {PROBLEM: f"{place}: {show(line.strip())} is not valid JSON: {error}"}
    return row if isinstance(row, dict) else {PROBLEM: f"{place}: expected a JSON object, got {show(row)}"}


def _type_of(values: list[Any]) -> pa.DataType:
    try:
        found = pa.array(values).type
    except (pa.ArrowException, OverflowError):
        return pa.string()
    # Parquet cannot store an object that has no keys, and Arrow would take true among floats as 1.0.
    is_lossy = "struct<>" in str(found) or (pa.types.is_floating(found) and bool in map(type, values))
    return pa.string() if is_lossy else found


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        values = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    return pa.array(values, kind)


class Media(Format):
    """An image or a sound is one row."""

    SCHEMA = pa.schema({PATH: pa.string(), CONTENT: pa.large_binary(), PROBLEM: pa.string()})

    def survey(self, file: Path) -> tuple[pa.Schema, int]:
        return self.SCHEMA, 1

    def read(self, file: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        row: dict[str, object] = {PATH: str(file).encode(errors="backslashreplace").decode()}
        try:
            row[CONTENT] = file.read_bytes()
        except OSError as error:
            row[PROBLEM] = f"the file cannot be read: {error.strerror}"
        yield pa.Table.from_pylist([row], schema)


_MEDIA = "jpg jpeg jfif png webp gif bmp tif tiff avif heic ppm pgm wav flac mp3 ogg oga opus m4a aac aif aiff webm"
_BY_SUFFIX: dict[str, type[Format]] = {
    **dict.fromkeys(["parquet", "pq"], Parquet),
    **dict.fromkeys(["csv", "tsv"], Csv),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JsonLines),
    **dict.fromkeys(_MEDIA.split(), Media),
}


def format_of(file: Path) -> type[Format] | None:
    name = file.name.lower()
    found = _BY_SUFFIX.get(name.removesuffix(".gz").rpartition(".")[2])
    return None if name.endswith(".gz") and found not in (Csv, JsonLines) else found
