"""Closed-loop load on loopback, bounded in time or count.

wrk and h2load drive the fast workloads, where a Python client would eat the cores. They drop what is in flight at
their end, which matters for slow requests: those are sent by asyncio, which awaits and checks them all.
"""

import asyncio
import json
import re
import struct
import subprocess
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import chain, cycle, takewhile
from pathlib import Path

import aiohttp
import grpc
import numpy as np

from .workloads import GRPC_PATH, REST_PATH, Message, decode

_WRK_SCRIPT = """
local requests, turn = {}, 0
init = function()
  wrk.method = "POST"
  for number, headers in ipairs(HEADERS) do
    for name, value in pairs(headers) do wrk.headers[name] = value end
    wrk.body = io.open("body" .. number, "rb"):read("*a")
    requests[number] = wrk.format()
  end
end
if #HEADERS > 1 then -- wrk is faster with no `request` function, so a single message gets none.
  request = function()
    turn = turn % #requests + 1
    return requests[turn]
  end
end
done = function(summary, latency)
  local e = summary.errors
  io.write(string.format("RESULT [%d, %d, %d, %d, %d]\\n", summary.requests, summary.duration,
    e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(50), latency:percentile(99)))
end
"""


@dataclass
class Run:
    answered: int
    seconds: float
    errors: int
    p50_ms: float
    p99_ms: float

    @property
    def rate(self) -> float:
        return self.answered / self.seconds


def by_wrk(
    port: int,
    messages: list[Message],
    clients: int,
    seconds: int,
    folder: Path,
    path: str = REST_PATH,
    scheme: str = "http",
) -> Run:
    """Sends the messages in turn."""
    tables = []
    for number, message in enumerate(messages, 1):
        (folder / f"body{number}").write_bytes(message.body)
        tables.append("{" + ", ".join(f'["{name}"] = "{value}"' for name, value in message.headers.items()) + "}")
    (folder / "post.lua").write_text(f"local HEADERS = {{{', '.join(tables)}}}{_WRK_SCRIPT}")
    command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=60s", "-spost.lua"]
    printed = _output([*command, f"{scheme}://127.0.0.1:{port}{path}"], folder)
    requests, microseconds, errors, p50, p99 = json.loads(printed.rpartition("RESULT")[2])
    return Run(max(0, requests - errors), microseconds / 1e6, errors, p50 / 1e3, p99 / 1e3)


def by_h2load(port: int, message: Message, clients: int, seconds: int, folder: Path, reply_bytes: int) -> Run:
    """h2load cannot see grpc-status, but a failed call has no data: the bytes received count the successes."""
    (folder / "body").write_bytes(struct.pack(">BI", 0, len(message.body)) + message.body)
    log = folder / "h2load.tsv"
    log.unlink(missing_ok=True)
    headers = _flags({"content-type": "application/grpc", "te": "trailers"})
    command = ["h2load", f"-c{clients}", "-m1", f"-D{seconds}", "-dbody", f"--log-file={log}", *headers]
    printed = _output([*command, f"http://127.0.0.1:{port}{GRPC_PATH}"], folder)
    latencies = [int(line.split()[2]) / 1e3 for line in log.read_text().splitlines()]
    answered = min(len(latencies), int(re.findall(r"\((\d+)\) data", printed)[0]) // (reply_bytes + 5))
    return _run(answered, seconds, len(latencies) - answered, latencies)


def by_asyncio(
    port: int, protocol: str, messages: list[Message], expected: list[np.ndarray], clients: int, seconds: float = 0
) -> tuple[Run, int]:
    """Sends every message, and repeats them until `seconds` have passed. Also returns the size of the last reply."""
    latencies: list[float] = []
    sizes = [0]

    async def drive(send: Callable[[Message], Awaitable[tuple[bytes, str | None]]]) -> Run:
        pairs, errors = list(zip(messages, expected, strict=True)), 0
        end = time.perf_counter() + seconds
        waiting = chain(pairs, takewhile(lambda _: time.perf_counter() < end, cycle(pairs)))

        async def client() -> None:
            nonlocal errors
            for message, right in waiting:
                started = time.perf_counter()
                try:
                    body, json_length = await send(message)
                except (aiohttp.ClientError, grpc.RpcError, TimeoutError):
                    errors += 1
                    continue
                took = time.perf_counter() - started
                np.testing.assert_allclose(decode(body, protocol, json_length), right.reshape(-1), atol=1e-4)
                latencies.append(took * 1e3)
                sizes.append(len(body))

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return _run(len(latencies), time.perf_counter() - started, errors, latencies)

    async def over_grpc() -> Run:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_unary(GRPC_PATH)

            async def send(message: Message) -> tuple[bytes, None]:
                return await call(message.body, timeout=120), None

            return await drive(send)

    async def over_rest() -> Run:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector, raise_for_status=True
        ) as session:

            async def send(message: Message) -> tuple[bytes, str | None]:
                async with session.post(
                    REST_PATH, data=aiohttp.BytesPayload(message.body), headers=message.headers
                ) as reply:
                    return await reply.read(), reply.headers.get("Inference-Header-Content-Length")

            return await drive(send)

    return asyncio.run(over_grpc() if protocol == "grpc" else over_rest()), sizes[-1]


def _run(answered: int, seconds: float, errors: int, latencies: list[float]) -> Run:
    return Run(answered, seconds, errors, *map(float, np.percentile(latencies or [0], [50, 99])))


def _flags(headers: dict[str, str]) -> list[str]:
    return [f"-H{name}: {value}" for name, value in headers.items()]


def _output(command: list[str], folder: Path) -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=300).stdout
