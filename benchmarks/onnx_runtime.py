"""Served models, beside ONNX Runtime called directly on the same cores. It runs with loopback as its only network."""

import argparse
import importlib
import os
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers

from devtools import made_up
from devtools.ports import free_ports
from devtools.ray_cluster import run_without_network
from v2serve.archives.hub import download

from . import load, workloads
from .peers.models import MINILM
from .servers import CORES, pack, start_v2serve
from .tables import divide, spread, table

MINILM_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
CLIENTS = 32
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}

Feeds = list[dict[str, np.ndarray]]


@dataclass
class Case:
    name: str
    model: str
    messages: list[workloads.Message]
    expected: list[np.ndarray]
    session: Any
    feeds: Callable[[int], Feeds]
    """Gives the same rows as ONNX Runtime's inputs, in batches of a size."""

    def direct_rate(self, size: int, seconds: float) -> float:
        feeds, rows, started = self.feeds(size), 0, time.perf_counter()
        while not rows or time.perf_counter() < started + seconds:
            for feed in feeds:
                self.session.run(None, feed)
            rows += len(self.messages)
        return rows / (time.perf_counter() - started)


def open_session(file: Path) -> Any:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = CORES
    return runtime.InferenceSession(file, options)


def resnet_case(folder: Path, count: int) -> Case:
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **_RESNET_18)).eval()
    file, images = folder / "resnet18.onnx", torch.rand(count, 3, 224, 224)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (images[:1],), file, input_names=["x"], dynamic_axes={"x": {0: "rows"}}, dynamo=False)
    session = open_session(file)

    def feeds(size: int) -> Feeds:
        return [{"x": batch.numpy()} for batch in images.split(size)]

    messages = [workloads.encode(feed["x"], "binary") for feed in feeds(1)]
    return Case("ResNet-18 in ONNX", str(file), messages, [session.run(None, f)[0] for f in feeds(1)], session, feeds)


def minilm_case(name: str, texts: list[str]) -> Case:
    """ONNX Runtime is given tokens, sorted by length so that it pads little. The server is sent texts, unsorted."""
    folder = download(MINILM_IN_ONNX)[0]
    session, tokenizer = open_session(folder / "onnx/model.onnx"), transformers.AutoTokenizer.from_pretrained(folder)
    in_order = sorted(texts, key=lambda text: len(text.split()))

    def tokens(batch: list[str]) -> dict[str, np.ndarray]:
        return dict(tokenizer(batch, padding=True, return_tensors="np"))

    def feeds(size: int) -> Feeds:
        return [tokens(in_order[start : start + size]) for start in range(0, len(texts), size)]

    means = [session.run(None, tokens([text]))[0][0].mean(0) for text in texts]
    messages = [workloads.encode(np.array([text], object), "binary", "text") for text in texts]
    return Case(name, MINILM, messages, [mean / np.linalg.norm(mean) for mean in means], session, feeds)


def measure(case: Case, folder: Path, rounds: int, seconds: float) -> list[str]:
    def ask(count: int | None = None, seconds: float = 0) -> load.Run:
        return load.by_asyncio(ports[0], "binary", case.messages[:count], case.expected[:count], CLIENTS, seconds)[0]

    sizes = [size for size in _BATCH_SIZES if size <= len(case.messages)]
    size = max(sizes, key=lambda size: case.direct_rate(size, 0))
    ports, ours, direct = free_ports(3), [], []
    server = start_v2serve(pack(folder, {}, model=case.model), ports, folder)
    try:
        give_up = time.monotonic() + 120
        while not ask(1).answered:
            if not server.is_running() or time.monotonic() > give_up:
                sys.exit(f"{case.name} did not start:\n{server.log_tail()}")
            time.sleep(0.5)
        server.wait_until_idle()
        ask()
        for _ in range(rounds):
            run = ask(seconds=seconds)
            if run.errors:
                sys.exit(f"{case.name} failed {run.errors} requests:\n{server.log_tail()}")
            ours.append(run.rate)
            direct.append(case.direct_rate(size, seconds / 2))
    finally:
        server.stop()
    return [case.name, f"{median(ours):.1f}", f"{median(direct):.1f}", str(size), spread(divide(ours, direct))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each run")
    parser.add_argument("--rows", type=int, default=32, help="different inputs of each case")
    parser.add_argument("--only", choices=("resnet", "mixed", "long"))
    options = parser.parse_args()
    if len(socket.if_nameindex()) > 1 or not os.environ.get("ORT_DISABLE_TELEMETRY"):
        for model in (MINILM, MINILM_IN_ONNX):
            download(model)
        sys.exit(run_without_network([sys.executable, "-m", "benchmarks.onnx_runtime", *sys.argv[1:]]).returncode)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        long = [" ".join(np.random.default_rng(seed).choice(made_up.WORDS, 126)) for seed in range(options.rows)]
        cases: dict[str, Callable[[], Case]] = {
            "resnet": lambda: resnet_case(Path(scratch), options.rows),
            "mixed": lambda: minilm_case("MiniLM, texts of mixed lengths", made_up.texts(4 * options.rows)),
            "long": lambda: minilm_case("MiniLM, texts of 128 tokens", long),
        }
        chosen = [options.only] if options.only else list(cases)
        rows = [measure(cases[name](), Path(scratch, name), options.rounds, options.seconds) for name in chosen]
    print(table(["Model", "Served, rows a second", "ONNX Runtime", "Its batch size", "Ratio"], rows))


if __name__ == "__main__":
    main()
