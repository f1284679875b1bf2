"""The cores, memory and GPUs that this process may use: the container's, not the node's."""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    gpus: int
    gpu_problem: str = ""
    """Why the GPU that the machine has cannot be used."""
    gpu_memory: tuple[int, ...] = ()
    """The bytes of each GPU."""

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Machine":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory = psutil.virtual_memory().total
        for group in _control_groups(root):
            quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
            if len(quota) == 2:  # Round down, as a thread too many is throttled in the middle of a forward.
                cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
            memory = min([memory, *_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")])
        return cls(cores, memory, *_usable_gpus(root))


def _control_groups(root: Path) -> Iterator[Path]:
    """Yields this process's groups and their ancestors, in either version of cgroups."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        for mount in {controllers, *controllers.split(",")}:
            for group in (Path(path), *Path(path).parents):
                yield root / "sys/fs/cgroup" / mount / group.relative_to("/")


def _numbers(*files: Path) -> list[int]:
    """Returns no numbers if a file is missing, or says that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _usable_gpus(root: Path) -> tuple[int, str, tuple[int, ...]]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_gpu(root):
        return 0, "", ()
    # Only torch knows what its build and the driver allow, and the front does not import it.
    done = _run(sys.executable, "-P", "-m", "v2serve.runtime.placement")
    *_, sizes, last = ["", "", *done.stdout.strip().splitlines()]
    count, _, problem = last.partition(" ")
    if count.isdecimal():
        return int(count), problem, tuple(int(size) for size in sizes.split() if size.isdecimal())
    return 0, f"torch's check of it ended with status {done.returncode}: {done.stderr.strip()[-300:]}", ()


def _has_gpu(root: Path) -> bool:
    if any((root / "dev" / name).exists() for name in ("nvidiactl", "kfd")):
        return True
    # An image may hold the program on a machine with no card. A driver that does not match still shows one.
    listed = _run("nvidia-smi", "-L") if shutil.which("nvidia-smi") else None
    return listed is not None and (not listed.returncode or "mismatch" in listed.stdout + listed.stderr)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
