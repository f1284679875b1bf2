"""The `v2serve` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from v2serve.archives.errors import ArchiveError
from v2serve.envelopes import V2Error
from v2serve.server.options import StartError

from .bench.command import bench
from .infer import infer
from .manifest import manifest
from .pack import pack
from .serve import serve
from .start import start
from .status import load, release, status, unload

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (serve, pack, start, infer, status, load, unload, release, bench, manifest):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("v2serve"))
        raise typer.Exit


@app.callback()
def _top(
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
