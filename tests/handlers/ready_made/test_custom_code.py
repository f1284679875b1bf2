"""A model with code of its own is never served by a built-in class in its place."""

import json
from fractions import Fraction

import pytest
import torch
import transformers

from support.tiny_models import tiny_decoder
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.ready_made.speech.handler import SpeechHandler
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.text.pipeline import PipelineHandler
from v2serve.handlers.ready_made.text.rerank import RerankHandler
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.testing import Harness

FILES = {
    "config.json": {"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}},
    "tokenizer_config.json": {"auto_map": [None, "words.Words"]},
    "preprocessor_config.json": {"auto_map": {"AutoImageProcessor": "pixels.Pixels"}},
    "processor_config.json": {"image_processor": {"auto_map": {"AutoImageProcessor": "pixels.Pixels"}}},
    "custom_generate/generate.py": {},
}


@pytest.mark.parametrize("name", FILES)
def test_every_handler_refuses_it_at_load(tmp_path, name):
    tiny_decoder(tmp_path)
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | FILES[name]))
    for kind in (EmbeddingHandler, GenerationHandler, ImageHandler, PipelineHandler, RerankHandler, SpeechHandler):
        with pytest.raises(ValueError, match=f"code of its own .*{name.partition('/')[0]}"):
            Harness(kind, tmp_path)


def test_weights_that_hold_other_objects_are_refused_with_the_cure(tmp_path):
    weights = transformers.AutoModelForCausalLM.from_pretrained(tiny_decoder(tmp_path)).state_dict()
    torch.save(weights | {"note": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(Exception, match="--trust-remote-code"):
        Harness(GenerationHandler, tmp_path)
