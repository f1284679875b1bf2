"""`make bench`: v2serve and its peers, in turn, on the same machine in the same run."""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from . import load, report, servers, workloads
from .installs import WORK, require_programs
from .peers import models
from .servers import OURS, PEERS, RELEASED, Candidate

CLIENTS = 32
# Java compiles what has run often. So that a slower server is no colder, each gets as many requests.
JAVA_WARM_UP_IMAGES = 1500


class Bench:
    """One workload's requests and right answers."""

    def __init__(self, workload: str, folder: Path) -> None:
        self.workload, self.folder = workload, folder
        self.rows = workloads.rows(workload)
        self.model = models.load(workload)
        self.expected = [self.model(row) for row in self.rows]
        self.messages = {p: [workloads.encode(row, p) for row in self.rows] for p in workloads.PROTOCOLS}

    def ask(
        self, own: Candidate, protocol: str, count: int, clients: int = CLIENTS, seconds: int = 0
    ) -> tuple[load.Run, int]:
        """Sends `count` requests, and more until `seconds` have passed. Checks every answer against plain torch."""
        messages, expected = ((items * count)[:count] for items in (self.messages[protocol], self.expected))
        return load.by_asyncio(own.ports[protocol == "grpc"], protocol, messages, expected, clients, seconds)

    def wait_for(self, own: Candidate) -> None:
        for _ in range(600):
            if own.family.process.poll() is not None:
                break
            if self.ask(own, "json", 1)[0].answered:
                own.family.wait_until_idle()  # its other instances may still be loading
                self.ask(own, "json", 8)
                own.family.wait_until_idle()
                return
            time.sleep(0.5)
        sys.exit(f"{own.server} ({own.settings}) did not start:\n{own.family.log.read_text()[-3000:]}")

    def measure(
        self, own: Candidate, protocol: str, clients: int, seconds: int, count: int | None = None
    ) -> dict[str, Any]:
        """`count` is the least number of slow requests to send."""
        for _ in range(3):
            members = own.family.members()
            with suppress(psutil.Error, OSError):
                row = self._measure_once(own, protocol, clients, seconds, count)
                if own.family.members() == members and own.family.process.poll() is None:
                    return row
            # Triton can crash when a load generator hangs up on it.
            print(f"{own.server} ({own.settings}) lost a process: starting it again, to repeat the run", flush=True)
            own.family.stop()
            own.start(Path(tempfile.mkdtemp(dir=self.folder), "again"))
            self.wait_for(own)
        sys.exit(f"{own.server} ({own.settings}) keeps crashing")

    def _measure_once(
        self, own: Candidate, protocol: str, clients: int, seconds: int, count: int | None
    ) -> dict[str, Any]:
        check, reply_bytes = self.ask(own, protocol, 4)
        port, message = own.ports[protocol == "grpc"], self.messages[protocol][0]
        cpu = own.family.cpu_seconds()
        if check.errors:
            run = check
        elif self.workload == "embed":
            run, _ = self.ask(own, protocol, count or len(self.rows) * (3 if clients > CLIENTS else 1), clients)
        elif self.workload == "image" and protocol == "json":
            # A crowd needs several requests each, or the run is mostly their first uploads, with the workers idle.
            run, _ = self.ask(own, protocol, count or clients * (6 if clients > CLIENTS else 2), clients, seconds)
        elif protocol == "grpc":
            run = load.by_h2load(port, message, clients, seconds, self.folder, reply_bytes)
        else:
            run = load.by_wrk(port, [message], clients, seconds, self.folder)
        cpu, memory = own.family.cpu_seconds() - cpu, own.family.memory()
        own.family.wait_until_idle()
        row = {
            "workload": self.workload,
            "protocol": protocol,
            "server": own.server,
            "settings": own.settings,
            "clients": clients,
        }
        row |= {
            **asdict(run),
            "rate": run.answered / run.seconds,
            "cpu_ms": 1e3 * cpu / (run.answered or 1),
            "memory_mb": memory / 1e6,
        }
        print(
            " ".join(f"{value:.1f}" if isinstance(value, float) else str(value) for value in row.values()), flush=True
        )
        return row

    def model_rate(self) -> float:
        """Rows a second of plain torch on one core with no server, batched or not, whichever is faster."""
        torch.set_num_threads(1)
        rows = sorted((self.rows * 192)[:192], key=lambda row: len(str(row.flat[0])))
        rates = []
        for size in (1, 8, 32):
            batches = [np.concatenate(rows[start : start + size]) for start in range(0, len(rows), size)]
            started, passes = time.perf_counter(), 0
            while time.perf_counter() - started < 1:
                passes += 1
                for batch in batches:
                    self.model(batch)
            rates.append(passes * len(rows) / (time.perf_counter() - started))
        return max(rates)


