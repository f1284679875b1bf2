"""Text generation in FP32, beside the released commit and llama.cpp's server. `make bench` runs it too."""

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
from pathlib import Path
from statistics import median

import aiohttp
import transformers

from . import made_up, released
from .installs import ROOT, WORK, install, install_llama_cpp
from .processes import Family, free_ports
from .report import spread, table
from .servers import CORES, OURS, RELEASED, start_v2serve
from .workloads import WORDS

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
    """Chats that ask for more than their limit. Each round has its own, as llama.cpp remembers prompts."""
    tokenizer, pick = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(seed)
    topics = [" ".join(pick.choices(WORDS, k=pick.randint(1, 12))) for _ in range(count)]
    chats = [[{"role": "user", "content": f"Write a long story about: {topic}."}] for topic in topics]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return list(zip(prompts, pick.sample((LENGTHS * count)[:count], count), strict=True))


async def ask(session: aiohttp.ClientSession, streams: bool, prompt: str, length: int) -> Answer:
    started, first, text, tokens = time.monotonic(), 0.0, "", 0
    if streams:
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        asked = {"model": "model", "prompt": prompt, "max_tokens": length, **options}
        async with session.post("/v1/completions", json=asked) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    event, first = json.loads(line[6:]), first or time.monotonic()
                    text += "".join(choice["text"] for choice in event["choices"])
                    tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    else:
        inputs = [{"name": "text", "datatype": "BYTES", "shape": [1], "data": [prompt]}]
        asked = {"inputs": inputs, "parameters": {"max_new_tokens": length}}
        async with session.post("/v2/models/model/infer", json=asked) as reply:
            outputs = {own["name"]: own["data"][0] for own in (await reply.json())["outputs"]}
        text, tokens = outputs["text"], outputs["completion_tokens"]
    now = time.monotonic()
    return Answer(length, text, tokens, (first or now) - started, now - started)


async def run(
    family: Family, port: int, streams: bool, asked: list[tuple[str, int]]
) -> tuple[list[Answer], dict[str, float]]:
    answers: dict[int, Answer] = {}
    left, peak = list(enumerate(asked))[::-1], 0

    async def client(session: aiohttp.ClientSession) -> None:
        while left:
            index, request = left.pop()
            answers[index] = await ask(session, streams, *request)

    timeout, connector = (
        aiohttp.ClientTimeout(600),
        aiohttp.TCPConnector(force_close=True),
    )  # llama.cpp would close them
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", raise_for_status=True, timeout=timeout, connector=connector
    ) as session:
        started, clients = time.monotonic(), asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=4))[0]:
            peak = max(peak, await asyncio.to_thread(family.memory))
        seconds = time.monotonic() - started
        await clients
    figures = {
        "Tokens a second": sum(own.tokens for own in answers.values()) / seconds,
        "Seconds to the first token": median(own.first_seconds for own in answers.values()),
        "Seconds for an 8-token answer": median(own.seconds for own in answers.values() if own.asked == 8),
        "Peak MB": max(peak, family.memory()) / 1e6,
    }
    return [answers[index] for index in sorted(answers)], figures


def start_llama_cpp(ports: list[int], folder: Path) -> Family:
    if not (weights := WORK / "smollm2-f32.gguf").exists():
        subprocess.run(
            [install("gguf") / "bin/python", ROOT / "benchmarks/peers/to_gguf.py", MODEL, weights], check=True
        )
    flags = ["--host", "127.0.0.1", "--port", ports[0], "-np", CLIENTS, "-c", 8192, "-t", CORES]
    family = Family([install_llama_cpp(), "-m", weights, *flags], folder)
    for _ in range(240):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{ports[0]}/health"):
            return family
        time.sleep(0.25)
    family.stop()
    raise SystemExit(f"llama.cpp did not start:\n{family.log.read_text()[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="*", default=[RELEASED, LLAMA], choices=[RELEASED, LLAMA])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--settings", type=json.loads, default={}, help="the model's YAML, as JSON")
    options = parser.parse_args()
    ports = {name: free_ports(3) for name in (OURS, *options.servers)}
    families: dict[str, Family] = {}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in ports}
    texts: dict[str, list[str]] = {name: [] for name in ports}
    with tempfile.TemporaryDirectory() as scratch:
        store = made_up.pack(Path(scratch), "generation", Path(MODEL), {"precision": "fp32", **options.settings})
        starters: dict[str, Callable[[list[int], Path], Family]] = {
            OURS: lambda *place: start_v2serve(store, *place),
            RELEASED: lambda *place: start_v2serve(store, *place, commit=released.COMMIT),
            LLAMA: start_llama_cpp,
        }
        try:
            for name, own in ports.items():
                families[name] = starters[name](own, Path(tempfile.mkdtemp(dir=scratch)))
                if name != LLAMA:
                    families[name].wait_for_banner()
                warm_up = [(prompt, 8) for prompt, _ in requests(CLIENTS, -1)]
                asyncio.run(run(families[name], own[0], name != RELEASED, warm_up))
            for seed in range(1, options.rounds + 1):
                asked = requests(options.requests, seed + 1)
                for name, family in families.items():
                    answers, figures = asyncio.run(run(family, ports[name][0], name != RELEASED, asked))
                    rounds[name].append(figures)
                    texts[name] += [own.text for own in answers]
                    print(name, {key: round(value, 2) for key, value in figures.items()}, flush=True)
        finally:
            for family in families.values():
                family.stop()
    rows = []
    for figure in rounds[OURS][0]:
        each = {name: [own[figure] for own in seen] for name, seen in rounds.items()}
        ratios = [spread([a / b for a, b in zip(each[OURS], each[name], strict=True)]) for name in options.servers]
        rows.append([figure, *(f"{median(own):.1f}" for own in each.values()), *ratios])
    print(table(["", *rounds, *(f"Ours, to {name}" for name in options.servers)], rows))
    for name in options.servers:
        same = sum(ours == theirs for ours, theirs in zip(texts[OURS], texts[name], strict=True))
        print(f"{same} of {len(texts[OURS])} answers are the same on {name}.")


if __name__ == "__main__":
    main()
