"""Chooses the process that each of a model's workers is forked from: its template if it has one, or its forker."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from v2serve.common.archive_info import READY_MADE
from v2serve.common.check_marker import died_in_check
from v2serve.server.ipc.forking import ForkRequest

from .backend import Deployment, LoadError
from .fork_servers import ForkServers
from .forker_handle import Forked, Parent

Fork = Callable[[Sequence[int]], Forked]
"""Starts a worker, which is given these descriptors."""


class Forker:
    def __init__(self, deployment: Deployment, servers: ForkServers) -> None:
        self._deployment, self._servers = deployment, servers
        self._forker: Parent | None = None
        self._template: Parent | None = None
        self._may_share = deployment.plan.shares_weights and not deployment.plan.gpus and sys.platform == "linux"
        self._first_worker: Forked | None = None
        self._first_load: asyncio.Future[str] | None = None
        """Set while a worker loads that will leave a template. Its result is that worker's failure, if any."""

    @property
    def pids(self) -> list[int]:
        return [pid for parent in (self._forker, self._template) if parent for pid in parent.pids]

    @property
    def has_template(self) -> bool:
        return self._template is not None and self._template.is_alive

    @asynccontextmanager
    async def starting_worker(self, gpu_id: int | None, worker_count: int) -> AsyncIterator[Fork]:
        """Start the worker inside, and wait for its load. If another is loading for all, this waits for that first."""
        while self._first_load:
            failure = await asyncio.shield(self._first_load)
            if failure:
                raise LoadError(failure)
        # A user's handler may rewrite its weights, and a template would then double the memory of a lone worker.
        is_worthwhile = worker_count > 1 or self._deployment.model.info.handler in READY_MADE
        if self.has_template or not (self._may_share and is_worthwhile):
            yield partial(self._fork, gpu_id)
            return
        self._first_load = first_load = asyncio.get_running_loop().create_future()
        self._first_worker, failure = None, ""
        ours, theirs = socket.socketpair()
        template = Parent(ours, None)
        try:
            with theirs:
                yield partial(self._fork_first, theirs)
            self._may_share = await template.has_started()
            self._template = template
        except LoadError as error:
            if not (self._first_worker and died_in_check(self._deployment.model.folder, self._first_worker.pid)):
                failure = str(error)
            raise
        finally:
            if template is not self._template:
                template.kill()
            self._first_load = None
            first_load.set_result(failure)

    async def close(self) -> None:
        for parent in (self._template, self._forker):
            if parent:
                await parent.end()

    def _fork(self, gpu_id: int | None, descriptors: Sequence[int]) -> Forked:
        parent = self._template if self._template and self.has_template else self._running_forker()
        return parent.fork(ForkRequest(gpu_id=gpu_id), descriptors)

    def _fork_first(self, template_control: socket.socket, descriptors: Sequence[int]) -> Forked:
        request = ForkRequest(leaves_template=True)
        self._first_worker = self._running_forker().fork(request, [*descriptors, template_control.fileno()])
        return self._first_worker

    def _running_forker(self) -> Parent:
        if not (self._forker and self._forker.is_alive):
            self._forker = self._servers.start_forker(self._deployment)
        return self._forker
