"""The `speech` handler: recordings in, what is said in them out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import Array, objects
from v2serve.envelopes.errors import show
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.pretrained import load_model, load_tokenizer, read_config, require
from v2serve.handlers.ready_made.saved_generation import refuse_other_fields, settle_config
from v2serve.handlers.ready_made.tokens import tokenize
from v2serve.runtime.truncation import TRUNCATE, note_cuts

from .silence import sounding_frames
from .sounds import SoundDecoder, beep_wav
from .whisper import Recording, Whisper

transformers = require("transformers", "speech")

_DEFAULT_BEAMS = 5  # as in transformers' pipeline


class SpeechHandler(ReadyMadeHandler):
    """Rows join and leave between windows, so a long recording holds up no short one."""

    inputs = {"audio": Spec("BYTES", [-1], encoding="base64")}
    outputs = {
        "text": Spec("BYTES", [-1]),
        "language": Spec("BYTES", [-1], join="last"),
        "duration": Spec("FP32", [-1], join="last"),
        "segment": Spec("BYTES", [-1, -1]),
        "segment_times": Spec("FP32", [-1, -1, 2]),
    }

    def load(self) -> None:
        config = read_config(self.model_dir)
        if config.model_type != "whisper":
            raise ValueError(f"the model is a {config.model_type}: this handler follows only Whisper's way of decoding")
        model = load_model(
            "AutoModelForSpeechSeq2Seq",
            self.model_dir,
            "speech to text",
            dtype=self.weights_dtype(),
            device=self.device,
        )
        self.options = read_options(
            self.config, max_seconds=900, max_files=64, num_beams=_DEFAULT_BEAMS, generation_config={}
        )
        saved, changes = model.generation_config, self.options["generation_config"]
        if self.config.get("num_beams") is None:
            self.options["num_beams"] = changes.get("num_beams", saved.num_beams) or _DEFAULT_BEAMS
        settle_config(saved, changes)
        saved.num_beams, self._saved = self.options["num_beams"], saved
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(self.model_dir)
        self.tokenizer = load_tokenizer(self.model_dir)
        self.whisper = Whisper(model, self.extractor, self.options["num_beams"])
        self._max_prompt = config.max_target_positions // 2 - 1
        self._recordings: dict[int, Recording] = {}
        self.batching = {"max_rows": 32 if self.runtime_settings.precision.on_gpu else 4}
        self.example = {"audio": [beep_wav()]}
        self.params = {
            "language": Param(None, type=str, per_row=True),
            "task": Param(None, type=str, per_row=True, choices=("transcribe", "translate")),
            "prompt": Param("", per_row=True),
            "return_timestamps": Param(bool(getattr(saved, "return_timestamps", False)), per_row=True),
            "temperature": Param(0.0, per_row=True, minimum=0, maximum=1),
            "truncate": TRUNCATE,
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        files, params = request["audio"], request.params
        refuse_other_fields(request.parameters, params, self._saved)
        if len(files) > self.options["max_files"]:
            raise InvalidRequest(f"input 'audio': expected at most {self.options['max_files']} files, got {len(files)}")
        options, rate = self._generation_options(params), self.extractor.sampling_rate
        decoder = SoundDecoder(rate, self.options["max_seconds"])
        sounds = [decoder.decode(file, f"input 'audio', file {index}") for index, file in enumerate(files)]
        recordings = []
        for index, sound in enumerate(sounds):
            features = self._features(sound)
            timestamps = params["return_timestamps"] or features.shape[1] > self.extractor.nb_max_frames
            # Dividing the logits by a lower temperature would overflow.
            temperature = params["temperature"] if params["temperature"] > 1e-3 else 0.0
            sounding = sounding_frames(sound, rate, self.extractor.hop_length)
            recordings.append(Recording(index, features, sounding, len(sound) / rate, timestamps, temperature, options))
        return {"recording": objects(recordings)}

    def join(self, batch: Batch) -> None:
        # The recordings are copied, as rows begin again after a step that fails.
        self._recordings.update(zip(batch.row_ids, map(replace, batch["recording"]), strict=True))

    def step(self) -> tuple[list[int], dict[str, Any], list[bool]]:
        recordings = list(self._recordings.values())
        outputs = {
            "segments": objects(self.whisper.step(recordings)),
            "language": [self.whisper.language_of(recording) for recording in recordings],
            "duration": [recording.seconds for recording in recordings],
            "cut": [recording.index if recording.was_cut else -1 for recording in recordings],
        }
        return list(self._recordings), outputs, [recording.has_ended for recording in recordings]

    def leave(self, rows: list[int]) -> None:
        for row in rows:
            self._recordings.pop(row, None)

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        cut = [index for index in outputs["cut"] if index >= 0]
        problem = "a window of it has more tokens than the model can write"
        note_cuts(request, cut, lambda row: f"input 'audio', file {row}: {problem}")
        texts, times = [], []
        for segments in outputs["segments"]:
            decoded = [(self.tokenizer.decode(tokens, skip_special_tokens=True), span) for *span, tokens in segments]
            texts.append([text for text, _ in decoded if text])
            times.append(np.array([span for text, span in decoded if text], np.float32).reshape(-1, 2))
        return {
            "text": ["".join(row) for row in texts],
            "language": outputs["language"],
            "duration": outputs["duration"],
            "segment": Ragged([objects(row) for row in texts]),
            "segment_times": Ragged(times),
        }

    def _features(self, sound: Array) -> Any:
        whole = {"truncation": False, "padding": "longest"} if len(sound) > self.extractor.n_samples else {}
        return self.extractor(sound, sampling_rate=self.extractor.sampling_rate, **whole)["input_features"][0]

    def _generation_options(self, params: Mapping[str, Any]) -> dict[str, Any]:
        options = {"task": params["task"]} if params["task"] else {}
        if params["language"]:
            options["language"] = self.whisper.language_code(params["language"])
        if not self.whisper.is_multilingual:
            if options.pop("task", None) == "translate":
                raise InvalidRequest("parameter 'task': this model knows only English, and cannot translate")
            options.clear()
        if prompt := params["prompt"].strip():
            (ids,) = tokenize(self.tokenizer, [f" {prompt}"], self._max_prompt + 1, True, specials=False, name="prompt")
            if len(ids) > self._max_prompt or max(ids) >= self.tokenizer.eos_token_id:
                raise InvalidRequest(
                    f"parameter 'prompt': expected up to {self._max_prompt} tokens, none special, got {show(prompt)}"
                )
            options["prompt_ids"] = [self.tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids]
        return options
