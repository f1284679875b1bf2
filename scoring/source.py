"""The input of a run: its files in order, read as one table."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from v2serve.archives.sources import walk_files

from .errors import ScoreError
from .formats import CONTENT, PROBLEM, Format, JsonLines, Media, check_unique, format_of

_KINDS = ".parquet, .jsonl, .csv, .tsv, an image or a sound"


class Source:
    """Making one reads the files through, so that a damaged one is refused before any model loads."""

    def __init__(self, files: list[Path], options: Format) -> None:
        kind = format_of(files[0])
        assert kind is not None
        self.files = files
        self._format = kind(**asdict(options))
        self.hint = kind.hint
        self._home = Path.cwd()
        self._states = [_state(file) for file in files]
        self._counts = []
        self.schema: pa.Schema = None
        for file in files:
            with _reading(file):
                schema, count = self._format.survey(file)
                check_unique(schema.names)
                is_new = self.schema is not None and schema != self.schema
                self.schema = self._format.unify(self.schema, schema) if is_new else schema
            self._counts.append(count)
        self.rows = sum(self._counts)
        self.size = sum(size for size, _ in self._states)
        if not self.rows:
            raise ScoreError(f"{files[0]} has no rows")

    @property
    def columns(self) -> list[str]:
        return [name for name in self.schema.names if name not in (PROBLEM, CONTENT)]

    def fingerprint(self) -> str:
        """Tables count by their bytes. Images and sounds count by path, size and time, so they are read only once."""
        digest = hashlib.sha256(f"{self._format} {self.columns}".encode())
        for file, state in zip(self.files, self._states, strict=True):
            digest.update(ascii((str(file), state) if isinstance(self._format, Media) else hash_file(file)).encode())
        return digest.hexdigest()

    def chunks(self, start: int, stop: int, size: Callable[[], int]) -> Iterator[pa.Table]:
        """Yields the rows from `start` to `stop`, in tables of as many rows as `size` says at the time."""
        held: list[pa.Table] = []
        held_rows = 0
        for table in self._tables(start):
            held.append(table)
            held_rows += len(table)
            while held_rows >= min(size(), stop - start):
                count, joined = min(size(), stop - start), pa.concat_tables(held)
                yield joined.slice(0, count)
                held, held_rows, start = [joined.slice(count)], held_rows - count, start + count
                if start == stop:
                    return
        raise ScoreError("the input has become shorter while it was being scored")

    def _tables(self, skip: int) -> Iterator[pa.Table]:
        for file, state, count in zip(self.files, self._states, self._counts, strict=True):
            if skip >= count:
                skip -= count
                continue
            with _reading(file):
                for table in self._format.read(file, self.schema):
                    if _state(file) != state:
                        raise ScoreError("it has changed while it was being scored")
                    if skip < len(table):
                        yield table.slice(skip)
                    skip = max(0, skip - len(table))

    def enter_home(self) -> None:
        """Another process calls this before it reads, as the paths may be relative."""
        os.chdir(self._home)


def find_files(pattern: str, out: Path, say: Callable[[str], None]) -> list[Path]:
    """Lists a file, a folder or a pattern, with 2.csv before 10.csv. The output folder is never part of the input."""
    pattern = os.path.expanduser(pattern)
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    if not matches:
        raise ScoreError(f"{pattern}: no such file or folder, and as a pattern it matches nothing")
    files: set[Path] = set()
    for match in map(Path, matches):
        files.update(walk_files(match) if match.is_dir() else [match])
    inside_out = os.path.join(os.path.abspath(out), "")
    by_format: dict[type[Format] | None, list[Path]] = {}
    for file in sorted(files, key=_natural_order):
        if not os.path.abspath(file).startswith(inside_out):
            by_format.setdefault(format_of(file), []).append(file)
    others = by_format.pop(None, [])
    if len(by_format) > 1 and all(file.suffix == ".json" for file in by_format.get(JsonLines, [])):
        others += by_format.pop(JsonLines, [])  # beside other data, these describe it
    if not by_format:
        raise ScoreError(f"{pattern} has no file to score, outside the output folder: expected {_KINDS}")
    first, *rest = by_format.values()
    if rest:
        example = os.path.join(first[0].parent, f"*{first[0].suffix}")
        raise ScoreError(f"{first[0]} and {rest[0][0]} are of different kinds: give a pattern, such as '{example}'")
    if others:
        say(f"leaving out {len(others)} of the files, such as {others[0]}: only {_KINDS} can be scored")
    return first


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _natural_order(file: Path) -> tuple[list[int | str], Path]:
    pieces = re.split(r"([0-9]+)", str(file))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], file


def _state(file: Path) -> tuple[int, int]:
    try:
        status = file.stat()
    except OSError:  # reading it will say why
        return 0, 0
    return status.st_size, status.st_mtime_ns


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (ScoreError, OSError, UnicodeError, pa.ArrowException) as error:
        problem = str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in problem:
            problem = f"it is not UTF-8 ({error}): save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise ScoreError(f"{file}: {problem}") from None
