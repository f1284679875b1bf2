"""Silence gives no words, and faint speech or speech in channels that cancel loses none."""

import numpy as np
import pytest

from support.sounds import RATE, WHISPER, as_file, spoken, tone
from support.tiny_models import from_the_hub
from v2serve.handlers.ready_made.speech.handler import SpeechHandler
from v2serve.handlers.ready_made.speech.silence import sounding_frames
from v2serve.handlers.ready_made.speech.sounds import SoundDecoder
from v2serve.handlers.testing import Harness

SENTENCE = "Good morning, how are you today?"


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


SILENCES = {
    "zeros": np.zeros(5 * RATE),
    "one sample": np.zeros(1),
    "offset": np.full(5 * RATE, 0.3),
    "dither": noise(5, 2e-5),
    "hiss": noise(70, 3e-3) + 0.1,
    "rumble": np.convolve(noise(30, 1e-2), np.exp(-np.arange(400) / 50) / 10, "valid"),
    "hum": tone(5, 50) / 10 + noise(5, 1e-4),
    "hiss that begins and ends": np.concatenate([np.zeros(2 * RATE), noise(3, 1e-3), np.zeros(2 * RATE)]),
    "click": np.concatenate([np.zeros(RATE), [0.9], np.zeros(RATE)]),
}


@pytest.fixture(scope="module")
def harness():
    return Harness(SpeechHandler, from_the_hub(WHISPER), {"handler": {"num_beams": 1}})


def words(text):
    return "".join(letter for letter in text.lower() if letter.isalpha() or letter == " ").split()


@pytest.mark.slow
@pytest.mark.parametrize("name", SILENCES)
def test_silence_has_no_text_and_no_segments(harness, name):
    files = [as_file(SILENCES[name]), as_file(SILENCES[name], 22_050, subtype="FLOAT")]
    outputs = harness.infer({"audio": files}, {"return_timestamps": True, "language": "de"})
    assert [outputs[key].tolist() for key in ("text", "segment_lengths", "language")] == [
        ["", ""],
        [0, 0],
        ["de", "de"],
    ]


@pytest.mark.slow
def test_faint_speech_is_transcribed_beside_silence(harness):
    speech = spoken(SENTENCE)
    sounds = [speech / 100, SILENCES["zeros"], speech / 30 + noise(len(speech) / RATE, 3e-4)]
    texts = harness.infer({"audio": [as_file(sound) for sound in sounds]}, {"language": "en"})["text"]
    assert list(map(words, texts)) == [words(SENTENCE), [], words(SENTENCE)]


@pytest.mark.parametrize("text", ["no", "six", SENTENCE])
def test_a_faint_word_in_noise_as_strong_is_not_taken_for_silence(text):
    speech = np.pad(spoken(text) / 1000, 5 * RATE)
    assert sounding_frames(speech + noise(len(speech) / RATE, speech[5 * RATE : -5 * RATE].std()), RATE, 160).any()


@pytest.mark.slow
def test_the_silent_stretches_of_a_long_recording_add_nothing(harness):
    speech = spoken(SENTENCE)
    sound = np.concatenate([np.zeros(40 * RATE), speech, np.zeros(70 * RATE), speech, np.zeros(45 * RATE)])
    outputs = harness.infer({"audio": [as_file(sound + noise(len(sound) / RATE, 1e-4))]})
    assert words(outputs["text"][0]) == 2 * words(SENTENCE)
    starts = outputs["segment_times"][0, :, 0]
    assert abs(starts[0] - 40) < 1 and starts[-1] > 110


@pytest.mark.parametrize("gains", [(1, -1), (-0.97, 1), (1, -0.5, -0.5), (0, 0, 1, -1, 0, 0), (1, -1) * 4, (1, 0.5)])
def test_channels_do_not_cancel(gains):
    speech = spoken(SENTENCE)
    channels = speech[:, None] * gains + noise(len(speech) / RATE, 1e-3)[:, None]
    heard = SoundDecoder(RATE, 10).decode(as_file(channels), "it")
    assert abs(np.corrcoef(heard, speech)[0, 1]) > 0.99
    assert heard.std() == pytest.approx(np.abs(gains).mean() * speech.std(), rel=0.02)
