"""Chooses the process that each of a model's workers is forked from."""

from collections.abc import Sequence

from v2serve.server.ipc.forking import ForkRequest

from .backend import Deployment
from .fork_servers import ForkServers
from .forker_handle import Forked, Parent


class Forker:
    def __init__(self, deployment: Deployment, servers: ForkServers) -> None:
        self._deployment, self._servers = deployment, servers
        self._forker: Parent | None = None

    @property
    def pids(self) -> list[int]:
        return self._forker.pids if self._forker else []

    def fork(self, gpu_id: int | None, descriptors: Sequence[int]) -> Forked:
        if not (self._forker and self._forker.is_alive):
            self._forker = self._servers.start_forker(self._deployment)
        return self._forker.fork(ForkRequest(gpu_id=gpu_id), descriptors)

    async def close(self) -> None:
        if self._forker:
            await self._forker.end()
