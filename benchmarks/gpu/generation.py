"""A Llama of a billion random weights, served to many clients, beside its bare decoding step under a CUDA graph."""

import json
import random
import time
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from urllib.request import urlopen

import torch
import transformers

from benchmarks.servers import pack, start_v2serve
from devtools import made_up
from devtools.made_up import WORDS
from devtools.ports import free_ports
from v2serve.handlers.ready_made.generation.attention import Span
from v2serve.handlers.ready_made.generation.cache_checks import checked_pool
from v2serve.handlers.ready_made.generation.kv_cache import PooledModel
from v2serve.runtime import placement

from .load import drive, whole_request

CLIENTS = 64
_PROMPT_TOKENS = 16
_SAMPLINGS = ({}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1.0, "top_k": 50, "repetition_penalty": 1.1})
# These are the sizes of Llama 3.2.
_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def measure(folder: Path, small: bool) -> list[str]:
    longest_prompt, tokens, seconds = (96, 16, 1.0) if small else (1024, 240, 5.0)
    transfer = placement.transfer_for(None if small else 0, None)
    sizes = {**made_up.TINY_BERT, "vocab_size": 512} if small else _BILLION
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
    with transfer.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32 if small else torch.bfloat16)
    model.eval().save_pretrained(folder / "llama")
    made_up.word_tokenizer(config.vocab_size).save_pretrained(folder / "llama")
    pool = checked_pool(model, transfer.is_gpu)
    bare = CLIENTS / _step_seconds(pool, transfer, [_PROMPT_TOKENS + tokens // 2] * CLIENTS, seconds / 5)
    short, uneven = (_step_seconds(pool, transfer, [first, *[40] * 127], seconds / 10) for first in (40, 4090))
    pool.resize(0)

    settings = {"precision": "auto"} | ({"minWorkers": 1, "feeders": 1} if small else {})
    place, ports = folder / "generation", free_ports(3)
    store = pack(place, settings, handler="generation", model=str(folder / "llama"))
    tree = start_v2serve(store, ports, place)
    try:
        tree.wait_for_banner()
        alike = [{"text_input": _prompt(start, _PROMPT_TOKENS), "max_tokens": tokens} for start in range(8)]
        loads = [
            drive(ports[0], list(map(_streamed, bodies)), CLIENTS, 1 if small else 2, seconds, seconds, folder)
            for bodies in (alike, _mixed(longest_prompt, tokens))
        ]
        assert not any(load.errors for load in loads), tree.log_tail()
        _check_seeds(ports[0])
        log = tree.log.read_text()
    finally:
        tree.stop()
    alike_rate, mixed_rate = (load.rate * tokens for load in loads)
    return [
        f"Llama 1B, {CLIENTS} greedy streams: {alike_rate:.0f} tokens a second, {alike_rate / bare:.0%} of its bare "
        f"step's {bare:.0f} (target 90%), with the load generator {loads[0].generator_busy:.0%} busy",
        f"With prompts of 1 to {longest_prompt} tokens, and two streams in three sampling: {mixed_rate:.0f} tokens a "
        f"second, and a median of {loads[1].p50_ms:.0f} ms for an answer (it was {loads[0].p50_ms:.0f})",
        f"With {type(pool.for_steps).__name__}, a step of 128 short rows takes {short * 1000:.2f} ms, and "
        f"{uneven * 1000:.2f} ms if one of them has 4,090 tokens",
        *(line for line in log.splitlines() if "running without" in line),
    ]


def _prompt(start: int, length: int) -> str:
    return " ".join(islice(cycle(WORDS), start, start + length))


def _mixed(longest_prompt: int, tokens: int) -> list[dict[str, object]]:
    """Most prompts are short and a few long, so that attention keeps meeting new shapes."""
    pick = random.Random(0)
    return [
        {"text_input": _prompt(start, round(longest_prompt ** pick.random())), "max_tokens": tokens, **sampling}
        for start, sampling in enumerate(islice(cycle(_SAMPLINGS), 600))
    ]


def _streamed(body: dict[str, object]) -> bytes:
    return whole_request("/v2/models/model/generate_stream", {}, json.dumps(body).encode())


def _check_seeds(port: int) -> None:
    def sample(seed: int) -> str:
        body = {"text_input": _prompt(0, 5), "max_tokens": 16, "temperature": 5.0, "seed": seed}
        with urlopen(f"http://127.0.0.1:{port}/v2/models/model/generate", json.dumps(body).encode(), 120) as reply:
            return json.load(reply)["text_output"]

    first, other, again = map(sample, (1, 2, 1))
    assert first == again != other, f"the seeds 1, 2 and 1 gave {first!r}, {other!r} and {again!r}"


@torch.inference_mode()
def _step_seconds(pool: PooledModel, transfer: placement.Transfer, lengths: list[int], seconds: float) -> float:
    """Times a step of rows with these lengths. No prompt is read, and no token leaves the device."""
    ends = list(accumulate((-(-length // pool.block_size) for length in lengths), initial=1))
    spans = [Span(range(*edges), length - 1, 1) for edges, length in zip(pairwise(ends), lengths, strict=True)]
    pool.resize(ends[-1])
    ids = torch.zeros(len(spans), dtype=torch.int64, device=transfer.device)
    layout = [torch.tensor(array, device=transfer.device) for array in pool.layout(spans, pool.for_steps)]

    def step() -> torch.Tensor:
        return pool.forward(ids, spans, pool.for_steps, layout, 0).argmax(1)

    chosen = step()
    run, chosen = transfer.record(step) if transfer.is_gpu else (step, chosen)
    started, steps = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for _ in range(10):
            run()
        chosen.cpu()
        steps += 10
    return (time.perf_counter() - started) / steps
