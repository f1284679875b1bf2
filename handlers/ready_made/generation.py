"""The `generation` handler: streamed text generation, for causal, encoder-decoder and state-space models."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from v2serve.batching.proof import proves_itself
from v2serve.batching.transfer import Transfer
from v2serve.handlers import Batch, Handler, InvalidRequest, Param, Ragged, Request, Spec
from v2serve.handlers.handler import overrides, step_with, transfer_of

from .answers import Answer, Step, Teller
from .cohorts import Cohorts
from .decoding import Decoder, checked_pool
from .detokenizer import Detokenizer, Vocabulary
from .halving import weights_dtype
from .kv_cache import PooledModel, has_ropes_by_length
from .prepack import keep_few_kernels, prepack
from .pretrained import context_length, load_model, load_tokenizer, read_config, read_options, require
from .prompts import FORMATS, read_prompts
from .sampling import MAX_ALTERNATIVES, Sampler

transformers = require("transformers", "transformers")

MAX_STOPS, MAX_STOP_LENGTH = 16, 4096
MAX_SAMPLES, _MAX_SAMPLED_ROWS = 128, 1024
# The rest of a model's generation config (penalties, beams, forced endings) would let padding change a result.
_KEPT_DEFAULTS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id", "suppress_tokens")
_ON_A_CPU = {"cache_mb": 2048, "prompt_piece": 128}
_ON_A_GPU = {"cache_mb": 8192, "prompt_piece": 1024}
_GPU_ROWS = 128
_ON_REQUEST = {"logprobs": Spec("FP32", [-1, -1], optional=True), "tokens": Spec("BYTES", [-1, -1], optional=True)}


class GenerationHandler(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {
        "text": Spec("BYTES", [-1]),
        "finish_reason": Spec("BYTES", [-1]),
        "prompt_tokens": Spec("INT64", [-1], join="last"),
        "completion_tokens": Spec("INT64", [-1], join="last"),
    }
    example = {"text": ["Once upon a time"]}
    # Prompts are padded only on their way to `join`, so padding costs nothing.
    batching = {"max_rows": 32, "forward_cost": 1024}

    def load(self) -> None:
        transfer = transfer_of(self)
        options = read_options(
            self.config,
            max_new_tokens=256,
            default_max_new_tokens=32,
            max_prompt_tokens=4096,
            prepack=True,
            cuda_graphs=True,
            **(_ON_A_GPU if transfer.is_gpu else _ON_A_CPU),
        )
        config = read_config(self.model_dir)
        self.causal = not config.is_encoder_decoder
        if self.causal and (config.architectures or [""])[0].endswith("MaskedLM"):
            raise ValueError(f"a {config.architectures[0]} cannot generate text: try the pipeline handler")
        auto_class = "AutoModelForCausalLM" if self.causal else "AutoModelForSeq2SeqLM"
        self.model = load_model(auto_class, self.model_dir, "text generation", dtype=weights_dtype(self)).to(
            self.device
        )
        if options["prepack"]:
            keep_few_kernels()
            prepack(self.model)
        self.tokenizer = load_tokenizer(self.model_dir)
        self.context = context_length(config, self.tokenizer)
        self.max_prompt = min(options["max_prompt_tokens"], self.context - self.causal if self.context else 1 << 62)

        own = self.model.generation_config
        ends = own.eos_token_id if own.eos_token_id is not None else self.tokenizer.eos_token_id
        self.end_tokens = set(ends) if isinstance(ends, list) else {ends} - {None}
        self.pad = next(t for t in (self.tokenizer.pad_token_id, *sorted(self.end_tokens), 0) if t is not None)
        self.model.generation_config = transformers.GenerationConfig(
            **{key: getattr(own, key) for key in _KEPT_DEFAULTS}, pad_token_id=self.pad, do_sample=False
        )
        self._options = options
        self._build()
        self._declare(options, transfer)

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        if self._built_from != (self.model, self.tokenizer, self.end_tokens):  # a subclass's `load` has changed them
            self._build()

    def _build(self) -> None:
        options, transfer = self._options, transfer_of(self)
        self._built_from = self.model, self.tokenizer, set(self.end_tokens)
        self._vocabulary = Vocabulary(self.tokenizer)
        self._known_tokens = self.model.get_input_embeddings().weight.shape[0]
        self._pool = self._make_pool(options)
        self.can_pad = bool(self._pool) or not self.causal or self._ignores_left_padding()
        teller = Teller(self._vocabulary, self.end_tokens)
        self._engine: Decoder | Cohorts = Cohorts(self.model, teller, self.pad, self.can_pad, self.context)
        if self._pool:
            own_transfer = type(transfer)(transfer.device)
            self._engine = Decoder(self._pool, own_transfer, teller, options["prompt_piece"], options["cuda_graphs"])

    def prepare(self, request: Request) -> Mapping[str, Any]:
        params, texts = request.params, request["text"].tolist()
        if len(params["stop"]) > MAX_STOPS or max(map(len, params["stop"]), default=0) > MAX_STOP_LENGTH:
            raise InvalidRequest(
                f"parameter 'stop': expected at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
            )
        is_named_twice = request.parameters.get("max_new_tokens") is not None
        if is_named_twice and params.get("max_tokens") not in (None, params["max_new_tokens"]):
            raise InvalidRequest("the parameters 'max_tokens' and 'max_new_tokens' mean the same, but differ")
        if (samples := params.get("samples", 1)) > 1 and samples * len(texts) > _MAX_SAMPLED_ROWS:
            raise InvalidRequest(f"expected at most {_MAX_SAMPLED_ROWS} samples in all, got {samples * len(texts)}")
        ids = read_prompts(self.tokenizer, texts, params.get("prompt_format", "text"), self.max_prompt)
        if not all(ids) and self.tokenizer.bos_token_id is None:
            raise InvalidRequest(f"input 'text': text {ids.index([])} is empty, and this model needs a prompt")
        ids = [row or [self.tokenizer.bos_token_id] for row in ids]
        for index, row in enumerate(ids):
            self._check(index, row, params)
        seed = params["seed"]
        # Drawn here, so that a row which is run again after another's failure takes the same way.
        seeds = [secrets.randbits(63) if seed is None else seed + n for _ in ids for n in range(samples)]
        rows = [row for row in map(np.array, ids) for _ in range(samples)]
        return {
            "ids": Ragged(rows, pad=self.pad, side="left" if self.causal else "right"),
            "seed": np.array([own % (1 << 64) for own in seeds], np.uint64).view(np.int64),
        }

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        """Whole answers, for a subclass with a `forward` or `finish` of its own."""
        answers = self._answers(batch, list(range(batch.rows)))
        texts, reasons = [""] * batch.rows, [""] * batch.rows
        self._engine.add(answers)
        try:
            while not all(reasons):
                rows, outputs, done = self._engine.step()
                for place, row in enumerate(rows):
                    if isinstance(done[place], BaseException):
                        raise done[place]
                    texts[row], reasons[row] = texts[row] + outputs["text"][place], outputs["finish_reason"][place]
                self._engine.leave([row for row in rows if reasons[row]])
        finally:
            self._engine.leave(list(range(batch.rows)))
        return {
            "text": texts,
            "finish_reason": reasons,
            "prompt_tokens": [len(answer.prompt) for answer in answers],
            "completion_tokens": [answer.tokens for answer in answers],
        }

    def _declare(self, options: Mapping[str, Any], transfer: Transfer) -> None:
        cap = options["max_new_tokens"]
        params = {
            "max_new_tokens": Param(min(options["default_max_new_tokens"], cap), per_row=True, minimum=1, maximum=cap),
            "max_tokens": Param(None, type=int, per_row=True, minimum=1, maximum=cap),
            "temperature": Param(0.0, per_row=True, minimum=0, maximum=100),
            "top_p": Param(1.0, per_row=True, minimum=0, maximum=1),
            "top_k": Param(0, per_row=True, minimum=-1),
            "repetition_penalty": Param(1.0, per_row=True, minimum=0.01, maximum=100),
            "presence_penalty": Param(0.0, per_row=True, minimum=-2, maximum=2),
            "frequency_penalty": Param(0.0, per_row=True, minimum=-2, maximum=2),
            "seed": Param(None, type=int, per_row=True),
            "stop": Param([], per_row=True),
        }
        if not overrides(self, "prepare", GenerationHandler):  # a subclass's own expects plain texts
            params["prompt_format"] = Param("text", per_row=True, choices=FORMATS)
            params["samples"] = Param(1, per_row=True, minimum=1, maximum=MAX_SAMPLES)
        if not any(overrides(self, hook, GenerationHandler) for hook in ("forward", "finish")):
            params["logprobs"] = Param(False, per_row=True)
            params["top_logprobs"] = Param(0, per_row=True, minimum=0, maximum=MAX_ALTERNATIVES)
            self.outputs = {**self.outputs, **_ON_REQUEST}
            step_with(self, _Steps(self))
            if transfer.is_gpu and self._pool and self.batching is GenerationHandler.batching:
                self.batching = {**self.batching, "max_rows": _GPU_ROWS}
        self.params = params

    def _make_pool(self, options: Mapping[str, Any]) -> PooledModel | None:
        own, pools = self.model.generation_config, []
        if not self.causal or own.forced_bos_token_id is not None or own.suppress_tokens:
            return None
        if not proves_itself("continuous batching", lambda: pools.append(checked_pool(self.model))):
            return None
        budget, longest = options["cache_mb"] << 20, self.max_prompt + options["max_new_tokens"]
        if is_default := self.config.get("cache_mb") is None:
            budget = min(budget, torch.cuda.mem_get_info(self.device)[0] // 2) if self.device.type == "cuda" else budget
        cells = budget // pools[0].bytes_for_each_token
        longest = min(longest, self.context or longest)
        pools[0].resize(min(max(cells, longest), 2 * _GPU_ROWS * longest) if is_default else cells)
        return pools[0]

    def _budget(self, params: Mapping[str, Any], prompt_length: int) -> int:
        room = self.context - (prompt_length if self.causal else 1) if self.context else 1 << 62
        return int(min(params.get("max_tokens") or params["max_new_tokens"], room))

    def _check(self, index: int, prompt: list[int], params: Mapping[str, Any]) -> None:
        if not 0 <= min(prompt) <= max(prompt) < self._known_tokens:
            raise InvalidRequest(f"input 'text': text {index} has a token outside the model's {self._known_tokens}")
        if self._pool and (needed := len(prompt) + self._budget(params, len(prompt)) - 1) > self._pool.cells:
            raise InvalidRequest(
                f"text {index} and its answer may take {needed} tokens, and the whole cache holds {self._pool.cells}: "
                "ask for fewer, or raise the model's setting cache_mb"
            )

    def _answers(self, batch: Batch, ids: list[int]) -> list[Answer]:
        padded, lengths = batch["ids"].tolist(), batch.mask("ids").tolist()
        seeds = batch["seed"].tolist() if "seed" in batch else [None] * batch.rows
        answers = []
        for number, request, row, real, seed in zip(ids, batch.row_requests, padded, lengths, seeds, strict=True):
            params, prompt = request.params, [token for token, is_real in zip(row, real, strict=True) if is_real]
            self._check(0, prompt, params)  # a subclass's prepare may not have
            if seed is None:
                seed = secrets.randbits(63) if params["seed"] is None else params["seed"]
            is_asked = (
                params.get("logprobs") or params.get("top_logprobs") or _ON_REQUEST.keys() & request.outputs.keys()
            )
            before = prompt if self.causal else []
            sampler = Sampler(params, seed, before, params.get("top_logprobs", 0) if is_asked else None)
            text = Detokenizer(self._vocabulary, before, tuple(filter(None, params["stop"])))
            answers.append(Answer(number, prompt, self._budget(params, len(prompt)), sampler, text))
        return answers

    @torch.inference_mode()
    def _ignores_left_padding(self) -> bool:
        """Some recurrent models take a mask and do not use it. Those batch only prompts of one length."""
        prompt = self.tokenizer("Once upon a time")["input_ids"]

        def logits(padding: int) -> torch.Tensor:
            ids = torch.tensor([[self.pad] * padding + prompt], device=self.device)
            mask = (torch.arange(ids.shape[1], device=self.device) >= padding).long()[None]
            options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
            return torch.cat(self.model.generate(input_ids=ids, attention_mask=mask, **options).logits)

        plain, padded = logits(0), logits(5)
        rounding = max(1e-4, 4 * torch.finfo(self.model.dtype).eps)
        is_same = plain.shape == padded.shape and torch.allclose(
            plain, padded, atol=rounding * float(plain.abs().max())
        )
        return is_same and not has_ropes_by_length(self.model.config)


class _Steps:
    def __init__(self, handler: GenerationHandler) -> None:
        self._handler = handler

    def join(self, batch: Batch) -> None:
        self._handler._engine.add(self._handler._answers(batch, batch.row_ids))

    def step(self) -> Step:
        return self._handler._engine.step()

    def leave(self, rows: list[int]) -> None:
        self._handler._engine.leave(rows)
