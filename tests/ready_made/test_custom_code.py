"""A model with code of its own is never served by a built-in class in its place."""

import json

import pytest

from support.tiny_models import tiny_decoder
from v2serve.handlers.ready_made.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.generation import GenerationHandler
from v2serve.handlers.ready_made.image import ImageHandler
from v2serve.handlers.ready_made.pipeline import PipelineHandler
from v2serve.handlers.ready_made.rerank import RerankHandler
from v2serve.handlers.ready_made.speech import SpeechHandler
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
