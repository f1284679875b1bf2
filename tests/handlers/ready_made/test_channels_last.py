"""`channels_last` is used where the answers stay the same, and nowhere else."""

import copy

import pytest
import torch
from torch import nn

from support.tiny_models import tiny_resnet
from v2serve.handlers.ready_made import channels_last
from v2serve.handlers.ready_made.module.handler import ModuleHandler
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.testing import Harness


@pytest.fixture(autouse=True)
def never_too_slow(monkeypatch):
    monkeypatch.setattr(channels_last, "_LEAST_SECONDS_LOST", 1000)


def is_changed(model):
    return not all(weight.is_contiguous() for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("suffix", "setting"), [(".pt2", True), (".pt", True), (".pt", False)])
def test_a_convolutional_module_answers_as_before(tmp_path, suffix, setting):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3)).eval()
    images = torch.randn(3, 3, 8, 8)
    if suffix == ".pt2":
        program = torch.export.export(net, (images,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
        torch.export.save(program, tmp_path / "net.pt2")
    else:
        torch.jit.script(net).save(tmp_path / "net.pt")
    options = {"inputs": {"input": {"datatype": "FP32", "shape": [-1, 3, 8, 8]}}, "channels_last": setting}
    harness = Harness(ModuleHandler, tmp_path, {"handler": options})
    assert is_changed(harness.handler.model) == setting
    replies = harness.infer_batch([{"inputs": {"input": part}} for part in images.split(2)])
    torch.testing.assert_close(torch.cat([torch.tensor(r.outputs["predictions"]) for r in replies]), net(images))


def test_an_image_model_gets_it(tmp_path):
    assert is_changed(Harness(ImageHandler, tiny_resnet(tmp_path)).handler.model)


@pytest.mark.parametrize(
    ("after", "passes_trial"),
    [
        (lambda maps: maps.view(len(maps), -1), False),
        (lambda maps: maps.as_strided([9], [1]), False),
        (lambda maps: maps.view(len(maps), -1) if maps.shape[2] > 4 else maps, True),
    ],
    ids=["a view", "a wrong result", "a view only at another size"],
)
def test_a_model_that_counts_on_the_plain_layout_gets_it_back(after, passes_trial):
    model = copy.deepcopy(plain := nn.Conv2d(3, 4, 3))
    run = channels_last.with_channels_last(model, lambda images: after(model(images)), [torch.randn(2, 3, 5, 5)])
    assert is_changed(model) == passes_trial
    images = torch.randn(2, 3, 9, 9)
    with torch.inference_mode():
        torch.testing.assert_close(run(images), after(plain(images)))
    assert not is_changed(model)
