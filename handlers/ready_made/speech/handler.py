"""The `speech` handler: recordings in, what is said in them out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import objects
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request, Spec
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.pretrained import load_model, read_config, require
from v2serve.runtime.truncation import TRUNCATE, note_cuts

from .ctc import Ctc
from .recordings import Segment
from .sounds import SoundDecoder, beep_wav
from .whisper import Whisper

transformers = require("transformers", "speech")

_LIMITS = {"max_seconds": 900, "max_files": 64}
# Each of these outputs costs time, so it is made only if it is asked for, by its name or by this parameter.
_ON_REQUEST = {"segment_details": "details", "word": "word_timestamps", "word_times": "word_timestamps"}


class SpeechHandler(ReadyMadeHandler):
    """Rows join and leave between windows, so a long recording holds up no short one."""

    inputs = {"audio": Spec("BYTES", [-1], encoding="base64")}
    outputs = {
        "text": Spec("BYTES", [-1]),
        "language": Spec("BYTES", [-1], join="last"),
        "duration": Spec("FP32", [-1], join="last"),
        "segment": Spec("BYTES", [-1, -1]),
        "segment_times": Spec("FP32", [-1, -1, 2]),
        "segment_details": Spec("BYTES", [-1, -1], optional=True),
        "word": Spec("BYTES", [-1, -1], optional=True),
        "word_times": Spec("FP32", [-1, -1, 2], optional=True),
    }

    def load(self) -> None:
        config = read_config(self.model_dir)
        self.recognizer: Any = self._load_whisper() if config.model_type == "whisper" else self._load_ctc(config)
        self._recordings: dict[int, Any] = {}
        self.batching = {"max_rows": 32 if self.runtime_settings.precision.on_gpu else 4}
        self.example = {"audio": [beep_wav()]}
        self.params = {
            "language": Param(None, type=str, per_row=True),
            **self.recognizer.params,
            "details": Param(False, per_row=True),
            "word_timestamps": Param(False, per_row=True),
            "truncate": TRUNCATE,
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        files, params = request["audio"], request.params
        if len(files) > self.options["max_files"]:
            raise InvalidRequest(f"input 'audio': expected at most {self.options['max_files']} files, got {len(files)}")
        for output, parameter in _ON_REQUEST.items():
            params[parameter] |= output in request.outputs or f"{output}_lengths" in request.outputs
        options = self.recognizer.read_options(request)
        decoder = SoundDecoder(self.recognizer.rate, self.options["max_seconds"])
        sounds = [decoder.decode(file, f"input 'audio', file {index}") for index, file in enumerate(files)]
        recordings = [self.recognizer.record(sound, params, options) for sound in sounds]
        return {"recording": objects([replace(recording, index=index) for index, recording in enumerate(recordings)])}

    def join(self, batch: Batch) -> None:
        # The recordings are copied, as rows begin again after a step that fails.
        self._recordings.update(zip(batch.row_ids, map(replace, batch["recording"]), strict=True))

    def step(self) -> tuple[list[int], dict[str, Any], list[bool]]:
        recordings = list(self._recordings.values())
        outputs = {
            "segments": objects(self.recognizer.step(recordings)),
            "language": [self.recognizer.language_of(recording) for recording in recordings],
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
        rows: list[list[Segment]] = list(outputs["segments"])
        result = {
            "text": ["".join(segment.text for segment in row) for row in rows],
            "language": outputs["language"],
            "duration": outputs["duration"],
            **_timed("segment", rows),
        }
        if request.params["details"]:
            result["segment_details"] = Ragged([objects([segment.details for segment in row]) for row in rows])
        if request.params["word_timestamps"]:
            result |= _timed("word", [[word for segment in row for word in segment.words] for row in rows])
        return result

    def _load_whisper(self) -> Whisper:
        self.options = options = read_options(self.config, **_LIMITS, num_beams=1, generation_config={})
        beams = None if self.config.get("num_beams") is None else options["num_beams"]
        return Whisper(self._load("AutoModelForSpeechSeq2Seq"), self.model_dir, beams, options["generation_config"])

    def _load_ctc(self, config: Any) -> Ctc:
        has_custom_class = "AutoModelForCTC" in (getattr(config, "auto_map", None) or {})
        if not (has_custom_class or type(config) in transformers.MODEL_FOR_CTC_MAPPING):
            raise ValueError(f"the model is a {config.model_type}: this handler follows only Whisper and CTC models")
        self.options = options = read_options(self.config, **_LIMITS, num_beams=1, language="")
        if options["num_beams"] > 1:
            raise ValueError("handler.num_beams: a CTC model is decoded greedily, so expected 1")
        if (self.model_dir / "language_model").is_dir() and self.config.get("num_beams") is None:
            raise ValueError(
                "the model has an n-gram language model for beam search, which this handler cannot follow: "
                "set handler.num_beams to 1 in its YAML, to decode without it"
            )
        only_in_training = f"{config.model_type.replace('-', '_')}.masked_spec_embed"
        return Ctc(self._load("AutoModelForCTC", only_in_training), self.model_dir, options["language"])

    def _load(self, auto_class: str, *unused: str) -> Any:
        dtype = self.weights_dtype()
        return load_model(auto_class, self.model_dir, "speech to text", unused, dtype=dtype, device=self.device)


def _timed(name: str, rows: list[list[Segment]]) -> dict[str, Ragged]:
    times = [np.array([(part.start, part.end) for part in row], np.float32).reshape(-1, 2) for row in rows]
    return {name: Ragged([objects([part.text for part in row]) for row in rows]), f"{name}_times": Ragged(times)}
