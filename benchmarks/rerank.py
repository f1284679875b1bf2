"""Reranking, beside sentence-transformers' CrossEncoder behind Triton's Python backend. `make bench` runs it too."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from sentence_transformers import CrossEncoder

from v2serve.archives import writer

from . import load, workloads
from .installs import ROOT, install
from .processes import Family, free_ports
from .report import spread, table
from .servers import CORES, OURS, add_triton_model, start_triton, start_v2serve

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLIENTS, DOCUMENTS = 32, 4
# For Triton with and without dynamic batching, the `batch_size`s that the CrossEncoder is given.
_SIZES = {True: (1, 4, 16), False: (1, 2)}

Question = tuple[str, list[str]]


def questions(count: int) -> list[Question]:
    """Queries of 3 to 12 words, each with documents of embed's lengths."""
    random, texts = np.random.default_rng(0), workloads.texts(count * DOCUMENTS)
    return [(" ".join(random.choice(workloads.WORDS, random.integers(3, 13))), texts[n::count]) for n in range(count)]


@dataclass(eq=False)
class Entrant:
    name: str
    family: Family
    port: int
    instances: int = 0
    size: int = 0

    def message(self, query: str, documents: list[str]) -> workloads.Message:
        def tensor(name: str, texts: list) -> dict:
            return {"name": name, "datatype": "BYTES", "shape": np.shape(texts), "data": np.ravel(texts).tolist()}

        body = {"inputs": [tensor("query", [query]), tensor("document", documents)]}
        if self.name != OURS:
            pairs = tensor("x", [[query, document] for document in documents])
            body = {"inputs": [pairs], "parameters": {"batch_size": self.size}}
        return workloads.Message(json.dumps(body).encode(), {"Content-Type": "application/json"})

    def ask(self, asked: list[Question], expected: list[np.ndarray]) -> load.Run:
        """Checks every answer against the library's."""
        return load.by_asyncio(self.port, "json", [self.message(*own) for own in asked], expected, CLIENTS)[0]

    def wait(self, asked: list[Question], expected: list[np.ndarray]) -> None:
        give_up = time.monotonic() + 300
        while not self.ask(asked[:1], expected[:1]).answered:
            if self.family.process.poll() is not None or time.monotonic() > give_up:
                sys.exit(f"{self.name} did not start:\n{self.family.log.read_text()[-3000:]}")
            time.sleep(0.5)
        self.family.wait_until_idle()  # its other instances may still be loading
        self.ask(asked[:16], expected[:16])

    def measure(self, asked: list[Question], expected: list[np.ndarray]) -> dict[str, float]:
        run = self.ask(asked, expected)
        if run.errors:
            sys.exit(f"{self.name} failed {run.errors} requests:\n{self.family.log.read_text()[-3000:]}")
        figures = {"rate": DOCUMENTS * run.answered / run.seconds, "p99": run.p99_ms, "MB": self.family.memory() / 1e6}
        print(self.name, *(f"{name} {value:.0f}" for name, value in figures.items()), flush=True)
        return figures


def start_ours(folder: Path) -> Entrant:
    folder.mkdir()
    archive = writer.pack(writer.Recipe(name="model", handler="rerank", model=MODEL), folder / "store", lambda _: None)
    ports = free_ports(3)
    return Entrant(OURS, start_v2serve(archive.parent, ports, folder), ports[0])


def start_peer(folder: Path, instances: int, batching: bool) -> list[Entrant]:
    """One server, with an entrant for each size."""
    add_triton_model(folder, "model", np.empty((1, 2), object), instances, True, CLIENTS * DOCUMENTS, batching)
    shutil.copy(ROOT / "benchmarks/peers/cross_encoder.py", folder / "repository/model/1/model.py")
    ports, threads = (
        free_ports(3),
        dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, CORES // instances))),
    )
    family = start_triton(install("triton"), folder, ports, threads)
    name = f"Triton, {instances} x {'batched' if batching else 'unbatched'}"
    return [Entrant(f"{name}, batch_size {size}", family, ports[0], instances, size) for size in _SIZES[batching]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=96, help="in each run")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    asked, library = questions(options.requests), CrossEncoder(MODEL, device="cpu")
    work = asked, [library.predict([(query, own) for own in documents], batch_size=1) for query, documents in asked]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as running:
        swept: dict[Entrant, dict[str, float]] = {}
        for instances, batching in ((1, True), (1, False), (2, True), (2, False)):
            entrants = start_peer(Path(scratch, f"{instances}-{batching}"), instances, batching)
            running.callback(entrants[0].family.stop)
            entrants[0].wait(*work)
            swept |= {own: own.measure(*work) for own in entrants}
        ours = start_ours(Path(scratch, "ours"))
        running.callback(ours.family.stop)
        ours.wait(*work)
        # The best two, as one short run can mislead.
        runs: dict[Entrant, list[dict[str, float]]] = {ours: []}
        runs |= {own: [] for own in sorted(swept, key=lambda own: -swept[own]["rate"])[:2]}
        for _ in range(options.rounds):
            for own, figures in runs.items():
                figures.append(own.measure(*work))

    def middle(own: Entrant, figure: str) -> float:
        return median(run[figure] for run in runs[own])

    rows = [[own.name, *(f"{middle(own, figure):.0f}" for figure in ("rate", "p99", "MB"))] for own in runs]
    print(table(["Server", "Pairs a second", "p99 ms", "MB"], rows))
    best = max(runs.keys() - {ours}, key=lambda own: middle(own, "rate"))
    ratios = [own["rate"] / other["rate"] for own, other in zip(runs[ours], runs[best], strict=True)]
    least = min(figures["MB"] for own, figures in swept.items() if own.instances == 2)
    print(f"\nThroughput, to that of {best.name}: {spread(ratios)}.")
    print(f"Memory, to Triton's least with two instances ({least:.0f} MB): {middle(ours, 'MB') / least:.2f}.")


if __name__ == "__main__":
    main()
