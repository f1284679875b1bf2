"""One row's state while its text is generated, and a step's outputs for all the rows."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from v2serve.batching.ragged import Ragged
from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.stats import current_stats

from .call_readers import CallReader
from .detokenizer import Detokenizer, Vocabulary
from .sampling import Sampler

Step = tuple[list[int], Mapping[str, Any], list[Any]]
NO_STEP: Step = ([], {}, [])
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class FinishReason(StrEnum):
    END_TOKEN = "eos_token"
    STOP_STRING = "stop_sequence"
    LENGTH = "length"


# The output `finish_reason` has OpenAI's words.
_OPENAI_REASONS = {
    None: "",
    FinishReason.END_TOKEN: "stop",
    FinishReason.STOP_STRING: "stop",
    FinishReason.LENGTH: "length",
}


@dataclass(slots=True, eq=False)
class Generation:
    id: int
    prompt: list[int]
    budget: int
    sampler: Sampler
    text: Detokenizer | CallReader
    end_tokens: set[int]
    is_end_forced: bool = False
    """The model's config puts an end token in the budget's last place, so a text that ends there was cut."""
    is_json: bool = False
    """A stop string then counts as a cut, as `stop` promises valid JSON."""
    cache_scope: tuple[str, str] = ("", "")
    """The caller and the request's `cache_salt`. Only rows of one scope share a prefix."""
    cached_tokens: int = 0
    """How much of the prompt the decoder found in its cache, when it first read it."""
    is_first_sample: bool = True
    """A prompt counts once in the metrics, however many samples it has."""
    reports_cached: bool = False
    reports_calls: bool = False
    tokens: list[int] = field(default_factory=list)
    count: int = 0
    error: V2Error | None = None
    is_over: bool = False

    def add(self, token: int) -> str:
        """Returns the text that has become certain."""
        self.count += 1
        self.tokens.append(token)
        try:
            self.sampler.add(token)
        except V2Error as error:
            self.error = error
            return ""
        return self.text.add(token, is_last=token in self.end_tokens or self.count >= self.budget)

    def finish_reason(self, token: int) -> FinishReason | None:
        is_full = self.count >= self.budget
        if token in self.end_tokens and not (is_full and self.is_end_forced):
            return FinishReason.END_TOKEN
        if self.text.has_stopped:
            return FinishReason.LENGTH if self.is_json else FinishReason.STOP_STRING
        return FinishReason.LENGTH if is_full else None


class OutputBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def build(self, generations: Sequence[Generation], chosen: Sequence[Array]) -> Step:
        """Gives each generation its token. `chosen` is what `sampling.choose` returned for them."""
        tokens, highest = chosen[0].tolist(), chosen[1].tolist()
        active = {place: generation for place, generation in enumerate(generations) if not generation.is_over}
        texts, reasons, stats = [], [], current_stats()
        done: list[bool | V2Error] = []
        for place, generation in active.items():
            texts.append(generation.add(tokens[place]))
            reason = generation.finish_reason(tokens[place])
            reasons.append(_OPENAI_REASONS[reason])
            done.append((generation.error or bool(reason)) if math.isfinite(highest[place]) else _not_finite())
            generation.is_over = bool(done[-1])
            if generation.count == 1 and generation.is_first_sample:
                stats.add_tokens("prompt", len(generation.prompt))
                stats.add_tokens("cached", generation.cached_tokens)
        stats.add_tokens("generated", len(active))
        outputs: dict[str, Any] = {
            "text": texts,
            "finish_reason": reasons,
            "prompt_tokens": np.array([len(generation.prompt) for generation in active.values()], np.int64),
            "completion_tokens": np.array([generation.count for generation in active.values()], np.int64),
        }
        if any(generation.reports_cached for generation in active.values()):
            outputs["cached_tokens"] = list(map(_cached_tokens, active.values()))
        if any(generation.reports_calls for generation in active.values()):
            outputs |= _calls(list(active.values()), reasons)
        if len(chosen) > 2:
            outputs |= self._log_probabilities(active, tokens, *chosen[2:])
        return [generation.id for generation in active.values()], outputs, done

    def _log_probabilities(
        self, active: dict[int, Generation], tokens: list[int], logprobs: Array, top_logprobs: Array, top_ids: Array
    ) -> dict[str, Ragged]:
        """A row that did not ask for them has None in both outputs."""
        descriptions: dict[int, list[str]] = {}
        for place, generation in active.items():
            token, count = tokens[place], generation.sampler.alternatives
            if count is not None:
                top = zip(top_ids[place, :count].tolist(), top_logprobs[place, :count].tolist(), strict=True)
                descriptions[place] = [self._describe(token, top, generation.finish_reason(token))]
        return {
            "tokens": Ragged([descriptions.get(place) for place in active]),
            "logprobs": Ragged([logprobs[place] if place in descriptions else None for place in active]),
        }

    def _describe(self, token: int, top: Iterable[tuple[int, float]], reason: FinishReason | None) -> str:
        others = [self._spell(id) | {"logprob": max(_LOWEST_LOGPROB, logprob)} for id, logprob in top]
        fields = self._spell(token) | {"special": token in self._vocabulary.specials, "top": others}
        if reason:
            fields["ends"] = reason
        return json.dumps(fields)

    def _spell(self, token: int) -> dict[str, Any]:
        text = self._vocabulary.text_of(token)
        split = self._vocabulary.split_bytes(token, text)
        return {"id": token, "text": text, "bytes": split} if split else {"id": token, "text": text}


def _cached_tokens(generation: Generation) -> int | None:
    """Only the last chunk has the count: a row that is run again must repeat its chunks, but may find more cached."""
    if not generation.reports_cached:
        return None
    return generation.cached_tokens if generation.is_over else 0


def _calls(generations: list[Generation], reasons: list[str]) -> dict[str, list[str | None]]:
    """The outputs of the rows that have tools. A row that stops after a call has its reason changed to say so."""
    calls: list[str | None] = [None] * len(generations)
    reasoning = calls.copy()
    for place, generation in enumerate(generations):
        if generation.reports_calls and isinstance(generation.text, CallReader):
            calls[place], reasoning[place] = generation.text.calls, generation.text.reasoning
            if generation.text.call_count and reasons[place] == "stop":
                reasons[place] = "tool_calls"
    return {"tool_calls": calls, "reasoning_content": reasoning}


def _not_finite() -> V2Error:
    return V2Error(Kind.INTERNAL, "the model's scores for this text are not finite: try `precision: fp32` or bf16")
