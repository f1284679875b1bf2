"""Weights go from their file to the device, in the precision that is served. The `meta` device plays it here."""

import runpy

import pytest
import torch
import transformers

from support.tiny_models import tiny_decoder, tiny_resnet, tiny_text_model, tiny_whisper
from v2serve.batching.transfer import Transfer
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.ready_made.module.handler import _build
from v2serve.handlers.ready_made.speech.handler import SpeechHandler
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.text.pipeline import PipelineHandler
from v2serve.handlers.ready_made.text.rerank import RerankHandler
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.testing import Harness
from v2serve.runtime import placement

META = torch.device("meta")
KINDS = {
    GenerationHandler: tiny_decoder,
    EmbeddingHandler: lambda folder: tiny_text_model(folder, "BertModel"),
    RerankHandler: lambda folder: tiny_text_model(folder, "BertForSequenceClassification", num_labels=1),
    PipelineHandler: lambda folder: tiny_text_model(folder, "BertForSequenceClassification"),
    ImageHandler: tiny_resnet,
    SpeechHandler: tiny_whisper,
}


class Loaded(BaseException):
    """Ends the load once transformers has made the model."""


class MetaTransfer(Transfer):
    is_gpu = True


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_makes_each_kind_on_the_device(tmp_path, monkeypatch, kind, device):
    KINDS[kind](tmp_path)
    real = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(*arguments, **options):
        model, _ = real(*arguments, **options)
        assert not model.use_kernels  # they would come from the Hub
        raise Loaded({(weight.device.type, weight.dtype) for weight in model.parameters()})

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
    if device == "meta":
        monkeypatch.setattr(placement, "transfer_for", lambda *_: MetaTransfer(META))
    with pytest.raises(Loaded) as loaded:
        Harness(kind, tmp_path, {"precision": "bf16"}, 0)
    assert loaded.value.args[0] == {(device, torch.bfloat16)}
    assert transformers.integrations.accelerate.is_accelerate_available is transformers.utils.is_accelerate_available


MODEL_FILE = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.built_on = self.weight.device.type
        {}
"""


@pytest.mark.parametrize(
    ("line", "built_on"), [("", "meta"), ("torch.ones(2).numpy()", "cpu"), ("torch.manual_seed(0)", "cpu")]
)
def test_a_model_file_is_built_on_the_device_unless_its_code_needs_the_host(tmp_path, line, built_on):
    (tmp_path / "net.py").write_text(MODEL_FILE.format(line))
    model = _build(runpy.run_path(tmp_path / "net.py")["Net"], tmp_path, META)
    assert (model.built_on, model.weight.device) == (built_on, META)
