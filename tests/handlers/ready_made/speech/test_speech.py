import importlib
import json
import sys
import zlib

import numpy as np
import pytest
import torch
import transformers

from support.batch_checks import alone_and_together, cut_rows, refusal
from support.sounds import RATE, WHISPER, as_file, spoken, tone
from support.tiny_models import from_the_hub, tiny_text_model, tiny_whisper
from v2serve.handlers.ready_made.speech.handler import SpeechHandler
from v2serve.handlers.testing import Harness

GOOD = {"audio": [as_file(tone(1))]}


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
        ([GOOD["audio"][0], b"not a sound"], {}, "file 1: expected a WAV, FLAC, MP3, Ogg, WebM"),
        ([b""], {}, "file 0: "),
        ([as_file(tone(0))], {}, "it has no sound"),
        ([as_file(np.full(99, np.nan), subtype="FLOAT")], {}, "not finite"),
        ([as_file(tone(60))] * 2, {}, "120.0 seconds, more than the limit of 100"),
        (GOOD["audio"] * 4, {}, "at most 3 files"),
        (GOOD["audio"], {"language": "Elvish"}, "expected one of af am"),
        (GOOD["audio"], {"language": "-US"}, "expected one of af am"),
        (GOOD["audio"], {"prompt": "word " * 300}, "up to 223 tokens"),
    ]:
        assert words in refusal(harness, GOOD, {"audio": files}, **parameters)


@pytest.mark.slow
def test_languages_are_taken_as_clients_name_them(harness):
    def answer(**parameters):
        outputs = harness.infer(GOOD, parameters)
        return outputs["language"][0], outputs["text"][0]

    assert answer(language="auto") == answer(language="") == answer()
    assert answer(language="de-CH") == answer(language="de_DE") == answer(language="German") == answer(language="de")
    silence = {"audio": [as_file(np.zeros(99))]}
    for given, code in {"en-US": "en", " EN ": "en", "zh-Hans-CN": "zh", "nb-NO": "no", "Haitian Creole": "ht"}.items():
        assert harness.infer(silence, {"language": given})["language"][0] == code


@pytest.mark.slow
def test_the_details_of_segments_and_the_times_of_words_are_the_librarys():
    sound = spoken("Please open the door and come in. It is cold outside.")
    harness = Harness(SpeechHandler, from_the_hub(WHISPER), {"handler": {"num_beams": 1}})
    processor = transformers.AutoProcessor.from_pretrained(from_the_hub(WHISPER))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(from_the_hub(WHISPER))
    inputs = processor(sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    asked = {"language": "en", "return_timestamps": True}
    options = {"force_unique_generate_call": True, "return_dict_in_generate": True, "return_token_timestamps": True}
    expected = model.generate(**inputs, **asked, **options, output_scores=True)
    start, tokens = expected["sequences"][:, :3], expected["sequences"][0, 3:].tolist()
    logprobs = [float(step[0].log_softmax(0)[token]) for step, token in zip(expected["scores"], tokens, strict=True)]
    first = model(inputs.input_features, decoder_input_ids=start).logits[0, 0].detach().softmax(0)

    files = [as_file(sound, subtype="FLOAT"), as_file(np.concatenate([np.zeros(40 * RATE), sound]))]
    outputs = harness.infer({"audio": files}, asked | {"details": True, "word_timestamps": True})
    details = [json.loads(text) for text in outputs["segment_details"][0, : outputs["segment_lengths"][0]]]
    assert [token for segment in details for token in segment.pop("tokens")] == tokens[:-1]
    text = outputs["text"][0].strip().encode()
    assert details[0] == {
        "seek": 0,
        "temperature": 0,
        "avg_logprob": pytest.approx(np.mean(logprobs), abs=1e-4),
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": pytest.approx(float(first[processor.tokenizer.vocab["<|nocaptions|>"]]), rel=1e-2),
    }
    assert 3900 < json.loads(outputs["segment_details"][1, 0])["seek"] < 4000
    words, times = (outputs[name][0, : outputs["word_lengths"][0]] for name in ("word", "word_times"))
    assert " ".join(words) == text.decode()
    np.testing.assert_allclose(times[0], expected["token_timestamps"][0, 3:5], atol=0.02)
    assert (np.diff(times.ravel()) >= 0).all() and 0.3 < times[1, 0] < 0.7 and 3 < times[-1, 0] < len(sound) / RATE
    assert outputs["word_times"][1, 1, 0] == pytest.approx(40 + times[1, 0], abs=0.2)


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the model is a bert"):
        Harness(SpeechHandler, tiny_text_model(tmp_path, "BertModel"))


@pytest.mark.parametrize(
    ("kind", "package", "extra"),
    [
        ("speech.handler", "av", "speech"),
        ("text.rerank", "transformers", "transformers"),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(monkeypatch, kind, package, extra):
    for name in (kind, "speech.sounds", "speech.sound_files"):
        monkeypatch.delitem(sys.modules, f"v2serve.handlers.ready_made.{name}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*pip install '\.\[{extra}\]'"):
        importlib.import_module(f"v2serve.handlers.ready_made.{kind}")
