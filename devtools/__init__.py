"""Helpers that the tests and the benchmarks share. None of this is installed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
