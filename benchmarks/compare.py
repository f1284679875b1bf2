"""`make bench`: v2serve and its peers, in turn, on the same machine in the same run."""

import argparse
import math
import os
import platform
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from . import load, report, servers, workloads
from .installs import WORK, require_programs
from .peers import models
from .report import CLIENTS, MANY_CLIENTS, Measurement, Results
from .servers import OURS, PEERS, PLAIN_HANDLER, WITH_FINISH, Candidate

# Java compiles what has run often. A count of requests warms a slow server as much as a fast one.
JAVA_WARM_UP_IMAGES = 1500
LEAST_ROUNDS = 3
# `--minutes` is divided among the workloads in these proportions. mlp has the most servers.
TIME_SHARES = {"mlp": 4, "image": 2, "embed": 3}


class Case(NamedTuple):
    candidate: Candidate
    protocol: str
    clients: int = CLIENTS


class Bench:
    """One workload's requests and right answers."""

    def __init__(self, workload: str, folder: Path) -> None:
        self.workload, self.folder = workload, folder
        self.rows = workloads.rows(workload)
        self.model = models.load(workload)
        self.expected = [self.model(row) for row in self.rows]
        self.messages = {
            protocol: [workloads.encode(row, protocol) for row in self.rows] for protocol in workloads.PROTOCOLS
        }

    def start(self, candidate: Candidate) -> None:
        candidate.start(Path(tempfile.mkdtemp(dir=self.folder)))

    def ask(self, case: Case, count: int, seconds: int = 0) -> tuple[load.Run, int]:
        """Sends `count` requests, and more until `seconds` have passed. Checks every answer against plain torch."""
        candidate, protocol, clients = case
        messages = (self.messages[protocol] * count)[:count]
        expected = (self.expected * count)[:count]
        return load.by_asyncio(candidate.port(protocol), protocol, messages, expected, clients, seconds)

    def wait_for(self, candidate: Candidate) -> None:
        case, tree = Case(candidate, "json"), candidate.tree
        give_up = time.monotonic() + 300
        while not self.ask(case, 1)[0].answered:
            if not tree.is_running() or time.monotonic() > give_up or "did not load" in tree.log_tail():
                sys.exit(f"{candidate.name} ({candidate.settings}) did not start:\n{tree.log_tail()}")
            time.sleep(0.5)
        tree.wait_until_idle()  # Its other instances may still be loading.
        self.ask(case, 8)

    def measure(self, case: Case, seconds: int, count: int | None = None) -> Measurement:
        """`count` is the least number of slow requests to send."""
        candidate = case.candidate
        for _ in range(3):
            tree = candidate.tree
            with suppress(psutil.Error, OSError):
                members = tree.members()
                measurement = self._measure_once(case, seconds, count)
                if tree.members() == members and tree.is_running():
                    print(measurement, flush=True)
                    return measurement
            # Triton can crash when a load generator hangs up on it.
            print(f"{candidate.name} ({candidate.settings}) lost a process: restarting it for this run", flush=True)
            tree.stop()
            self.start(candidate)
            self.wait_for(candidate)
        sys.exit(f"{candidate.name} ({candidate.settings}) keeps crashing")

    def _measure_once(self, case: Case, seconds: int, count: int | None) -> Measurement:
        candidate, protocol, clients = case
        tree = candidate.tree
        run, reply_bytes = self.ask(case, 4)
        cpu_before = tree.cpu_seconds()
        if not run.errors:
            run = self._apply_load(case, seconds, count, reply_bytes)
        cpu_seconds = tree.cpu_seconds() - cpu_before
        memory = tree.memory()
        tree.wait_until_idle()
        return Measurement(
            workload=self.workload,
            protocol=protocol,
            server=candidate.name,
            settings=candidate.settings,
            clients=clients,
            rate=run.rate,
            errors=run.errors,
            p50_ms=run.p50_ms,
            p99_ms=run.p99_ms,
            cpu_ms=1e3 * cpu_seconds / max(run.answered, 1),
            memory_mb=memory / 1e6,
        )

    def _apply_load(self, case: Case, seconds: int, count: int | None, reply_bytes: int) -> load.Run:
        candidate, protocol, clients = case
        # Many clients need several requests each, or the run is mostly their first uploads, with the workers idle.
        repeats = 3 if clients > CLIENTS else 1
        if self.workload == "embed":
            return self.ask(case, count or repeats * len(self.rows))[0]
        if self.workload == "image" and protocol == "json":
            return self.ask(case, count or repeats * 2 * clients, seconds)[0]
        port, message = candidate.port(protocol), self.messages[protocol][0]
        if protocol == "grpc":
            return load.by_h2load(port, message, clients, seconds, self.folder, reply_bytes)
        return load.by_wrk(port, [message], clients, seconds, self.folder)

    def model_rate(self) -> float:
        """Returns the rows a second of plain torch on one core with no server, at its best batch size."""
        torch.set_num_threads(1)
        rows = sorted((self.rows * 192)[:192], key=lambda row: len(str(row.flat[0])))
        rates = []
        for size in (1, 8, 32):
            batches = [np.concatenate(rows[start : start + size]) for start in range(0, len(rows), size)]
            started, passes = time.perf_counter(), 0
            while time.perf_counter() - started < 0.5:
                passes += 1
                for batch in batches:
                    self.model(batch)
            rates.append(passes * len(rows) / (time.perf_counter() - started))
        return max(rates)


