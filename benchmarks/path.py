"""The data path with the model taken out, beside the released commit. `make bench` runs it after the comparison."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import transformers

from . import load, made_up, released, workloads
from .peers.models import MINILM
from .processes import free_ports
from .report import spread, table
from .servers import start_v2serve
from .workloads import Message

Case = tuple[Path, list[Message], int]
"""The store, the requests and the number of clients."""


def feeders(folder: Path) -> Case:
    handler = str(Path(__file__).with_name("handlers") / "sleeper.py")
    store = made_up.pack(folder, handler, None, {"minWorkers": 1, "feeders": 12})
    return store, [workloads.encode(workloads.rows("mlp")[0], "binary")], 128


def embedding(folder: Path) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM, model_max_length=256)
    store = made_up.pack(folder, "embedding", made_up.bert(folder / "model", made_up.TINY_BERT, tokenizer), {})
    return store, [workloads.encode(row, "json") for row in workloads.rows("embed")], 32


def image(folder: Path) -> Case:
    store = made_up.pack(folder, "image", made_up.patch_classifier(folder / "model"), {})
    return store, [workloads.encode(np.array([made_up.jpeg(n)], object), "binary", "image") for n in range(8)], 32


CASES: dict[str, Callable[[Path], Case]] = {case.__name__: case for case in (feeders, embedding, image)}


def measure(name: str, folder: Path, rounds: int, seconds: int) -> list[object]:
    store, messages, clients = CASES[name](folder)
    ports, families = [free_ports(3), free_ports(3)], []
    rates: list[list[float]] = [[], []]
    try:
        for side, own in enumerate(ports):
            (folder / str(side)).mkdir()
            families.append(start_v2serve(store, own, folder / str(side), released.COMMIT if side else None))
        for family in families:
            family.wait_for_banner()
        for _ in range(rounds + 1):  # the first warms up
            for family, own, seen in zip(families, ports, rates, strict=True):
                run = load.by_wrk(own[0], messages, clients, seconds, folder)
                assert not run.errors, family.log.read_text()
                seen.append(run.answered / run.seconds)
                family.wait_until_idle()
    finally:
        for family in families:
            family.stop()
    now, then = (seen[1:] for seen in rates)
    shares = [f", the forward runs {median(seen) / 1000:.0%} of the time" * (name == "feeders") for seen in (now, then)]
    ratios = [ours / theirs for ours, theirs in zip(now, then, strict=True)]
    return [name, f"{median(now):.0f}{shares[0]}", f"{median(then):.0f}{shares[1]}", spread(ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=5)
    options = parser.parse_args()
    rows = []
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, Path(folder), options.rounds, options.seconds))
    print(table(["Case", "Requests a second", f"At {released.COMMIT}", "Ratio (range)"], rows))


if __name__ == "__main__":
    main()
