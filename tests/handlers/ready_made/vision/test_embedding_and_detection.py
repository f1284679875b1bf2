"""Image encoders under `embedding`, and `detection`, against transformers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import v2serve
from support import ROOT
from support.batch_checks import alone_and_together, refusal
from support.tiny_models import encode, from_the_hub, labels, picture
from support.torchvision_setup import torchvision_environment
from v2serve.handlers.ready_made.vision.detection import DetectionHandler
from v2serve.handlers.ready_made.vision.embedding import ImageEmbeddingHandler
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.testing import Harness

IMAGES = {encode(image): image for image in (picture(40, 40, 0), picture(80, 40, 1), picture(40, 40, 2))}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = SIZES | {"image_size": 32, "patch_size": 16}


def saved(folder, head, processor, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, head)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


@pytest.mark.slow
def test_dinov2_gives_one_vector_for_each_image():
    folder, files = from_the_hub("facebook/dinov2-small"), list(IMAGES)[:2]
    library = transformers.pipeline("image-feature-extraction", folder)
    expected = np.concatenate([library(IMAGES[file], pool=True) for file in files])
    with v2serve.load(folder) as model:
        (name, vectors), *others = model.infer({"image": files}).items()
        short = model.infer({"image": files[:1]}, {"dimensions": 8, "normalize": True})["embedding"]
    assert (name, others, vectors.dtype, vectors.shape) == ("embedding", [], np.float32, (2, 384))
    np.testing.assert_allclose(vectors, expected, atol=1e-3)
    np.testing.assert_allclose(short[0], expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-4)


@pytest.mark.parametrize(
    ("head", "config", "vector"),
    [
        ("ViTModel", VIT, lambda model, pixels: model(pixels).pooler_output),
        ("ViTForImageClassification", VIT, lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0]),
        ("CLIPVisionModelWithProjection", VIT, lambda model, pixels: model(pixels).image_embeds),
        ("ResNetModel", {"hidden_sizes": [8], "depths": [1]}, lambda model, pixels: model(pixels)[1].flatten(1)),
    ],
    ids=["pooler", "class token", "projection", "convolutions"],
)
def test_the_vector_of_each_kind_of_encoder(tmp_path, head, config, vector):
    processor = transformers.ViTImageProcessorPil(size=32)
    model = saved(tmp_path, head, processor, **config)

    def check(inputs, parameters, reply):
        pixels = processor([IMAGES[file] for file in inputs["image"]], return_tensors="pt").pixel_values
        np.testing.assert_allclose(reply.outputs["embedding"], vector(model, pixels), atol=1e-4)

    harness = Harness(ImageEmbeddingHandler, tmp_path)
    assert alone_and_together(harness, [({"image": [file]}, {}) for file in IMAGES], check) == [3]
    assert len(harness.infer({"image": np.array([], object)})["embedding"]) == 0


@pytest.mark.parametrize(
    "processor",
    [transformers.ViTImageProcessorPil(size=32), transformers.CLIPImageProcessorPil(size=32, crop_size=32)],
    ids=["squeezed", "cropped"],
)
def test_a_thin_strip_gets_its_librarys_answer(tmp_path, processor):
    model, noise = saved(tmp_path, "ViTModel", processor, **VIT), np.random.default_rng(0).bytes(3 * 2 * 1501)
    strips = [Image.frombytes("RGB", size, noise) for size in [(1501, 2), (2, 1501)]]
    vectors = Harness(ImageEmbeddingHandler, tmp_path).infer({"image": list(map(encode, strips))})["embedding"]
    pixels = processor(strips, return_tensors="pt").pixel_values
    np.testing.assert_allclose(vectors, model(pixels).pooler_output, atol=1e-4)


def test_detections_are_the_pipelines_best_first(tmp_path):
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    config = (
        SIZES | labels("cat", "dog") | {"image_size": [32, 32], "num_detection_tokens": 6, "initializer_range": 0.4}
    )
    saved(tmp_path, "YolosForObjectDetection", processor, **config)
    library, counts = transformers.pipeline("object-detection", str(tmp_path)), set()

    def check(inputs, parameters, reply):
        for row, file in enumerate(inputs["image"]):
            expected = sorted(library(IMAGES[file], **parameters), key=lambda found: -found["score"])
            counts.add(count := len(expected))
            assert {reply.outputs[f"{name}_lengths"][row] for name in ("label", "score", "box")} == {count}
            label, score, box = (reply.outputs[name][row][:count] for name in ("label", "score", "box"))
            assert label.tolist() == [found["label"] for found in expected]
            np.testing.assert_allclose(score, [found["score"] for found in expected], atol=1e-4)
            assert box.astype(int).tolist() == [list(found["box"].values()) for found in expected]

    harness, files = Harness(DetectionHandler, tmp_path), list(IMAGES)
    asked = [
        ({"image": files[:2]}, {"threshold": 0.0}),
        ({"image": files[2:]}, {}),
        ({"image": files[:1]}, {"threshold": 1}),
    ]
    assert alone_and_together(harness, asked, check) == [4]
    assert {0, 6} <= counts
    assert "at most 32 images" in refusal(harness, {"image": files}, {"image": files * 11})
    for width, words in [(900, "keeps a picture's proportions"), (150, "cannot take an image of 150 by 1")]:
        assert words in refusal(harness, {"image": files}, {"image": [encode(Image.new("RGB", (width, 1)))]})
    assert harness.infer({"image": np.array([], object)})["box"].shape == (0, 0, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "model"), [(ImageHandler, "timm/resnet18.a1_in1k"), (DetectionHandler, "facebook/detr-resnet-50")]
)
def test_a_model_that_needs_timm_names_the_extra(handler, model):
    with pytest.raises(ImportError, match=r"pip install '.\[timm\]'"):
        Harness(handler, from_the_hub(model))


@pytest.mark.slow
def test_with_torchvision():
    """That file's tests need a process of their own, as transformers looks for torchvision only once."""
    file = os.path.join(os.path.dirname(__file__), "with_torchvision.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    done = subprocess.run(command, env=torchvision_environment(), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
