"""A closed-loop load generator for a machine with no wrk: several processes that write ready-made bytes."""

import asyncio
import itertools
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_START_SECONDS = 0.7


@dataclass
class Load:
    rate: float
    p50_ms: float
    errors: int
    generator_busy: float
    """The share of the time for which the generator's busiest process ran. Near 1, the generator limits the rate."""


def whole_request(path: str, headers: dict[str, Any], body: bytes) -> bytes:
    fields = {**headers, "Host": "127.0.0.1", "Content-Length": len(body)}
    lines = [f"POST {path} HTTP/1.1", *(f"{key}: {value}" for key, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def drive(
    port: int, requests: list[bytes], clients: int, processes: int, warm_up: float, seconds: float, folder: Path
) -> Load:
    """Measures the `seconds` after `warm_up`. Each request is a complete HTTP message."""
    (folder / "requests").write_bytes(pickle.dumps(requests))
    start = time.monotonic() + _START_SECONDS + warm_up
    shares = [len(range(index, clients, processes)) for index in range(min(processes, clients))]
    command = [sys.executable, "-m", __name__, folder / "requests", port, start, start + seconds]
    running = [subprocess.Popen([*map(str, command), str(share)], stdout=subprocess.PIPE) for share in shares]
    results = [pickle.loads(process.communicate()[0]) for process in running]
    spans = [span for answered, _, _ in results for span in answered]
    # Answers come a batch at a time. So each counts by the part of its wait that fell within the period.
    overlaps = [(min(answered, start + seconds) - max(asked, start), answered - asked) for asked, answered in spans]
    latencies = [latency for overlap, latency in overlaps if overlap > 0]
    count = sum(overlap / latency for overlap, latency in overlaps if overlap > 0)
    errors, busy = sum(errors for _, errors, _ in results), max(cpu for _, _, cpu in results) / seconds
    return Load(count / seconds, 1e3 * median(latencies or [0]), errors, busy)


class _Client(asyncio.Protocol):
    def __init__(self, requests: Iterator[bytes], answers: list[tuple[float, float, bool]], end: float) -> None:
        self._requests, self._answers, self._end = requests, answers, end
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._ask()

    def connection_lost(self, exc: Exception | None) -> None:
        now = time.monotonic()
        if now < self._end:
            self._answers.append((now, now, False))
        self.finished.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, _, _ = self._received[:1024].partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if length:
            is_complete = len(self._received) >= len(head) + 4 + int(length[1])
        else:
            is_complete = self._received.endswith(b"\n0\r\n\r\n")
        if not is_complete:
            return
        now = time.monotonic()
        is_ok = head[9:12] == b"200" and b'{"error"' not in self._received[-2100:]
        self._answers.append((self._asked_at, now, is_ok))
        if now < self._end:
            self._ask()
        else:
            self._transport.close()

    def _ask(self) -> None:
        self._received, self._asked_at = bytearray(), time.monotonic()
        self._transport.write(next(self._requests))


async def _run(file: str, port: int, start: float, end: float, clients: int) -> tuple[list[Any], int, float]:
    requests, loop = itertools.cycle(pickle.loads(Path(file).read_bytes())), asyncio.get_running_loop()
    answers: list[tuple[float, float, bool]] = []
    opened = [
        await loop.create_connection(lambda: _Client(requests, answers, end), "127.0.0.1", port) for _ in range(clients)
    ]
    await asyncio.sleep(start - time.monotonic())
    cpu = time.process_time()
    await asyncio.sleep(end - time.monotonic())
    cpu = time.process_time() - cpu
    _, unanswered = await asyncio.wait([client.finished for _, client in opened], timeout=30)
    spans = [(asked, answered) for asked, answered, is_ok in answers if is_ok]
    return spans, len(unanswered) + sum(not is_ok for _, _, is_ok in answers), cpu


if __name__ == "__main__":
    _, file, port, start, end, clients = sys.argv
    sys.stdout.buffer.write(pickle.dumps(uvloop.run(_run(file, int(port), float(start), float(end), int(clients)))))
