"""One row's answer while it is generated, and a step's outputs for all of them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from v2serve.batching.ragged import Ragged
from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.runtime.chunks import Rounded

from .detokenizer import Detokenizer, Vocabulary
from .sampling import Sampler

Step = tuple[list[int], Mapping[str, Any], list[Any]]
NO_STEP: Step = ([], {}, [])
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True, eq=False)
class Answer:
    id: int
    prompt: list[int]
    budget: int
    sampler: Sampler
    text: Detokenizer
    end_tokens: set[int]
    is_end_forced: bool
    """The model's config puts an end token in the budget's last place, so an answer that ends there was cut."""
    tokens: int = 0
    is_over: bool = False

    def ending(self, token: int) -> str:
        """Why the answer ends with this token, or nothing if it goes on."""
        is_full = self.tokens >= self.budget
        if token in self.end_tokens and not (is_full and self.is_end_forced):
            return "eos_token"
        if self.text.has_stopped:
            return "stop_sequence"
        return "length" if is_full else ""


class OutputBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def tell(self, answers: Sequence[Answer], chosen: Sequence[Array]) -> Step:
        """`chosen` is what `sampling.choose` returned for them."""
        tokens, highest, *with_logprobs = (array.tolist() for array in chosen)
        places = [place for place, answer in enumerate(answers) if not answer.is_over]
        texts, reasons, done = [], [], []
        described: list[list[str] | None] = []
        for place in places:
            answer, token = answers[place], tokens[place]
            answer.tokens += 1
            texts.append(answer.text.add(token, token in answer.end_tokens or answer.tokens >= answer.budget))
            ending = answer.ending(token)
            reasons.append(ending if ending in ("", "length") else "stop")
            done.append(bool(ending) if math.isfinite(highest[place]) else _not_finite())
            answer.is_over = bool(done[-1])
            if with_logprobs:
                top = zip(with_logprobs[2][place], with_logprobs[1][place][: answer.sampler.alternatives], strict=False)
                described.append(None if answer.sampler.alternatives is None else [self._describe(token, top, ending)])
        outputs: dict[str, Any] = {
            "text": texts,
            "finish_reason": reasons,
            "prompt_tokens": np.array([len(answers[place].prompt) for place in places], np.int64),
            "completion_tokens": np.array([answers[place].tokens for place in places], np.int64),
        }
        if with_logprobs:
            outputs["tokens"] = Ragged(described)
            outputs["logprobs"] = Ragged([own and chosen[2][at] for at, own in zip(places, described, strict=True)])
        return [answers[place].id for place in places], outputs, done

    def _describe(self, token: int, top: Any, ending: str) -> str:
        text_of = self._vocabulary.text_of
        others = [{"id": own, "text": text_of(own), "logprob": max(_LOWEST_LOGPROB, logprob)} for own, logprob in top]
        own = {"id": token, "text": text_of(token), "special": token in self._vocabulary.specials, "top": others}
        return Rounded(json.dumps(own | ({"ends": ending} if ending else {})))


def _not_finite() -> V2Error:
    return V2Error(Kind.INTERNAL, "the model's scores for this text are not finite: try `precision: fp32` or bf16")
