"""The `generation` handler: streamed text generation, for causal, encoder-decoder and state-space models."""

import secrets
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch

from v2serve.batching.fast_paths import passes_check
from v2serve.batching.transfer import Transfer
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler
from v2serve.handlers.ready_made.half_precision import weights_dtype
from v2serve.handlers.ready_made.prepack import keep_few_kernels, prepack
from v2serve.handlers.ready_made.pretrained import context_length, load_model, load_tokenizer, read_config, read_options

from .answers import Answer, OutputBuilder, Step
from .beams import Beams
from .decoding import Decoder, checked_pool
from .detokenizer import Detokenizer, Vocabulary
from .kv_cache import PooledModel
from .prompts import FORMATS, Prompts
from .sampling import MAX_ALTERNATIVES, ProcessingSampler, Sampler
from .saved_generation import SavedGeneration, refuse_other_fields
from .static_batches import StaticBatcher, ignores_left_padding

MAX_STOPS, MAX_STOP_LENGTH = 16, 4096
MAX_SAMPLES, _MAX_SAMPLED_ROWS = 128, 1024
_ON_A_CPU = {"cache_mb": 2048, "prompt_piece": 128}
_ON_A_GPU = {"cache_mb": 8192, "prompt_piece": 1024}
_GPU_ROWS = 128
_ON_REQUEST = {"logprobs": Spec("FP32", [-1, -1], optional=True), "tokens": Spec("BYTES", [-1, -1], optional=True)}


