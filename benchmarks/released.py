"""The released commit, runnable beside today's code: a peer in the benchmark, and the reference for old archives."""

import subprocess
import sys
from pathlib import Path

from .installs import ROOT

COMMIT = "7926569"
COMMAND = [sys.executable, "-P", "-m", "v2serve.cli"]


def is_in_history() -> bool:
    return not subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode


def check_out(folder: Path, commit: str = COMMIT) -> dict[str, str]:
    """Returns the variables under which `import v2serve` means that commit."""
    folder.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", "--prefix=v2serve/", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (folder / "v2serve/__init__.py").touch()  # a namespace package would take in today's folders too
    return {"PYTHONPATH": str(folder)}
