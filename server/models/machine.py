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

    @classmethod
    def detect(cls, root: Path = Path("/")) -> "Machine":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory = psutil.virtual_memory().total
        for group in _control_groups(root):
            quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
            if len(quota) == 2:  # rounded down: a thread too many is throttled in the middle of a forward
                cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
            memory = min([memory, *_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")])
        return cls(cores, memory, _count_gpus())


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, in either version of cgroups."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, own = line.split(":", 2)
        for mount in {controllers, *controllers.split(",")}:
            for group in (Path(own), *Path(own).parents):
                yield root / "sys/fs/cgroup" / mount / group.relative_to("/")


def _numbers(*files: Path) -> list[int]:
    """Nothing where a file is missing, or says that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _count_gpus() -> int:
    if not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd") or shutil.which("nvidia-smi")):
        return 0
    # Only torch knows what its build and CUDA_VISIBLE_DEVICES allow, and the front does not import it.
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    words = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return int(words[-1]) if words and words[-1].isdecimal() else 0
