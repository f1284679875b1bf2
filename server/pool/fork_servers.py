"""Starts the fork servers that models share, and each model's forker from the one that suits it."""

import asyncio
import os
import socket
import sys
from collections.abc import Collection
from pathlib import Path

from v2serve.common.archive_info import READY_MADE
from v2serve.server.ipc.forking import ForkRequest

from .backend import Deployment
from .children import Children
from .forker_handle import Parent

_THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "RAYON")]


class ForkServers:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._servers: dict[tuple[Path | None, tuple[str, ...]], Parent] = {}
        """By the folder of a model's own packages, and by what the server imports beyond torch."""

    @property
    def pids(self) -> list[int]:
        return [pid for server in self._servers.values() for pid in server.pids]

    def start_forker(self, deployment: Deployment) -> Parent:
        imports, threads = _imports_of(deployment), deployment.plan.threads
        request = ForkRequest(
            folder=os.fsencode(deployment.model.folder),
            preloads=bool(imports),
            environment={name: os.environ.get(name, str(threads)) for name in _THREAD_VARIABLES} if threads else {},
        )
        return self._server(deployment.packages, imports).fork_parent(request)

    async def end_all_but(self, packages: Collection[Path | None]) -> None:
        unused = [self._servers.pop(key) for key in list(self._servers) if key[0] not in packages]
        await asyncio.gather(*(server.end() for server in unused))

    def _server(self, packages: Path | None, imports: tuple[str, ...]) -> Parent:
        server = self._servers.get((packages, imports))
        if not (server and server.is_alive):
            server = self._server(packages, ()).fork_parent(ForkRequest()) if imports else self._spawn(packages)
            self._servers[packages, imports] = server
        return server

    def _spawn(self, packages: Path | None) -> Parent:
        environment = dict(os.environ)
        if "OMP_NUM_THREADS" not in environment:
            environment.setdefault("OPENBLAS_NUM_THREADS", "1")  # each worker sets its own number
        # A worker runs in its model's folder, where a relative entry would mean something else.
        paths = [packages, *environment.get("PYTHONPATH", "").split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-u", "-P", "-m", "v2serve.server.worker.fork_server", str(theirs.fileno())]
            child = self._children.spawn(
                command, pass_fds=[theirs.fileno()], cwd=self._children.scratch, env=environment
            )
        return Parent(ours, child)


def _imports_of(deployment: Deployment) -> tuple[str, ...]:
    """Names the large imports that the model needs. Models share a fork server only if they need the same."""
    # These imports may ask for CUDA, which would not survive the fork. Only on Linux is a fork after them safe.
    if deployment.plan.gpus or sys.platform != "linux":
        return ()
    model, imports = deployment.model, []
    if model.info.handler in READY_MADE:
        imports.append("module" if model.info.handler == "module" else "transformers")
    if any(model.folder.glob("*.pt2")):
        imports.append("torch.export")
    return tuple(imports)
