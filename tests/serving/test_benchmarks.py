"""The scripts that CI does not time still work, and check their own answers."""

import subprocess
import sys

from support import ROOT


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_gpu_benchmark_on_a_cpu():
    printed = run("benchmarks.gpu", "--device=cpu", "--window=4", "--layers=1", "--seconds=0")
    assert "| module, fp32 |" in printed and "| embedding, fp32 |" in printed
