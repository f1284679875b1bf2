"""Whisper's loop over a long recording, taken apart into steps of one window, so that rows can come and go."""

from dataclasses import dataclass, field
from typing import Any

import torch

from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.handlers.ready_made.pretrained import require
from v2serve.handlers.ready_made.saved_generation import cannot_follow

_EncoderOutput = require("transformers.modeling_outputs", "speech").BaseModelOutput
_CODES = require("transformers.models.whisper.tokenization_whisper", "speech").TO_LANGUAGE_CODE
# These make a window depend on the one before, drop it, or end it early.
_NOT_FOLLOWED = ("condition_on_prev_tokens", "no_speech_threshold", "stop_strings")
# These choose when to try the next of several temperatures, and a request has only one.
_NO_EFFECT = ("logprob_threshold", "compression_ratio_threshold")
# A frame lasts 10 ms.
_LEAD_FRAMES, _PAUSE_FRAMES, _TIMING_FRAMES = 50, 100, 10


@dataclass
class Recording:
    index: int
    """The file's place in its request."""
    features: Any
    """Mel bins by frames, on the CPU."""
    sounding: Array
    """Whether each frame may hold speech."""
    seconds: float
    timestamps: bool
    temperature: float
    options: dict[str, Any]
    """The language, the task and the prompt."""
    frame: int = 0
    start: list[int] = field(default_factory=list)
    """The tokens that each of its windows begins with, once its language is known."""
    was_cut: bool = False

    @property
    def has_ended(self) -> bool:
        return bool(self.frame >= self.features.shape[1])


Segment = tuple[float, float, list[int]]


class Whisper:
    def __init__(self, model: Any, extractor: Any, beams: int) -> None:
        self._model, self._beams, config = model, beams, model.generation_config
        self._frames, self._frame_seconds = extractor.nb_max_frames, extractor.hop_length / extractor.sampling_rate
        if not hasattr(config, "no_timestamps_token_id"):
            raise ValueError("the model's generation_config.json lacks Whisper's tokens: copy its base model's")
        for name in _NOT_FOLLOWED:
            if getattr(config, name, None):
                raise cannot_follow(name, getattr(config, name))
        for name in _NO_EFFECT:
            setattr(config, name, None)
        self.languages: dict[int, str] = {
            id: name.strip("<|>") for name, id in getattr(config, "lang_to_id", {}).items()
        }
        self.is_multilingual = bool(self.languages and getattr(config, "is_multilingual", True))

    def language_code(self, given: str) -> str:
        known = sorted(self.languages.values()) if self.is_multilingual else ["en"]
        code = _CODES.get(given.lower(), given.lower())
        if code not in known:
            raise InvalidRequest(f"parameter 'language': expected one of {' '.join(known)}, got {show(given)}")
        return str(code)

    def language_of(self, recording: Recording) -> str:
        detected = (self.languages[token] for token in reversed(recording.start) if token in self.languages)
        return next(detected, str(recording.options.get("language", "en")))

    def step(self, recordings: list[Recording]) -> list[list[Segment]]:
        """Transcribes each recording's next window. A silent window never reaches the model."""
        sounding = {place: recording for place, recording in enumerate(recordings) if not self._skip_silence(recording)}
        said = dict(zip(sounding, self._transcribe(list(sounding.values())), strict=True)) if sounding else {}
        return [said.get(place, []) for place in range(len(recordings))]

    def _skip_silence(self, recording: Recording) -> bool:
        """If the next window is silent, moves on to just before the next sound, or to the end."""
        (sounds,) = recording.sounding[recording.frame :].nonzero()
        if len(sounds) and sounds[0] < self._frames:
            return False
        recording.frame += int(sounds[0]) - _LEAD_FRAMES if len(sounds) else recording.features.shape[1]
        return True

    def _before_silence(self, recording: Recording, segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Leaves out the segments that begin in the silence at a window's end."""
        window = recording.sounding[recording.frame : recording.frame + self._frames]
        last_sound = window.nonzero()[0][-1]
        if len(window) - last_sound < _PAUSE_FRAMES:
            return segments
        latest = (last_sound - _TIMING_FRAMES) * self._frame_seconds
        return segments[:1] + [segment for segment in segments[1:] if float(segment["start"]) < latest]

    def _transcribe(self, recordings: list[Recording]) -> list[list[Segment]]:
        windows = torch.zeros(len(recordings), len(recordings[0].features), self._frames, dtype=self._model.dtype)
        for window, recording in zip(windows, recordings, strict=True):
            part = torch.from_numpy(recording.features[:, recording.frame : recording.frame + self._frames].copy())
            window[:, : part.shape[1]] = part
        encoded = self._model.get_encoder()(windows.to(self._model.device)).last_hidden_state
        alike: dict[tuple[int, bool, float], list[int]] = {}
        for index, recording in enumerate(recordings):
            recording.start = recording.start or self._start(recording, encoded[index : index + 1])
            alike.setdefault((len(recording.start), recording.timestamps, recording.temperature), []).append(index)
        said: dict[int, list[Segment]] = {}
        for (_, timestamps, temperature), indices in alike.items():
            starts = torch.tensor([recordings[index].start for index in indices], device=encoded.device)
            # The starts hold the languages. Naming any one keeps `generate` from detecting them again.
            options: dict[str, Any] = {"language": next(iter(self.languages.values()))} if self.is_multilingual else {}
            options |= {"decoder_input_ids": starts, "temperature": temperature, "num_beams": self._beams}
            result = self._generate(encoded[indices], timestamps, **options)
            for index, segments, tokens in zip(indices, result["segments"], result["sequences"].tolist(), strict=True):
                said[index] = self._advance(recordings[index], segments, tokens[starts.shape[1] :])
        return [said[index] for index in range(len(recordings))]

    def _generate(self, encoded: torch.Tensor, timestamps: bool, **options: Any) -> Any:
        one_window = {"force_unique_generate_call": True, "return_segments": True, "return_timestamps": timestamps}
        return self._model.generate(encoder_outputs=_EncoderOutput(encoded), **one_window, **options)

    def _start(self, recording: Recording, encoded: torch.Tensor) -> list[int]:
        """transformers has many rules for these tokens, so it is asked for one more, and they are read off."""
        options = dict(recording.options)
        if "prompt_ids" in options:
            options["prompt_ids"] = torch.tensor(options["prompt_ids"], device=encoded.device)
        result = self._generate(encoded, recording.timestamps, max_new_tokens=1, num_beams=1, **options)
        return list(result["sequences"][0, :-1].tolist())

    def _advance(self, recording: Recording, segments: list[dict[str, Any]], tokens: list[int]) -> list[Segment]:
        """The window may end in the middle of a sentence. The next one then begins with that sentence."""
        config, offset = self._model.generation_config, recording.frame * self._frame_seconds
        last = segments[-1]["tokens"].tolist()[-2:]
        is_unfinished = len(last) == 2 and min(last) > config.no_timestamps_token_id
        frames = round(float(segments[-1]["end"]) / self._frame_seconds) if is_unfinished else 0
        segments = self._before_silence(recording, segments)
        recording.frame += frames or self._frames
        recording.was_cut |= not frames and config.eos_token_id not in tokens

        def seconds(in_window: Any) -> float:
            return float(round(min(offset + float(in_window), recording.seconds), 2))

        return [(seconds(part["start"]), seconds(part["end"]), part["tokens"].tolist()) for part in segments]
