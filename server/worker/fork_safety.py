"""Whether a process that has loaded a model can be forked: nothing that it holds may be shared by two workers."""

import os
import signal
import stat
import time
from contextlib import suppress
from pathlib import Path

from .threads import stop_openmp

_THREAD_EXIT_SECONDS = 0.5
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Resources:
    """What the process has from the kernel. Make it before the load, to tell what the load has added."""

    def __init__(self) -> None:
        self._descriptors, self._mappings, self._threads = _descriptors(), _shared_mappings(), _threads()
        self._timers = _timers()
        self._offsets: dict[int, int] = {}
        """Of the files that the load has left open for reading."""

    def obstacle(self) -> str:
        """Names what the load has left that a fork would share or lose."""
        for descriptor in _descriptors() - self._descriptors:
            if not _is_only_read(descriptor):
                return f"a file or a connection open ({os.readlink(f'/proc/self/fd/{descriptor}')})"
            self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        if _shared_mappings() - self._mappings:
            return "shared memory, or a file mapped for writing"
        if _timers() - self._timers:
            return "a timer set"
        return "a thread running" if self._has_threads() else ""

    def reopen_files(self) -> None:
        """Gives a forked worker an offset of its own in each file, where the load left it."""
        for descriptor, offset in self._offsets.items():
            with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as file:
                file.seek(offset)
                os.dup2(file.fileno(), descriptor, os.get_inheritable(descriptor))

    def _has_threads(self) -> bool:
        """It first stops the pools that can start again. A thread that is ending is given a moment to do so."""
        if _threads() - self._threads:
            stop_openmp()
            child = os.fork()  # OpenBLAS stops its threads at any fork
            if child == 0:
                os._exit(0)
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
        give_up = time.monotonic() + _THREAD_EXIT_SECONDS
        while _threads() - self._threads and time.monotonic() < give_up:
            time.sleep(0.005)
        return bool(_threads() - self._threads)


def _descriptors() -> set[int]:
    # The listing has a descriptor of its own, which is closed by the time it is looked at.
    return {int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")}


def _is_only_read(descriptor: int) -> bool:
    """Whether it is a plain file that is open for reading, with no lock."""
    fields = dict(line.partition(":")[::2] for line in Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines())
    is_read_only = int(fields["flags"], 8) & os.O_ACCMODE == os.O_RDONLY
    return is_read_only and "lock" not in fields and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _shared_mappings() -> set[bytes]:
    mappings = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
    return {addresses for addresses, rights, *_ in mappings if b"w" in rights and b"s" in rights}


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _timers() -> set[int]:
    return {timer for timer in _TIMERS if signal.getitimer(timer)[0]}
