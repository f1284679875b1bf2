"""`v2serve score`."""

import codecs
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from v2serve.archives.writer import Recipe

from .pack import ConfigOption, ExtraFilesOption, HandlerOption, ModelFileOption, ModelOption, TrustOption, all_listed
from .typed_requests import typed_parameters

if TYPE_CHECKING:
    from v2serve.scoring.job import Summary

_SOME_ROWS_FAILED, _INTERRUPTED = 3, 130


class OutputFormat(StrEnum):
    parquet = "parquet"
    jsonl = "jsonl"


def score(
    target: Annotated[str, Argument(help="The model: whatever `v2serve serve` takes.")],
    input: Annotated[
        str, Argument(help="A file, folder or quoted pattern of Parquet, JSON lines, CSV, images or sound.")
    ],
    out: Annotated[Path, Option(help="The folder for the results. A run that was stopped goes on in it.")],
    column: Annotated[
        list[str] | None, Option(metavar="INPUT=COLUMN", help="The column for an input, or several with commas.")
    ] = None,
    param: Annotated[list[str] | None, Option("--param", "-p", help="A request parameter, as NAME=VALUE.")] = None,
    format: Annotated[OutputFormat, Option(help="The format of the results.")] = OutputFormat.parquet,
    prefix: Annotated[str, Option(help="Text to put before the name of each column that is added.")] = "",
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or auto for this node's.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="How many copies of the model run.  [default: enough for all cores or GPUs]")
    ] = None,
    first_rows: Annotated[int, Option(min=1, help="Stop if this many rows at the start all fail.")] = 100,
    delimiter: Annotated[str | None, Option(help="A CSV's separator.  [default: the one in its header]")] = None,
    skip_rows: Annotated[int, Option(min=0, help="How many lines stand above a CSV's header.")] = 0,
    decimal_comma: Annotated[bool, Option("--decimal-comma", help="Read 1,5 as one and a half.")] = False,
    no_quotes: Annotated[bool, Option("--no-quotes", help="Read the quotes in a CSV as plain text.")] = False,
    encoding: Annotated[
        str | None, Option(help="A text file's encoding.  [default: UTF-8, or what its byte-order mark says]")
    ] = None,
    handler: HandlerOption = None,
    model: ModelOption = None,
    model_file: ModelFileOption = None,
    config: ConfigOption = None,
    extra_files: ExtraFilesOption = None,
    trust_remote_code: TrustOption = False,
    model_store: Annotated[
        Path | None,
        Option(help="Where a pipeline's models are.  [default: its archive's folder, or else model_store]"),
    ] = None,
) -> None:
    """Run a model over every row of a table, with no server. The exit status is 3 if some rows failed."""
    try:
        from v2serve.scoring import ScoreError, columns, formats, job
    except ImportError as error:
        sys.exit(f"error: {error}")

    recipe = Recipe(
        name="",
        handler=handler,
        model=model,
        model_file=model_file,
        config=config,
        extra_files=all_listed(extra_files),
        trust_remote_code=trust_remote_code,
    )
    wanted = job.Job(
        target=target,
        recipe=recipe,
        input=input,
        text_options=formats.Format(
            _checked_encoding(encoding), _checked_delimiter(delimiter), skip_rows, not no_quotes
        ),
        task=columns.Task(_chosen_columns(column or []), typed_parameters(param or []), prefix, decimal_comma),
        out=out.expanduser(),
        format=format.value,
        first_rows=first_rows,
        workers=workers,
        ray_address=ray,
        model_store=model_store,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        summary = job.run(wanted)
    except (ScoreError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("stopped: the same command goes on from the last finished part", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None
    _report(summary, out)


def _report(summary: "Summary", out: Path) -> None:
    parts = summary.parts
    rows, failed = sum(part.rows for part in parts), sum(part.failed for part in parts)
    truncated = sum(part.truncated for part in parts)
    print(f"{rows:,} rows are in {out}: {rows - failed:,} scored, {failed:,} failed")
    if summary.kept_rows:
        print(f"{summary.kept_rows:,} of them were there from an earlier run")
    if summary.rate:
        print(f"{summary.rate:,.1f} rows/s once the model had loaded")
    if truncated:
        print(f"{truncated:,} were too long for the model and were cut; -p truncate=false makes such rows fail")
    if failed:
        print(f"the first failure is {next(part.first_error for part in parts if part.failed)}")
        raise Exit(_SOME_ROWS_FAILED)


def _chosen_columns(pairs: list[str]) -> dict[str, str]:
    chosen = {}
    for pair in pairs:
        name, _, column = pair.partition("=")
        if not name or not column or name in chosen:
            raise BadParameter(f"--column: expected INPUT=COLUMN, once for each input, got {pair!r}")
        chosen[name] = column
    return chosen


def _checked_delimiter(delimiter: str | None) -> str | None:
    if delimiter in ("\\t", "tab"):
        return "\t"
    if delimiter is not None and not (len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n'):
        raise BadParameter(f"--delimiter: expected one character, or tab, got {delimiter!r}")
    return delimiter


def _checked_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except LookupError:
        raise BadParameter(f"--encoding: expected a name such as utf-8 or cp1252, got {encoding!r}") from None
