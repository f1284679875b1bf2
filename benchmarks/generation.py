"""Text generation in FP32, beside llama.cpp's server. `make bench` runs it too."""

import argparse
import asyncio
import json
import random
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import transformers

from devtools import ROOT
from devtools.made_up import WORDS
from devtools.ports import free_ports

from .installs import WORK, install, install_llama_cpp
from .processes import ProcessTree
from .servers import CORES, OURS, pack, start_v2serve
from .tables import divide, spread, table

MODEL, LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct", "llama.cpp"
LLAMA_HALF = "llama.cpp in F16"
CLIENTS = 16
LENGTHS = (8, 16, 32, 64, 128)
PREFIX_WORDS = 1000  # each is one token
# No answer that is asked for here is long enough to finish this.
_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_PERSON |= {"required": ["name", "age"], "additionalProperties": False}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "people", "schema": {"type": "array", "items": _PERSON, "minItems": 50}},
}

Body = dict[str, Any]
Figures = dict[str, float]


@dataclass
class Answer:
    text: str
    tokens: int
    first_seconds: float
    seconds: float


class Server:
    """Asks one server, and notes its peak memory and its greedy answers."""

    def __init__(self, name: str, tree: ProcessTree, port: int) -> None:
        self.name, self.tree, self._port = name, tree, port
        self.peak_bytes = 0
        self.texts: list[str] = []

    def ask(self, bodies: list[Body], clients: int = 1) -> tuple[list[Answer], float]:
        """Returns the answers, and the tokens a second."""
        started = time.monotonic()
        answers = asyncio.run(self._ask_all(bodies, clients))
        rate = sum(answer.tokens for answer in answers) / (time.monotonic() - started)
        self.peak_bytes = max(self.peak_bytes, self.tree.memory())
        return answers, rate

    async def _ask_all(self, bodies: list[Body], clients: int) -> list[Answer]:
        timeout = aiohttp.ClientTimeout(600)
        # llama.cpp closes a connection after each stream.
        connector = aiohttp.TCPConnector(force_close=True)
        places = asyncio.Semaphore(clients)

        async def ask_in_turn(session: aiohttp.ClientSession, body: Body) -> Answer:
            async with places:
                return await ask(session, body)

        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{self._port}", raise_for_status=True, timeout=timeout, connector=connector
        ) as session:
            answers = asyncio.gather(*(ask_in_turn(session, body) for body in bodies))
            while not (await asyncio.wait([answers], timeout=5))[0]:
                self.peak_bytes = max(self.peak_bytes, await asyncio.to_thread(self.tree.memory))
            return await answers


async def ask(session: aiohttp.ClientSession, body: Body) -> Answer:
    options = {"model": "model", "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started, arrivals, text, tokens = time.monotonic(), [], "", 0
    async with session.post("/v1/chat/completions", json=options | body) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.monotonic())
                event = json.loads(line.removeprefix(b"data: "))
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                if event.get("usage"):
                    tokens = event["usage"]["completion_tokens"]
    return Answer(text, tokens, arrivals[0] - started, time.monotonic() - started)


def chat(pick: random.Random, tokens: int, system: str = "You write stories.", **fields: Any) -> Body:
    """Each has a new topic, as the servers remember prompts."""
    topic = " ".join(pick.choices(WORDS, k=pick.randint(3, 12)))
    user = f"{topic}: write a long story about that."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages, "max_tokens": tokens, **fields}


def many_clients(server: Server, pick: random.Random, count: int) -> Figures:
    lengths = pick.sample((LENGTHS * count)[:count], count)
    answers, rate = server.ask([chat(pick, length) for length in lengths], CLIENTS)
    server.texts += [answer.text for answer in answers]
    return {
        f"{CLIENTS} clients: tokens a second": rate,
        f"{CLIENTS} clients: seconds to the first token": median(answer.first_seconds for answer in answers),
    }


def one_client(server: Server, pick: random.Random, count: int) -> Figures:
    return {"One client: tokens a second": server.ask([chat(pick, 64)])[1]}


def repeated_prefix(server: Server, pick: random.Random, count: int) -> Figures:
    """Two questions follow one long system prompt. Each is answered with one token."""
    system = " ".join(pick.choices(WORDS, k=PREFIX_WORDS))
    (first, again), _ = server.ask([chat(pick, 1, system), chat(pick, 1, system)])
    return {"A long prefix: seconds the first time": first.seconds, "A long prefix: seconds again": again.seconds}


