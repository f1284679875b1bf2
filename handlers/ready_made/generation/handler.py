"""The `generation` handler: streamed text generation, for causal, encoder-decoder and state-space models."""

import secrets
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from v2serve.handlers import Batch, Ragged, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler

from .beams import Beams
from .decoding import Decoder
from .detokenizer import Detokenizer, Vocabulary
from .generations import Generation, OutputBuilder, Step
from .language_model import GPU_ROWS, LanguageModel
from .parameters import check_parameters, declare_parameters
from .sampling import ProcessingSampler, Sampler
from .static_batches import StaticBatcher


class GenerationHandler(ReadyMadeHandler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {
        "text": Spec("BYTES", [-1]),
        "finish_reason": Spec("BYTES", [-1]),
        "prompt_tokens": Spec("INT64", [-1], join="last"),
        "completion_tokens": Spec("INT64", [-1], join="last"),
        "logprobs": Spec("FP32", [-1, -1], optional=True),
        "tokens": Spec("BYTES", [-1, -1], optional=True),
    }
    example = {"text": ["Once upon a time"]}
    # Prompts are padded only on their way to `join`, so padding costs nothing.
    batching = {"max_rows": 32, "forward_cost": 1024}

    def load(self) -> None:
        self.lm = lm = LanguageModel(self)
        self.params = declare_parameters(lm.saved.config, lm.options["max_new_tokens"])
        self._vocabulary = Vocabulary(lm.tokenizer)
        builder, transfer = OutputBuilder(self._vocabulary), self.runtime_settings.transfer
        self._decoder: Decoder | StaticBatcher
        if lm.pool:
            self._decoder = Decoder(lm.pool, transfer, builder, lm.options["prompt_piece"], lm.options["cuda_graphs"])
            if transfer.is_gpu:
                self.batching = {**self.batching, "max_rows": GPU_ROWS}
        else:
            self._decoder = StaticBatcher(lm.model, builder, lm.pad, lm.can_pad, lm.context)
        self._decoder_rows: set[int] = set()
        self._beams = Beams(builder, self._vocabulary)
        self._is_beams_turn = False

    def prepare(self, request: Request) -> Mapping[str, Any]:
        check_parameters(request, self.lm.saved.config)
        prompts = self.lm.read_prompts(request["text"].tolist(), request.params)
        seed, samples = request.params["seed"], range(request.params["samples"])
        # The seeds are drawn here, so that a row which is retried after another's failure gives the same tokens.
        seeds = [secrets.randbits(63) if seed is None else (seed + n) % (1 << 64) for _ in prompts for n in samples]
        rows = [row for row in map(np.array, prompts) for _ in samples]
        return {
            "ids": Ragged(rows, pad=self.lm.pad, side="left" if self.lm.is_causal else "right"),
            "seed": np.array(seeds, np.uint64).view(np.int64),
        }

    def join(self, batch: Batch) -> None:
        columns = batch["ids"].tolist(), batch.mask("ids").tolist(), batch["seed"].tolist()
        for row_id, request, ids, mask, seed in zip(batch.row_ids, batch.row_requests, *columns, strict=True):
            self._add_row(row_id, request, list(compress(ids, mask)), seed)

    def step(self) -> Step:
        """Beam searches and the other rows take turns."""
        self._is_beams_turn = bool(self._beams.searches) and not (self._is_beams_turn and self._decoder_rows)
        return self._beams.step() if self._is_beams_turn else self._decoder.step()

    def leave(self, rows: list[int]) -> None:
        self._decoder_rows.difference_update(rows)
        self._decoder.leave(rows)
        self._beams.leave(rows)

    def _add_row(self, row_id: int, request: Request, prompt: list[int], seed: int) -> None:
        lm, params = self.lm, request.params
        wants_logprobs = params["logprobs"] or params["top_logprobs"] or request.outputs.keys() & {"logprobs", "tokens"}
        alternatives = params["top_logprobs"] if wants_logprobs else None
        ends = lm.chat_end_tokens if params["prompt_format"] == "chat" else lm.end_tokens
        budget, stops = lm.budget(params, prompt), tuple(filter(None, params["stop"]))
        config = lm.saved.for_row(params, prompt, budget, ends)
        sampler = Sampler(params, seed, lm.saved.decoder_start or prompt, alternatives)
        if config and params["num_beams"] == 1:
            sampler = ProcessingSampler(params, seed, config, alternatives)
        text = Detokenizer(self._vocabulary, prompt if lm.is_causal else [], stops)
        is_end_forced = lm.saved.config.forced_eos_token_id is not None
        generation = Generation(row_id, prompt, budget, sampler, text, ends, is_end_forced)
        if config and params["num_beams"] > 1:
            self._beams.add(generation, config, seed, stops)
        else:
            self._decoder_rows.add(row_id)
            self._decoder.add(generation)
