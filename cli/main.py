"""The `v2serve` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from v2serve.archives.errors import ArchiveError
from v2serve.envelopes import V2Error
from v2serve.server.options import StartError

from .bench.command import bench
from .download import download
from .infer import infer
from .manifest.command import manifest
from .option_groups import Command
from .pack import pack
from .score import score
from .serve import serve
from .start import start
from .status import load, release, status, unload

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Command] = {
    "Serve one model, with nothing packed.": serve,
    "Write a model archive.": pack,
    "Serve a store of models.": start,
    "Send one request.": infer,
    "Run a model over every row of a table.": score,
    "Show what a running server is doing.": status,
    "Load a model, or roll it back.": load,
    "Unload a model.": unload,
    "Undo a rollback and other saved changes.": release,
    "Find what limits a model's throughput.": bench,
    "Print Kubernetes manifests, with or without KServe.": manifest,
    "Fill a folder with a Hugging Face model.": download,
}
for summary, command in _COMMANDS.items():
    app.command(short_help=summary)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("v2serve"))
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve PyTorch models over the KServe V2 protocol."""


def main() -> None:
    try:
        app(prog_name="v2serve")
    except (ArchiveError, StartError, V2Error) as error:
        sys.exit(f"error: {error}")
