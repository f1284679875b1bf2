"""A Llama of a billion random weights, served to many clients, beside its bare decoding step under a CUDA graph."""

import json
import time
from pathlib import Path

import torch
import transformers

from benchmarks.servers import pack, start_v2serve
from devtools import made_up
from devtools.made_up import WORDS
from devtools.ports import free_ports
from v2serve.handlers.ready_made.generation.decoding import checked_pool
from v2serve.handlers.ready_made.generation.kv_cache import all_at_once
from v2serve.runtime import placement

from .load import drive, whole_request

CLIENTS = 64
_PROMPT_TOKENS = 16
# These are the sizes of Llama 3.2.
_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def measure(folder: Path, small: bool) -> str:
    tokens, seconds = (16, 1.0) if small else (240, 5.0)
    transfer = placement.transfer_for(None if small else 0, None)
    sizes = {**made_up.TINY_BERT, "vocab_size": 512} if small else _BILLION
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
    with transfer.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32 if small else torch.bfloat16)
    model.eval().save_pretrained(folder / "llama")
    made_up.word_tokenizer(config.vocab_size).save_pretrained(folder / "llama")
    bare = _bare_rate(model, transfer, tokens, seconds / 5)

    settings = {"precision": "auto"} | ({"minWorkers": 1, "feeders": 1} if small else {})
    place, ports = folder / "generation", free_ports(3)
    store = pack(place, settings, handler="generation", model=str(folder / "llama"))
    tree = start_v2serve(store, ports, place)
    try:
        tree.wait_for_banner()
        prompts = [" ".join((WORDS * _PROMPT_TOKENS)[start : start + _PROMPT_TOKENS]) for start in range(8)]
        bodies = [json.dumps({"text_input": prompt, "max_tokens": tokens}).encode() for prompt in prompts]
        requests = [whole_request("/v2/models/model/generate_stream", {}, body) for body in bodies]
        load = drive(ports[0], requests, CLIENTS, 1 if small else 2, seconds, seconds, folder)
        log = tree.log.read_text()
    finally:
        tree.stop()
    assert not load.errors, log[-3000:]
    notes = "".join(f". {line}" for line in log.splitlines() if "running without" in line)
    return (
        f"Llama 1B, {CLIENTS} streams: {load.rate * tokens:.0f} tokens a second, {load.rate * tokens / bare:.0%} of "
        f"its bare step's {bare:.0f} (target 90%), with the load generator {load.generator_busy:.0%} busy{notes}"
    )


@torch.inference_mode()
def _bare_rate(model: torch.nn.Module, transfer: placement.Transfer, tokens: int, seconds: float) -> float:
    """Every row is half way through its answer. No prompt is read, and no token leaves the device."""
    pool, length = checked_pool(model), _PROMPT_TOKENS + tokens // 2
    pool.resize(CLIENTS * length)
    starts = 1 + length * torch.arange(CLIENTS, device=transfer.device)
    ids, positions = torch.zeros_like(starts), torch.full_like(starts, length - 1)

    def step() -> torch.Tensor:
        return pool.forward(ids, positions, starts, all_at_once(positions, starts, length), 0).argmax(1)

    chosen = step()
    run, chosen = transfer.record(step) if transfer.is_gpu else (step, chosen)
    started, steps = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for _ in range(10):
            run()
        chosen.cpu()
        steps += 10
    return CLIENTS * steps / (time.perf_counter() - started)
