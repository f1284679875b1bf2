"""Runs an earlier commit beside today's code, to compare their speed or to make the archives that users stored."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import ROOT

COMMITS = ("7926569", "ab4db8a")
COMMIT = COMMITS[0]
"""The first release."""
COMMAND = [sys.executable, "-P", "-m", "v2serve.cli"]

_PACK = """
import json, sys
from pathlib import Path
from v2serve.archives import writer
assert writer.__file__.startswith(sys.argv[1]), writer.__file__
for recipe in json.load(sys.stdin):
    paths = {key: Path(recipe[key]) for key in ("config", "model_file") if key in recipe}
    writer.pack(writer.Recipe(**recipe | paths), Path(sys.argv[2]), lambda _: None)
"""


def is_in_history(commit: str = COMMIT) -> bool:
    return subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode == 0


def check_out(folder: Path, commit: str = COMMIT) -> dict[str, str]:
    """Returns the environment variables under which `import v2serve` means that commit."""
    folder.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", "--prefix=v2serve/", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (folder / "v2serve/__init__.py").touch()  # A namespace package would take in today's folders too.
    return {"PYTHONPATH": str(folder)}


def pack(variables: dict[str, str], recipes: list[dict[str, Any]], store: Path) -> None:
    """Packs with the commit whose `variables` came from `check_out`. A recipe holds the fields of its `Recipe`."""
    command = [sys.executable, "-P", "-c", _PACK, variables["PYTHONPATH"], store]
    subprocess.run(command, input=json.dumps(recipes, default=str), text=True, env=os.environ | variables, check=True)
