"""Prepacked linear layers give what the plain ones give, for one row and for many."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from v2serve.handlers.ready_made.prepack import prepack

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
    for net in (plain, model):
        change(net[0])
    model.load_state_dict(plain.state_dict())
    prepack(model)
    assert_same(plain, model)


def constrained(layer, rows):
    layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.1)
    return layer(rows)


def clipped_in_place(layer, rows):
    layer.weight.data.clamp_(-0.01, 0.01)
    return layer(rows)


def changed_between_calls(layer, rows):
    first = layer(rows)
    layer.weight.neg_()
    layer.bias = nn.Parameter(-layer.bias)
    return first * layer(rows)


def with_other_weights(layer, rows):
    return layer(rows) + torch.func.functional_call(layer, {"weight": layer.weight * 2}, rows)


def gradient(layer, rows):
    with torch.inference_mode(False), torch.enable_grad():
        hidden = layer(rows.clone())
        return torch.autograd.grad(hidden.square().sum(), hidden)[0]


def tangent(layer, rows):
    with torch.inference_mode(False), torch.no_grad():
        return torch.func.jvp(layer, (rows.clone(),), (rows.clone(),))[1]


def sparse(layer, rows):
    return layer(rows.to_sparse())


def mapped(layer, rows):
    return torch.vmap(layer)(rows)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("width", [3, 256])
@pytest.mark.parametrize(
    "use",
    [constrained, clipped_in_place, changed_between_calls, with_other_weights, gradient, tangent, sparse, mapped],
)
def test_whatever_a_forward_does_with_its_layer(use, width):
    plain = nn.Linear(256, width)
    prepack(model := copy.deepcopy(plain))
    assert_same(partial(use, plain), partial(use, model), [(1, 256), (5, 256)] * 2)


def test_the_quick_ways_are_taken(numpy_threads, monkeypatch):
    model, rows = nn.Linear(256, 256), torch.randn(5, 256)
    expected = model(rows).detach()
    prepack(model)
    monkeypatch.delattr(nn.functional, "linear")
    with torch.inference_mode():
        for count in (5, 1) if numpy_threads == "1" else (5,):
            torch.testing.assert_close(model(rows[:count]), expected[:count])


@pytest.mark.parametrize("rows", [1, 2])
def test_overflow_is_silent_and_a_wrong_input_is_refused(rows):
    model = nn.Linear(256, 256)
    nn.init.ones_(model.weight)
    prepack(model)
    with torch.inference_mode():
        assert model(torch.full((rows, 256), 3e38)).isinf().all()
        for wrong in (torch.ones(rows, 256, dtype=torch.float64), torch.ones(256 * rows, 1)):
            with pytest.raises(RuntimeError):
                model(wrong)
