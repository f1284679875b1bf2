"""A server as a family of processes: its start, its cost and its end."""

import itertools
import os
import random
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Below the range from which Linux serves port 0 and outgoing connections, which would take a port before a slow
# server has bound it. The start is random so that runs side by side stay apart.
_PORTS = range(10_000, 32_768)
_turns = itertools.count(random.SystemRandom().randrange(len(_PORTS)))


def free_ports(count: int) -> list[int]:
    """Each call goes on from the last, as the ports of a server that is still starting look free."""
    candidates = (_PORTS[turn % len(_PORTS)] for turn in itertools.islice(_turns, len(_PORTS)))
    return list(itertools.islice(filter(_is_free, candidates), count))


def _is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


class Family:
    def __init__(self, command: list[object], folder: Path, env: dict[str, str] | None = None) -> None:
        self.log = folder / "log.txt"
        with self.log.open("wb") as log:
            environment = {**os.environ, **(env or {})}
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait_for_banner(self) -> None:
        """v2serve prints it once its models are loaded."""
        give_up = time.monotonic() + 300
        while "Metrics  http" not in (log := self.log.read_text()):
            assert self.process.poll() is None and time.monotonic() < give_up, log
            time.sleep(0.1)
        assert "did not load" not in log, log

    def members(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:2]) for member in self.members())

    def memory(self) -> int:
        """Bytes in RAM, with each shared page and each mapped file counted once, whoever else maps it."""
        private = 0
        files: dict[str, int] = {}
        for member in self.members():
            rollup = dict(
                line.split(":") for line in Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()[1:]
            )
            private += sum(int(rollup[key].split()[0]) for key in ("Pss_Anon", "Pss_Shmem")) * 1024
            for mapped in member.memory_maps():
                if mapped.path.startswith("/") and not mapped.path.startswith(("/dev/", "/memfd:")):
                    files[mapped.path] = max(files.get(mapped.path, 0), mapped.rss - mapped.anonymous)
        return private + sum(files.values())

    def wait_until_idle(self) -> None:
        """Requests that a load generator left behind must not be charged to the next run."""
        for _ in range(300):
            before = self.cpu_seconds()
            time.sleep(0.2)
            if self.cpu_seconds() - before < 0.025:
                return

    def stop(self) -> None:
        if self.process.poll() is not None:
            with suppress(ProcessLookupError):  # what it left behind when it crashed
                os.killpg(self.process.pid, signal.SIGKILL)
            return
        members = self.members()
        os.killpg(self.process.pid, signal.SIGTERM)
        for survivor in psutil.wait_procs(members, timeout=8)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
        self.process.wait()
