"""Generation for the models that cannot use the pooled cache: transformers' own `generate`, one batch after another."""

import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from v2serve.envelopes.outputs import from_torch
from v2serve.handlers.ready_made.pretrained import require

from .generations import Generation, OutputBuilder, Step
from .sampling import choose

# A batch's padded prompts hold at most this many tokens.
_MAX_TOKENS = 16384


class StaticBatcher:
    def __init__(self, model: Any, builder: OutputBuilder, pad: int, can_pad: bool, context: int) -> None:
        self._model = model
        self._builder = builder
        self._pad = pad
        self._can_pad = can_pad
        self._causal = not model.config.is_encoder_decoder
        self._context = context if self._causal else sys.maxsize
        self._waiting: dict[int, Generation] = {}
        self._running: list[Generation] = []
        self._scores: Generator[torch.Tensor, list[int] | None, None] | None = None
        self._tokens: list[int] | None = None
        self._steps_left = 0

    def add(self, generation: Generation) -> None:
        self._waiting[generation.id] = generation

    def leave(self, rows: list[int]) -> None:
        for row_id in rows:
            self._waiting.pop(row_id, None)
        for generation in self._running:
            generation.is_over |= generation.id in rows
        if self._scores and all(generation.is_over for generation in self._running):
            self._scores.close()
            self._scores, self._running = None, []

    def step(self) -> Step:
        if self._scores and not self._steps_left:  # the rows that have not ended go on in the next batch
            self._scores.close()
            self._scores = None
            self._waiting = {row.id: row for row in self._running if not row.is_over} | self._waiting
        if self._scores is None:
            self._running, self._tokens = self._next_batch(), None
            # A finished row is still stepped, so the batch must end before its longest row passes the context.
            room = self._context - max(len(_text(generation)) for generation in self._running)
            self._steps_left = min(room, max(row.budget - row.count for row in self._running))
            self._scores = pausing(partial(self._generate, self._steps_left))
        self._steps_left -= 1
        chosen = choose(self._scores.send(self._tokens), [generation.sampler for generation in self._running])
        self._tokens = chosen[0].tolist()
        return self._builder.build(self._running, [from_torch(tensor) for tensor in chosen])

    def _next_batch(self) -> list[Generation]:
        batch: list[Generation] = []
        for generation in self._waiting.values():
            lengths = [len(_text(member)) for member in (*batch, generation)]
            fits = max(lengths) * len(lengths) <= _MAX_TOKENS
            if not batch or (fits and (self._can_pad or len(set(lengths)) == 1)):
                batch.append(generation)
        return [self._waiting.pop(generation.id) for generation in batch]

    def _generate(self, steps: int, ask: Callable[[torch.Tensor], list[int]]) -> None:
        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            tokens = torch.tensor(ask(scores), device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        texts = list(map(_text, self._running))
        width = max(map(len, texts))
        ids = torch.full((len(texts), width), self._pad)
        mask = torch.zeros_like(ids)
        for row, text in enumerate(texts):
            real = slice(width - len(text), None) if self._causal else slice(len(text))
            ids[row, real], mask[row, real] = torch.tensor(text), 1
        self._model.generate(
            input_ids=ids.to(self._model.device),
            attention_mask=mask.to(self._model.device),
            max_new_tokens=steps,
            logits_processor=require("transformers", "transformers").LogitsProcessorList([force]),
        )


def _text(generation: Generation) -> list[int]:
    return generation.prompt + generation.tokens


def pausing(run: Callable[[Callable[[Any], Any]], None]) -> Generator[Any, Any, None]:
    """Turns `run` into a generator, which yields whenever `run` calls its argument. The two threads take turns.

    Each architecture has its own state and its own way to pass it on, and only `generate` knows them all.
    """
    questions: SimpleQueue[Any] = SimpleQueue()
    replies: SimpleQueue[Any] = SimpleQueue()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]

    def ask(question: Any) -> Any:
        questions.put(question)
        reply = replies.get()
        if reply is None:
            raise GeneratorExit
        return reply

    def work() -> None:
        try:
            with torch.inference_mode(), torch.cuda.device(gpu if gpu is not None else -1), ExitStack() as stack:
                for kind, dtype in autocasts:
                    stack.enter_context(torch.autocast(kind, dtype))
                run(ask)
            raise RuntimeError("the model's generate ended before its rows did")
        except BaseException as error:
            questions.put(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        while not isinstance(question := questions.get(), BaseException):
            replies.put((yield question))
        raise question
    finally:
        replies.put(None)
        thread.join()
