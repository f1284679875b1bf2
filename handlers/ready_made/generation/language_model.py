"""Loads a language model, and knows how long its prompts and answers may be."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from v2serve.common.archive_info import INFO_FILE, ArchiveInfo
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.padding import has_ropes_by_length, ignores_left_padding
from v2serve.handlers.ready_made.prepack import keep_few_kernels, prepack_pretrained
from v2serve.handlers.ready_made.pretrained import context_length, load_model, load_tokenizer, read_config
from v2serve.handlers.ready_made.saved_generation import SavedGeneration

from .blocks import Blocks
from .cache_checks import checked_pool, has_same_bits
from .decoding import Decoder
from .generations import OutputBuilder
from .kv_cache import PooledModel
from .llama_layers import llama_layers
from .scheduler import Scheduler
from .static_batches import StaticBatcher

GPU_ROWS = 128
_ON_A_CPU = {"cache_mb": 2048, "prompt_piece": 128}
_ON_A_GPU = {"cache_mb": 8192, "prompt_piece": 1024}
# This limits the prompts and the answers of a model that states no context, unless a setting does.
_DEFAULT_TOKENS = 4096
# On a CPU the cache starts by keeping prefixes in this much memory, or in a third of the weights' size.
_MIN_WORKING_BYTES = 180 << 20


class LanguageModel:
    def __init__(self, handler: ReadyMadeHandler) -> None:
        self._yaml, folder = handler.config, handler.model_dir
        self._transfer = handler.runtime_settings.transfer
        self.options = options = read_options(
            self._yaml,
            max_new_tokens=_DEFAULT_TOKENS,
            default_max_new_tokens=32,
            max_prompt_tokens=_DEFAULT_TOKENS,
            prefix_cache=True,
            prepack=True,
            cuda_graphs=True,
            generation_config={},
            **(_ON_A_GPU if self._transfer.is_gpu else _ON_A_CPU),
        )
        config = read_config(folder)
        self.is_causal = not config.is_encoder_decoder
        if self.is_causal and (config.architectures or [""])[0].endswith("MaskedLM"):
            raise ValueError(f"a {config.architectures[0]} cannot generate text: try the pipeline handler")
        auto_class = "AutoModelForCausalLM" if self.is_causal else "AutoModelForSeq2SeqLM"
        self.model = load_model(
            auto_class, folder, "text generation", dtype=handler.weights_dtype(), device=handler.device
        )
        self.tokenizer = tokenizer = load_tokenizer(folder)
        self.context = context_length(config, tokenizer) or sys.maxsize

        self.saved = saved = SavedGeneration(self.model, options["generation_config"])
        ends = tokenizer.eos_token_id if saved.config.eos_token_id is None else saved.config.eos_token_id
        self.end_tokens = set(ends) if isinstance(ends, list) else {ends} - {None}
        self.chat_end_tokens = (self.end_tokens | {tokenizer.eos_token_id}) - {None}
        self.pad = next(token for token in (tokenizer.pad_token_id, *sorted(self.end_tokens), 0) if token is not None)
        # Each row applies the saved config for itself, as `generate` would let a batch's padding count.
        self.model.generation_config = saved.bare_config(self.pad)
        self.pool = self._pack_and_pool()
        handler.runtime_settings.equal_to_the_bit = bool(
            self.pool and not self._transfer.is_gpu and has_same_bits(self.pool)
        )
        self._max_tokens = self.context
        """The most tokens of a prompt and its answer together."""
        if self.pool:
            self.pool.resize(self._cache_blocks(self.pool, _memory_budget(folder)))
            # An answer's last token needs no cell.
            self._max_tokens = min(self.context, self.pool.blocks * self.pool.block_size + 1)
        # A causal model's prompt shares the context with at least one token of the answer.
        limits = {
            None: self.context - int(self.is_causal),
            "cache_mb": self._max_tokens - int(self.is_causal),
            "max_prompt_tokens": self._limit("max_prompt_tokens"),
        }
        self.prompt_setting = min(limits, key=limits.__getitem__)
        """The setting that limits a prompt, unless the model's context does."""
        self.max_prompt = limits[self.prompt_setting]
        self.can_pad = bool(self.pool) or not self.is_causal or ignores_left_padding(self.model, tokenizer, self.pad)

    def budget(self, params: Mapping[str, Any], prompt: list[int]) -> int:
        """The limit on an answer's tokens. The request outranks the YAML, and the YAML outranks the saved config."""
        wanted = params["max_tokens"] or params["max_new_tokens"]
        if not wanted and self._yaml.get("default_max_new_tokens") is None:
            wanted = self.saved.max_new_tokens(prompt)
        wanted = wanted or max(self.options["default_max_new_tokens"], params["min_new_tokens"] or 0)
        room = self._max_tokens - (len(prompt) if self.is_causal else 1)
        return int(min(wanted, self._limit("max_new_tokens"), room))

    def make_decoder(self, builder: OutputBuilder) -> Decoder | StaticBatcher:
        pool, options = self.pool, self.options
        if not pool:
            return StaticBatcher(self.model, builder, self.pad, self.can_pad, self.context)
        working_set = pool.blocks
        if not self._transfer.is_gpu:
            weights = sum(weight.nbytes for weight in self.model.parameters())
            working_set = max(_MIN_WORKING_BYTES, weights // 3) // pool.block_bytes
        blocks = Blocks(pool.blocks, working_set)
        scheduler = Scheduler(blocks, pool.block_size, options["prompt_piece"], options["prefix_cache"])
        return Decoder(pool, scheduler, self._transfer, builder, options["cuda_graphs"])

    def _pack_and_pool(self) -> PooledModel | None:
        model, layers, is_gpu = self.model, None, self._transfer.is_gpu
        if self.options["prepack"] and not is_gpu:
            keep_few_kernels()
            # Joined layers would slow down transformers' own forward, which these two cases use.
            if (self.saved.config.num_beams or 1) == 1 and not has_ropes_by_length(model.config.get_text_config()):
                layers = llama_layers(model)
            prepack_pretrained(model)
        return checked_pool(model, is_gpu, layers) if self.is_causal else None

    def _is_set(self, setting: str) -> bool:
        return self._yaml.get(setting) is not None

    def _limit(self, setting: str) -> int:
        applies = self._is_set(setting) or self.context == sys.maxsize
        return int(self.options[setting]) if applies else sys.maxsize

    def _cache_blocks(self, pool: PooledModel, memory_budget: int) -> int:
        block_bytes = pool.block_bytes
        blocks: int = (self.options["cache_mb"] << 20) // block_bytes
        if not self._is_set("cache_mb"):
            # By default the longest request fits, and the cache is no larger than two full batches can use.
            tokens = min(self._limit("max_prompt_tokens") + self._limit("max_new_tokens"), self.context)
            longest = -(-tokens // pool.block_size)
            affordable = memory_budget // 3 // block_bytes
            blocks = min(max(min(blocks, affordable), longest), 2 * GPU_ROWS * longest)
            if self._transfer.is_gpu:  # there the whole cache takes memory from the start
                blocks = min(blocks, affordable)
            if self.model.device.type == "cuda":
                blocks = min(blocks, torch.cuda.mem_get_info(self.model.device)[0] // 2 // block_bytes)
        if not blocks:
            raise ValueError(f"handler.cache_mb: one block of this model's cache needs {block_bytes / 2**20:.1f} MB")
        return blocks


def _memory_budget(folder: Path) -> int:
    """The bytes that a server allows this worker on its device."""
    file = folder / INFO_FILE
    serving = ArchiveInfo.parse(file.read_text(encoding="utf-8")).serving if file.is_file() else None
    return (serving and serving.memory_bytes) or sys.maxsize
