"""Generation for the models that cannot use the pooled cache: transformers' own `generate`, one batch after another."""

import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

import torch

from v2serve.envelopes.outputs import from_torch
from v2serve.handlers.ready_made.pretrained import require

from .answers import Answer, OutputBuilder, Step
from .kv_cache import has_ropes_by_length
from .sampling import choose

# Of a batch's padded prompts.
_MAX_TOKENS = 16384


class StaticBatcher:
    def __init__(self, model: Any, teller: OutputBuilder, pad: int, can_pad: bool, context: int | None) -> None:
        self._model = model
        self._teller = teller
        self._pad = pad
        self._can_pad = can_pad
        self._causal = not model.config.is_encoder_decoder
        self._context = context if self._causal else None
        self._waiting: dict[int, Answer] = {}
        self._running: list[Answer] = []
        self._scores: Generator[torch.Tensor, list[int] | None, None] | None = None
        self._tokens: list[int] | None = None

    def add(self, answers: list[Answer]) -> None:
        self._waiting |= {answer.id: answer for answer in answers}

    def leave(self, rows: list[int]) -> None:
        for number in rows:
            self._waiting.pop(number, None)
        for answer in self._running:
            answer.is_over |= answer.id in rows
        if self._scores and all(answer.is_over for answer in self._running):
            self._scores.close()
            self._scores, self._running = None, []

    def step(self) -> Step:
        if self._scores is None:
            self._running, self._tokens = self._next_cohort(), None
            self._scores = pausing(self._generate)
        chosen = choose(self._scores.send(self._tokens), [answer.sampler for answer in self._running])
        self._tokens = chosen[0].tolist()
        return self._teller.tell(self._running, [from_torch(tensor) for tensor in chosen])

    def _next_cohort(self) -> list[Answer]:
        """A finished row is still stepped, so a long prompt cannot wait on a long answer."""
        cohort: list[Answer] = []
        for answer in self._waiting.values():
            lengths, budget = (
                [len(own.prompt) for own in (*cohort, answer)],
                max(own.budget for own in (*cohort, answer)),
            )
            fits = max(lengths) * len(lengths) <= _MAX_TOKENS and max(lengths) + budget <= (self._context or 1 << 62)
            if not cohort or (fits and (self._can_pad or len(set(lengths)) == 1)):
                cohort.append(answer)
        return [self._waiting.pop(answer.id) for answer in cohort]

    def _generate(self, ask: Callable[[torch.Tensor], list[int]]) -> None:
        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            tokens = torch.tensor(ask(scores), device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        width = max(len(answer.prompt) for answer in self._running)
        ids = torch.full((len(self._running), width), self._pad)
        mask = torch.zeros_like(ids)
        for row, answer in enumerate(self._running):
            real = slice(width - len(answer.prompt), None) if self._causal else slice(len(answer.prompt))
            ids[row, real], mask[row, real] = torch.tensor(answer.prompt), 1
        self._model.generate(
            input_ids=ids.to(self._model.device),
            attention_mask=mask.to(self._model.device),
            max_new_tokens=max(answer.budget for answer in self._running),
            logits_processor=require("transformers", "transformers").LogitsProcessorList([force]),
        )


@torch.inference_mode()
def ignores_left_padding(model: Any, tokenizer: Any, pad: int) -> bool:
    """Some recurrent models take a mask and do not use it. Those batch only prompts of one length."""
    prompt = tokenizer("Once upon a time")["input_ids"]

    def logits(padding: int) -> torch.Tensor:
        ids = torch.tensor([[pad] * padding + prompt], device=model.device)
        mask = (torch.arange(ids.shape[1], device=model.device) >= padding).long()[None]
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(input_ids=ids, attention_mask=mask, **options).logits)

    plain, padded = logits(0), logits(5)
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    is_same = plain.shape == padded.shape and torch.allclose(plain, padded, atol=rounding * float(plain.abs().max()))
    return is_same and not has_ropes_by_length(model.config)


def pausing(run: Callable[[Callable[[Any], Any]], None]) -> Generator[Any, Any, None]:
    """`run` as a generator, which yields each time that it calls its argument. Only one of the two threads ever runs.

    Each architecture has its own state and its own way to pass it on, and only `generate` knows them all.
    """
    questions: SimpleQueue[Any] = SimpleQueue()
    replies: SimpleQueue[Any] = SimpleQueue()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]

    def ask(question: Any) -> Any:
        questions.put(question)
        if (reply := replies.get()) is None:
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

    (thread := threading.Thread(target=work, daemon=True)).start()
    try:
        while not isinstance(question := questions.get(), BaseException):
            replies.put((yield question))
        raise question
    finally:
        replies.put(None)
        thread.join()