def compare(bench: Bench, everyone: list[Candidate], options: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    sweep: list[dict[str, Any]] = []
    cases: list[tuple[Candidate, str, int]] = []

    def choose(entrants: list[Candidate], protocol: str, clients: int) -> None:
        """Each server's best two settings: one short run can mislead, above all on a Java that is not yet warm."""
        tried = {own: bench.measure(own, protocol, clients, 2, 64) for own in entrants if protocol in own.protocols}
        sweep.extend(tried.values())
        ranked = sorted(tried, key=lambda own: -tried[own]["rate"])
        for place, own in enumerate(ranked):
            if sum(better.server == own.server for better in ranked[:place]) < 2:
                cases.append((own, protocol, clients))

    for protocol in options.protocols:
        choose(everyone, protocol, CLIENTS)
    if bench.workload == "mlp" and "json" in options.protocols:
        choose([own for own in everyone if own.server in (OURS, RELEASED, "Triton")], "json", 1)
    for own in set(everyone) - {own for own, _, _ in cases}:
        own.family.stop()

    def in_rounds(listed: list[tuple[Candidate, str, int]]) -> list[dict[str, Any]]:
        return [bench.measure(*case, options.seconds) for _ in range(options.rounds) for case in listed]

    for case in cases:
        if "TorchServe" in case[0].server:
            bench.measure(*case, 4 * options.seconds, JAVA_WARM_UP_IMAGES if bench.workload == "image" else None)
    runs = in_rounds(cases)
    # Last, as a crowd raises the memory that the server holds.
    ours = next(own for own in everyone if own.server == OURS)
    crowds = () if options.no_crowd else (CLIENTS, 10 * CLIENTS)
    crowd = in_rounds([(ours, protocol, clients) for protocol in options.protocols for clients in crowds])
    return {"sweep": sweep, "runs": runs, "crowd": crowd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=workloads.WORKLOADS, choices=workloads.WORKLOADS)
    parser.add_argument("--protocols", nargs="+", default=workloads.PROTOCOLS, choices=workloads.PROTOCOLS)
    parser.add_argument(
        "--servers", nargs="*", help=f"beside v2serve; default: all, of which {', '.join(PEERS)} are peers"
    )
    parser.add_argument("--no-crowd", action="store_true", help="leave out the runs with ten times the clients")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=WORK, help="the folder for the results, the table and the chart")
    options = parser.parse_args()
    require_programs()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    cpu = (re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()])[0]
    versions = ", ".join(f"{name} {version(name)}" for name in ("v2serve", "torch", "transformers"))
    machine = f"{len(os.sched_getaffinity(0))} cores of {cpu}; Python {platform.python_version()}, {versions}"
    results: dict[str, Any] = {"machine": machine, "model_rates": {}, "sweep": [], "runs": [], "crowd": []}
    options.out.mkdir(parents=True, exist_ok=True)
    for workload in options.workloads:
        everyone = [
            own
            for own in servers.candidates(workload)
            if options.servers is None or own.server in (OURS, *options.servers)
        ]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            bench = Bench(workload, Path(scratch))
            results["model_rates"][workload] = bench.model_rate()
            try:
                for index, own in enumerate(everyone):
                    own.start(Path(scratch, str(index)))
                    if index % 2:  # two at a time, or their start-up timeouts pass
                        bench.wait_for(everyone[index - 1])
                for own in everyone:
                    bench.wait_for(own)
                for kind, rows in compare(bench, everyone, options).items():
                    results[kind] += rows
            finally:
                with ThreadPoolExecutor(len(everyone)) as pool:
                    list(pool.map(lambda own: own.family.stop(), [own for own in everyone if hasattr(own, "family")]))
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
    print(report.write(results, options.out))


if __name__ == "__main__":
    main()
