"""The front's side of the processes that fork others, and of each process that they fork."""

import asyncio
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from v2serve.server.ipc.forking import ForkRequest, request_fork

from .children import Child

_EXIT_SECONDS = 2
# The loop holds tasks weakly, and a process that was killed may be let go of before its end is reported.
_following: set[asyncio.Task[int]] = set()


class Parent:
    """A fork server, a forker or a template. It may be sent requests before it runs. Its socket closes at its end."""

    def __init__(self, control: socket.socket, origin: "Child | Parent | None") -> None:
        """If the process never starts, it is because `origin` has ended."""
        self._control, self._origin = control, origin
        self._process: psutil.Process | None = None
        self._is_killed = False
        self._has_answered = asyncio.Event()
        self._status = _keep(asyncio.create_task(self._follow()))

    @property
    def is_alive(self) -> bool:
        return not self._is_killed and self._control.fileno() >= 0

    @property
    def pids(self) -> list[int]:
        return [self._process.pid] if self._process and self.is_alive else []

    def fork(self, request: ForkRequest, descriptors: Sequence[int]) -> "Forked":
        return Forked(self, request_fork(self._control, request, descriptors))

    def fork_parent(self, request: ForkRequest) -> "Parent":
        ours, theirs = socket.socketpair()
        with theirs:
            request_fork(self._control, request, [theirs.fileno()]).close()
        return Parent(ours, self)

    async def has_started(self) -> bool:
        await self._has_answered.wait()
        return self._process is not None

    async def wait(self) -> int:
        return await asyncio.shield(self._status)

    async def end(self) -> None:
        """The process is given a moment to end its descendants."""
        try:
            if self.pids:
                with suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)
                await asyncio.wait([self._status], timeout=_EXIT_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        if self.is_alive:
            self._is_killed = True
            with suppress(OSError):  # one that has not started yet will exit when it finds the socket closed
                self._control.shutdown(socket.SHUT_RDWR)
            if self._process:
                with suppress(psutil.NoSuchProcess):
                    self._process.kill()

    async def _follow(self) -> int:
        loop = asyncio.get_running_loop()
        with self._control, suppress(ConnectionError, psutil.NoSuchProcess):
            self._control.setblocking(False)
            pid = await loop.sock_recv(self._control, 64)
            if pid:
                self._process = psutil.Process(int(pid))
                self._has_answered.set()
                await loop.sock_recv(self._control, 1)
        self._has_answered.set()
        if self._origin and not (self._process or self._is_killed):
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._origin.wait(), _EXIT_SECONDS)
        return -signal.SIGKILL


class Forked:
    """A process that is not the front's child, and so is known only through its parent's report."""

    def __init__(self, parent: "Parent | Forked", report: socket.socket) -> None:
        self._parent, self._report = parent, report
        self._process: psutil.Process | None = None
        self._status = _keep(asyncio.create_task(self._follow()))

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else -1

    @property
    def is_computing(self) -> bool:
        """Whether it runs or waits for a core, at this instant."""
        with suppress(psutil.Error):
            return self._process is not None and self._process.status() == psutil.STATUS_RUNNING
        return False

    @property
    def cpu_seconds(self) -> float:
        """Those of all its threads so far, or 0 once it has gone."""
        with suppress(psutil.Error):
            return sum(self._process.cpu_times()[:2]) if self._process else 0.0
        return 0.0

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
        with suppress(psutil.NoSuchProcess, OSError):
            if self._process:
                self._process.kill()
            else:  # its parent is stuck, or has not started
                self._report.shutdown(socket.SHUT_RDWR)

    async def _follow(self) -> int:
        # The transport gets a copy, as it would detach the socket that `kill` needs.
        lines, writer = await asyncio.open_unix_connection(sock=self._report.dup())
        try:
            pid = await lines.readline()
            if not pid:
                self._parent.kill()  # it can fork nothing more
                return await self._parent.wait()
            with suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(int(pid))
            self._report.close()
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
            self._report.close()
            writer.close()


def _keep(task: asyncio.Task[int]) -> asyncio.Task[int]:
    _following.add(task)
    task.add_done_callback(_following.discard)
    return task