def sweep(bench: Bench, cases: list[Case], seconds: int, results: Results) -> list[Case]:
    """Tries each case once, which also warms it up, and keeps each server's best two settings.

    Two are kept because one short run can mislead, above all on a Java that is not yet warm.
    """
    tried = {case: bench.measure(case, seconds, 64) for case in cases}
    results.sweep += tried.values()
    places: Counter[tuple[str, str, int]] = Counter()
    kept = set()
    for case in sorted(cases, key=lambda case: tried[case].rate, reverse=True):
        contest = case.candidate.name, case.protocol, case.clients
        places[contest] += 1
        if places[contest] <= 2:
            kept.add(case)
    return [case for case in cases if case in kept]


def in_rounds(bench: Bench, cases: list[Case], options: argparse.Namespace, deadline: float) -> list[Measurement]:
    measurements = []
    for number in range(1, options.rounds + 1):
        started = time.monotonic()
        measurements += [bench.measure(case, options.seconds) for case in cases]
        now = time.monotonic()
        if number >= LEAST_ROUNDS and now + (now - started) > deadline:
            break
    return measurements


def compare(
    bench: Bench, candidates: list[Candidate], options: argparse.Namespace, deadline: float, results: Results
) -> None:
    cases = [
        Case(candidate, protocol)
        for protocol in options.protocols
        for candidate in candidates
        if protocol in candidate.protocols
    ]
    if bench.workload == "mlp" and "json" in options.protocols:
        lone_servers = (OURS, PLAIN_HANDLER, "Triton")
        cases += [Case(candidate, "json", 1) for candidate in candidates if candidate.server in lone_servers]
    cases = sweep(bench, cases, min(2, options.seconds), results)
    for candidate in set(candidates) - {case.candidate for case in cases}:
        candidate.tree.stop()
    for case in cases:
        if "TorchServe" in case.candidate.server:
            bench.measure(case, 4 * options.seconds, JAVA_WARM_UP_IMAGES if bench.workload == "image" else None)
    results.runs += in_rounds(bench, cases, options, deadline)
    if not options.no_overload:  # These runs come last, as they raise the memory that the server holds.
        ours = next(candidate for candidate in candidates if candidate.name == OURS)
        cases = [Case(ours, protocol, clients) for protocol in options.protocols for clients in (CLIENTS, MANY_CLIENTS)]
        results.overload += in_rounds(bench, cases, options, deadline)


def run_workload(workload: str, options: argparse.Namespace, deadline: float, results: Results) -> None:
    candidates = servers.candidates(workload, options.against)
    if options.servers is not None:
        wanted = (OURS, PLAIN_HANDLER, WITH_FINISH, *options.servers)
        candidates = [candidate for candidate in candidates if candidate.server in wanted]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bench = Bench(workload, Path(scratch))
        results.model_rates[workload] = bench.model_rate()
        started: list[Candidate] = []
        try:
            for candidate in candidates:
                bench.start(candidate)
                started.append(candidate)
                if len(started) > 2:  # If all started at once, their start-up timeouts would pass.
                    bench.wait_for(started[-3])
            for candidate in started[-2:]:
                bench.wait_for(candidate)
            compare(bench, candidates, options, deadline, results)
        finally:
            with ThreadPoolExecutor(len(candidates)) as pool:
                list(pool.map(lambda candidate: candidate.tree.stop(), started))


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    versions = ", ".join(f"{name} {version(name)}" for name in ("v2serve", "torch", "transformers"))
    return f"{servers.CORES} cores of {names[0]}; Python {platform.python_version()}, {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=workloads.WORKLOADS, choices=workloads.WORKLOADS)
    parser.add_argument("--protocols", nargs="+", default=workloads.PROTOCOLS, choices=workloads.PROTOCOLS)
    parser.add_argument("--servers", nargs="*", help=f"beside v2serve; default: all. The peers: {', '.join(PEERS)}")
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit, and compare with it in against.md")
    parser.add_argument("--no-overload", action="store_true", help=f"leave out the runs with {MANY_CLIENTS} clients")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help=f"run fewer rounds to end in time, but at least {LEAST_ROUNDS}"
    )
    parser.add_argument("--out", type=Path, default=WORK, help="the folder for the results, the tables and the chart")
    parser.add_argument("--chart", type=Path, help="where to write the chart instead, such as docs/throughput.svg")
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes
    require_programs()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results = Results(describe_machine(), options.against)
    options.out.mkdir(parents=True, exist_ok=True)
    for index, workload in enumerate(options.workloads):
        share = TIME_SHARES[workload] / sum(TIME_SHARES[name] for name in options.workloads[index:])
        now = time.monotonic()
        run_workload(workload, options, now + share * (end - now), results)
        tables = report.write(results, options.out, options.chart)  # An interrupted run keeps what it has measured.
    print(tables)


if __name__ == "__main__":
    main()
