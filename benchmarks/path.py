"""The data path with the model taken out. `make bench` runs it after the comparison."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import transformers

from devtools import made_up
from devtools.ports import free_ports

from . import load, workloads
from .peers.models import MINILM
from .servers import HANDLERS, pack, start_v2serve
from .tables import divide, spread, table
from .workloads import Message


class Case(NamedTuple):
    store: Path
    messages: list[Message]
    clients: int = 32


def feeders(folder: Path, commit: str | None) -> Case:
    store = pack(folder, {"minWorkers": 1, "feeders": 12}, commit, handler=str(HANDLERS / "sleeper.py"))
    return Case(store, [workloads.encode(workloads.rows("mlp")[0], "binary")], 128)


def embedding(folder: Path, commit: str | None) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM, model_max_length=256)
    model = made_up.bert(folder / "model", made_up.TINY_BERT, tokenizer)
    store = pack(folder, {}, commit, handler="embedding", model=str(model))
    return Case(store, [workloads.encode(row, "json") for row in workloads.rows("embed")])


def image(folder: Path, commit: str | None) -> Case:
    store = pack(folder, {}, commit, handler="image", model=str(made_up.patch_classifier(folder / "model")))
    return Case(store, [workloads.encode(np.array([made_up.jpeg(n)], object), "binary", "image") for n in range(8)])


CASES: dict[str, Callable[[Path, str | None], Case]] = {"feeders": feeders, "embedding": embedding, "image": image}


def measure(name: str, commits: list[str | None], rounds: int, seconds: int) -> list[list[float]]:
    """Returns each commit's requests a second in each round. None stands for today's code."""
    with ExitStack() as stack:
        running = []
        for commit in commits:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            case, ports = CASES[name](folder, commit), free_ports(3)
            tree = start_v2serve(case.store, ports, folder, commit)
            stack.callback(tree.stop)
            tree.wait_for_banner()
            running.append((tree, ports[0]))
        rates: list[list[float]] = [[] for _ in commits]
        for _ in range(rounds + 1):  # The first round warms up.
            for (tree, port), seen in zip(running, rates, strict=True):
                run = load.by_wrk(port, case.messages, case.clients, seconds, folder)
                assert not run.errors, tree.log_tail()
                seen.append(run.rate)
                tree.wait_until_idle()
    return [seen[1:] for seen in rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=5)
    options = parser.parse_args()
    header, commits, rows = ["Case", "Requests a second"], [None], []
    if options.against:
        header.append(f"To {options.against}'s (range)")
        commits.append(options.against)
    for name in options.cases:
        today, *earlier = measure(name, commits, options.rounds, options.seconds)
        figure = f"{median(today):.0f}"
        if name == "feeders":  # Its forward takes 1 ms a row.
            figure += f", the forward runs {median(today) / 1000:.0%} of the time"
        rows.append([name, figure, *(spread(divide(today, rates)) for rates in earlier)])
    print(table(header, rows))


if __name__ == "__main__":
    main()
