"""`v2serve score` beside a sentence-transformers script, a bare forward, ten times the rows, and Ray."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sentence_transformers import SentenceTransformer

from devtools import ROOT, made_up
from devtools.ray_cluster import run_without_network, two_nodes

from .peers.models import build_module
from .tables import table

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_GROUP_ROWS = 100_000


@dataclass
class Run:
    rate: float
    """Rows a second, once the model had loaded."""
    seconds: float
    """The whole command's."""
    peak_bytes: int
    out: Path


def score(folder: Path, *arguments: object) -> Run:
    out = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "v2serve.cli", "score", *map(str, arguments), "--out", str(out)]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
            time.sleep(0.1)
        summary = process.stdout.read()
    rate = re.search(r"([\d,.]+) rows/s", summary)
    assert rate and " 0 failed" in summary, summary
    return Run(float(rate[1].replace(",", "")), time.perf_counter() - started, peak, out)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def embeddings(folder: Path, count: int) -> list[list[str]]:
    """The script and Ray get a sample of the same mix of lengths, to keep the benchmark short."""
    texts = made_up.texts(count)
    pq.write_table(pa.table({"text": texts}), folder / "texts.parquet")
    pq.write_table(pa.table({"text": made_up.texts(count // 6)}), folder / "sample.parquet")
    peer, sample = SentenceTransformer(MINILM, device="cpu"), made_up.texts(count // 20)
    expected = peer.encode(texts[:32])
    rates = {size: len(sample) / seconds_of(partial(peer.encode, sample, batch_size=size)) for size in (8, 16, 32)}
    best = max(rates, key=rates.__getitem__)

    local = score(folder, MINILM, folder / "texts.parquet")
    np.testing.assert_allclose(pq.read_table(local.out)["embedding"][:32].to_pylist(), expected, atol=1e-4)
    inner = [sys.executable, "-m", "benchmarks.scoring", "--on-ray", str(folder / "sample.parquet")]
    on_ray = float(run_without_network(inner, stdout=subprocess.PIPE, cwd=ROOT).stdout.split()[-1])
    return [
        ratio(f"MiniLM, {count:,} texts, rows/s: to the script at batch size {best}", local.rate, rates[best], "≥ 1.5"),
        ratio("The same, with our start-up counted and not the script's", count / local.seconds, rates[best], ""),
        ratio("MiniLM, rows/s: two Ray nodes to one machine, on the same cores", on_ray, local.rate, "≥ 0.8"),
    ]


def tensors(folder: Path, count: int) -> list[list[str]]:
    module = build_module("mlp")
    rows = torch.rand(min(count // 10, _GROUP_ROWS), 256)
    program = torch.export.export(module, (rows[:2],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, folder / "mlp.pt2")

    @torch.inference_mode()
    def forward(size: int) -> None:
        for batch in sample.split(size):
            module(batch)

    sample = rows[:32768]
    forward(512)
    rates = {size: len(sample) / seconds_of(partial(forward, size)) for size in (128, 512, 2048, 8192)}
    best = max(rates, key=rates.__getitem__)

    group = pa.table({"input": pa.FixedSizeListArray.from_arrays(rows.numpy().reshape(-1), 256)})
    runs = []
    for total in (count // 10, count):
        with pq.ParquetWriter(folder / "rows.parquet", group.schema, use_dictionary=False) as writer:
            for _ in range(total // len(group)):
                writer.write_table(group)
        runs.append(score(folder, folder / "mlp.pt2", folder / "rows.parquet"))
    small, large = runs
    return [
        ratio(f"MLP, {count:,} rows, rows/s: to the forward at batch size {best}", large.rate, rates[best], "≥ 0.5"),
        ratio("The same, with our start-up counted", count / large.seconds, rates[best], ""),
        ratio("Ten times the rows: seconds", large.seconds, small.seconds, "≤ 10"),
        ratio("Ten times the rows: peak MB of all processes", large.peak_bytes / 1e6, small.peak_bytes / 1e6, "≤ 1.2"),
    ]


def ratio(what: str, ours: float, reference: float, goal: str) -> list[str]:
    return [what, f"{ours:,.0f}", f"{reference:,.0f}", f"{ours / reference:.2f}", goal]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=20_000, help="0 leaves out the embeddings and Ray")
    parser.add_argument("--rows", type=int, default=1_000_000, help="0 leaves out the tensor model")
    parser.add_argument("--on-ray", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.on_ray:
            with two_nodes(cores_each=max(1, len(os.sched_getaffinity(0)) // 2)) as (cluster, _):
                run = score(folder, MINILM, options.on_ray, "--ray", cluster.address)
            print(run.rate)
            return
        lines = embeddings(folder, options.texts) if options.texts else []
        lines += tensors(folder, options.rows) if options.rows else []
    print(table(["", "Measured", "Reference", "Ratio", "Goal"], lines))


if __name__ == "__main__":
    main()
