"""The `generation` handler: streamed text generation, for causal, encoder-decoder and state-space models."""

import secrets
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import compress
from typing import Any

import numpy as np

from v2serve.envelopes.text_model import TextModel
from v2serve.handlers import Batch, Ragged, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler

from .answer_format import read_format
from .beams import Beams
from .detokenizer import Vocabulary
from .generations import NO_STEP, Generation, OutputBuilder, Step
from .grammars import Matcher
from .language_model import GPU_ROWS, LanguageModel
from .parameters import check_parameters, declare_parameters
from .rows import RowMaker

# With nothing else to do, a step waits this long for a grammar, and then lets the worker read its socket.
_COMPILE_WAIT_SECONDS = 0.005


class GenerationHandler(ReadyMadeHandler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {
        "text": Spec("BYTES", [-1]),
        "finish_reason": Spec("BYTES", [-1]),
        "prompt_tokens": Spec("INT64", [-1], join="last"),
        "completion_tokens": Spec("INT64", [-1], join="last"),
        "logprobs": Spec("FP32", [-1, -1], optional=True),
        "tokens": Spec("BYTES", [-1, -1], optional=True),
        "cached_tokens": Spec("INT64", [-1], optional=True, join="last"),
        "tool_calls": Spec("BYTES", [-1], optional=True),
        "reasoning_content": Spec("BYTES", [-1], optional=True),
    }
    example = {"text": ["Once upon a time"]}
    # Prompts are padded only on their way to `join`, so padding costs nothing.
    batching = {"max_rows": 32, "forward_cost": 1024}

    def load(self) -> None:
        self.lm = lm = LanguageModel(self)
        self.params = declare_parameters(lm.saved.config)
        self.runtime_text = TextModel(None, lm.context, has_chat_template=bool(lm.tokenizer.chat_template))
        self._vocabulary = Vocabulary(lm.tokenizer)
        self.rows = RowMaker(lm, self._vocabulary)
        self._compiling: dict[int, tuple[Generation, Future[Any]]] = {}
        builder = OutputBuilder(self._vocabulary)
        self._decoder = lm.make_decoder(builder)
        if lm.pool and self.runtime_settings.transfer.is_gpu:
            self.batching = {**self.batching, "max_rows": GPU_ROWS}
        self._decoder_rows: set[int] = set()
        self._beams = Beams(builder, self._vocabulary)
        self._is_beams_turn = False

    def prepare(self, request: Request) -> Mapping[str, Any]:
        wanted = read_format(request.params)
        check_parameters(request, wanted, self.lm.saved.config, self.rows.known_tokens)
        if self.rows.needs_grammar(wanted):
            self.rows.grammars()  # it refuses the request if this model cannot follow one
        prompts = self.rows.read_prompts(request["text"].tolist(), wanted, request.params)
        seed, samples = request.params["seed"], range(request.params["samples"])
        # The seeds are drawn here, so that a row which is retried after another's failure gives the same tokens.
        seeds = [secrets.randbits(63) if seed is None else (seed + n) % (1 << 64) for _ in prompts for n in samples]
        rows = [row for row in map(np.array, prompts) for _ in samples]
        return {
            "ids": Ragged(rows, pad=self.lm.pad, side="left" if self.lm.is_causal else "right"),
            "seed": np.array(seeds, np.uint64).view(np.int64),
            "sample": np.tile(samples, len(prompts)),
        }

    def join(self, batch: Batch) -> None:
        requests = {id(request): request for request in batch.row_requests}
        formats = {key: read_format(request.params) for key, request in requests.items()}
        grammars = {key: self.rows.begin_compiling(wanted) for key, wanted in formats.items()}
        columns = batch["ids"].tolist(), batch.mask("ids").tolist(), batch["seed"].tolist(), batch["sample"].tolist()
        for row_id, request, ids, mask, seed, sample in zip(batch.row_ids, batch.row_requests, *columns, strict=True):
            generation, search = self.rows.make(row_id, request, formats[id(request)], list(compress(ids, mask)), seed)
            generation.is_first_sample = not sample
            grammar = grammars[id(request)]
            if search:
                self._beams.add(generation, search, seed, tuple(filter(None, request.params["stop"])))
            elif grammar:
                self._compiling[row_id] = generation, grammar
            else:
                self._start(generation)

    def step(self) -> Step:
        """Beam searches and the other rows take turns."""
        if self._compiling:
            refused = self._start_compiled()
            if refused:
                return list(refused), {}, list(refused.values())
            if not (self._decoder_rows or self._beams.searches):
                return NO_STEP
        self._is_beams_turn = bool(self._beams.searches) and not (self._is_beams_turn and self._decoder_rows)
        return self._beams.step() if self._is_beams_turn else self._decoder.step()

    def leave(self, rows: list[int]) -> None:
        unwanted = {self._compiling.pop(row_id)[1] for row_id in self._compiling.keys() & rows}
        for grammar in unwanted.difference(grammar for _, grammar in self._compiling.values()):
            grammar.cancel()
        self._decoder_rows.difference_update(rows)
        self._decoder.leave(rows)
        self._beams.leave(rows)

    def _start(self, generation: Generation) -> None:
        self._decoder_rows.add(generation.id)
        self._decoder.add(generation)

    def _start_compiled(self) -> dict[int, BaseException]:
        """Starts the rows whose grammar is ready, and returns the errors of those whose grammar was refused."""
        if not (self._decoder_rows or self._beams.searches):
            wait([grammar for _, grammar in self._compiling.values()], _COMPILE_WAIT_SECONDS, FIRST_COMPLETED)
        refused = {}
        for generation, grammar in [entry for entry in self._compiling.values() if entry[1].done()]:
            del self._compiling[generation.id]
            error = grammar.exception()
            if error:
                refused[generation.id] = error
            else:
                generation.sampler.constraint = Matcher(grammar.result(), generation.end_tokens)
                self._start(generation)
        return refused
