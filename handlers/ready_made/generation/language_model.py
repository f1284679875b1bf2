"""Loads a language model, and knows how long its prompts and answers may be."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from v2serve.batching.fast_paths import passes_check
from v2serve.handlers import InvalidRequest
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.padding import ignores_left_padding
from v2serve.handlers.ready_made.prepack import keep_few_kernels, prepack
from v2serve.handlers.ready_made.pretrained import context_length, load_model, load_tokenizer, read_config
from v2serve.handlers.ready_made.prompts import Prompts
from v2serve.handlers.ready_made.saved_generation import SavedGeneration

from .decoding import checked_pool
from .kv_cache import PooledModel

GPU_ROWS = 128
_ON_A_CPU = {"cache_mb": 2048, "prompt_piece": 128}
_ON_A_GPU = {"cache_mb": 8192, "prompt_piece": 1024}


class LanguageModel:
    def __init__(self, handler: ReadyMadeHandler) -> None:
        self._yaml, folder = handler.config, handler.model_dir
        self.options = options = read_options(
            self._yaml,
            max_new_tokens=256,
            default_max_new_tokens=32,
            max_prompt_tokens=4096,
            prepack=True,
            cuda_graphs=True,
            generation_config={},
            **(_ON_A_GPU if handler.runtime_settings.transfer.is_gpu else _ON_A_CPU),
        )
        config = read_config(folder)
        self.is_causal = not config.is_encoder_decoder
        if self.is_causal and (config.architectures or [""])[0].endswith("MaskedLM"):
            raise ValueError(f"a {config.architectures[0]} cannot generate text: try the pipeline handler")
        auto_class = "AutoModelForCausalLM" if self.is_causal else "AutoModelForSeq2SeqLM"
        self.model = load_model(
            auto_class, folder, "text generation", dtype=handler.weights_dtype(), device=handler.device
        )
        if options["prepack"]:
            keep_few_kernels()
            prepack(self.model)
        self.tokenizer = tokenizer = load_tokenizer(folder)
        self.context = context_length(config, tokenizer) or sys.maxsize
        # A causal model's prompt shares the context with at least one token of the answer.
        room = self.context - int(self.is_causal)
        self.max_prompt: int = min(options["max_prompt_tokens"], room)
        self.prompt_setting = "max_prompt_tokens" if self.max_prompt < room else None
        """The setting that limits a prompt, unless the model's context does."""

        self.saved = saved = SavedGeneration(self.model, options["generation_config"])
        ends = tokenizer.eos_token_id if saved.config.eos_token_id is None else saved.config.eos_token_id
        self.end_tokens = set(ends) if isinstance(ends, list) else {ends} - {None}
        self.chat_end_tokens = (self.end_tokens | {tokenizer.eos_token_id}) - {None}
        self.pad = next(token for token in (tokenizer.pad_token_id, *sorted(self.end_tokens), 0) if token is not None)
        # Each row applies the saved config for itself, as `generate` would let a batch's padding count.
        self.model.generation_config = saved.bare_config(self.pad)
        self._prompts = Prompts(tokenizer)
        self._known_tokens = self.model.get_input_embeddings().weight.shape[0]
        self.pool: PooledModel | None = None
        if self.is_causal:
            self._make_pool()
        self.can_pad = bool(self.pool) or not self.is_causal or ignores_left_padding(self.model, tokenizer, self.pad)

    def read_prompts(self, texts: list[str], params: Mapping[str, Any]) -> list[list[int]]:
        """Each text's token ids. A prompt that the model could never answer is refused."""
        prompts = self._prompts.read(texts, params["prompt_format"], self.max_prompt)
        if not all(prompts) and self.tokenizer.bos_token_id is None:
            raise InvalidRequest(f"input 'text': text {prompts.index([])} is empty, and this model needs a prompt")
        prompts = [prompt or [self.tokenizer.bos_token_id] for prompt in prompts]
        for index, prompt in enumerate(prompts):
            if not 0 <= min(prompt) <= max(prompt) < self._known_tokens:
                raise InvalidRequest(f"input 'text': text {index} has a token outside the model's {self._known_tokens}")
            needed = len(prompt) + self.budget(params, prompt) - 1
            if self.pool and needed > self.pool.cells:
                raise InvalidRequest(
                    f"text {index} and its answer may take {needed} tokens, and the whole cache holds "
                    f"{self.pool.cells}: ask for fewer, or raise the model's setting cache_mb"
                )
        return prompts

    def budget(self, params: Mapping[str, Any], prompt: list[int]) -> int:
        """The limit on an answer's tokens. The request outranks the YAML, and the YAML outranks the saved config."""
        wanted = params["max_tokens"] or params["max_new_tokens"]
        if not wanted and self._yaml.get("default_max_new_tokens") is None:
            wanted = self.saved.max_new_tokens(prompt)
        wanted = wanted or max(self.options["default_max_new_tokens"], params["min_new_tokens"] or 0)
        room = self.context - (len(prompt) if self.is_causal else 1)
        return int(min(wanted, self.options["max_new_tokens"], room))

    def _make_pool(self) -> None:
        def check() -> None:
            self.pool = checked_pool(self.model)

        if not passes_check("continuous batching", check) or not self.pool:
            return
        size = self.options["cache_mb"] << 20
        if self._yaml.get("cache_mb") is not None:
            self.pool.resize(size // self.pool.bytes_for_each_token)
            return
        if self.model.device.type == "cuda":
            size = min(size, torch.cuda.mem_get_info(self.model.device)[0] // 2)
        # By default the longest request fits, and the cache is no larger than a full batch can use.
        longest = min(self.max_prompt + self.options["max_new_tokens"], self.context)
        self.pool.resize(min(max(size // self.pool.bytes_for_each_token, longest), 2 * GPU_ROWS * longest))
