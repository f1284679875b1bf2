"""One run of `v2serve score`: tries the first rows, scores the rest, and writes the parts in order."""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from v2serve.archives.reader import UnpackedModel
from v2serve.archives.writer import Recipe

from .chunking import ChunkSize, Span
from .columns import ERROR, Task
from .errors import ScoreError
from .formats import Format
from .local import LocalBackend
from .model_files import fingerprint, open_model
from .parts import Identity, OutputFolder, Part
from .progress import Progress
from .source import Source, find_files
from .worker import Scored

_FIRST_ROWS_BYTES = 256 << 20
# A part holds a tenth of the run's time so far, within these bounds. A kill loses no more than that.
_MIN_PART_SECONDS, _MAX_PART_SECONDS, _PART_BYTES = 2, 60, 32 << 20


@dataclass(frozen=True, kw_only=True)
class Job:
    target: str
    recipe: Recipe
    input: str
    text_options: Format
    task: Task
    out: Path
    format: str
    first_rows: int
    workers: int | None
    ray_address: str | None
    model_store: Path | None = None


@dataclass(frozen=True)
class Summary:
    parts: list[Part]
    kept_rows: int
    """The rows that an earlier run had written."""
    rate: float


class Backend(Protocol):
    workers: int
    on_gpu: bool

    def score(self, span: Span) -> Iterator[Scored]: ...

    def close(self) -> None: ...


def run(job: Job) -> Summary:
    if job.ray_address and not find_spec("ray"):
        raise ScoreError("--ray needs Ray: install v2serve's 'ray' extra (in a clone: pip install '.[ray]')")
    source = Source(find_files(job.input, job.out, _say), job.text_options)
    task = replace(job.task, hint=source.hint)
    task.check_clashes([ERROR], source.columns)
    if task.columns:
        task.feeds({}, source.schema.names)
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="v2serve-"))).resolve()
        model = open_model(job.target, job.recipe, scratch / "model", job.model_store, [job.out, Path(job.input)])
        parameters = json.dumps(task.parameters, sort_keys=True)
        identity = Identity(
            source.fingerprint(),
            fingerprint(model),
            parameters,
            dict(task.columns),
            task.prefix,
            job.format,
            task.decimal_comma,
        )
        out = resources.enter_context(closing(OutputFolder(job.out, identity)))
        kept_rows = out.rows
        progress = resources.enter_context(closing(Progress(kept_rows, source.rows)))
        if kept_rows < source.rows:
            if kept_rows:
                _say(f"going on after the {kept_rows:,} rows that {job.out} has")
            backend = resources.enter_context(closing(_open_backend(job, model, task, source, kept_rows)))
            _write_parts(_score(job, source, backend, out, progress), out)
        out.mark_done()
        return Summary(out.record.parts, kept_rows, progress.rate)


def _open_backend(job: Job, model: UnpackedModel, task: Task, source: Source, kept_rows: int) -> Backend:
    if job.ray_address:
        from .on_ray import RayBackend  # Ray is an extra

        return RayBackend(job.ray_address, model, task, source, job.workers, _say)
    is_one_chunk = not kept_rows and source.rows <= job.first_rows
    return LocalBackend(model, task, source, 1 if is_one_chunk else job.workers)


def _score(job: Job, source: Source, backend: Backend, out: OutputFolder, progress: Progress) -> Iterator[Scored]:
    row_bytes = 1 + source.size // source.rows
    size = ChunkSize(out.record.chunk_rows, row_bytes, backend.workers, backend.on_gpu)

    def count_in(scored: Scored) -> Scored:
        progress.advance(len(scored.table), scored.seconds)
        size.learn(scored, source.rows - progress.done)
        out.record.chunk_rows = size.rows
        return scored

    if not out.record.parts:
        size.rows = min(job.first_rows, source.rows, max(8, _FIRST_ROWS_BYTES // row_bytes))
        (first,) = backend.score(Span(0, size.rows, size, None, max_crashes=max(5, job.first_rows // 20)))
        _check_first_rows(first, source.rows)
        out.record.schema = bytes(first.schema.serialize())
        yield count_in(first)
    if progress.done < source.rows:
        progress.restart_clock()
        schema = pa.ipc.read_schema(pa.py_buffer(out.record.schema))
        yield from map(count_in, backend.score(Span(progress.done, source.rows, size, schema, sys.maxsize)))


def _check_first_rows(first: Scored, total: int) -> None:
    count = len(first.table)
    if len(first.errors) == count:
        (reason, _), *_ = Counter(first.errors.to_pylist()).most_common()
        cure = "\nIf only these rows are bad, raise --first-rows" if count < total else ""
        raise ScoreError(f"the first {count} rows all failed, so the run stops: {reason}{cure}")


def _write_parts(chunks: Iterator[Scored], out: OutputFolder) -> None:
    held: list[Scored] = []
    started_at = written_at = time.monotonic()
    size = 0
    try:
        for scored in chunks:
            held.append(scored)
            size += scored.table.nbytes
            now = time.monotonic()
            seconds = min(max(_MIN_PART_SECONDS, (now - started_at) / 10), _MAX_PART_SECONDS)
            if size >= _PART_BYTES or now - written_at >= seconds:
                ready, held, size, written_at = held, [], 0, now
                _write_part(ready, out)
    finally:
        if held:  # also after Ctrl-C or an error, as these rows are finished
            _write_part(held, out)


def _write_part(chunks: list[Scored], out: OutputFolder) -> None:
    table = pa.concat_tables(scored.table for scored in chunks)
    errors = table.columns[-1]
    failed = len(errors) - errors.null_count
    first_error = ""
    if failed:
        place = pc.index(errors.is_valid(), True).as_py()
        first_error = f"row {out.rows + place + 1}: {errors[place].as_py()[:500]}"
    out.add(table, Part(len(table), failed, sum(scored.truncated for scored in chunks), first_error))


def _say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)
