"""Text generation in FP32, beside llama.cpp's server. `make bench` runs it too."""

import argparse
import asyncio
import json
import random
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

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
CLIENTS = 16
LENGTHS = (8, 16, 32, 64, 128)


@dataclass
class Answer:
    asked: int
    text: str
    tokens: int
    first_seconds: float
    seconds: float


def requests(count: int, seed: int) -> list[tuple[str, int]]:
    """Returns prompts with their token limits. Each round needs new ones, as llama.cpp remembers prompts."""
    tokenizer, pick = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(seed)
    topics = [" ".join(pick.choices(WORDS, k=pick.randint(1, 12))) for _ in range(count)]
    chats = [[{"role": "user", "content": f"Write a long story about: {topic}."}] for topic in topics]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return list(zip(prompts, pick.sample((LENGTHS * count)[:count], count), strict=True))


async def ask(session: aiohttp.ClientSession, prompt: str, length: int) -> Answer:
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    body = {"model": "model", "prompt": prompt, "max_tokens": length, **options}
    started, arrivals, text, tokens = time.monotonic(), [], "", 0
    async with session.post("/v1/completions", json=body) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.monotonic())
                event = json.loads(line.removeprefix(b"data: "))
                text += "".join(choice["text"] for choice in event["choices"])
                if event.get("usage"):
                    tokens = event["usage"]["completion_tokens"]
    return Answer(length, text, tokens, arrivals[0] - started, time.monotonic() - started)


async def run(tree: ProcessTree, port: int, asked: list[tuple[str, int]]) -> tuple[list[Answer], dict[str, float]]:
    answers: dict[int, Answer] = {}
    left, peak = list(enumerate(asked))[::-1], 0

    async def client(session: aiohttp.ClientSession) -> None:
        while left:
            index, request = left.pop()
            answers[index] = await ask(session, *request)

    timeout = aiohttp.ClientTimeout(600)
    connector = aiohttp.TCPConnector(force_close=True)  # llama.cpp closes a connection after each stream.
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", raise_for_status=True, timeout=timeout, connector=connector
    ) as session:
        started, clients = time.monotonic(), asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=4))[0]:
            peak = max(peak, await asyncio.to_thread(tree.memory))
        seconds = time.monotonic() - started
        await clients
    figures = {
        "Tokens a second": sum(answer.tokens for answer in answers.values()) / seconds,
        "Seconds to the first token": median(answer.first_seconds for answer in answers.values()),
        "Seconds for an 8-token answer": median(answer.seconds for answer in answers.values() if answer.asked == 8),
        "Peak MB": max(peak, tree.memory()) / 1e6,
    }
    return [answers[index] for index in sorted(answers)], figures


def start_llama_cpp(ports: list[int], folder: Path) -> ProcessTree:
    weights = WORK / "smollm2-f32.gguf"
    if not weights.exists():
        subprocess.run(
            [install("gguf") / "bin/python", ROOT / "benchmarks/peers/to_gguf.py", MODEL, weights], check=True
        )
    flags = ["--host", "127.0.0.1", "--port", ports[0], "-np", CLIENTS, "-c", 8192, "-t", CORES]
    tree = ProcessTree([install_llama_cpp(), "-m", weights, *flags], folder)
    for _ in range(240):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{ports[0]}/health"):
            return tree
        time.sleep(0.25)
    tree.stop()
    raise SystemExit(f"llama.cpp did not start:\n{tree.log_tail()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="*", default=[LLAMA], choices=[LLAMA], help="beside v2serve")
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--settings", type=json.loads, default={}, help="the model's YAML, as JSON")
    options = parser.parse_args()
    others = [*options.servers, options.against] if options.against else options.servers
    ports = {name: free_ports(3) for name in (OURS, *others)}
    trees: dict[str, ProcessTree] = {}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in ports}
    texts: dict[str, list[str]] = {name: [] for name in ports}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name in ports:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                if name == LLAMA:
                    trees[name] = start_llama_cpp(ports[name], folder)
                else:
                    commit = None if name == OURS else name
                    store = pack(
                        folder, {"precision": "fp32", **options.settings}, commit, handler="generation", model=MODEL
                    )
                    trees[name] = start_v2serve(store, ports[name], folder, commit)
                    trees[name].wait_for_banner()
                warm_up = [(prompt, 8) for prompt, _ in requests(CLIENTS, -1)]
                asyncio.run(run(trees[name], ports[name][0], warm_up))
            for seed in range(1, options.rounds + 1):
                asked = requests(options.requests, seed + 1)
                for name, tree in trees.items():
                    answers, figures = asyncio.run(run(tree, ports[name][0], asked))
                    rounds[name].append(figures)
                    texts[name] += [answer.text for answer in answers]
                    print(name, {key: round(value, 2) for key, value in figures.items()}, flush=True)
        finally:
            for tree in trees.values():
                tree.stop()
    rows = []
    for figure in rounds[OURS][0]:
        each = {name: [figures[figure] for figures in seen] for name, seen in rounds.items()}
        ratios = [spread(divide(each[OURS], each[name])) for name in others]
        rows.append([figure, *(f"{median(seen):.1f}" for seen in each.values()), *ratios])
    print(table(["", *rounds, *(f"Ours, to {name}" for name in others)], rows))
    for name in others:
        same = sum(ours == theirs for ours, theirs in zip(texts[OURS], texts[name], strict=True))
        print(f"{same} of {len(texts[OURS])} answers are the same on {name}.")


if __name__ == "__main__":
    main()
