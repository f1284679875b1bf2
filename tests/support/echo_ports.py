"""The two transports with no model behind them."""

import asyncio
import random
import socket
import threading
from contextlib import contextmanager

import uvloop

from support.servers import wait_until
from v2serve.common import shared_memory
from v2serve.envelopes import InvalidRequest
from v2serve.server.limits import SizeLimits
from v2serve.server.transport import connections
from v2serve.server.transport.grpc_calls import GrpcPort
from v2serve.server.transport.http1 import HttpPort
from v2serve.server.transport.http_messages import HttpResponse

LIMIT = 3_000_000


class Echo:
    """Both ports, in a thread, answering each body with itself."""

    def __init__(self):
        self.loop = uvloop.new_event_loop()
        self.errors, self.cancelled = [], []
        self.loop.set_exception_handler(lambda loop, context: self.errors.append(context))
        self.sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.http, self.grpc = (listener.getsockname()[1] for listener in self.sockets)
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self.loop).result()

    def stop(self):
        for step in (self.http_port.close, self.grpc_port.close, self.loop.stop):
            self.loop.call_soon_threadsafe(step)
        self.thread.join()

    async def _start(self):
        self.http_port = HttpPort(self._over_http)
        self.grpc_port = GrpcPort({"/t/Echo": self._over_grpc}, lambda: SizeLimits(LIMIT, 4 * LIMIT))
        for port, listener in zip((self.http_port, self.grpc_port), self.sockets, strict=True):
            await port.start(listener)

    async def _over_http(self, request):
        try:
            return HttpResponse(200, await self._answer((await request.read(LIMIT))[0]))
        except Exception as error:
            return HttpResponse(error.kind.http, error.body())

    async def _over_grpc(self, call):
        body = await self._answer(await call.receive_only())
        return repr(call.timeout).encode() if body == b"timeout" else body

    async def _answer(self, chunks):
        body = b"".join(chunks)
        if body == b"refuse":
            raise InvalidRequest("100% of 猫\nrefused")
        try:
            await asyncio.sleep({b"slow": 0.1, b"hang": 60}.get(body, 0))
        except asyncio.CancelledError:
            self.cancelled.append(body)
            raise
        return body


def running_echo(monkeypatch):
    """The body of a fixture. It checks that nothing was raised, and that no memory stays held."""
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)
    slots = shared_memory.Slots()
    monkeypatch.setattr(shared_memory, "slots", lambda: slots)
    running = Echo()
    yield running
    try:
        wait_until(lambda: not running.grpc_port.held_bytes and slots.free == shared_memory.SLOTS, 5)
    finally:
        running.stop()
    assert not running.errors


@contextmanager
def connect(port):
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as replies:
            yield connection, replies


def send_damaged(port, whole, intact):
    """Sends many copies of the bytes, each on its own connection and with a few changed after the first `intact`."""
    rng = random.Random(0)
    for _ in range(1500):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(intact, len(whole))] = rng.choice([0, 1, 4, 8, 9, rng.randrange(256)])
        with connect(port) as (connection, replies):
            connection.sendall(damaged)
            connection.shutdown(socket.SHUT_WR)
            replies.read()
