"""The front's side of a model's forker, and of each process that it forks."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from v2serve.server.ipc.forking import request_fork

from .backend import Deployment
from .children import Child, Children

# The loop holds tasks weakly, and a process that was killed may be let go of before its end is reported.
_following: set[asyncio.Task[int]] = set()


class Forker:
    def __init__(self, deployment: Deployment, children: Children) -> None:
        self._deployment = deployment
        self._children = children
        self._running: tuple[Child, socket.socket] | None = None

    def fork(self, gpu_id: int | None, descriptors: Sequence[int]) -> "Forked":
        if self._running and self._running[0].process.poll() is not None:
            self.close()
        parent, control = self._running = self._running or self._start()
        return Forked(parent, request_fork(control, gpu_id, descriptors))

    def close(self) -> None:
        if self._running:
            self._running[0].kill()  # the forker has already ended what each worker left behind
            self._running[1].close()
            self._running = None

    def _start(self) -> tuple[Child, socket.socket]:
        folder = self._deployment.model.folder
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(folder)]
            command = [sys.executable, "-u", "-P", "-m", "v2serve.server.worker.forker", *arguments]
            options = {"pass_fds": [theirs.fileno()], "cwd": folder, "env": self._environment()}
            return self._children.spawn(command, ends_itself=True, **options), ours

    def _environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        threads = self._deployment.plan.threads
        if threads:
            for library in ("OMP", "MKL", "OPENBLAS", "RAYON"):
                environment.setdefault(f"{library}_NUM_THREADS", str(threads))
        # The worker runs in its model's folder, where a relative entry would mean something else.
        paths = [self._deployment.packages, *environment.get("PYTHONPATH", "").split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
        return environment


class Forked:
    """A process that is not the front's child, and so is known only through its parent's report."""

    def __init__(self, parent: "Child | Forked", report: socket.socket) -> None:
        self._parent = parent
        self._process: psutil.Process | None = None
        self._status = asyncio.create_task(self._follow(report))
        _following.add(self._status)
        self._status.add_done_callback(_following.discard)

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else -1

    async def wait(self) -> int:
        return await asyncio.shield(self._status)

    async def end(self, grace: float = 0) -> int:
        """Kills the process, unless it exits within `grace` seconds."""
        try:
            await asyncio.wait([self._status], timeout=grace)
        finally:
            if not self._status.done():
                self.kill()
        return await self.wait()

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            (self._process or self._parent).kill()  # if there is no process yet, its parent is stuck

    async def _follow(self, report: socket.socket) -> int:
        lines, writer = await asyncio.open_unix_connection(sock=report)
        try:
            pid = await lines.readline()
            if not pid:
                self._parent.kill()  # it can fork nothing more
                return await self._parent.wait()
            with suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(int(pid))
            status = await lines.readline()
            if status:
                return int(status)
            if self._process:  # the forker has died, and nobody would report this one's end
                with suppress(psutil.NoSuchProcess):
                    self._process.kill()
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            return -signal.SIGKILL
        finally:
            writer.close()