def with_a_schema(server: Server, pick: random.Random, count: int) -> Figures:
    """An earlier commit has no schemas. llama.cpp is asked by one client only, as sixteen take it long."""
    figures = {}
    for clients, tokens in {OURS: [(1, 48), (CLIENTS, 16)], LLAMA: [(1, 48)]}.get(server.name, []):
        state, rates = pick.getstate(), []
        for system, fields in (("You write stories.", {}), ("You write tales.", {"response_format": SCHEMA})):
            pick.setstate(state)
            rates.append(server.ask([chat(pick, tokens, system, **fields) for _ in range(clients)], clients)[1])
        figures[f"A schema, {clients} at once: share of the tokens a second"] = rates[1] / rates[0]
    return figures


MEASURES: dict[str, Callable[[Server, random.Random, int], Figures]] = {
    "many": many_clients,
    "one": one_client,
    "prefix": repeated_prefix,
    "schema": with_a_schema,
}


def start_llama_cpp(ports: list[int], folder: Path, is_half: bool) -> ProcessTree:
    weights = WORK / "smollm2-f32.gguf"
    if not weights.exists():
        subprocess.run(
            [install("gguf") / "bin/python", ROOT / "benchmarks/peers/to_gguf.py", MODEL, weights], check=True
        )
    if is_half:  # v2serve also stores these weights in 16 bits, but computes in FP32.
        quantize = install_llama_cpp().with_name("llama-quantize")
        subprocess.run([quantize, weights, folder / "f16.gguf", "F16"], check=True, capture_output=True)
        weights = folder / "f16.gguf"
    template = folder / "chat.jinja"
    template.write_text(transformers.AutoTokenizer.from_pretrained(MODEL).chat_template)
    flags = ["--host", "127.0.0.1", "--port", ports[0], "-np", CLIENTS, "-c", 8192, "-t", CORES]
    # Without a unified cache, a slot would not hold the long prefix.
    flags += ["--kv-unified", "--jinja", "--chat-template-file", template]
    tree = ProcessTree([install_llama_cpp(), "-m", weights, *flags], folder)
    for _ in range(240):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{ports[0]}/health"):
            return tree
        time.sleep(0.25)
    tree.stop()
    raise SystemExit(f"llama.cpp did not start:\n{tree.log_tail()}")


def start(name: str, folder: Path, settings: dict[str, Any]) -> Server:
    ports = free_ports(3)
    if name in (LLAMA, LLAMA_HALF):
        return Server(name, start_llama_cpp(ports, folder, name == LLAMA_HALF), ports[0])
    commit = None if name == OURS else name
    store = pack(folder, {"precision": "fp32", **settings}, commit, handler="generation", model=MODEL)
    return Server(name, start_v2serve(store, ports, folder, commit), ports[0])


def report(servers: list[Server], seen: dict[str, dict[str, list[float]]]) -> None:
    ours, *others = servers
    seen["Peak MB"] = {server.name: [server.peak_bytes / 1e6] for server in servers}
    rows = []
    for figure, each in seen.items():
        values = [f"{median(each[server.name]):.2f}" if server.name in each else "" for server in servers]
        rows.append([figure, *values, *(spread(divide(each[OURS], each.get(other.name, []))) for other in others)])
    print(table(["", *(server.name for server in servers), *(f"Ours, to {other.name}" for other in others)], rows))
    for other in others:
        same = sum(left == right for left, right in zip(ours.texts, other.texts, strict=True))
        print(f"{same} of {len(ours.texts)} answers are the same on {other.name}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--servers", nargs="*", default=[LLAMA, LLAMA_HALF], choices=[LLAMA, LLAMA_HALF], help="beside v2serve"
    )
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit")
    parser.add_argument("--measures", nargs="+", default=list(MEASURES), choices=MEASURES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=25, help=f"for the {CLIENTS} clients, in each round")
    parser.add_argument("--settings", type=json.loads, default={}, help="the model's YAML, as JSON")
    options = parser.parse_args()
    servers: list[Server] = []
    seen: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name in filter(None, (OURS, *options.servers, options.against)):
                servers.append(start(name, Path(tempfile.mkdtemp(dir=scratch)), options.settings))
            for server in servers:
                if server.name not in (LLAMA, LLAMA_HALF):
                    server.tree.wait_for_banner()
            for server in servers:
                pick = random.Random(0)
                server.ask([chat(pick, 4) for _ in range(4)], 4)
                if "schema" in options.measures and server.name in (OURS, LLAMA):
                    server.ask([chat(pick, 4, response_format=SCHEMA)])
            for number, measure, server in product(range(options.rounds), options.measures, servers):
                figures = MEASURES[measure](server, random.Random(f"{number} {measure}"), options.requests)
                for figure, value in figures.items():
                    seen.setdefault(figure, {}).setdefault(server.name, []).append(value)
                    print(f"{server.name}: {figure}: {value:.2f}", flush=True)
        finally:
            for server in servers:
                server.tree.stop()
    report(servers, seen)


if __name__ == "__main__":
    main()
