"""A server with all of its child processes: its start, its cost and its end."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil


def memory_of(pid: int) -> int:
    """Returns a tree's bytes in RAM, with each shared page and each mapped file counted once, whoever else maps it."""
    return anonymous_memory_of(pid) + mapped_files_of(pid)


def anonymous_memory_of(pid: int) -> int:
    total = 0
    for member in _tree(pid):
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


def mapped_files_of(pid: int) -> int:
    files: dict[str, int] = {}
    for member in _tree(pid):
        with suppress(psutil.NoSuchProcess):
            for mapped in member.memory_maps():
                if mapped.path.startswith("/") and not mapped.path.startswith(("/dev/", "/memfd:")):
                    files[mapped.path] = max(files.get(mapped.path, 0), mapped.rss - mapped.anonymous)
    return sum(files.values())


def _tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


class ProcessTree:
    def __init__(self, command: list[object], folder: Path, env: dict[str, str] | None = None) -> None:
        self.log = folder / "log.txt"
        with self.log.open("wb") as log:
            # A benchmark must neither read nor write the user's state folder.
            environment = {**os.environ, "XDG_STATE_HOME": str(folder / "state"), **(env or {})}
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def is_running(self) -> bool:
        return self.process.poll() is None

    def log_tail(self) -> str:
        return self.log.read_text()[-3000:]

    def wait_for_banner(self) -> None:
        """v2serve prints its banner once its models are loaded."""
        give_up = time.monotonic() + 300
        while "Metrics  http" not in self.log.read_text():
            assert self.is_running() and time.monotonic() < give_up, self.log_tail()
            time.sleep(0.1)
        log = self.log.read_text()
        assert "did not load" not in log, log

    def members(self) -> list[psutil.Process]:
        return _tree(self.process.pid)

    def cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:2]) for member in self.members())

    def memory(self) -> int:
        return memory_of(self.process.pid)

    def wait_until_idle(self) -> None:
        """Requests that a load generator left behind must not be charged to the next run."""
        for _ in range(300):
            before = self.cpu_seconds()
            time.sleep(0.2)
            if self.cpu_seconds() - before < 0.025:
                return

    def stop(self) -> None:
        if not self.is_running():
            with suppress(ProcessLookupError):  # A server that crashed may have left children.
                os.killpg(self.process.pid, signal.SIGKILL)
            return
        members = self.members()
        os.killpg(self.process.pid, signal.SIGTERM)
        for survivor in psutil.wait_procs(members, timeout=8)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
        self.process.wait()
