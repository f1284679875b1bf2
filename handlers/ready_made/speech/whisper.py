"""Whisper's loop over a long recording, taken apart into steps of one window, so that rows can come and go."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.handlers import Param, Request
from v2serve.handlers.ready_made.pretrained import load_tokenizer, require
from v2serve.handlers.ready_made.saved_generation import cannot_follow, refuse_other_fields, settle_config
from v2serve.handlers.ready_made.tokens import tokenize

from .languages import language_code
from .recordings import Recording, Segment, segment_details
from .silence import sounding_frames
from .whisper_details import Window, WindowScorer

_EncoderOutput = require("transformers.modeling_outputs", "speech").BaseModelOutput
_DEFAULT_BEAMS = 5  # as in transformers' pipeline
# These make a window depend on the one before, drop it, or end it early.
_NOT_FOLLOWED = ("condition_on_prev_tokens", "no_speech_threshold", "stop_strings")
# These choose when to try the next of several temperatures, and a request has only one.
_NO_EFFECT = ("logprob_threshold", "compression_ratio_threshold")
# A frame lasts 10 ms.
_LEAD_FRAMES, _PAUSE_FRAMES, _TIMING_FRAMES = 50, 100, 10


@dataclass
class WhisperRecording(Recording):
    features: Any
    """Mel bins by frames, on the CPU."""
    sounding: Array
    """Whether each frame may hold speech."""
    timestamps: bool
    temperature: float
    options: dict[str, Any]
    """The language, the task and the prompt."""
    frame: int = 0
    start: list[int] = field(default_factory=list)
    """The tokens that each of its windows begins with, once its language is known."""

    @property
    def has_ended(self) -> bool:
        return bool(self.frame >= self.features.shape[1])


class Whisper:
    def __init__(self, model: Any, folder: Path, beams: int | None, changes: dict[str, Any]) -> None:
        """`changes` are to the model's generation config."""
        self._model, config = model, model.generation_config
        self._beams = beams or changes.get("num_beams", config.num_beams) or _DEFAULT_BEAMS
        settle_config(config, changes)
        config.num_beams = self._beams
        self._extractor = extractor = require("transformers", "speech").WhisperFeatureExtractor.from_pretrained(folder)
        self._tokenizer = load_tokenizer(folder)
        self._scorer = WindowScorer(model, self._tokenizer)
        self.rate: int = extractor.sampling_rate
        self.params = {
            "task": Param(None, type=str, per_row=True, choices=("transcribe", "translate")),
            "prompt": Param("", per_row=True),
            "return_timestamps": Param(bool(getattr(config, "return_timestamps", False)), per_row=True),
            "temperature": Param(0.0, per_row=True, minimum=0, maximum=1),
        }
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

    def read_options(self, request: Request) -> dict[str, Any]:
        """Checks the request's parameters, and returns those for transformers' `generate`."""
        params = request.params
        refuse_other_fields(request.parameters, params, self._model.generation_config)
        if params["word_timestamps"] and not getattr(self._model.generation_config, "alignment_heads", None):
            raise InvalidRequest("this model cannot time words: its generation_config.json names no alignment_heads")
        options = {"task": params["task"]} if params["task"] else {}
        code = language_code(params["language"], sorted(self.languages.values()) if self.is_multilingual else ["en"])
        if code:
            options["language"] = code
        if not self.is_multilingual:
            if options.pop("task", None) == "translate":
                raise InvalidRequest("parameter 'task': this model knows only English, and cannot translate")
            options.clear()
        if prompt := params["prompt"].strip():
            tokenizer, most = self._tokenizer, self._model.config.max_target_positions // 2 - 1
            (ids,) = tokenize(tokenizer, [f" {prompt}"], most + 1, True, specials=False, name="prompt")
            if len(ids) > most or max(ids) >= tokenizer.eos_token_id:
                problem = f"expected up to {most} tokens, none special, got {show(prompt)}"
                raise InvalidRequest(f"parameter 'prompt': {problem}")
            options["prompt_ids"] = [tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids]
        return options

    def record(self, sound: Array, params: Mapping[str, Any], options: dict[str, Any]) -> WhisperRecording:
        extractor = self._extractor
        whole = {"truncation": False, "padding": "longest"} if len(sound) > extractor.n_samples else {}
        features = extractor(sound, sampling_rate=self.rate, **whole)["input_features"][0]
        return WhisperRecording(
            features,
            sounding_frames(sound, self.rate, extractor.hop_length),
            params["return_timestamps"] or features.shape[1] > self._frames,
            params["temperature"] if params["temperature"] > 1e-3 else 0.0,  # a lower one would overflow the logits
            options,
            seconds=len(sound) / self.rate,
            with_details=params["details"],
            with_words=params["word_timestamps"],
        )

    def language_of(self, recording: WhisperRecording) -> str:
        detected = (self.languages[token] for token in reversed(recording.start) if token in self.languages)
        return next(detected, str(recording.options.get("language", "en")))

    def step(self, recordings: list[WhisperRecording]) -> list[list[Segment]]:
        """Transcribes each recording's next window. A silent window never reaches the model."""
        sounding = {place: recording for place, recording in enumerate(recordings) if not self._skip_silence(recording)}
        said = dict(zip(sounding, self._transcribe(list(sounding.values())), strict=True)) if sounding else {}
        return [said.get(place, []) for place in range(len(recordings))]

    def _skip_silence(self, recording: WhisperRecording) -> bool:
        """If the next window is silent, moves on to just before the next sound, or to the end."""
        (sounds,) = recording.sounding[recording.frame :].nonzero()
        if len(sounds) and sounds[0] < self._frames:
            return False
        recording.frame += int(sounds[0]) - _LEAD_FRAMES if len(sounds) else recording.features.shape[1]
        return True

    def _before_silence(self, recording: WhisperRecording, segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Leaves out the segments that begin in the silence at a window's end."""
        window = recording.sounding[recording.frame : recording.frame + self._frames]
        last_sound = window.nonzero()[0][-1]
        if len(window) - last_sound < _PAUSE_FRAMES:
            return segments
        latest = (last_sound - _TIMING_FRAMES) * self._frame_seconds
        return segments[:1] + [segment for segment in segments[1:] if float(segment["start"]) < latest]

    def _transcribe(self, recordings: list[WhisperRecording]) -> list[list[Segment]]:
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
                said[index] = self._advance(recordings[index], encoded[index], segments, tokens[starts.shape[1] :])
        return [said[index] for index in range(len(recordings))]

    def _generate(self, encoded: torch.Tensor, timestamps: bool, **options: Any) -> Any:
        one_window = {"force_unique_generate_call": True, "return_segments": True, "return_timestamps": timestamps}
        return self._model.generate(encoder_outputs=_EncoderOutput(encoded), **one_window, **options)

    def _start(self, recording: WhisperRecording, encoded: torch.Tensor) -> list[int]:
        """transformers has many rules for these tokens, so it is asked for one more, and they are read off."""
        options = dict(recording.options)
        if "prompt_ids" in options:
            options["prompt_ids"] = torch.tensor(options["prompt_ids"], device=encoded.device)
        result = self._generate(encoded, recording.timestamps, max_new_tokens=1, num_beams=1, **options)
        return list(result["sequences"][0, :-1].tolist())

    def _advance(
        self, recording: WhisperRecording, encoded: torch.Tensor, parts: list[dict[str, Any]], tokens: list[int]
    ) -> list[Segment]:
        """The window may end in the middle of a sentence. The next one then begins with that sentence."""
        config = self._model.generation_config
        last = parts[-1]["tokens"].tolist()[-2:]
        is_unfinished = len(last) == 2 and min(last) > config.no_timestamps_token_id
        frames = round(float(parts[-1]["end"]) / self._frame_seconds) if is_unfinished else 0
        if config.eos_token_id in tokens:  # the batch's padding follows it
            tokens = tokens[: tokens.index(config.eos_token_id) + 1]
        elif not frames:
            recording.was_cut = True
        window = Window(encoded[None], recording.start, tokens)
        segments = self._segments(recording, window, self._before_silence(recording, parts))
        recording.frame += frames or self._frames
        return [segment for segment in segments if segment.text]

    def _segments(self, recording: WhisperRecording, window: Window, parts: list[dict[str, Any]]) -> list[Segment]:
        def seconds(in_window: Any) -> float:
            return float(round(min(recording.frame * self._frame_seconds + float(in_window), recording.seconds), 2))

        scores = self._scorer.scores(window, recording.timestamps) if recording.with_details else None
        heard_frames = min(self._frames, len(recording.sounding) - recording.frame)
        token_times = self._scorer.token_times(window, heard_frames) if recording.with_words else []
        segments, place = [], 0
        for part in parts:
            tokens = part["tokens"].tolist()
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            segment = Segment(seconds(part["start"]), seconds(part["end"]), text)
            if scores:
                segment.details = segment_details(recording.frame, tokens, recording.temperature, scores)
            if token_times:
                words = self._scorer.words(tokens, token_times[place:], self.language_of(recording))
                segment.words = [Segment(seconds(start), seconds(end), word) for start, end, word in words]
            segments.append(segment)
            place += len(tokens)
        return segments
