"""Prepacked linear layers give what the plain ones give, for one row and for many."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from v2serve.handlers.prepack import prepack

pytestmark = pytest.mark.parametrize("numpy_threads", ["1", "4"])


@pytest.fixture(autouse=True)
def seeded(monkeypatch, numpy_threads):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", numpy_threads)
    torch.manual_seed(0)


def layers(bias=True):
    return nn.Sequential(nn.Linear(256, 256, bias), nn.ReLU(), nn.Linear(256, 3, bias)).eval()


def assert_same(plain, prepacked, shapes=((1, 256), (5, 256))):
    with torch.inference_mode():
        for shape in shapes:
            rows = torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2]  # not contiguous
            torch.testing.assert_close(prepacked(rows), plain(rows))


@pytest.mark.parametrize("bias", [True, False])
def test_every_shape(bias):
    plain = layers(bias)
    model = copy.deepcopy(plain)
    assert prepack(model) == torch.backends.mkldnn.is_available()
    assert_same(plain, model, [(256,), (1, 256), (1, 1, 256), (1, 1, 1, 256), (2, 256), (3, 4, 256), (0, 256)])


def test_an_exported_program():
    plain = layers()
    model = torch.export.export(plain, (torch.ones(4, 256),), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
    assert prepack(model) == torch.backends.mkldnn.is_available()
    assert_same(plain, model)


def test_a_call_by_keyword_and_one_under_autocast():
    plain = layers()
    prepack(model := copy.deepcopy(plain))
    assert_same(plain[0], lambda rows: model[0](input=rows))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(plain, model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "bias", 0.5)],
    ids=["weight_norm", "spectral_norm", "a pruned bias"],
)
def test_weights_that_are_computed_for_each_call_are_not_taken_as_they_stood_at_the_load(change):
    plain, model = layers(), layers()
    for own in (plain, model):
        change(own[0])
    model.load_state_dict(plain.state_dict())
    prepack(model)
    assert_same(plain, model)


@pytest.mark.parametrize("rows", [1, 2])
def test_overflow_is_silent_and_a_wrong_input_is_refused(rows):
    model = nn.Linear(256, 256)
    nn.init.ones_(model.weight)
    prepack(model)
    with torch.inference_mode():
        assert model(torch.full((rows, 256), 3e38)).isinf().all()
        for wrong in (torch.ones(rows, 256, dtype=torch.float64), torch.ones(256 * rows, 1)):
            with pytest.raises((RuntimeError, ValueError)):
                model(wrong)
