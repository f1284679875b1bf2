"""CTC models give their library's text, alone and beside recordings of other lengths."""

import json

import numpy as np
import pytest
import transformers

from support.batch_checks import alone_and_together, refusal
from support.sounds import RATE, as_file, as_recorded, spoken, tone
from support.tiny_models import from_the_hub, tiny_ctc
from v2serve.handlers.ready_made.speech.handler import SpeechHandler
from v2serve.handlers.testing import Harness

GOOD = {"audio": [as_file(tone(1))]}


def noise(seconds):
    return np.random.default_rng(round(seconds * 100)).normal(0, 0.1, round(seconds * RATE)).astype(np.float32)


@pytest.mark.parametrize(
    ("architecture", "config", "forwards"),
    [
        ("Wav2Vec2", {"feat_extract_norm": "group"}, [3, 1]),
        ("Wav2Vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}, [3, 1]),
        ("Hubert", {}, [3, 1]),
        # Padding changes these models' answers, so only equal lengths share a forward.
        ("Wav2Vec2Conformer", {}, [1, 2, 1]),
        ("Wav2Vec2Bert", {}, [1, 2, 1]),
    ],
)
def test_padding_changes_no_answer(tmp_path, architecture, config, forwards):
    folder = tiny_ctc(tmp_path, architecture, **config)
    harness, library = Harness(SpeechHandler, folder), transformers.pipeline("automatic-speech-recognition", folder)
    sounds = [noise(1.1), noise(1), noise(4), noise(1.1)[::-1].copy()]
    expected = {as_file(sound, subtype="FLOAT"): library(sound)["text"] for sound in sounds}
    assert len(set(expected.values())) == 4
    sizes = []
    harness.handler.recognizer.model._model.lm_head.register_forward_hook(lambda *call: sizes.append(len(call[2])))

    def check(inputs, _, reply):
        assert reply.outputs["text"][0] == expected[inputs["audio"][0]]

    alone_and_together(harness, [({"audio": [file]}, {}) for file in expected], check)
    assert sizes[4:] == forwards


def test_a_long_recording_has_the_pipelines_windows_and_streams(tmp_path):
    folder, sound = tiny_ctc(tmp_path), noise(63)
    harness, inputs = Harness(SpeechHandler, folder), {"audio": [as_file(sound, subtype="FLOAT")]}
    expected = transformers.pipeline("automatic-speech-recognition", folder)(sound, chunk_length_s=30)["text"]
    outputs = harness.infer(inputs)
    assert outputs["text"][0] == "".join(outputs["segment"][0]) == expected
    times = outputs["segment_times"][0]
    assert (np.diff(times.ravel()) >= 0).all() and len(times) >= 9 and 62 < times[-1, 1] <= 63
    chunks = [chunk.outputs["text"][0] for chunk in harness.stream(inputs)]
    assert len(chunks) == 3 and all(chunks) and "".join(chunks) == expected


def test_what_a_ctc_model_cannot_follow_is_refused(tmp_path):
    folder = tiny_ctc(tmp_path)
    harness = Harness(SpeechHandler, folder)
    assert [harness.infer(GOOD, {"language": name})["language"][0] for name in ("auto", "de-CH")] == ["und", "de"]
    assert harness.infer({"audio": [as_file(noise(0.01))]})["duration"][0] == pytest.approx(0.01)
    for name, value in {"prompt": "Oslo", "task": "translate", "temperature": 0.5, "language": "Elvish"}.items():
        assert f"parameter {name!r}" in refusal(harness, GOOD, GOOD, **{name: value})
    (tmp_path / "language_model").mkdir()
    with pytest.raises(ValueError, match=r"set handler\.num_beams to 1"):
        Harness(SpeechHandler, folder)
    harness = Harness(SpeechHandler, folder, {"handler": {"num_beams": 1, "language": "sv"}})
    assert "expected one of sv" in refusal(harness, GOOD, GOOD, language="en")


def test_on_a_gpu(gpu, tmp_path):
    folder, inputs = tiny_ctc(tmp_path), {"audio": [as_file(noise(seconds)) for seconds in (1, 1.1)]}
    plain, on_gpu = (Harness(SpeechHandler, folder, {"precision": "fp32"}, gpu_id) for gpu_id in (None, gpu))
    assert on_gpu.infer(inputs)["text"].tolist() == plain.infer(inputs)["text"].tolist()


@pytest.mark.slow
def test_wav2vec2_gives_its_librarys_words_and_times():
    folder = from_the_hub("facebook/wav2vec2-base-960h")
    harness, library = Harness(SpeechHandler, folder), transformers.pipeline("automatic-speech-recognition", folder)
    assert harness.handler.recognizer.model.can_pad
    sounds = [spoken("Please open the door and come in."), spoken("Good morning, how are you today?")]
    files = [as_file(sound, subtype="FLOAT") for sound in sounds]
    webm = as_recorded(spoken("Please open the door and come in.", 48_000), "webm", "libopus", to_pipe=True)
    asked = {"language": "en-US", "details": True, "word_timestamps": True}
    outputs = harness.infer({"audio": [*files, webm, as_file(np.zeros(RATE))]}, asked)
    for row, sound in enumerate(sounds):
        expected, count = library(sound, return_timestamps="word"), outputs["word_lengths"][row]
        assert outputs["text"][row] == expected["text"]
        assert outputs["word"][row, :count].tolist() == [word["text"] for word in expected["chunks"]]
        times = [word["timestamp"] for word in expected["chunks"]]
        np.testing.assert_allclose(outputs["word_times"][row, :count], times, atol=1e-4)
    assert "OPEN THE DOOR" in outputs["text"][0] and "OPEN THE DOOR" in outputs["text"][2] and not outputs["text"][3]
    details = json.loads(outputs["segment_details"][0, 0])
    assert library.tokenizer.decode(details["tokens"], group_tokens=False) == outputs["segment"][0, 0]
    assert -0.5 < details["avg_logprob"] < 0 and details["no_speech_prob"] < 1e-6
    assert harness.infer(GOOD)["language"][0] == "en"
