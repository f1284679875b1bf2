"""Puts this checkout and the kit on Python's path, with nothing installed, and runs the check."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .kit import ROOT, unpack

with tempfile.TemporaryDirectory() as scratch:
    paths, triton = unpack(Path(scratch))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.check", *([f"--triton={triton}"] if triton else [])]
    sys.exit(subprocess.run([*command, *sys.argv[1:]], cwd=ROOT, env=environment).returncode)
