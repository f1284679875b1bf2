"""A model's own code runs with trust, and only then. text/test_library_models.py has the kinds for text."""

import json

import numpy as np
import pytest
import transformers

import v2serve
from support.sounds import as_file, tone
from support.tiny_models import encode, picture, tiny_ctc, tiny_decoder, tiny_resnet

# The model has a type of its own too. It negates its last layer, which plain weights can do as well.
CODE = """
import transformers

class Config(transformers.{base}.config_class):
    model_type = "custom"

class Model(transformers.{base}):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.get_submodule("{last}").register_forward_hook(lambda layer, inputs, output: -output)
"""


def tiny_yolos(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=4, initializer_range=0.4, **sizes)
    transformers.YolosForObjectDetection(config).save_pretrained(folder, save_original_format=False)
    transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64}).save_pretrained(folder)


IMAGE, SOUND = {"image": [encode(picture(40, 40, 0))]}, {"audio": [as_file(tone(1))]}
KINDS = {
    "image": (tiny_resnet, "ImageClassification", "classifier.1", IMAGE, {}, "score"),
    "detection": (tiny_yolos, "ObjectDetection", "class_labels_classifier.layers.2", IMAGE, {"threshold": 0}, "score"),
    "generation": (tiny_decoder, "CausalLM", "lm_head", {"text": ["the cat"]}, {"max_tokens": 6}, "text"),
    "speech": (tiny_ctc, "CTC", "lm_head", SOUND, {}, "text"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_models_own_code_gives_its_answer(tmp_path, private_module_cache, kind):
    save, task, last, inputs, parameters, output = KINDS[kind]
    custom, plain = tmp_path / "custom", tmp_path / "plain"
    save(custom), save(plain)
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(custom).requires_grad_(False)
    for weight in model.get_submodule(last).parameters():
        weight.neg_()
    model.save_pretrained(plain)
    (custom / "custom.py").write_text(CODE.format(base=type(model).__name__, last=last))
    config = json.loads((custom / "config.json").read_text())
    config |= {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", f"AutoModelFor{task}": "custom.Model"},
    }
    (custom / "config.json").write_text(json.dumps(config))

    with pytest.raises(Exception, match="--trust-remote-code"):
        v2serve.load(custom)
    with v2serve.load(custom, trust_remote_code=True) as served, v2serve.load(plain) as reference:
        ours, expected = (each.infer(inputs, parameters)[output] for each in (served, reference))
    if output == "text":
        assert ours.tolist() == expected.tolist() != [""]
    else:
        np.testing.assert_allclose(ours, expected, atol=1e-5)
