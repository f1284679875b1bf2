"""The three ports."""

import asyncio
import errno
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from v2serve.server.options import StartError

from .connections import BACKLOG, Port
from .crowd import Crowd

# These follow the drain, and all must fit in the 30 s that a pod has after SIGTERM.
_WRITE_SECONDS = 1
_READ_SECONDS = 2


@dataclass(frozen=True)
class Addresses:
    host: str
    http: int
    grpc: int
    metrics: int

    def with_port(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class Listeners:
    def __init__(self, wanted: Addresses, http: Port, grpc: Port, metrics: Port, max_connections: int) -> None:
        """Takes the ports first, so that a taken one is reported before any model is loaded."""
        self._sockets = {role: _bind(wanted, role) for role in ("http", "grpc", "metrics")}
        self.addresses = Addresses(wanted.host, *(sock.getsockname()[1] for sock in self._sockets.values()))
        self._inference = {"http": http, "grpc": grpc}
        self._ports = {**self._inference, "metrics": metrics}
        http.crowd = grpc.crowd = metrics.crowd = Crowd(max_connections)

    async def start(self) -> None:
        for role, port in self._ports.items():
            await port.start(self._sockets[role])

    async def drain(self, delay: float, seconds: float) -> None:
        """Accepts for `delay` more, as a load balancer may not know yet. Then waits for what was accepted."""
        give_up = time.monotonic() + seconds
        self._ports["http"].closing = True
        await asyncio.sleep(delay)
        await asyncio.gather(*(port.stop_accepting() for port in self._inference.values()))
        await self._wait_while(lambda port: port.busy, give_up - time.monotonic())

    async def close(self) -> None:
        """Lets the last replies be written, and read."""
        await self._wait_while(lambda port: port.busy, _WRITE_SECONDS)
        for port in self._inference.values():
            port.hang_up()
        await self._wait_while(lambda port: bool(port.connections), _READ_SECONDS)
        for port in self._ports.values():
            port.close()

    async def _wait_while(self, condition: Callable[[Port], bool], seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while any(map(condition, self._inference.values())) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)


def _bind(addresses: Addresses, role: str) -> socket.socket:
    port = getattr(addresses, role)
    try:
        family = socket.AF_INET6 if ":" in addresses.host else socket.AF_INET
        return socket.create_server((addresses.host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartError(f"port {port} is taken on {addresses.host}: choose another with --{role}-port") from None
        raise StartError(f"cannot listen on {addresses.with_port(port)}: {error}") from None
