"""Tests that need torchvision and timm. `test_with_torchvision` runs them in a process that has those."""

import base64
import json
import runpy
from functools import partial
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
import timm
import torch
import transformers
from model_archiver import ModelArchiver, ModelArchiverConfig
from PIL import Image
from torchvision import transforms

import v2serve
from support.batch_checks import alone_and_together
from support.servers import Server, together
from support.tiny_models import encode, from_the_hub, picture, tiny_resnet
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.ready_made.vision.pixels import Pixels
from v2serve.handlers.testing import Harness

IMAGES = {encode(image): image for image in (picture(320, 200, 0), picture(90, 260, 1), picture(320, 200, 2))}
STOCK_MODELS = """
import torchvision
from torch import nn

class Classifier(torchvision.models.ResNet):
    def __init__(self):
        super().__init__(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=6)

class Segmenter(torchvision.models.segmentation.FCN):
    def __init__(self):
        backbone = torchvision.models._utils.IntermediateLayerGetter(nn.Sequential(nn.Conv2d(3, 4, 8, 8)), {"0": "out"})
        super().__init__(backbone, nn.Conv2d(4, 6, 1))

class Detector(torchvision.models.detection.FasterRCNN):
    def __init__(self):
        backbone = nn.Conv2d(3, 4, 16, 16)
        backbone.out_channels = 4
        super().__init__(
            backbone,
            min_size=64,
            rpn_anchor_generator=torchvision.models.detection.rpn.AnchorGenerator(((32,),), ((1.0,),)),
            box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
            box_head=nn.Flatten(),
            box_predictor=torchvision.models.detection.faster_rcnn.FastRCNNPredictor(16, 2),
        )
"""


def by_timm(model, image):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.inference_mode():
        return model.eval()(transform(image)[None])[0]


def test_a_timm_classifier_gives_timms_scores(caplog):
    folder = from_the_hub("timm/resnet18.a1_in1k")
    library, names = timm.create_model(f"local-dir:{folder}", pretrained=True), timm.data.ImageNetInfo()
    best = {file: by_timm(library, image).softmax(-1).topk(5) for file, image in IMAGES.items()}

    def check(inputs, parameters, reply):
        scores, classes = best[inputs["image"][0]]
        np.testing.assert_allclose(reply.outputs["score"][0], scores, atol=1e-5)
        assert reply.outputs["label"][0].tolist() == [names.index_to_description(n, detailed=False) for n in classes]

    assert alone_and_together(Harness(ImageHandler, folder), [({"image": [file]}, {}) for file in IMAGES], check) == [3]
    assert "running without images as uint8" not in caplog.text


@pytest.mark.parametrize(("classes", "channels"), [(0, 3), (3, 1)], ids=["no classifier", "grey, with labels"])
def test_models_as_timm_saves_them(tmp_path, classes, channels):
    model = timm.create_model("test_vit", num_classes=classes, in_chans=channels).eval()
    model.pretrained_cfg |= {"input_size": (channels, 160, 160), "mean": (0.5,) * channels, "std": (0.3,) * channels}
    named = {"label_names": ["a", "b", "c"]} if classes else {}
    timm.models.save_for_hf(model, tmp_path, named, {"in_chans": channels}, safe_serialization=True)
    expected = torch.stack(
        [by_timm(model, image.convert("RGB" if channels == 3 else "L")) for image in IMAGES.values()]
    )
    with v2serve.load(tmp_path) as served:
        outputs = served.infer({"image": list(IMAGES)})
    if classes:
        scores, order = expected.softmax(-1).sort(descending=True)
        np.testing.assert_allclose(outputs["score"], scores, atol=1e-5)
        assert outputs["label"].tolist() == np.array(named["label_names"])[order].tolist()
    else:
        np.testing.assert_allclose(outputs["embedding"], expected, atol=1e-4)


def test_detr_finds_what_its_pipeline_finds(tmp_path):
    hub = Path(from_the_hub("facebook/detr-resnet-50"))
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(hub / name)
    # At its usual 800 pixels, each forward would take seconds.
    small = {"size": {"shortest_edge": 256, "longest_edge": 400}}
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps(json.loads((hub / "preprocessor_config.json").read_text()) | small)
    )
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    expected = sorted(
        transformers.pipeline("object-detection", str(tmp_path))(photo), key=lambda found: -found["score"]
    )
    with v2serve.load(tmp_path) as served:
        outputs = served.infer({"image": [encode(photo), next(iter(IMAGES))]})
    count = outputs["label_lengths"][0]
    assert outputs["label"][0, :count].tolist() == [found["label"] for found in expected]
    assert {"person", "tie"} <= set(outputs["label"][0])
    np.testing.assert_allclose(outputs["score"][0, :count], [found["score"] for found in expected], atol=1e-4)
    np.testing.assert_allclose(
        outputs["box"][0, :count], [list(found["box"].values()) for found in expected], atol=1.01
    )


