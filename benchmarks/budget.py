"""Many models, whose weights are three times the memory budget, called at random."""

import argparse
import http.client
import json
import random
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import numpy as np
import torch

from devtools.ports import free_ports
from v2serve.common.sizes import megabytes, read_size
from v2serve.server.options import STATUS_PATH

from .processes import anonymous_memory_of, mapped_files_of
from .servers import HANDLERS, pack, start_v2serve
from .tables import table

_WIDTH = 256
_SAMPLE_SECONDS, _FILES_SECONDS = 0.1, 20


class Answer(NamedTuple):
    outcome: str
    seconds: float
    load_seconds: float = 0.0


def pack_models(folder: Path, count: int, total_bytes: int) -> dict[str, np.ndarray]:
    """Returns the sum of each row of each model's weights. These are small whole numbers, so answers are exact."""
    draw, row_sums = np.random.default_rng(0), {}
    shares = draw.uniform(0.3, 1.7, count)
    for number, share in enumerate(shares / shares.sum()):
        pattern = draw.integers(-3, 4, (_WIDTH, 64)).astype(np.float32)
        weights = np.tile(pattern, int(share * total_bytes) // pattern.nbytes + 1)
        torch.save(torch.from_numpy(weights), folder / "weights.pt")
        handler = str(HANDLERS / "one_of_many.py")
        pack(folder, {}, name=f"m{number}", handler=handler, model=str(folder / "weights.pt"))
        row_sums[f"m{number}"] = weights.sum(1, dtype=np.float64)
    return row_sums


def call(port: int, path: str, body: object = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        return json.loads(connection.getresponse().read())


def ask(port: int, name: str, row_sums: np.ndarray, draw: random.Random) -> Answer:
    row, started = [draw.randint(-9, 9) for _ in range(_WIDTH)], time.perf_counter()
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, _WIDTH], "data": row}]}
    try:
        reply = call(port, f"/v2/models/{name}/infer", body)
    except (OSError, http.client.HTTPException) as error:
        reply = {"error": repr(error)}
    seconds = time.perf_counter() - started
    if "outputs" not in reply:
        print(f"{name}: {reply}")
        return Answer("lost", seconds)
    outputs = {output["name"]: output["data"][0] for output in reply["outputs"]}
    return Answer("right" if outputs["y"] == row_sums @ row else "wrong", seconds, outputs["load_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--budget", type=read_size, default="1000MB")
    parser.add_argument("--times", type=float, default=3, help="the weights in all, as a multiple of the budget")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, ports = Path(scratch), free_ports(3)
        models = pack_models(folder, options.models, int(options.times * options.budget))
        tree = start_v2serve(folder / "store", ports, folder, more=["--max-memory", options.budget])

        def call_at_random(seed: int, until: float) -> list[Answer]:
            draw, answers = random.Random(seed), []
            while time.monotonic() < until:
                name = draw.choice(list(models))
                answers.append(ask(ports[0], name, models[name], draw))
            return answers

        def call_cold_models() -> list[Answer]:
            cold = [row["name"] for row in call(ports[0], STATUS_PATH)["models"] if not row["is_loaded"]]
            return [ask(ports[0], name, models[name], random.Random(0)) for name in cold[:20]]

        try:
            with ThreadPoolExecutor(options.clients) as threads:
                starting = threads.submit(tree.wait_for_banner)
                peak = peak_until_done(tree.process.pid, [starting])
                starting.result()
                until = time.monotonic() + options.seconds
                clients = [threads.submit(call_at_random, seed, until) for seed in range(options.clients)]
                peak = max(peak, peak_until_done(tree.process.pid, clients))
            answers = [answer for client in clients for answer in client.result()]
            rows = call(ports[0], STATUS_PATH)["models"]
            cold = call_cold_models()
        finally:
            tree.stop()
    outcomes = [answer.outcome for answer in answers + cold]
    waits = [1000 * answer.seconds for answer in answers]
    figures = {
        "Answers: right; wrong; lost": "; ".join(str(outcomes.count(kind)) for kind in ("right", "wrong", "lost")),
        "Loads; evictions": "; ".join(str(sum(row[kind] for row in rows)) for kind in ("loads", "evictions")),
        "The budget": megabytes(options.budget),
        "Peak memory": f"{megabytes(peak)} ({peak / options.budget:.2f} of the budget)",
        "An answer: median; 99th percentile": f"{median(waits):.0f} ms; {quantiles(waits, n=100)[-1]:.0f} ms",
        "A cold model's first answer, alone": f"{1000 * median(answer.seconds for answer in cold):.0f} ms",
        "Its own `load`": f"{1000 * median(answer.load_seconds for answer in cold):.0f} ms",
    }
    print(table(["Figure", "Value"], [list(row) for row in figures.items()]))
    if set(outcomes) != {"right"}:
        raise SystemExit(1)


def peak_until_done(pid: int, work: list[Future[Any]]) -> int:
    """Mapped files are slow to list and hardly change, so they are read seldom, and their highest figure counts."""
    anonymous, files, files_read_at = 0, 0, 0.0
    while not all(future.done() for future in work):
        anonymous = max(anonymous, anonymous_memory_of(pid))
        if time.monotonic() - files_read_at > _FILES_SECONDS:
            files, files_read_at = max(files, mapped_files_of(pid)), time.monotonic()
        time.sleep(_SAMPLE_SECONDS)
    return anonymous + max(files, mapped_files_of(pid))


if __name__ == "__main__":
    main()
