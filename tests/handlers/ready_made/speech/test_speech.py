import contextlib
import importlib
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers

from support.batch_checks import alone_and_together, cut_rows, refusal
from support.sounds import RATE, WHISPER, as_file, tone
from support.tiny_models import from_the_hub, tiny_text_model, tiny_whisper
from v2serve.envelopes import InvalidRequest
from v2serve.handlers.ready_made.speech.handler import SpeechHandler
from v2serve.handlers.ready_made.speech.sounds import SoundDecoder
from v2serve.handlers.testing import Harness

GOOD = {"audio": [as_file(tone(1))]}
KINDS = [("WAV", "PCM_24"), ("FLAC", None), ("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Whisper's own tokens and rules, with random weights. It writes a few tokens for each window."""
    torch.manual_seed(0)
    folder, real = tmp_path_factory.mktemp("whisper"), from_the_hub(WHISPER)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig.from_pretrained(real, d_model=16, init_std=0.5, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(real, max_new_tokens=6, num_beams=2)
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(real).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def harness(folder):
    return Harness(SpeechHandler, folder, {"handler": {"max_seconds": 100, "max_files": 3}})


@pytest.mark.slow
def test_recordings_long_and_short_equal_the_pipeline(folder, harness):
    library = transformers.pipeline("automatic-speech-recognition", folder)
    sounds = [tone(2), tone(30, 900), np.concatenate([tone(20, 200), tone(45, 3000)])]
    short, full, long = files = [as_file(sound, subtype="FLOAT") for sound in sounds]
    asked = [
        ({"audio": [long, short]}, {}),
        ({"audio": [full]}, {"language": "German", "task": "translate"}),
        # With times, the pipeline would go on to transcribe the padding after a short one.
        ({"audio": [full]}, {"language": "fr", "return_timestamps": True}),
        ({"audio": [short]}, {"prompt": "Names: Oslo"}),
    ]
    said = set()

    def check(inputs, parameters, reply):
        options = {name: parameters[name].lower() for name in ("language", "task") if name in parameters}
        if "prompt" in parameters:
            options["prompt_ids"] = library.tokenizer.get_prompt_ids(parameters["prompt"], return_tensors="pt")
        for row, file in enumerate(inputs["audio"]):
            sound, timed = sounds[files.index(file)], file == long or "return_timestamps" in parameters
            expected = library(sound, return_timestamps=timed, generate_kwargs=options)["text"]
            assert (reply.outputs["text"][row], reply.outputs["duration"][row]) == (expected, len(sound) / RATE)
            said.add(expected)

    assert max(alone_and_together(harness, asked, check)) == 4
    assert len(said) == 5


@pytest.mark.slow
def test_on_a_gpu(gpu, tmp_path):
    folder = tiny_whisper(tmp_path)  # `make gpu-check` has no network
    plain, on_gpu = (Harness(SpeechHandler, folder, {"precision": "fp32"}, gpu_id) for gpu_id in (None, gpu))
    assert on_gpu.infer(GOOD)["text"] == plain.infer(GOOD)["text"]


@pytest.mark.slow
def test_a_short_recording_does_not_wait_for_a_long_one(harness):
    long = harness.stream({"audio": [as_file(tone(95))]})
    next(long)
    assert len(list(harness.stream(GOOD))) == 1
    assert len(list(long)) >= 3


@pytest.mark.slow
def test_a_window_that_the_model_could_not_finish_is_named(harness):
    assert cut_rows(harness.infer_batch([{"inputs": GOOD}])[0]) == [0]
    assert "more tokens than the model can write" in refusal(harness, GOOD, GOOD, truncate=False)


@pytest.mark.slow
def test_bad_requests_fail_alone(harness):
    for files, parameters, words in [
        ([GOOD["audio"][0], b"not a sound"], {}, "file 1: expected a WAV, FLAC, MP3 or Ogg file"),
        ([b""], {}, "file 0: "),
        ([as_file(tone(0))], {}, "it has no sound"),
        ([as_file(np.full(99, np.nan), subtype="FLOAT")], {}, "not finite"),
        ([as_file(tone(60))] * 2, {}, "120.0 seconds, more than the limit of 100"),
        (GOOD["audio"] * 4, {}, "at most 3 files"),
        (GOOD["audio"], {"language": "Elvish"}, "expected one of af am"),
        (GOOD["audio"], {"prompt": "word " * 300}, "up to 223 tokens"),
    ]:
        assert words in refusal(harness, GOOD, {"audio": files}, **parameters)


@pytest.mark.parametrize(("kind", "subtype"), KINDS)
def test_each_format_at_any_rate_and_channel_count(kind, subtype):
    rates = {"MP3": (8000, 44_100), "OPUS": (8000, 48_000)}.get(subtype or kind, (11_025, 96_000))
    for rate, channels in zip(rates, (1, 2 if kind == "MP3" else 3), strict=True):
        samples = np.zeros((2 * rate, channels), np.float32)
        samples[:, -1] = channels * tone(2, rate=rate)
        file = as_file(samples, rate, kind, subtype)
        heard = SoundDecoder(RATE, 10).decode(file, "it")
        assert len(heard) == 2 * RATE and np.abs(heard - tone(2)).mean() < 0.02
        with pytest.raises(InvalidRequest, match="it is damaged"):
            SoundDecoder(RATE, 10).decode(file[: len(file) * 2 // 3], "it")
    if kind in ("FLAC", "OGG"):  # the others have no checksums
        noise = as_file(np.random.default_rng(0).normal(0, 0.1, 9 * RATE), RATE, kind, subtype)
        with pytest.raises(InvalidRequest, match="it is damaged"):
            SoundDecoder(RATE, 10).decode(noise[: len(noise) // 2] + noise[len(noise) // 2 + 50 :], "it")
    if kind in ("MP3", "OGG"):  # as recorders join them
        assert len(SoundDecoder(RATE, 10).decode(file * 2, "it")) == 4 * RATE


def without_its_length(samples, rate):
    """An MP3 as an encoder writes it to a pipe. The first frame, which states the length, is gone."""
    file = as_file(samples, rate, "MP3")
    return file[file.index(file[:2], file.index(b"LAME")) :]


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (44_100, 1), (48_000, 2)])
def test_an_mp3_that_states_no_length_is_heard_to_its_end(rate, channels):
    noise = np.random.default_rng(0).normal(0, 0.2, rate // 4)  # so that its first frames are its largest
    samples = np.concatenate([noise, np.zeros(4 * rate), tone(1, rate=rate)])
    file = without_its_length(np.stack([samples] * channels, 1), rate)
    tag = b"ID3\3\0\0\0\0\1\0" + bytes(128)
    for sent, seconds in [(file, 5.25), (tag + file, 5.25), (file + tag + without_its_length(tone(1), RATE), 6.25)]:
        heard = SoundDecoder(RATE, 10).decode(sent, "it")
        assert seconds <= len(heard) / RATE < seconds + 0.4
        assert np.abs(np.fft.rfft(heard[-RATE:])).argmax() == 440
    with pytest.raises(InvalidRequest, match="more than the limit of 4 seconds"):
        SoundDecoder(RATE, 4).decode(file, "it")


def test_files_from_pipes_recorders_and_taggers_equal_clean_ones():
    wav, large, flac = (as_file(tone(1), kind=kind) for kind in ("WAV", "RF64", "FLAC"))
    for clean, sent in [
        (wav, wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:]),
        (large, large[:20] + bytes(24) + large[44:]),
        (flac, flac + b"TAG" + bytes(125)),
    ]:
        np.testing.assert_array_equal(
            SoundDecoder(RATE, 2).decode(sent, "it"), SoundDecoder(RATE, 2).decode(clean, "it")
        )
    with pytest.raises(InvalidRequest, match="it ends before"):
        SoundDecoder(RATE, 2).decode(large[:-999], "it")


@pytest.mark.parametrize(("kind", "subtype"), [*KINDS, ("RF64", None)])
def test_a_damaged_header_is_never_the_servers_error(kind, subtype):
    file, random = as_file(tone(0.5), RATE, kind, subtype), np.random.default_rng(0)
    for size in range(60):
        changed = bytearray(file)
        changed[size] = random.integers(256)
        for sent in (file[:size], bytes(changed)):
            with contextlib.suppress(InvalidRequest):
                assert 0 < len(SoundDecoder(RATE, 10).decode(sent, "it")) <= 10 * RATE


@pytest.mark.parametrize(("kind", "subtype"), KINDS)
def test_the_duration_is_limited_before_decoding(monkeypatch, kind, subtype):
    file = as_file(tone(3), RATE, kind, subtype)
    monkeypatch.setattr(soundfile.SoundFile, "read", None)
    with pytest.raises(InvalidRequest, match="more than the limit of 2 seconds"):
        SoundDecoder(RATE, 2).decode(file, "it")


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the model is a bert"):
        Harness(SpeechHandler, tiny_text_model(tmp_path, "BertModel"))


@pytest.mark.parametrize(
    ("kind", "package", "extra"),
    [
        ("speech.handler", "soundfile", "speech"),
        ("speech.handler", "soxr", "speech"),
        ("text.rerank", "transformers", "transformers"),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(monkeypatch, kind, package, extra):
    for name in (kind, "speech.sounds"):
        monkeypatch.delitem(sys.modules, f"v2serve.handlers.ready_made.{name}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*pip install '\.\[{extra}\]'"):
        importlib.import_module(f"v2serve.handlers.ready_made.{kind}")
