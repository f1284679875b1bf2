"""Prints docs/commands.md from the commands' own help. `make docs` runs it."""

import typer
from typer.cli import get_docs_for_click

from .main import app


def page() -> str:
    command = typer.main.get_command(app)
    text = get_docs_for_click(obj=command, ctx=typer.Context(command), name="v2serve", title="Commands")
    return f"{text}<!-- `make docs` writes this page from the help texts in cli/. -->\n"


if __name__ == "__main__":
    print(page(), end="")
