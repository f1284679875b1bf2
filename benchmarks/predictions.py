"""One stock archive on `/predictions`, under TorchServe and under v2serve. `make bench` runs it too."""

import argparse
import json
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
from model_archiver import ModelArchiver, ModelArchiverConfig

from devtools import ROOT
from devtools.ports import free_ports

from . import load, workloads
from .peers import models
from .processes import ProcessTree
from .servers import CORES, OURS, start_torchserve, start_v2serve
from .tables import spread, table

PATH = "/predictions/model"
CLIENTS = 32
# TorchServe runs in each of these settings, and v2serve only in the first.
SETTINGS = [
    {"minWorkers": workers, "maxWorkers": workers, "batchSize": size, "maxBatchDelay": 1}
    for workers, size in ((2, 32), (1, 32), (2, 8), (2, 1))
]
_WARM_UP_SECONDS = 12


def start(name: str, settings: dict[str, int], folder: Path) -> tuple[ProcessTree, int]:
    store, config = folder / "store", folder / "model.yaml"
    store.mkdir(parents=True)
    config.write_text(json.dumps(settings))
    handler, code = (str(ROOT / "benchmarks" / file) for file in ("handlers/stock_mlp.py", "peers/models.py"))
    ModelArchiver.generate_model_archive(
        ModelArchiverConfig("model", handler, "1.0", extra_files=code, export_path=str(store), config_file=str(config))
    )
    ports, threads = free_ports(5), {"OMP_NUM_THREADS": str(max(1, CORES // settings["minWorkers"]))}
    if name == OURS:
        return start_v2serve(store, ports, folder), ports[0]
    return start_torchserve(Path(sys.executable).parent, folder, ports, threads), ports[0]


def check(port: int, message: workloads.Message, expected: np.ndarray) -> None:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{PATH}", message.body, message.headers)
    for _ in range(400):
        with suppress(OSError), urllib.request.urlopen(request, timeout=60) as reply:
            np.testing.assert_allclose(json.load(reply), expected, atol=1e-4)
            return
        time.sleep(0.25)
    raise SystemExit("a server did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    row = workloads.rows("mlp")[0]
    message = workloads.Message(json.dumps(row[0].tolist()).encode(), {"Content-Type": "application/json"})
    wanted = [(OURS, SETTINGS[0]), *(("TorchServe", settings) for settings in SETTINGS)]
    running: list[tuple[ProcessTree, int]] = []
    with tempfile.TemporaryDirectory() as scratch:

        def rate(tree: ProcessTree, port: int, seconds: int) -> float:
            run = load.by_wrk(port, [message], CLIENTS, seconds, Path(scratch), PATH)
            assert not run.errors, tree.log.read_text()
            tree.wait_until_idle()
            return run.rate

        try:
            for number, (name, settings) in enumerate(wanted):
                running.append(start(name, settings, Path(scratch, str(number))))
                check(running[-1][1], message, models.load("mlp")(row)[0])
                rate(*running[-1], _WARM_UP_SECONDS)
            rates = np.array([[rate(*server, options.seconds) for server in running] for _ in range(options.rounds)]).T
            memory = [tree.memory() / 1e6 for tree, _ in running]
        finally:
            for tree, _ in running:
                tree.stop()
    rows = [
        [
            *(name, f"{settings['minWorkers']} x {settings['batchSize']}", f"{median(seen):.0f}", f"{size:.0f}"),
            *(spread(list(rates[0] / seen)), f"{memory[0] / size:.2f}"),
        ]
        for (name, settings), seen, size in zip(wanted, rates, memory, strict=True)
    ]
    print(table(["Server", "Workers x batch", "Requests a second", "MB", "Our throughput", "Our memory"], rows))


if __name__ == "__main__":
    main()