@pytest.mark.parametrize("kind", ["ConvNext", "ViT", "Bit", "CLIP"])
def test_torchvisions_processors_give_their_own_pixels(kind):
    processor = getattr(transformers, f"{kind}ImageProcessor")()
    pixels = Pixels(processor, torch.device("cpu"))
    assert processor.backend == "torchvision"
    for image in IMAGES.values():
        row = pixels.prepare(image)
        assert row.dtype == np.uint8
        expected = processor(image, return_tensors="pt").pixel_values
        np.testing.assert_allclose(pixels.normalize(torch.tensor(row[None])), expected, atol=1e-5)


def test_a_classifier_of_transformers_equals_its_pipeline(tmp_path):
    library = transformers.pipeline("image-classification", tiny_resnet(tmp_path))
    expected = [[found["score"] for found in library(image)] for image in IMAGES.values()]
    np.testing.assert_allclose(
        Harness(ImageHandler, tmp_path).infer({"image": list(IMAGES)})["score"], expected, atol=1e-6
    )


def stock_archive(folder, handler, name):
    """Packs a network for one of TorchServe's built-in handlers, as its own examples do. Returns the network."""
    (folder / "networks.py").write_text(STOCK_MODELS)
    (folder / "model.py").write_text(f"import networks\nclass Model(networks.{name}): pass\n")
    (folder / "index_to_name.json").write_text(json.dumps(dict(enumerate("abcdef"))))
    torch.manual_seed(0)
    network = runpy.run_path(str(folder / "networks.py"))[name]().eval().requires_grad_(False)
    torch.save(network.state_dict(), folder / "weights.pth")
    (folder / "store").mkdir()
    config = ModelArchiverConfig(
        "m",
        handler,
        "1.0",
        serialized_file=str(folder / "weights.pth"),
        model_file=str(folder / "model.py"),
        extra_files=f"{folder / 'networks.py'},{folder / 'index_to_name.json'}",
        export_path=str(folder / "store"),
    )
    ModelArchiver.generate_model_archive(config)
    return network


def as_imagenet(image):
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])(image)[None]


def answer_in_process(folder, file):
    with v2serve.load(folder / "store/m.mar") as model:
        (answer,) = model.infer({"data": [base64.b64encode(file)]}).values()
    return answer


def test_torchserves_image_classifier(tmp_path):
    network = stock_archive(tmp_path, "image_classifier", "Classifier")
    with Server(tmp_path / "store") as server:
        calls = [partial(server.request, "POST", "/predictions/m", file) for file in [*IMAGES, b"no image"]]
        *replies, bad = together(calls)
    assert bad.status >= 400
    for image, reply in zip(IMAGES.values(), replies, strict=True):
        scores, classes = network(as_imagenet(image))[0].softmax(-1).topk(5)
        assert list(reply.json) == ["abcdef"[number] for number in classes]
        np.testing.assert_allclose(list(reply.json.values()), scores, atol=1e-5)


def test_torchserves_image_segmenter(tmp_path):
    network, (file, image) = stock_archive(tmp_path, "image_segmenter", "Segmenter"), next(iter(IMAGES.items()))
    scores, classes = network(as_imagenet(image))["out"][0].softmax(0).max(0)
    expected = torch.stack([classes, scores], -1)
    np.testing.assert_allclose(answer_in_process(tmp_path, file).reshape(expected.shape), expected, atol=1e-5)


def test_torchserves_object_detector(tmp_path):
    network, (file, image) = stock_archive(tmp_path, "object_detector", "Detector"), next(iter(IMAGES.items()))
    (found,) = network([transforms.ToTensor()(image)])
    kept, answer = found["scores"] >= 0.5, list(map(json.loads, answer_in_process(tmp_path, file).flat))
    assert kept.any()
    np.testing.assert_allclose([entry["score"] for entry in answer], found["scores"][kept], atol=1e-5)
    np.testing.assert_allclose([entry["b"] for entry in answer], found["boxes"][kept], atol=1e-2)