class GenerationHandler(ReadyMadeHandler):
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
        transfer = self.runtime_settings.transfer
        options = read_options(
            self.config,
            max_new_tokens=256,
            default_max_new_tokens=32,
            max_prompt_tokens=4096,
            prepack=True,
            cuda_graphs=True,
            generation_config={},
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

        self._options = options
        self._saved = saved = SavedGeneration(self.model, options["generation_config"])
        ends = self.tokenizer.eos_token_id if saved.config.eos_token_id is None else saved.config.eos_token_id
        self.end_tokens = set(ends) if isinstance(ends, list) else {ends} - {None}
        self._chat_end_tokens = (self.end_tokens | {self.tokenizer.eos_token_id}) - {None}
        self.pad = next(t for t in (self.tokenizer.pad_token_id, *sorted(self.end_tokens), 0) if t is not None)
        # Each row applies the saved config for itself, as `generate` would let a batch's padding count.
        self.model.generation_config = saved.bare_config(self.pad)
        self._prompts = Prompts(self.tokenizer)
        self._known_tokens = self.model.get_input_embeddings().weight.shape[0]
        self._build_engines(transfer)
        self._declare(options, transfer)

    def _build_engines(self, transfer: Transfer) -> None:
        options = self._options
        self._vocabulary = Vocabulary(self.tokenizer)
        self._pool = self._make_pool(options)
        self.can_pad = bool(self._pool) or not self.causal or ignores_left_padding(self.model, self.tokenizer, self.pad)
        teller = OutputBuilder(self._vocabulary)
        self._engine: Decoder | StaticBatcher = StaticBatcher(self.model, teller, self.pad, self.can_pad, self.context)
        if self._pool:
            own_transfer = type(transfer)(transfer.device)
            self._engine = Decoder(self._pool, own_transfer, teller, options["prompt_piece"], options["cuda_graphs"])
        self._engine_rows: set[int] = set()
        self._beams = Beams(teller, self._vocabulary)
        self._is_beams_turn = False

    def prepare(self, request: Request) -> Mapping[str, Any]:
        params, texts = request.params, request["text"].tolist()
        if len(params["stop"]) > MAX_STOPS or max(map(len, params["stop"]), default=0) > MAX_STOP_LENGTH:
            raise InvalidRequest(
                f"parameter 'stop': expected at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
            )
        refuse_other_fields(request.parameters, params, self._saved.config)
        if params["do_sample"] not in (None, params["temperature"] > 0):
            raise InvalidRequest("parameter 'do_sample' contradicts 'temperature': 0 is greedy, and more samples")
        if len({params["max_tokens"], params["max_new_tokens"]} - {None}) > 1:
            raise InvalidRequest("the parameters 'max_tokens' and 'max_new_tokens' mean the same, but differ")
        if (samples := params["samples"]) > 1 and samples * len(texts) > _MAX_SAMPLED_ROWS:
            raise InvalidRequest(f"expected at most {_MAX_SAMPLED_ROWS} samples in all, got {samples * len(texts)}")
        ids = self._prompts.read(texts, params["prompt_format"], self.max_prompt)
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

    def join(self, batch: Batch) -> None:
        columns = batch["ids"].tolist(), batch.mask("ids").tolist(), batch["seed"].tolist()
        for number, request, ids, mask, seed in zip(batch.row_ids, batch.row_requests, *columns, strict=True):
            self._add_row(number, request, list(compress(ids, mask)), seed)

    def step(self) -> Step:
        """Beam searches and the other rows take turns."""
        self._is_beams_turn = bool(self._beams.searches) and not (self._is_beams_turn and self._engine_rows)
        return self._beams.step() if self._is_beams_turn else self._engine.step()

    def leave(self, rows: list[int]) -> None:
        self._engine_rows.difference_update(rows)
        self._engine.leave(rows)
        self._beams.leave(rows)

    def _declare(self, options: Mapping[str, Any], transfer: Transfer) -> None:
        cap, saved = options["max_new_tokens"], self._saved.config
        beams = saved.num_beams or 1
        self.params = {
            "max_new_tokens": Param(None, type=int, per_row=True, minimum=1, maximum=cap),
            "max_tokens": Param(None, type=int, per_row=True, minimum=1, maximum=cap),
            "min_new_tokens": Param(saved.min_new_tokens, type=int, per_row=True, minimum=0),
            "do_sample": Param(None, type=bool, per_row=True),
            "temperature": Param(0.0, per_row=True, minimum=0, maximum=100),
            "top_p": Param(1.0, per_row=True, minimum=0, maximum=1),
            "top_k": Param(0, per_row=True, minimum=-1),
            "repetition_penalty": Param(float(saved.repetition_penalty or 1), per_row=True, minimum=0.01, maximum=100),
            "no_repeat_ngram_size": Param(saved.no_repeat_ngram_size or 0, per_row=True, minimum=0),
            "num_beams": Param(beams, per_row=True, minimum=1, maximum=beams),
            "length_penalty": Param(saved.length_penalty, type=float, per_row=True, minimum=-10, maximum=10),
            "presence_penalty": Param(0.0, per_row=True, minimum=-2, maximum=2),
            "frequency_penalty": Param(0.0, per_row=True, minimum=-2, maximum=2),
            "seed": Param(None, type=int, per_row=True),
            "stop": Param(saved.stop_strings or [], type=list, per_row=True),
            "prompt_format": Param("text", per_row=True, choices=FORMATS),
            "samples": Param(1, per_row=True, minimum=1, maximum=MAX_SAMPLES),
            "logprobs": Param(False, per_row=True),
            "top_logprobs": Param(0, per_row=True, minimum=0, maximum=MAX_ALTERNATIVES),
        }
        self.outputs = {**self.outputs, **_ON_REQUEST}
        if transfer.is_gpu and self._pool:
            self.batching = {**self.batching, "max_rows": _GPU_ROWS}

    def _make_pool(self, options: Mapping[str, Any]) -> PooledModel | None:
        pools = []
        if not self.causal:
            return None
        if not passes_check("continuous batching", lambda: pools.append(checked_pool(self.model))):
            return None
        budget, longest = options["cache_mb"] << 20, self.max_prompt + options["max_new_tokens"]
        if is_default := self.config.get("cache_mb") is None:
            budget = min(budget, torch.cuda.mem_get_info(self.device)[0] // 2) if self.device.type == "cuda" else budget
        cells = budget // pools[0].bytes_for_each_token
        longest = min(longest, self.context or longest)
        pools[0].resize(min(max(cells, longest), 2 * _GPU_ROWS * longest) if is_default else cells)
        return pools[0]

    def _budget(self, params: Mapping[str, Any], prompt: list[int]) -> int:
        """The most new tokens. The request outranks the YAML, and the YAML outranks the saved config."""
        wanted = params["max_tokens"] or params["max_new_tokens"]
        if not wanted and self.config.get("default_max_new_tokens") is None:
            wanted = self._saved.max_new_tokens(prompt)
        wanted = wanted or max(self._options["default_max_new_tokens"], params["min_new_tokens"] or 0)
        room = self.context - (len(prompt) if self.causal else 1) if self.context else 1 << 62
        return int(min(wanted, self._options["max_new_tokens"], room))

    def _check(self, index: int, prompt: list[int], params: Mapping[str, Any]) -> None:
        if not 0 <= min(prompt) <= max(prompt) < self._known_tokens:
            raise InvalidRequest(f"input 'text': text {index} has a token outside the model's {self._known_tokens}")
        needed = len(prompt) + self._budget(params, prompt) - 1
        if self._pool and needed > self._pool.cells:
            raise InvalidRequest(
                f"text {index} and its answer may take {needed} tokens, and the whole cache holds {self._pool.cells}: "
                "ask for fewer, or raise the model's setting cache_mb"
            )

    def _add_row(self, number: int, request: Request, prompt: list[int], seed: int) -> None:
        params = request.params
        is_asked = params["logprobs"] or params["top_logprobs"] or _ON_REQUEST.keys() & request.outputs.keys()
        alternatives = params["top_logprobs"] if is_asked else None
        ends = self._chat_end_tokens if params["prompt_format"] == "chat" else self.end_tokens
        budget, stops = self._budget(params, prompt), tuple(filter(None, params["stop"]))
        before = prompt if self.causal else []
        row = self._saved.for_row(params, prompt, budget, ends)
        sampler = Sampler(params, seed, self._saved.decoder_start or prompt, alternatives)
        if row and params["num_beams"] == 1:
            sampler = ProcessingSampler(params, seed, row, alternatives)
        text = Detokenizer(self._vocabulary, before, stops)
        answer = Answer(number, prompt, budget, sampler, text, ends, self._saved.config.forced_eos_token_id is not None)
        if row and params["num_beams"] > 1:
            self._beams.add(answer, row, seed, stops)
        else:
            self._engine_rows.add(number)
            self._engine.add([answer])
