"""Ends the processes that a worker has started once it has gone, even those that have left its session. Linux only."""

import ctypes
import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress

import psutil

_SET_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_FAMILY = "V2SERVE_WORKER_PID"
# One that forks as fast as it is killed is given up on.
_MAX_ROUNDS = 20


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes this process's child, not init's."""
    _control(_SET_CHILD_SUBREAPER, 1)


def found_family() -> None:
    """For a new worker. Its group and its environment both mark its descendants, as each can be shed."""
    if sys.platform == "linux":
        os.setpgid(0, 0)
        os.environ[_FAMILY] = str(os.getpid())
        _control(_SET_DEATH_SIGNAL, signal.SIGKILL)


def end_all_but(workers: Collection[int]) -> None:
    """Kills this process's descendants, but for these workers and their own."""
    for _ in range(_MAX_ROUNDS):
        doomed = []
        for child in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if child.pid not in workers and not _is_of(child, workers):
                    doomed += [child, *child.children(recursive=True)]
        alive = False
        for process in doomed:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    alive = True
        if not alive:
            return


def _is_of(process: psutil.Process, workers: Collection[int]) -> bool:
    with suppress(psutil.Error):
        if process.environ().get(_FAMILY) in [str(pid) for pid in workers]:
            return True
    return os.getpgid(process.pid) in workers


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
