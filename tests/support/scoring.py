"""Runs `v2serve score`, and reads what it wrote."""

import json
import subprocess
import sys

import pyarrow.parquet as pq

from support import ROOT

DOUBLER = ROOT / "tests/models/unreliable_doubler.py"


def command(*arguments):
    return [sys.executable, "-m", "v2serve.cli", "score", *map(str, arguments)]


def score(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def parts(folder):
    return sorted(folder.glob("part-*"))


def results(folder):
    if any(folder.glob("*.jsonl")):
        return [json.loads(line) for part in parts(folder) for line in part.read_bytes().splitlines()]
    return pq.read_table(folder).to_pylist()


def write_numbers(file, numbers):
    file.write_text("id,n\n" + "".join(f"{place:05},{n}\n" for place, n in enumerate(numbers)))
    return file


def assert_doubled(rows, numbers, failed=()):
    assert [row["id"] for row in rows] == [f"{place:05}" for place in range(len(numbers))]
    assert [place for place, row in enumerate(rows) if row["error"]] == sorted(failed)
    assert [row["double"] for row in rows] == [None if place in failed else 2 * n for place, n in enumerate(numbers)]
