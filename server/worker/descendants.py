"""Ends the processes that a worker has started once it has gone, even those that have left its session. Linux only."""

import ctypes
import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress

import psutil

_SET_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_WORKER_VARIABLE = "V2SERVE_WORKER_PID"
# The killing stops after this many rounds, as a process may fork as fast as it is killed.
_MAX_ROUNDS = 20


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes this process's child, not init's."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def mark_descendants() -> None:
    """Marks a new worker's descendants by their environment, as they can leave its process group."""
    if sys.platform == "linux":
        os.environ[_WORKER_VARIABLE] = str(os.getpid())
        _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)


def has_descendants() -> bool:
    """Whether this worker has started a process that still runs, even one that its forker has adopted."""
    worker = psutil.Process()
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with suppress(psutil.Error, OSError):
            is_its = process.ppid() == worker.pid or _descends_from(process, [worker.pid])
            if is_its and process != worker and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def end_all_but(workers: Collection[int]) -> None:
    """Kills this process's descendants, except these workers and their descendants."""
    for _ in range(_MAX_ROUNDS):
        doomed = []
        for child in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if child.pid not in workers and not _descends_from(child, workers):
                    doomed += [child, *child.children(recursive=True)]
        alive = False
        for process in doomed:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    alive = True
        if not alive:
            return


def _descends_from(process: psutil.Process, workers: Collection[int]) -> bool:
    with suppress(psutil.Error):
        if process.environ().get(_WORKER_VARIABLE) in [str(pid) for pid in workers]:
            return True
    return os.getpgid(process.pid) in workers


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
