"""The three ports."""

import asyncio
import errno
import socket
import time
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from .grpc_api import make_grpc_server
from .metrics import Metrics
from .options import StartError
from .repository import Repository
from .rest import RestApi

_BACKLOG = 4096


@dataclass(frozen=True)
class Addresses:
    host: str
    http: int
    grpc: int
    metrics: int

    def with_port(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class Listeners:
    def __init__(self, wanted: Addresses, repository: Repository, metrics: Metrics) -> None:
        """Takes the ports first, so that a taken one is reported before any model is loaded."""
        self._sockets = {role: _bind(wanted, role) for role in ("http", "grpc", "metrics")}
        self.addresses = Addresses(wanted.host, *(sock.getsockname()[1] for sock in self._sockets.values()))
        self._metrics = metrics
        self._rest = RestApi(repository)
        self._grpc = make_grpc_server(repository)

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._web = web.Server(
            self._rest, handler_cancellation=True, access_log=None, auto_decompress=False, read_bufsize=1 << 20
        )
        self._http = await loop.create_server(self._web, sock=self._sockets["http"], backlog=_BACKLOG)
        self._scrapes = await loop.create_server(
            web.Server(self._scrape, access_log=None), sock=self._sockets["metrics"]
        )
        self._sockets["grpc"].close()  # gRPC binds for itself
        try:
            self._grpc.add_insecure_port(self.addresses.with_port(self.addresses.grpc))
        except RuntimeError:
            raise StartError(f"port {self.addresses.grpc} is taken: choose another with --grpc-port") from None
        await self._grpc.start()

    async def drain(self, seconds: float) -> None:
        """Stops accepting, and waits for what was accepted."""
        give_up = time.monotonic() + seconds
        self._http.close()
        self._grpc_stopped = asyncio.ensure_future(self._grpc.stop(seconds + 2))
        await asyncio.sleep(0.1)  # a connection accepted just now has yet to send its request
        while (self._rest.open_requests or not self._grpc_stopped.done()) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """Lets the last replies be written."""
        self._scrapes.close()
        self._web.pre_shutdown()
        await asyncio.gather(self._web.shutdown(1), self._grpc.stop(1), self._grpc_stopped)

    async def _scrape(self, request: web.BaseRequest) -> web.Response:
        if request.path != "/metrics":
            return web.Response(status=404, text="the metrics are at /metrics\n")
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


def _bind(addresses: Addresses, role: str) -> socket.socket:
    port = getattr(addresses, role)
    try:
        family = socket.AF_INET6 if ":" in addresses.host else socket.AF_INET
        return socket.create_server((addresses.host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartError(f"port {port} is taken on {addresses.host}: choose another with --{role}-port") from None
        raise StartError(f"cannot listen on {addresses.with_port(port)}: {error}") from None
