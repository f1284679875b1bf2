"""Speech to text with a CTC model, such as wav2vec2: overlapping windows, and the likeliest token of each frame."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from v2serve.envelopes.datatypes import Array
from v2serve.handlers import InvalidRequest, Param, Request
from v2serve.handlers.ready_made.pretrained import load_tokenizer, require

from .ctc_model import CtcModel
from .languages import language_code
from .recordings import Recording, Scores, Segment, segment_details
from .silence import sounding_frames

# These are the windows of transformers' pipeline with chunk_length_s=30. The margins are only context.
_WINDOW_SECONDS, _MARGIN_SECONDS = 30, 5
# A segment ends at a pause, or between words once it is as long as a subtitle should be.
_PAUSE_SECONDS, _SEGMENT_SECONDS = 0.5, 7
_UNDETERMINED = "und"  # ISO 639's code


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    """These two count frames from the recording's start."""
    logprob: float
    blank_logprob: float
    """That of a blank in all of its frames."""
    seek: int


Word = list[_Token]
"""Any spaces before a word, and its letters."""


@dataclass
class CtcRecording(Recording):
    sound: Array
    language: str
    sample: int = 0
    """Where its next window starts."""
    said: Word = field(default_factory=list)
    """The last word that is in a segment."""
    unsaid: list[_Token] = field(default_factory=list)
    """The tokens after it, which the next window may go on from."""

    @property
    def has_ended(self) -> bool:
        return self.sample >= len(self.sound)


