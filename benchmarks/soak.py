"""`make soak`: mixed requests and faults from many clients, while workers are killed. Each must get its own answer."""

import argparse
import asyncio
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from statistics import median

import aiohttp
import grpc
import psutil

from devtools import ROOT
from devtools.ports import free_ports

from .processes import ProcessTree
from .servers import pack, start_v2serve
from .soak_clients import Clients
from .soak_streams import EndlessStreams

KILL_EVERY_SECONDS = 6
HANG_SECONDS = 2


def workers(tree: ProcessTree) -> list[psutil.Process]:
    """Returns the workers, oldest first."""
    found = []
    for member in tree.members():
        with suppress(psutil.Error):  # Only a worker and the reaper have no children.
            if member.pid != tree.process.pid and not member.children() and member.ppid() != tree.process.pid:
                found.append((member.create_time(), member.pid, member))
    return [member for _, _, member in sorted(found)]


def memory_of(processes: list[psutil.Process]) -> int:
    with suppress(psutil.Error):
        return max((process.memory_info().rss for process in processes), default=0)
    return 0


def probe(port: int) -> float:
    started = time.monotonic()
    urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/health/live", timeout=30).close()
    return time.monotonic() - started


async def run(tree: ProcessTree, http_port: int, grpc_port: int, options: argparse.Namespace) -> bool:
    front = psutil.Process(tree.process.pid)
    tree.wait_for_banner()
    tree.wait_until_idle()
    idle = memory_of([front])
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{http_port}", connector=connector, timeout=timeout) as session,
        grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
        asyncio.timeout(1800),
    ):
        soak = Clients(session, channel, http_port, options)
        started = last_kill = time.monotonic()
        clients = asyncio.gather(*(soak.client() for _ in range(options.clients)))
        streams = EndlessStreams(session, soak.wrong)
        stream_count = options.streams if soak.is_embedded else 0
        readers = [asyncio.create_task(streams.keep_one_open()) for _ in range(stream_count)]
        kills, slowest, memory = 0, 0.0, {}
        while not clients.done():
            await asyncio.wait([clients], timeout=0.05)
            slowest = max(slowest, await asyncio.to_thread(probe, http_port))
            alive = workers(tree)
            fifth = min(4, 5 * soak.statuses.total() // options.requests)
            memory.setdefault(fifth, []).append((memory_of([front]), memory_of(alive)))
            # A new worker may be retrying the last one's requests, and a second crash would fail them.
            if time.monotonic() - last_kill > KILL_EVERY_SECONDS and alive:
                with suppress(psutil.Error):
                    if time.time() - alive[0].create_time() > 2 * HANG_SECONDS:
                        alive[0].kill()
                        kills, last_kill = kills + 1, time.monotonic()
        await clients
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
        if readers and not streams.chunks:
            soak.wrong.append("no endless stream sent a chunk")
    seconds = time.monotonic() - started
    print(f"{options.engine}, seed {options.seed}: {soak.statuses.total()} requests in {seconds:.0f} s")
    print(f"sent: {dict(soak.sent.most_common())}; workers killed from outside: {kills}")
    print(f"endless streams opened: {streams.opened}; their chunks: {streams.chunks}")
    print(f"statuses: {dict(sorted(soak.statuses.items()))}; wrong or unanswered: {len(soak.wrong)}")
    print(*soak.wrong[:10], f"slowest liveness probe: {slowest * 1000:.0f} ms", sep="\n")
    print(f"front when idle: {idle / 1e6:.0f} MB")
    for index, name in enumerate(("front", "largest worker")):
        middles = (median(sizes[index] for sizes in seen) / 1e6 for seen in memory.values())
        print(f"{name}, the median of each fifth of the run, MB:", *(f"{middle:.0f}" for middle in middles))
    return not soak.wrong and soak.statuses.total() == options.requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="embedded")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--streams", type=int, default=4, help="how many endless streams stay open throughout")
    parser.add_argument("--feeders", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, ports = Path(scratch), free_ports(2)
        settings = {"batching": {"max_rows": 32768}, "feeders": options.feeders}
        if options.engine == "embedded":
            settings["responseTimeout"] = HANG_SECONDS
        store = pack(folder, settings, handler=str(ROOT / "tests/models/streaming_lab.py:StreamingLab"))
        flags = [f"--engine={options.engine}", "--workers=2", "--metrics-port=0"]
        tree = start_v2serve(store, ports, folder, more=flags)
        try:
            sys.exit(not asyncio.run(run(tree, *ports, options)))
        finally:
            tree.stop()


if __name__ == "__main__":
    main()
