"""Child processes and scratch files that cannot outlive the front, even if it is killed."""

import asyncio
import contextlib
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

# The reaper leads the children's process group, and waits for the front's end of its pipe to close.
_REAPER = 'trap "" TERM INT HUP; read -r _; kill -TERM 0; command -p rm -rf -- "$1"; kill -KILL 0'


class Child:
    def __init__(self, process: subprocess.Popen[Any]) -> None:
        self.process = process
        self._loop = asyncio.get_running_loop()
        self._exited = asyncio.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    async def wait(self) -> int:
        await self._exited.wait()
        return int(self.process.returncode)

    def kill(self) -> None:
        self.process.kill()

    async def end(self) -> int:
        self.kill()
        return await self.wait()

    def _watch(self) -> None:
        self.process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set)


class Children:
    """The children are in a separate process group. A terminal's Ctrl-C misses them, so the front can drain first."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="v2serve-")).resolve()
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "v2serve-reaper", self.scratch], stdin=subprocess.PIPE, process_group=0
        )

    def spawn(self, command: Sequence[str | PathLike[str]], **options: Any) -> Child:
        return Child(subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=self._reaper.pid, **options))

    def close(self) -> None:
        self._reaper.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def back_off(failures: int) -> float:
    """Returns the seconds before the next restart."""
    return min(30.0, 0.1 * 2.0 ** min(failures, 10))
