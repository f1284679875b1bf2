"""The server's ports: binding them, starting them, and draining them at shutdown."""

import asyncio
import errno
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from v2serve.server.options import StartError

from .certificates import Certificates
from .connection_limits import ConnectionLimits
from .connections import BACKLOG, Port

logger = logging.getLogger("v2serve")

# These waits follow the drain, and all must fit in the 30 s that a pod has after SIGTERM.
_WRITE_SECONDS = 1
_READ_SECONDS = 2


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    is_needed: bool = True
    """The server starts without a port that is taken and not needed."""
    tls: Certificates | None = None

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Listeners:
    def __init__(self, wanted: dict[str, Address], port_for: Callable[[str], Port], max_connections: int) -> None:
        """Binds each role's address at once, so that a taken port is reported before any model is loaded."""
        self._sockets: dict[str, socket.socket] = {}
        self.addresses: dict[str, Address] = {}
        for role, address in wanted.items():
            listener = _bind(address, role)
            if listener:
                self._sockets[role] = listener
                self.addresses[role] = replace(address, port=listener.getsockname()[1])
        self._ports = {role: port_for(role) for role in self._sockets}
        self._inference = [port for role, port in self._ports.items() if role != "metrics"]
        limits = ConnectionLimits(max_connections)
        for port in self._ports.values():
            port.connection_limits = limits

    async def start(self) -> None:
        for role, port in self._ports.items():
            tls = self.addresses[role].tls
            await port.start(self._sockets[role], tls.context if tls else None)

    async def drain(self, delay: float, seconds: float) -> None:
        """Accepts for `delay` more, as a load balancer may not know yet. Then waits for what was accepted."""
        give_up = time.monotonic() + seconds
        self._ports["http"].closing = True
        await asyncio.sleep(delay)
        await asyncio.gather(*(port.stop_accepting() for port in self._inference))
        await self._wait_while(lambda port: port.busy, give_up - time.monotonic())

    async def close(self) -> None:
        """Lets the last replies be written, and read."""
        await self._wait_while(lambda port: port.busy, _WRITE_SECONDS)
        for port in self._inference:
            port.hang_up()
        await self._wait_while(lambda port: bool(port.connections), _READ_SECONDS)
        for port in self._ports.values():
            port.close()

    async def _wait_while(self, condition: Callable[[Port], bool], seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while any(map(condition, self._inference)) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)


def _bind(address: Address, role: str) -> socket.socket | None:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        if not address.is_needed:
            logger.warning("serving without the %s port, %s: %s", role, address, error)
            return None
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            problem = f"port {address.port} is taken on {address.host}"
            raise StartError(f"{problem}: choose another with --{role}-port") from None
        raise StartError(f"cannot listen on {address}: {error}") from None
