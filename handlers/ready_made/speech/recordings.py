"""What the two kinds of speech model share: a recording that is under way, and the segments of its transcript."""

import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(kw_only=True)
class Recording:
    seconds: float
    with_details: bool
    with_words: bool
    index: int = 0
    """The file's place in its request."""
    was_cut: bool = False

    @property
    def has_ended(self) -> bool:
        raise NotImplementedError


@dataclass
class Segment:
    start: float
    end: float
    text: str
    details: dict[str, Any] = field(default_factory=dict)
    words: list["Segment"] = field(default_factory=list)


class Scores(NamedTuple):
    text: str
    """The text that the scores are of."""
    avg_logprob: float
    no_speech_prob: float


def segment_details(seek: int, tokens: list[int], temperature: float, scores: Scores) -> dict[str, Any]:
    """The further fields of a segment in OpenAI's API. `seek` is its window's start, in hundredths of a second."""
    text = scores.text.strip().encode()
    return {
        "seek": seek,
        "tokens": tokens,
        "temperature": temperature,
        "avg_logprob": scores.avg_logprob,
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": scores.no_speech_prob,
    }
