"""Measures the RAM that the server's processes take, with each shared page counted once."""

import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import psutil

_FIELD = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
_MAPPED_FILE = re.compile(rb" (/.*)\n(?:.*\n){1,3}?Rss: +(\d+) kB\n(?:.*\n)+?Anonymous: +(\d+)")
_SHARED_MEMORY = (b"/dev/", b"/memfd:", b"/SYSV")
# Listing a process's mapped files is slow, so an earlier list serves until they have changed by this much.
_FILE_BYTES_NOTICED = 16 << 20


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
    shared: int
    """The anonymous memory that other processes map too."""
    share_of_shared: int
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
        for pid in chain(shared_pids, *models):
            if pid not in descendants:  # Its fork server has died, so it no longer descends from the front.
                with suppress(psutil.Error):
                    orphan = psutil.Process(pid)
                    descendants |= {process.pid: process for process in (orphan, *orphan.children(recursive=True))}
        for process in descendants.values():
            with suppress(psutil.Error):
                parents[process.pid] = process.ppid()
                children[parents[process.pid]].append(process.pid)

        def with_descendants(tops: Sequence[int]) -> list[int]:
            pids = list(dict.fromkeys(tops))
            for pid in pids:
                pids += [child for child in children[pid] if child not in pids]
            return pids

        shared = {pid: self._read(pid) for pid in (os.getpid(), *shared_pids)}
        # A process's share of its fork server's pages stays when it ends, so that counts for the server.
        inherited: Counter[int] = Counter()
        for server_pid in sorted(shared_pids, key=lambda pid: parents.get(pid) in shared_pids):
            forked, server = with_descendants([server_pid]), shared[server_pid]
            for pid in set(forked) - set(shared):
                inherited[pid] = min(server.share_of_shared, server.shared // len(forked))
        uses = []
        for pids in map(with_descendants, models):
            handles = [descendants[pid] for pid in pids if pid in descendants]
            resident, processes = resident_bytes(handles), {pid: self._read(pid) for pid in pids}
            size = sum(max(0, process.proportional - inherited[pid]) for pid, process in processes.items())
            size += _counted_once([process.files for process in processes.values()], of_libraries=False)
            uses.append(ModelUse(size, size + sum(each.given_back for each in processes.values()), handles, resident))
        self._files = {pid: files for pid, files in self._files.items() if pid in parents or pid in shared}
        size = _counted_once([files for _, files in self._files.values()], of_libraries=True)
        size += sum(process.proportional for process in shared.values()) + inherited.total()
        return Measurement(size, uses, time.thread_time() - started)

    def _read(self, pid: int) -> _Process:
        folder = Path(f"/proc/{pid}")
        try:
            text = (folder / "smaps_rollup").read_bytes() + (folder / "status").read_bytes()
            found = {name.decode(): int(number) << 10 for name, number in _FIELD.findall(text)}
            listed_at, files = self._files.get(pid, (0, {}))
            if abs(found["RssFile"] - listed_at) > _FILE_BYTES_NOTICED:
                files = _mapped_files((folder / "smaps").read_bytes())
                self._files[pid] = found["RssFile"], files
            return _Process(
                proportional=found["Pss_Anon"] + found["Pss_Shmem"],
                shared=max(0, found["Anonymous"] - found["Private_Dirty"]),
                share_of_shared=max(0, found["Pss_Anon"] - found["Private_Dirty"]),
                given_back=found["VmHWM"] - found["VmRSS"],
                files=files,
            )
        except (OSError, KeyError):  # The process has ended, or the system is not Linux 5.3 or later.
            private = 0
            with suppress(psutil.Error):
                private = psutil.Process(pid).memory_full_info().uss
            return _Process(private, 0, 0, 0, {})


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
