"""Each ready-made kind through `v2serve.load`: two models at once, and a host that is left as it was."""

import logging
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

import v2serve
from support.sounds import as_file, tone
from support.tiny_models import encode, labels, picture, tiny_decoder, tiny_resnet, tiny_text_model, tiny_whisper
from v2serve.handlers.loading.finding import find_handler
from v2serve.handlers.testing import Harness

MODEL_FILE = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1, bias=False)
    def forward(self, x):
        from factor import FACTOR
        return super().forward(x) * FACTOR
"""


def classifier(folder):
    return tiny_text_model(folder, "BertForSequenceClassification", **labels("relevant"))


KINDS = {
    "embedding": (lambda folder: tiny_text_model(folder, "BertModel"), {"text": ["the cat"]}, {}),
    "rerank": (classifier, {"query": ["cat"], "document": ["the cat", "no"]}, {}),
    "pipeline": (classifier, {"text": ["the cat"]}, {}),
    "generation": (tiny_decoder, {"text": ["the cat"]}, {"max_tokens": 4}),
    "image": (tiny_resnet, {"image": [encode(picture(40, 30, 0))]}, {}),
    "speech": (tiny_whisper, {"audio": [as_file(tone(1))]}, {}),
}


def process_state():
    return {
        "environment": dict(os.environ),
        "sys.path": sys.path[:],
        "warnings": warnings.filters[:],
        "root logger": (logging.root.level, logging.root.handlers[:]),
        "transformers": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "torch": (torch.get_num_threads(), torch.initial_seed(), torch.is_grad_enabled()),
    }


def as_lists(outputs):
    return {name: value.tolist() for name, value in outputs.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_two_models_answer_at_once_and_leave_the_process_as_it_was(tmp_path, monkeypatch, kind):
    make, inputs, parameters = KINDS[kind]
    folder = make(tmp_path)
    expected = as_lists(Harness(find_handler(kind, tmp_path), folder).infer(inputs, parameters))
    # A Harness undoes nothing, so what it has set is taken back here.
    transformers.logging.set_verbosity_warning()
    transformers.logging.enable_progress_bar()
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    before = process_state()
    load = partial(v2serve.load, folder, handler=kind)
    with load() as one, load() as other, ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda model: as_lists(model.infer(inputs, parameters)), (one, other)))
    assert answers == [expected, expected]
    assert process_state() == before


def test_two_modules_keep_their_own_files_of_the_same_names(tmp_path):
    def load(factor):
        folder = tmp_path / str(factor)
        folder.mkdir()
        (folder / "model.py").write_text(MODEL_FILE)
        (folder / "factor.py").write_text(f"FACTOR = {factor}")
        torch.save({"weight": torch.ones(1, 2)}, folder / "weights.pt")
        config = {"handler": {"inputs": {"x": {"datatype": "FP32", "shape": [-1, 2]}}}}
        files = {"model_file": folder / "model.py", "extra_files": [folder / "factor.py"]}
        return v2serve.load(folder / "weights.pt", handler="module", config=config, **files)

    path, modules = sys.path[:], [sys.modules.get(name) for name in ("model", "factor")]
    with load(2) as one, load(3) as other:
        answers = [model.infer({"x": [[1.0, 4.0]]}).popitem()[1].tolist() for model in (one, other)]
    assert answers == [[[10]], [[15]]]
    assert (sys.path, [sys.modules.get(name) for name in ("model", "factor")]) == (path, modules)


def test_sampled_beams_leave_the_hosts_random_stream_alone(tmp_path):
    config = {"handler": {"generation_config": {"num_beams": 2}}}
    with v2serve.load(tiny_decoder(tmp_path), handler="generation", config=config) as model:
        before = torch.get_rng_state()
        texts = [model.infer({"text": ["a"]}, {"temperature": 2, "seed": seed})["text"][0] for seed in (1, 2, 1)]
        assert torch.equal(torch.get_rng_state(), before)
    assert texts[0] == texts[2] != texts[1]
