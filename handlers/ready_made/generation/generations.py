"""One row's state while its text is generated, and a step's outputs for all the rows."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from v2serve.batching.ragged import Ragged
from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import Kind, V2Error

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
    text: Detokenizer
    end_tokens: set[int]
    is_end_forced: bool
    """The model's config puts an end token in the budget's last place, so a text that ends there was cut."""
    count: int = 0
    is_over: bool = False

    def add(self, token: int) -> str:
        """Returns the text that has become certain."""
        self.count += 1
        return self.text.add(token, is_last=token in self.end_tokens or self.count >= self.budget)

    def finish_reason(self, token: int) -> FinishReason | None:
        is_full = self.count >= self.budget
        if token in self.end_tokens and not (is_full and self.is_end_forced):
            return FinishReason.END_TOKEN
        if self.text.has_stopped:
            return FinishReason.STOP_STRING
        return FinishReason.LENGTH if is_full else None


class OutputBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def build(self, generations: Sequence[Generation], chosen: Sequence[Array]) -> Step:
        """Gives each generation its token. `chosen` is what `sampling.choose` returned for them."""
        tokens, highest = chosen[0].tolist(), chosen[1].tolist()
        active = {place: generation for place, generation in enumerate(generations) if not generation.is_over}
        texts, reasons, done = [], [], []
        for place, generation in active.items():
            texts.append(generation.add(tokens[place]))
            reason = generation.finish_reason(tokens[place])
            reasons.append(_OPENAI_REASONS[reason])
            done.append(bool(reason) if math.isfinite(highest[place]) else _not_finite())
            generation.is_over = bool(done[-1])
        outputs: dict[str, Any] = {
            "text": texts,
            "finish_reason": reasons,
            "prompt_tokens": np.array([len(generation.prompt) for generation in active.values()], np.int64),
            "completion_tokens": np.array([generation.count for generation in active.values()], np.int64),
        }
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
        text_of = self._vocabulary.text_of
        others = [{"id": id, "text": text_of(id), "logprob": max(_LOWEST_LOGPROB, logprob)} for id, logprob in top]
        fields = {"id": token, "text": text_of(token), "special": token in self._vocabulary.specials, "top": others}
        if reason:
            fields["ends"] = reason
        return json.dumps(fields)


def _not_finite() -> V2Error:
    return V2Error(Kind.INTERNAL, "the model's scores for this text are not finite: try `precision: fp32` or bf16")
