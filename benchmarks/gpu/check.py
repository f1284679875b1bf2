"""The GPU tests, then each case on v2serve and on Triton. A test or a promise can fail it, a figure cannot."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.peers.plain_models import Plain
from benchmarks.processes import ProcessTree
from benchmarks.servers import HANDLERS, add_triton_model, pack, start_triton, start_v2serve
from benchmarks.tables import table
from devtools.ports import free_ports

from . import generation, promises
from .cases import Case, bare_rate, decoding_rate, make_cases
from .kit import ROOT
from .load import Load, drive

CLIENTS = 256
MOST_SECONDS = 8 * 60
_CORES = len(os.sched_getaffinity(0))

Figures = tuple[Load, Load]
"""The first is with many clients, and the second with one."""


class Check:
    def __init__(self, folder: Path, small: bool, started: float) -> None:
        self.folder, self.small, self.started = folder, small, started
        self.device, self.dtype = ("cpu", "float32") if small else ("cuda", "float16")
        self.seconds = 1.0 if small else 3.0
        self.cases = make_cases(folder, small)
        self.plain = {case.name: Plain(case.name, case.folder, self.device, self.dtype) for case in self.cases}
        self.notes: list[str] = []

    def ceiling(self, case: Case) -> tuple[float, str]:
        plain = self.plain[case.name]
        rate, size = bare_rate(case, plain, (4, 16) if self.small else (32, 64, 128, 256), self.seconds / 6)
        if case.name == "jpegs" and (decoded := _CORES * decoding_rate(case, plain, self.seconds / 3)) < rate:
            return decoded, f"decoding on {_CORES} cores"
        return rate, f"batches of {size}"

    def measure(self, port: int, case: Case, model: str, name: str) -> Figures:
        requests = [case.request(model, name, row) for row in case.rows]
        many = drive(port, requests, CLIENTS, max(1, _CORES // 4), 1.5 * self.seconds, self.seconds, self.folder)
        return many, drive(port, requests, 1, 1, self.seconds / 3, self.seconds / 3, self.folder)

    def on_v2serve(self) -> dict[str, Figures]:
        place = self.folder / "v2serve"
        # Graphs pay where launching is the limit: for BERT's many small kernels, and for a few images.
        graphs = {} if self.small else {"cuda_graphs": True, "buckets": [1, 4, 16, 32, 48, 64, 96, 128]}
        settings = {"precision": "fp16", "batching": graphs} | ({"minWorkers": 1, "feeders": 2} if self.small else {})
        for kind, model in {case.kind: case.folder for case in self.cases}.items():
            pack(place, settings, name=kind, handler=kind, model=str(model))
        store = pack(place, {"minWorkers": 1, "feeders": 1}, name="faulty", handler=str(HANDLERS / "faulty.py"))
        ports, before = free_ports(3), self._holders()
        tree = start_v2serve(store, ports, place)
        try:
            tree.wait_for_banner()
            print(tree.log.read_text().partition("\nEngine")[0])
            figures = {case.name: self.measure(ports[0], case, case.kind, case.input) for case in self.cases}
            assert not any(load.errors for loads in figures.values() for load in loads), tree.log_tail()
            self.notes.append(self._memory_note(tree, before))
            tolerance = 1e-3 if self.small else 3e-2
            for case in self.cases:
                self.notes.append(promises.same_alone_and_in_a_batch(ports[0], case, self.plain[case.name], tolerance))
            self.notes += [promises.recovers_from_an_assert(ports[0]), promises.recovers_from_no_memory(ports[0])]
            self.notes += [line for line in tree.log.read_text().splitlines() if "running without" in line]
        finally:
            tree.stop()
        return figures

    def on_triton(self, environment: Path) -> dict[str, tuple[Figures, int]]:
        """Returns each case at its best instance count. The best figure for one client may come from another count."""
        best: dict[str, tuple[Figures, int]] = {}
        took = 0.0
        for count in (1, 2) if self.small else (4, 8, 1, 2):
            began = time.monotonic()
            if began + 1.5 * took > self.started + MOST_SECONDS:
                self.notes.append(f"There was no time to try Triton with {count} instances")
                continue
            for name, (many, lone) in self._on_triton(environment, count).items():
                (best_many, best_lone), best_count = best.get(name, ((many, lone), count))
                if many.rate > best_many.rate:
                    best_many, best_count = many, count
                best[name] = (best_many, max(lone, best_lone, key=lambda load: load.rate)), best_count
            took = time.monotonic() - began
        return best

    def _on_triton(self, environment: Path, count: int) -> dict[str, Figures]:
        place, ports = self.folder / f"triton{count}", free_ports(3)
        most_rows = min(128, CLIENTS // count)  # Otherwise one instance takes all, and the others idle.
        for case in self.cases:
            arguments = json.dumps([case.name, str(case.folder), self.device, self.dtype])
            add_triton_model(place, case.name, case.rows[0], count, self.small, most_rows, plain=arguments)
        tree = start_triton(environment, place, ports, {"OMP_NUM_THREADS": str(max(1, _CORES // count))})
        try:
            give_up = min(time.monotonic() + 120, self.started + MOST_SECONDS - 40)
            while tree.is_running() and time.monotonic() < give_up:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{ports[0]}/v2/health/ready"):
                    return {case.name: self.measure(ports[0], case, case.name, "x") for case in self.cases}
                time.sleep(0.5)
            self.notes.append(f"Triton with {count} instances did not start: {tree.log.read_text()[-1500:]}")
            return {}
        finally:
            tree.stop()

    def _holders(self) -> tuple[int, int]:
        """Counts the processes that have a CUDA context, and the bytes in use on the device."""
        if self.small:
            return 0, 0
        listed = subprocess.check_output(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"], text=True)
        free, total = torch.cuda.mem_get_info()
        return len(listed.split()), total - free

    def _memory_note(self, tree: ProcessTree, before: tuple[int, int]) -> str:
        held = f"{len(tree.members())} processes for 3 models hold {tree.memory() / 1e6:.0f} MB of host memory"
        if self.small:
            return held
        contexts, used = (now - then for now, then in zip(self._holders(), before, strict=True))
        return f"{held}. {contexts} of them are on the device (the target is 3, a copy of each), in {used / 1e6:.0f} MB"


def report(check: Check, ceilings: dict, ours: dict[str, Figures], peers: dict[str, tuple[Figures, int]]) -> str:
    rows = []
    for case in check.cases:
        (ceiling, how), (many, lone) = ceilings[case.name], ours[case.name]
        row = [case.title, f"{many.rate:.0f}", f"{ceiling:.0f} ({how})", f"{many.rate / ceiling:.0%}"]
        loads, lone_ms = [many], f"{lone.p50_ms:.1f}"
        if case.name in peers:
            (peer, peer_lone), count = peers[case.name]
            failures = f", {peer.errors} errors" if peer.errors else ""
            row += [f"{peer.rate:.0f} ({count} instances{failures})", f"{many.rate / max(peer.rate, 1e-9):.2f}"]
            loads, lone_ms = [many, peer], f"{lone_ms} (Triton {peer_lone.p50_ms:.1f})"
        else:
            row += ["not measured", ""]
        busy = max(load.generator_busy for load in loads)
        rows.append([*row, lone_ms, f"{busy:.0%}, THE LIMIT" if busy > 0.8 else f"{busy:.0%}"])
    header = ["Case", f"v2serve, {CLIENTS} clients", "Bare", "Share (target 90%)", "Triton", "Ratio (target 1.5)"]
    return table([*header, "One client, p50 ms", "Load generator busy"], rows)


def run_gpu_tests() -> int:
    """Only the files that have a GPU test are collected, as the others import what this machine may lack."""
    files = [file for file in ROOT.glob("tests/**/test_*.py") if re.search(rb"mark\.gpu|\(gpu\b", file.read_bytes())]
    options = ["-q", "-rf", "-m", "gpu", "--continue-on-collection-errors"]
    return subprocess.run([sys.executable, "-m", "pytest", *options, *sorted(files)]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models on the CPU: it shows that the script works")
    parser.add_argument("--triton", type=Path, help="an environment that holds nvidia-pytriton; the kit has one")
    options, started = parser.parse_args(), time.monotonic()
    if not (options.small or torch.cuda.is_available()):
        sys.exit("there is no usable CUDA device: make gpu-check ARGS=--small runs on a CPU")
    hardware = "CPU, with tiny models" if options.small else torch.cuda.get_device_name()
    print(f"{hardware}, {_CORES} cores, torch {torch.__version__}")
    failed = run_gpu_tests()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = Check(Path(scratch), options.small, started)
        ceilings = {case.name: check.ceiling(case) for case in check.cases}
        torch.cuda.empty_cache()
        ours = check.on_v2serve()
        check.notes += generation.measure(Path(scratch), options.small)
        torch.cuda.empty_cache()
        peers = check.on_triton(options.triton) if options.triton else {}
    notes = check.notes
    if not options.triton:
        notes.append("Triton was not run: `make gpu-kit` gathers it")
    print(f"Requests a second\n\n{report(check, ceilings, ours, peers)}\n", *(f"- {note}." for note in notes), sep="\n")
    print(f"It took {time.monotonic() - started:.0f} s.")
    sys.exit("the GPU tests failed" if failed else 0)


if __name__ == "__main__":
    main()
