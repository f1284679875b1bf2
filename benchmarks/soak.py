"""`make soak`: mixed requests from many clients while workers are killed. Each must get one answer, and its own."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import grpc
import numpy as np
import psutil

from v2serve.archives import writer
from v2serve.envelopes import Tensor
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs import rest
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.errors import Kind

from .installs import ROOT
from .processes import Family, free_ports
from .workloads import GRPC_PATH, REST_PATH

# The share of each kind of request, and the status that it is due unless its worker is killed.
KINDS = {
    "json": (45, 200),
    "binary": (25, 200),
    "grpc": (25, 200),
    "large": (1, 200),
    "malformed": (3, 400),
    "raises": (1, 500),
}
KILL_EVERY_SECONDS = 6


class Soak:
    def __init__(self, session: aiohttp.ClientSession, channel: grpc.aio.Channel, total: int) -> None:
        self.session, self.call = session, channel.unary_unary(GRPC_PATH)
        self.numbers = iter(range(total))
        self.statuses: Counter[int] = Counter()
        self.wrong: list[str] = []

    async def client(self) -> None:
        for number in self.numbers:
            chance = random.Random(number)
            (kind,) = chance.choices(list(KINDS), [share for share, _ in KINDS.values()])
            # No two requests hold the same values, so another's answer cannot pass for this one's.
            values = np.arange(20_000 if kind == "large" else chance.randint(1, 8)) + number * 100_000
            try:
                status, doubled = await (self._by_grpc(values) if kind == "grpc" else self._by_rest(kind, values))
            except (aiohttp.ClientError, TimeoutError) as error:
                self.wrong.append(f"request {number} ({kind}) got no answer: {error!r}")
                continue
            self.statuses[status] += 1
            if status not in (KINDS[kind][1], 503) or (status == 200 and not np.array_equal(doubled, values * 2)):
                self.wrong.append(f"request {number} ({kind}) got {status}, {doubled}")

    async def _by_rest(self, kind: str, values: np.ndarray) -> tuple[int, object]:
        if kind in ("binary", "large"):
            body, headers = encode_request([Tensor("x", "INT64", values)])
        else:
            entry = {
                "name": "x",
                "datatype": "INT64",
                "shape": [len(values) + (kind == "malformed")],
                "data": values.tolist(),
            }
            body, headers = (
                json.dumps({"inputs": [entry], "parameters": {"act": "raise" * (kind == "raises")}}).encode(),
                {},
            )
        async with self.session.post(REST_PATH, data=body, headers=headers) as reply:
            body = await reply.read()
        if reply.status != 200:
            return reply.status, body
        return 200, rest.decode_reply(body, reply.headers.get("Inference-Header-Content-Length"))[0]["y"].data

    async def _by_grpc(self, values: np.ndarray) -> tuple[int, object]:
        entry = {"name": "x", "datatype": "INT64", "shape": values.shape}
        request = message_class("ModelInferRequest")(
            model_name="model", inputs=[entry], raw_input_contents=[values.tobytes()]
        )
        try:
            reply = message_class("ModelInferResponse").FromString(
                await self.call(request.SerializeToString(), timeout=120)
            )
        except grpc.aio.AioRpcError as error:
            # Only the server's own refusal counts as an answer, not a broken connection.
            answered = error.code().name == Kind.UNAVAILABLE.grpc and "'model'" in error.details()
            return 503 if answered else 0, error.details()
        return 200, np.frombuffer(reply.raw_output_contents[0], np.int64)


def workers(family: Family) -> list[psutil.Process]:
    found = []
    for member in family.members():
        with suppress(psutil.Error):  # the children of the forker, or of Java
            found += [member] * (family.process.pid not in (member.pid, member.ppid()))
    return sorted(found, key=psutil.Process.create_time)


async def run(family: Family, http_port: int, grpc_port: int, options: argparse.Namespace) -> bool:
    front = psutil.Process(family.process.pid)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{http_port}", connector=connector, timeout=timeout) as session,
        grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
        asyncio.timeout(1800),
    ):
        while "Metrics  http" not in family.log.read_text():
            assert family.process.poll() is None, family.log.read_text()
            await asyncio.sleep(0.2)
        family.wait_until_idle()
        idle = front.memory_info().rss
        # One worker is spared, to show that its memory levels off too.
        spared = workers(family)[0]
        soak = Soak(session, channel, options.requests)
        started = last_kill = time.monotonic()
        clients = asyncio.gather(*(soak.client() for _ in range(options.clients)))
        kills, memory = 0, {}
        while not clients.done():
            await asyncio.wait([clients], timeout=0.2)
            fifth = 5 * soak.statuses.total() // options.requests
            memory.setdefault(fifth, (front.memory_info().rss, spared.memory_info().rss))
            if time.monotonic() - last_kill > KILL_EVERY_SECONDS and (
                others := [w for w in workers(family) if w != spared]
            ):
                others[0].kill()
                kills, last_kill = kills + 1, time.monotonic()
        await clients
    seconds = time.monotonic() - started
    print(f"{options.engine}: {soak.statuses.total()} answers in {seconds:.0f} s, {kills} workers killed")
    print(
        f"statuses: {dict(sorted(soak.statuses.items()))}; wrong or unanswered: {len(soak.wrong)}",
        *soak.wrong[:10],
        sep="\n",
    )
    print(f"front when idle: {idle / 1e6:.0f} MB")
    for index, name in enumerate(("front", "spared worker")):
        print(f"{name} at each fifth of the run, MB:", *(f"{sizes[index] / 1e6:.0f}" for sizes in memory.values()))
    return not soak.wrong and soak.statuses.total() == options.requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="embedded")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, ports = Path(scratch), free_ports(2)
        (folder / "model.yaml").write_text("batching: {max_rows: 32768}")
        recipe = writer.Recipe(name="model", handler=str(ROOT / "tests/models/lab.py"), config=folder / "model.yaml")
        writer.pack(recipe, folder / "model_store", lambda _: None)
        flags = [
            f"--engine={options.engine}",
            "--workers=2",
            f"--http-port={ports[0]}",
            f"--grpc-port={ports[1]}",
            "--metrics-port=0",
        ]
        family = Family([Path(sys.executable).with_name("v2serve"), "start", *flags], folder)
        try:
            sys.exit(not asyncio.run(run(family, *ports, options)))
        finally:
            family.stop()


if __name__ == "__main__":
    main()
