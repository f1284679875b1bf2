"""The three cases: their models, their requests, and what the hardware could do with no server."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.peers.plain_models import Plain
from devtools import made_up
from v2serve.handlers.ready_made.pictures import DEFAULT_MAX_PIXELS, decode_image
from v2serve.handlers.ready_made.vision.pixels import Pixels

from .load import whole_request


@dataclass
class Case:
    name: str
    title: str
    kind: str
    """The ready-made handler, and the name of its model."""
    input: str
    output: str
    rows: list[np.ndarray]
    """The one-row input of each different request."""
    folder: Path

    def request(self, model: str, name: str, row: np.ndarray) -> bytes:
        message = workloads.encode(row, "binary", name)
        return whole_request(f"/v2/models/{model}/infer", message.headers, message.body)


def make_cases(folder: Path, small: bool) -> list[Case]:
    resnet = made_up.resnet(folder / "resnet", made_up.TINY_RESNET if small else {})
    bert = made_up.bert(folder / "bert", made_up.TINY_BERT if small else {})
    tensors = list(np.random.default_rng(0).standard_normal((8, 1, 3, 224, 224), np.float32))
    files = [np.array([[made_up.jpeg(seed)]], object) for seed in range(8)]
    texts = [np.array([[text]], object) for text in made_up.texts(64 if small else 1024)]
    return [
        Case("tensors", "ResNet-50, tensors", "image", "pixel_values", "score", tensors, resnet),
        Case("jpegs", "ResNet-50, JPEGs", "image", "image", "score", files, resnet),
        Case("texts", "BERT-base, texts", "embedding", "text", "embedding", texts, bert),
    ]


def bare_rate(case: Case, plain: Plain, sizes: tuple[int, ...], seconds: float) -> tuple[float, int]:
    """Returns the bare forward's rows a second at its best batch size, and that size. Texts are sorted by length."""
    rates = {}
    for size in sizes:
        rows = sorted(case.rows, key=lambda row: len(row.item())) if case.name == "texts" else case.rows * size
        count = len(rows) if case.name == "texts" else size
        batches = [plain.prepare(np.concatenate(rows[start : start + size])) for start in range(0, count, size)]
        rates[size] = count * _passes_a_second(
            lambda batches=batches: [plain.forward(batch) for batch in batches][-1].cpu(), seconds
        )
    return max(rates.values()), max(rates, key=rates.__getitem__)


def decoding_rate(case: Case, plain: Plain, seconds: float) -> float:
    """Returns the JPEGs a second that one core decodes and resizes."""
    pixels, threads = Pixels(plain.processor, torch.device("cpu")), torch.get_num_threads()
    torch.set_num_threads(1)
    files = [row.item() for row in case.rows]
    rate = _passes_a_second(
        lambda: [pixels.processed(decode_image(file, DEFAULT_MAX_PIXELS, "")) for file in files], seconds
    )
    torch.set_num_threads(threads)
    return len(files) * rate


def _passes_a_second(run: Callable[[], object], seconds: float) -> float:
    run()
    started, passes = time.perf_counter(), 0
    while not passes or time.perf_counter() - started < seconds:
        run()
        passes += 1
    return passes / (time.perf_counter() - started)