class Ctc:
    def __init__(self, model: Any, folder: Path, language: str | None) -> None:
        self._tokenizer = tokenizer = load_tokenizer(folder)
        self.model = CtcModel(model, require("transformers", "speech").AutoFeatureExtractor.from_pretrained(folder))
        self.rate, hop = self.model.rate, self.model.hop
        self._window, self._margin = (round(n * self.rate / hop) * hop for n in (_WINDOW_SECONDS, _MARGIN_SECONDS))
        self._frame_seconds: float = hop / self.rate
        self._blank: int = tokenizer.pad_token_id
        pieces = tokenizer.get_vocab()
        delimiter = getattr(tokenizer, "word_delimiter_token", None)
        self._spaces = {pieces[piece] for piece in (delimiter, " ", "▁") if piece in pieces}
        self._word_starts = self._spaces | {id for piece, id in pieces.items() if piece.startswith(("▁", "Ġ"))}
        self._language = language_code(language or getattr(tokenizer, "target_lang", None) or _language_in_card(folder))
        self.params = {
            "task": Param(None, type=str, per_row=True, choices=("transcribe",)),
            "prompt": Param("", per_row=True),
            "return_timestamps": Param(True, per_row=True),
            "temperature": Param(0.0, per_row=True, minimum=0, maximum=0),
        }

    def read_options(self, request: Request) -> dict[str, Any]:
        if request.params["prompt"].strip():
            raise InvalidRequest("parameter 'prompt': a CTC model takes no prompt, so leave it out")
        given = language_code(request.params["language"], [self._language] if self._language else None)
        return {"language": given or self._language or _UNDETERMINED}

    def record(self, sound: Array, params: Mapping[str, Any], options: dict[str, Any]) -> CtcRecording:
        wanted = {"with_details": params["details"], "with_words": params["word_timestamps"]}
        return CtcRecording(sound, options["language"], seconds=len(sound) / self.rate, **wanted)

    def language_of(self, recording: CtcRecording) -> str:
        return recording.language

    def step(self, recordings: list[CtcRecording]) -> list[list[Segment]]:
        """Transcribes each recording's next window. A silent window never reaches the model."""
        windows = [recording.sound[recording.sample : recording.sample + self._window] for recording in recordings]
        sounding = [n for n, window in enumerate(windows) if sounding_frames(window, self.rate, self.rate // 100).any()]
        logprobs = dict(zip(sounding, self.model.logprobs([windows[place] for place in sounding]), strict=True))
        for place, recording in enumerate(recordings):
            is_last = recording.sample + self._window >= len(recording.sound)
            if place in logprobs:
                recording.unsaid = self._with_window(recording, logprobs[place], is_last)
            recording.sample += self._window if is_last else self._window - 2 * self._margin
        return [self._take_segments(recording) for recording in recordings]

    def _with_window(self, recording: CtcRecording, logprobs: Array, is_last: bool) -> list[_Token]:
        """Adds the window's tokens. A token that lasts several frames counts once, even across two windows."""
        tokens, hop = list(recording.unsaid), self.model.hop
        first = self._margin // hop if recording.sample else 0
        kept = logprobs[first : None if is_last else (self._window - self._margin) // hop]
        ids, offset, seek = kept.argmax(1), recording.sample // hop + first, recording.sample * 100 // self.rate
        for place in np.flatnonzero(ids != self._blank).tolist():
            id, frame = int(ids[place]), offset + place
            token = _Token(id, frame, frame + 1, float(kept[place, id]), float(kept[place, self._blank]), seek)
            if tokens and (tokens[-1].id, tokens[-1].end) == (id, frame):
                before = tokens.pop()
                token = before._replace(end=token.end, blank_logprob=before.blank_logprob + token.blank_logprob)
            tokens.append(token)
        return tokens

    def _take_segments(self, recording: CtcRecording) -> list[Segment]:
        """Until the recording ends, its last run of words is held back, as the next window may add to it."""
        runs = self._runs(recording.unsaid)
        held = runs.pop() if runs and not recording.has_ended else []
        recording.unsaid = [token for word in held for token in word]
        segments = [self._segment(recording, run) for run in runs]
        return [segment for segment in segments if segment.text]

    def _runs(self, tokens: list[_Token]) -> list[list[Word]]:
        """Groups the tokens into words, and those into the runs that become segments."""
        words: list[Word] = []
        for token in tokens:
            if not words or (words[-1][-1].id not in self._spaces and self._ends_word(words[-1][-1], token)):
                words.append([])
            words[-1].append(token)
        runs: list[list[Word]] = []
        for word in words:
            if not runs or self._starts_segment(runs[-1], word):
                runs.append([])
            runs[-1].append(word)
        return runs

    def _ends_word(self, last: _Token, token: _Token) -> bool:
        """Some languages are written with no spaces, so a pause counts too."""
        return token.id in self._word_starts or (token.start - last.end) * self._frame_seconds >= _PAUSE_SECONDS

    def _starts_segment(self, run: list[Word], word: Word) -> bool:
        if word[-1].id in self._spaces:  # its letters are yet to come
            return False
        pause = (self._letters(word)[0].start - run[-1][-1].end) * self._frame_seconds
        length = (word[-1].end - self._letters(run[0])[0].start) * self._frame_seconds
        return pause >= _PAUSE_SECONDS or length > _SEGMENT_SECONDS

    def _letters(self, word: Word) -> Word:
        return [token for token in word if token.id not in self._spaces] or word

    def _segment(self, recording: CtcRecording, run: list[Word]) -> Segment:
        texts, words = [], []
        for word in run:
            # A word is decoded after the one before, as a tokenizer strips the spaces at a text's start.
            texts.append(self._decode(recording.said + word)[len(self._decode(recording.said)) :])
            recording.said = word
            if texts[-1].strip():
                frames = self._letters(word)[0].start, word[-1].end
                start, end = (round(min(frame * self._frame_seconds, recording.seconds), 2) for frame in frames)
                words.append(Segment(start, end, texts[-1].strip()))
        if not words:
            return Segment(0, 0, "")
        segment = Segment(words[0].start, words[-1].end, "".join(texts), words=words)
        if recording.with_details:
            tokens = [token for word in run for token in word]
            mean = sum(token.logprob for token in tokens) / len(tokens)
            scores = Scores(segment.text, mean, math.exp(sum(token.blank_logprob for token in tokens)))
            segment.details = segment_details(tokens[0].seek, [token.id for token in tokens], 0.0, scores)
        return segment

    def _decode(self, tokens: list[_Token]) -> str:
        return str(self._tokenizer.decode([token.id for token in tokens], group_tokens=False)) if tokens else ""


def _language_in_card(folder: Path) -> str | None:
    """A CTC model's own files do not name its language, but its model card mostly does."""
    try:
        named = (require("huggingface_hub", "speech").metadata_load(folder / "README.md") or {}).get("language")
        (only,) = named if isinstance(named, list) else [named]
        return language_code(only) if isinstance(only, str) else None
    except Exception:  # a card is free text, which must not stop a load
        return None
