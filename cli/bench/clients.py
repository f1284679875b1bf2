"""Clients that each repeat one request, with the least work that this process can do for it."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import cast

import httptools

from v2serve.cli.remote import Remote
from v2serve.envelopes.errors import Kind, V2Error

# How long to wait for the answers that are still on their way when the time is up.
_GRACE_SECONDS = 120


@dataclass
class Load:
    clients: int
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    """The seconds that each successful request took."""
    failures: Counter[str] = field(default_factory=Counter)
    generator_share: float = 0.0
    """The share of one core that this process used."""

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


def on_the_wire(server: Remote, path: str, body: bytes, headers: dict[str, str]) -> bytes:
    fields = {"Host": server.address.netloc, "Content-Length": str(len(body)), **server.headers, **headers}
    lines = [f"POST {server.prefix}{path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def make_load(server: Remote, request: bytes, count: int, seconds: float) -> Load:
    """Each client sends its next request when the last is answered."""
    loop, load, clients = asyncio.get_running_loop(), Load(count), []
    host, port = server.address.hostname or "", server.port
    try:
        for _ in range(count):
            _, client = await loop.create_connection(lambda: _Client(request, load), host, port, ssl=server.tls)
            clients.append(client)
        started, worked = time.perf_counter(), time.process_time()
        for client in clients:
            client.begin(started + seconds)
        _, late = await asyncio.wait([client.ended for client in clients], timeout=seconds + _GRACE_SECONDS)
    except OSError as error:
        raise V2Error(Kind.UNAVAILABLE, f"cannot open {count} connections to {server.url}: {error}") from None
    finally:
        for client in clients:
            client.close()
    load.failures.update(["no answer"] * len(late))
    load.seconds = time.perf_counter() - started
    load.generator_share = (time.process_time() - worked) / load.seconds
    return load


class _Client(asyncio.Protocol):
    def __init__(self, request: bytes, load: Load) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._request, self._load = request, load
        self._parser = httptools.HttpResponseParser(cast(httptools.HTTPProtocol, self))
        self._until = self._sent_at = 0.0

    def begin(self, until: float) -> None:
        self._until = until
        if not self.ended.done():
            self._sent_at = time.perf_counter()
            self._transport.write(self._request)

    def close(self) -> None:
        self.ended.cancel()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self._load.failures["a closed connection"] += 1
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        now = time.perf_counter()
        status = self._parser.get_status_code()
        if status == 200:
            self._load.latencies.append(now - self._sent_at)
        else:
            self._load.failures[f"HTTP {status}"] += 1
        if now < self._until:
            self._sent_at = now
            self._transport.write(self._request)
        elif not self.ended.done():
            self.ended.set_result(None)
