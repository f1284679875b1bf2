"""Chooses each row's next token, by its own settings and from its own random stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from v2serve.handlers.ready_made.saved_generation import RowConfig


class Sampler:
    """Takes transformers' steps in the same order, so a seed draws the same tokens. It never waits for a GPU."""

    def __init__(self, params: Mapping[str, Any], seed: int, prompt: Sequence[int], alternatives: int | None) -> None:
        """`alternatives` is None where no log-probabilities are wanted."""
        self.alternatives = alternatives
        self._temperature, self._top_p, self._top_k = params["temperature"], params["top_p"], params["top_k"]
        self._repetition = params["repetition_penalty"]
        self._presence, self._frequency = params["presence_penalty"], params["frequency_penalty"]
        self._penalises = bool(self._repetition != 1 or self._presence or self._frequency)
        self.is_greedy = not (self._temperature or self._penalises)
        self._seed, self._prompt = seed, prompt
        self._generator: torch.Generator | None = None
        self._counts: torch.Tensor | None = None

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        if self._penalises:
            logits = self._penalised(logits)
        token = self._draw(logits) if self._temperature else logits.argmax(0, keepdim=True)
        if self._counts is not None:
            self._counts.index_add_(0, token, self._counts.new_ones(1))
        return token

    def _penalised(self, logits: torch.Tensor) -> torch.Tensor:
        """Repetition counts the prompt too, as in transformers. Presence and frequency do not, as in OpenAI's API."""
        if self._counts is None:
            self._counts, seen = torch.zeros_like(logits), torch.zeros(len(logits), dtype=torch.bool)
            seen[list(self._prompt)] = True
            self._in_prompt = seen.to(logits.device)
        generated = self._counts > 0
        if self._repetition != 1:
            lowered = torch.where(logits < 0, logits * self._repetition, logits / self._repetition)
            logits = torch.where(generated | self._in_prompt, lowered, logits)
        return logits.sub(self._presence * generated + self._frequency * self._counts)

    def _draw(self, logits: torch.Tensor) -> torch.Tensor:
        # The logits are shifted and the temperature is bounded, so that nothing overflows.
        logits = (logits - logits.max()) / max(self._temperature, 1e-6)
        if 0 < self._top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self._top_k).values[-1], -torch.inf)
        if self._top_p < 1:
            ascending, order = logits.sort()
            outside = ascending.softmax(-1).cumsum(-1) <= 1 - self._top_p
            outside[-1:].fill_(False)
            logits = logits.masked_fill(outside.scatter(0, order, outside), -torch.inf)
        return self._pick(logits)

    def _pick(self, logits: torch.Tensor) -> torch.Tensor:
        self._generator = self._generator or torch.Generator(logits.device).manual_seed(self._seed)
        # This is `multinomial` without its check, which on a GPU would end the worker over one row's NaN.
        noise = torch.empty_like(logits).exponential_(generator=self._generator)
        return (logits.softmax(-1) / noise).argmax(0, keepdim=True)


class ProcessingSampler(Sampler):
    """Runs transformers' own processors, which see this row's tokens and no padding. Some of them wait for a GPU."""

    def __init__(self, params: Mapping[str, Any], seed: int, row: RowConfig, alternatives: int | None) -> None:
        super().__init__(params, seed, row.start, alternatives)
        self.is_greedy = False
        self._processors = row.processors()
        self._ids = torch.tensor([row.start], device=row.model.device)

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        scores = self._processors(self._ids, logits[None].clone())[0]
        token: torch.Tensor = self._pick(scores) if self._temperature else scores.argmax(0, keepdim=True)
        self._ids = torch.cat([self._ids, token[None]], 1)
        return token


def choose(logits: torch.Tensor, samplers: Sequence[Sampler]) -> list[torch.Tensor]:
    """The tokens, and each row's highest score. If any row wants them, also log-probabilities: the token's own, and
    the best alternatives' with their ids. They are the model's, before any penalty or temperature."""
    logits = logits.float()
    highest, tokens = logits.max(1)
    for row, sampler in enumerate(samplers):
        if not sampler.is_greedy:
            tokens[row : row + 1].copy_(sampler.choose(logits[row]))
    wanted = [sampler.alternatives for sampler in samplers if sampler.alternatives is not None]
    if not wanted:
        return [tokens, highest]
    return [tokens, highest, *log_probabilities(logits, tokens, max(wanted))]


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> list[torch.Tensor]:
    logprobs = logits.log_softmax(1)
    return [logprobs.gather(1, tokens[:, None]), *logprobs.topk(min(alternatives, logits.shape[1]))]
