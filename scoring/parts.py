"""The output folder: numbered parts that appear whole or not at all, and the record by which a run goes on."""

import base64
import errno
import fcntl
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from v2serve.envelopes.codecs.json_writer import spell_float

from .errors import ScoreError

# Readers of Parquet folders skip names that begin with an underscore or a dot.
RECORD_FILE, _DONE_FILE, _PARTIAL_FILE = "_v2serve.json", "_SUCCESS", ".partial"


class Identity(msgspec.Struct):
    """All that decides a run's results. Runs that differ in it never share a folder."""

    input: str
    model: dict[str, str]
    parameters: str
    columns: dict[str, str]
    prefix: str
    format: str
    decimal_comma: bool = False


class Part(msgspec.Struct):
    rows: int
    failed: int
    truncated: int
    first_error: str
    size: int = 0


class Record(msgspec.Struct):
    identity: Identity
    schema: bytes = b""
    """The columns that are added, which the first rows decided."""
    chunk_rows: int = 0
    parts: list[Part] = []


class OutputFolder:
    """Holds the folder's lock until `close`. Nothing is written to it before the first part."""

    def __init__(self, folder: Path, identity: Identity) -> None:
        self.folder = folder
        self.record = Record(identity)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise ScoreError(f"--out {folder} cannot be used as a folder: {error.strerror}") from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ScoreError(f"another run is writing to {folder}") from None
        (folder / _PARTIAL_FILE).unlink(missing_ok=True)
        if (folder / RECORD_FILE).exists():
            self._resume()
        elif any(not path.name.startswith(".") and path.name != "lost+found" for path in folder.iterdir()):
            raise ScoreError(f"{folder} holds files that no run of `v2serve score` wrote: give --out an empty folder")

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.record.parts)

    def add(self, table: pa.Table, part: Part) -> None:
        """The record names the part before the part appears, so that no part is ever there unknown."""
        write = _write_parquet if self.record.identity.format == "parquet" else _write_json_lines
        path = self._path(len(self.record.parts))
        staged = self.folder / f"{_PARTIAL_FILE}-part"
        try:
            part.size = _write_file(staged, lambda file: write(table, file))
            record = msgspec.structs.replace(self.record, parts=[*self.record.parts, part])
            _write_file(self.folder / _PARTIAL_FILE, lambda file: file.write(msgspec.json.encode(record)))
            os.replace(self.folder / _PARTIAL_FILE, self.folder / RECORD_FILE)
            os.replace(staged, path)
            os.fsync(self._descriptor)
            self.record = record
        except OSError as error:
            cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            raise ScoreError(
                f"{path} could not be written: {cause}. The {self.rows} rows of the finished parts are kept, "
                "and the same command goes on from there"
            ) from None
        finally:
            staged.unlink(missing_ok=True)
            (self.folder / _PARTIAL_FILE).unlink(missing_ok=True)

    def mark_done(self) -> None:
        (self.folder / _DONE_FILE).touch()

    def close(self) -> None:
        os.close(self._descriptor)

    def _path(self, number: int) -> Path:
        return self.folder / f"part-{number:06}.{self.record.identity.format}"

    def _resume(self) -> None:
        cure = "give --out another folder, or delete this one to start again"
        try:
            saved = msgspec.json.decode((self.folder / RECORD_FILE).read_bytes(), type=Record)
        except msgspec.DecodeError as error:
            raise ScoreError(f"{self.folder / RECORD_FILE} is damaged ({error}): {cure}") from None
        changes = _changes(saved.identity, self.record.identity)
        if changes:
            raise ScoreError(f"{self.folder} holds other results, as {' and '.join(changes)} changed since: {cure}")
        present = sorted(self.folder.glob(f"part-*.{saved.identity.format}"))
        for number, path in enumerate(present):
            is_known = path == self._path(number) and number < len(saved.parts)
            if not is_known or path.stat().st_size != saved.parts[number].size:
                raise ScoreError(
                    f"{self._path(number)} is missing or has been changed: put it back, "
                    "or delete it and all later parts to have their rows scored again"
                )
        if len(present) < len(saved.parts):
            (self.folder / _DONE_FILE).unlink(missing_ok=True)
        if present:
            self.record = msgspec.structs.replace(saved, parts=saved.parts[: len(present)])


def _changes(before: Identity, now: Identity) -> list[str]:
    files = sorted({name for name, _ in before.model.items() ^ now.model.items()})
    words = {"input": "the input", "model": f"the model ({', '.join(files[:3])})", "parameters": "the parameters"}
    words |= {"columns": "--column", "prefix": "--prefix", "format": "--format", "decimal_comma": "--decimal-comma"}
    return [word for field, word in words.items() if getattr(before, field) != getattr(now, field)]


def _write_file(path: Path, write: Callable[[BinaryIO], object]) -> int:
    with path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def _write_parquet(table: pa.Table, file: BinaryIO) -> None:
    """Tensors hardly repeat or compress, and trying takes longer than a small model does."""
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    texts = [field.name for field in table.schema if field.type in (pa.string(), pa.large_string())]
    compression = dict.fromkeys(flat, "snappy")
    pq.write_table(table, file, use_dictionary=texts, write_statistics=flat, compression=compression)


def _write_json_lines(table: pa.Table, file: BinaryIO) -> None:
    for batch in table.to_batches(256):
        for row in batch.to_pylist():
            try:
                line = json.dumps(row, ensure_ascii=False, allow_nan=False, default=_as_text)
            except ValueError:
                line = json.dumps(_spell_floats(row), ensure_ascii=False, default=_as_text)
            file.write(f"{line}\n".encode())


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _spell_floats(value: Any) -> Any:
    """JSON has no NaN or infinity. They are written as the server writes them."""
    if isinstance(value, dict):
        return {key: _spell_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_floats(item) for item in value]
    return spell_float(value) if isinstance(value, float) and not math.isfinite(value) else value
