"""The command reference."""

import typer

from support import ROOT
from v2serve.cli.main import app
from v2serve.cli.reference import page


def test_the_page_is_current():
    assert (ROOT / "docs/commands.md").read_text() == page(), "run make docs"


def test_every_option_has_a_sentence_of_help():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            assert parameter.hidden or (parameter.help or "").partition("  [")[0].endswith("."), (name, parameter.name)
