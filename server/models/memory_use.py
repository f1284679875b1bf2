"""Measures the RAM that the server's processes take, with each shared page counted once."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_FIELD = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
_MAPPED_FILE = re.compile(rb" (/.*)\n(?:.*\n){1,3}?Rss: +(\d+) kB\n(?:.*\n)+?Anonymous: +(\d+)")
_SHARED_MEMORY = (b"/dev/", b"/memfd:", b"/SYSV")
# Listing a process's mapped files is slow, so an earlier list serves until they have changed by this much.
_FILE_BYTES_NOTICED = 2 << 20


class ModelUse(NamedTuple):
    size: int
    """What unloading the model would free."""
    peak: int
    """That, and what its processes once held and have given back, as during the load."""
    processes: list[psutil.Process]
    resident: int
    """The `resident_bytes` of those processes, just before they were measured."""


class Measurement(NamedTuple):
    server: int
    """What the front and the fork servers take, with the code of every library that any process has loaded."""
    models: list[ModelUse]
    cpu_seconds: float
    """What the measuring cost."""


class _Process(NamedTuple):
    proportional: int
    """Its share of the memory that is not a file's."""
    lent: int
    """Its share of the anonymous pages that other processes map too."""
    given_back: int
    files: dict[bytes, int]


class MemoryMeter:
    """One thread at a time may call it."""

    def __init__(self) -> None:
        self._files: dict[int, tuple[int, dict[bytes, int]]] = {}

    def measure(self, shared_pids: Sequence[int], models: Sequence[Sequence[int]]) -> Measurement:
        """Each model is given by its topmost processes."""
        started = time.thread_time()
        parents, children = {}, defaultdict(list)
        descendants = {process.pid: process for process in psutil.Process().children(recursive=True)}
        for process in descendants.values():
            with suppress(psutil.Error):
                parents[process.pid] = process.ppid()
                children[parents[process.pid]].append(process.pid)
        shared = {pid: self._read(pid) for pid in (os.getpid(), *shared_pids)}

        def inherited(pid: int) -> int:
            """A process's share of its fork server's pages stays when it ends, so that counts for the server."""
            while pid in parents and pid not in shared:
                pid = parents[pid]
            return shared[pid].lent if pid in shared and pid != os.getpid() else 0

        uses = []
        for tops in models:
            pids = list(dict.fromkeys(tops))
            for pid in pids:
                pids += [child for child in children[pid] if child not in pids]
            handles = [descendants[pid] for pid in pids if pid in descendants]
            resident, processes = resident_bytes(handles), {pid: self._read(pid) for pid in pids}
            size = sum(max(0, process.proportional - inherited(pid)) for pid, process in processes.items())
            size += _counted_once([process.files for process in processes.values()], of_libraries=False)
            uses.append(ModelUse(size, size + sum(each.given_back for each in processes.values()), handles, resident))
        self._files = {pid: files for pid, files in self._files.items() if pid in parents or pid in shared}
        server = _counted_once([files for _, files in self._files.values()], of_libraries=True)
        server += sum(process.proportional for process in shared.values())
        server += sum(inherited(pid) for pid in parents if pid not in shared)
        return Measurement(server, uses, time.thread_time() - started)

    def _read(self, pid: int) -> _Process:
        folder = Path(f"/proc/{pid}")
        try:
            text = (folder / "smaps_rollup").read_bytes() + (folder / "status").read_bytes()
            found = {name.decode(): int(number) << 10 for name, number in _FIELD.findall(text)}
            if pid not in self._files or abs(found["RssFile"] - self._files[pid][0]) > _FILE_BYTES_NOTICED:
                self._files[pid] = found["RssFile"], _mapped_files((folder / "smaps").read_bytes())
            return _Process(
                proportional=found["Pss_Anon"] + found["Pss_Shmem"],
                lent=max(0, found["Pss_Anon"] - found["Private_Dirty"]),
                given_back=found["VmHWM"] - found["VmRSS"],
                files=self._files[pid][1],
            )
        except (OSError, KeyError):  # The process has ended, or the system is not Linux 5.3 or later.
            private = 0
            with suppress(psutil.Error):
                private = psutil.Process(pid).memory_full_info().uss
            return _Process(private, 0, 0, {})


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """This counts shared pages many times, but costs microseconds. It tells when to measure again."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _mapped_files(smaps: bytes) -> dict[bytes, int]:
    files: defaultdict[bytes, int] = defaultdict(int)
    for path, resident, anonymous in _MAPPED_FILE.findall(smaps):
        if not path.startswith(_SHARED_MEMORY):
            files[path] += (int(resident) - int(anonymous)) << 10
    return files


def _counted_once(of_processes: list[dict[bytes, int]], of_libraries: bool) -> int:
    largest: dict[bytes, int] = {}
    for files in of_processes:
        for path, size in files.items():
            if size > largest.get(path, 0):
                largest[path] = size
    python = os.fsencode(os.path.realpath(sys.executable))
    return sum(
        size
        for path, size in largest.items()
        if (path.endswith(b".so") or b".so." in path or path == python) == of_libraries
    )
