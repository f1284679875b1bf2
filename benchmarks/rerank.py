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

from devtools import ROOT, made_up
from devtools.ports import free_ports

from . import load, workloads
from .installs import install
from .processes import ProcessTree
from .servers import OURS, add_triton_model, pack, start_triton, start_v2serve, thread_variables
from .tables import divide, spread, table

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLIENTS, DOCUMENTS = 32, 4
# The CrossEncoder is tried with these values of `batch_size`, with Triton's dynamic batching on and off.
_SIZES = {True: (1, 4, 16), False: (1, 2)}

Question = tuple[str, list[str]]


def questions(count: int) -> list[Question]:
    """Returns queries of 3 to 12 words, each with documents of embed's lengths."""
    random, texts = np.random.default_rng(0), made_up.texts(count * DOCUMENTS)
    return [(" ".join(random.choice(made_up.WORDS, random.integers(3, 13))), texts[n::count]) for n in range(count)]


@dataclass(eq=False)
class Entrant:
    name: str
    tree: ProcessTree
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
        return load.by_asyncio(self.port, "json", [self.message(*question) for question in asked], expected, CLIENTS)[0]

    def wait(self, asked: list[Question], expected: list[np.ndarray]) -> None:
        give_up = time.monotonic() + 300
        while not self.ask(asked[:1], expected[:1]).answered:
            if not self.tree.is_running() or time.monotonic() > give_up:
                sys.exit(f"{self.name} did not start:\n{self.tree.log_tail()}")
            time.sleep(0.5)
        self.tree.wait_until_idle()  # Its other instances may still be loading.
        self.ask(asked[:16], expected[:16])

    def measure(self, asked: list[Question], expected: list[np.ndarray]) -> dict[str, float]:
        run = self.ask(asked, expected)
        if run.errors:
            sys.exit(f"{self.name} failed {run.errors} requests:\n{self.tree.log_tail()}")
        figures = {"rate": DOCUMENTS * run.rate, "p99": run.p99_ms, "MB": self.tree.memory() / 1e6}
        print(self.name, *(f"{name} {value:.0f}" for name, value in figures.items()), flush=True)
        return figures


def start_ours(folder: Path) -> Entrant:
    store = pack(folder, {}, handler="rerank", model=MODEL)
    ports = free_ports(3)
    return Entrant(OURS, start_v2serve(store, ports, folder), ports[0])


def start_peer(folder: Path, instances: int, batching: bool) -> list[Entrant]:
    """Starts one Triton, and returns an entrant for each batch size."""
    add_triton_model(folder, "model", np.empty((1, 2), object), instances, True, CLIENTS * DOCUMENTS, batching)
    shutil.copy(ROOT / "benchmarks/peers/cross_encoder.py", folder / "repository/model/1/model.py")
    ports = free_ports(3)
    tree = start_triton(install("triton"), folder, ports, thread_variables(instances))
    name = f"Triton, {instances} x {'batched' if batching else 'unbatched'}"
    return [Entrant(f"{name}, batch_size {size}", tree, ports[0], instances, size) for size in _SIZES[batching]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=96, help="in each run")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    asked, library = questions(options.requests), CrossEncoder(MODEL, device="cpu")
    work = asked, [library.predict([(query, text) for text in documents], batch_size=1) for query, documents in asked]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as running:
        swept: dict[Entrant, dict[str, float]] = {}
        for instances, batching in ((1, True), (1, False), (2, True), (2, False)):
            entrants = start_peer(Path(scratch, f"{instances}-{batching}"), instances, batching)
            running.callback(entrants[0].tree.stop)
            entrants[0].wait(*work)
            swept |= {entrant: entrant.measure(*work) for entrant in entrants}
        ours = start_ours(Path(scratch, "ours"))
        running.callback(ours.tree.stop)
        ours.wait(*work)
        # The best two settings are kept, as one short run can mislead.
        runs: dict[Entrant, list[dict[str, float]]] = {ours: []}
        runs |= {entrant: [] for entrant in sorted(swept, key=lambda entrant: -swept[entrant]["rate"])[:2]}
        for _ in range(options.rounds):
            for entrant, figures in runs.items():
                figures.append(entrant.measure(*work))

    def middle(entrant: Entrant, figure: str) -> float:
        return median(run[figure] for run in runs[entrant])

    rows = [[entrant.name, *(f"{middle(entrant, figure):.0f}" for figure in ("rate", "p99", "MB"))] for entrant in runs]
    print(table(["Server", "Pairs a second", "p99 ms", "MB"], rows))
    best = max(runs.keys() - {ours}, key=lambda entrant: middle(entrant, "rate"))
    ratios = divide([run["rate"] for run in runs[ours]], [run["rate"] for run in runs[best]])
    least = min(figures["MB"] for entrant, figures in swept.items() if entrant.instances == 2)
    print(f"\nThroughput, to that of {best.name}: {spread(ratios)}.")
    print(f"Memory, to Triton's least with two instances ({least:.0f} MB): {middle(ours, 'MB') / least:.2f}.")


if __name__ == "__main__":
    main()
