"""The same bits alone and in any batch, on any count of threads: for the kernels, and for `embedding` and `rerank`."""

import os
import random
import string
import time
from functools import partial

import numpy as np
import pytest
import torch

from support.exactness import MUST_BE_EXACT, assert_same, checked_claim
from support.tiny_models import from_the_hub, labels, tiny_text_model
from v2serve.handlers.handler import describe
from v2serve.handlers.ready_made import activations
from v2serve.handlers.ready_made.exactness import is_equal_to_the_bit
from v2serve.handlers.ready_made.half_linear import HalfLinear
from v2serve.handlers.ready_made.packed_linear import PackedLinear
from v2serve.handlers.ready_made.text.embedding import EmbeddingHandler
from v2serve.handlers.ready_made.text.rerank import RerankHandler
from v2serve.handlers.testing import Harness

# No size is a multiple of a vector's width, so every kernel has a tail.
ODD = {"hidden_size": 42, "intermediate_size": 1100, "initializer_range": 0.1}


@pytest.fixture(autouse=True)
def threads_put_back():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", [PackedLinear, partial(PackedLinear, narrow=True), HalfLinear])
@pytest.mark.parametrize("shape", [(1, 384), (77, 45), (200, 576), (70, 2100)])
@torch.inference_mode()
def test_a_rows_product_has_the_same_bits_among_any_rows(kind, shape):
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(shape).half().float(), torch.randn(shape[0]), torch.randn(140, shape[1])
    multiply = kind(weight, bias)
    whole = multiply(rows)
    torch.testing.assert_close(whole, rows @ weight.T + bias, atol=1e-3, rtol=1e-4)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        for count in (1, 2, 3, 7, 14, 31, 64, 121):
            assert_same(multiply(rows[None, 5 : 5 + count]), whole[None, 5 : 5 + count], MUST_BE_EXACT)
    assert torch.equal(multiply.plain(), weight)
    ids = torch.randint(shape[0], (2, 9))
    assert torch.equal(multiply.look_up(ids), weight[ids])
    with pytest.raises(IndexError):
        multiply.look_up(torch.tensor([shape[0]]))


@pytest.mark.parametrize("make", [torch.nn.SiLU, torch.nn.Sigmoid, lambda: torch.nn.GELU("tanh")])
def test_an_activation_has_the_same_bits_anywhere_in_a_tensor(make):
    values, layer = torch.cat([torch.linspace(-9, 9, 500), torch.tensor([-1e4, -100, 100, 1e4])]), make()
    activations.fix_activations(layer)
    torch.testing.assert_close(layer(values), make()(values))
    assert_same(torch.cat([layer(part) for part in values.split(5)]), layer(values), MUST_BE_EXACT)


def random_text(rng):
    words = rng.choice([0, 1, 2, 5, 12])
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 5))) for _ in range(words))


def model_of(name, folder):
    if "/" in name:
        return from_the_hub(name)
    head = {"embedding": "BertModel", "rerank": "BertForSequenceClassification"}[name.split()[0]]
    return tiny_text_model(folder, head, hidden_act=name.split()[1], **ODD, **labels("relevant"))


@pytest.mark.parametrize(
    ("handler", "name"),
    [
        (EmbeddingHandler, "embedding gelu"),
        (EmbeddingHandler, "embedding silu"),
        (EmbeddingHandler, "sentence-transformers/all-MiniLM-L6-v2"),
        (RerankHandler, "rerank gelu_pytorch_tanh"),
        (RerankHandler, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ],
)
def test_a_text_has_the_same_bits_alone_in_a_request_and_in_any_batch(tmp_path, handler, name):
    rng, harness = random.Random(name), Harness(handler, model_of(name, tmp_path))
    is_exact = checked_claim(describe(harness.handler).equal_to_the_bit)
    rows = [{field: random_text(rng) for field in harness.handler.inputs} for _ in range(10)]
    (output,) = harness.handler.outputs

    def inputs(numbers):
        return {field: [rows[number][field] for number in numbers] for field in rows[0]}

    torch.set_num_threads(1)
    alone = np.concatenate([harness.infer(inputs([number]))[output] for number in range(len(rows))])
    assert len(np.unique(alone, axis=0)) > 5
    for threads in (1, 2, 3) if "/" in name else (1, 2, 3, 5) * 2:
        torch.set_num_threads(threads)
        requests = [rng.choices(range(len(rows)), k=rng.choice([1, 2, 3, 19])) for _ in range(rng.randint(1, 3))]
        replies = harness.infer_batch([{"inputs": inputs(numbers)} for numbers in requests])
        for numbers, reply in zip(requests, replies, strict=True):
            assert_same(reply.outputs[output], alone[numbers], is_exact)


def test_padded_rows_do_not_claim_it(tmp_path):
    harness = Harness(EmbeddingHandler, tiny_text_model(tmp_path, "BertModel"), {"handler": {"unpad": False}})
    assert describe(harness.handler).equal_to_the_bit is False


@pytest.mark.parametrize(
    ("noise", "expected"),
    [(lambda batch: 0, True), (len, False), (lambda batch: torch.get_num_threads(), False)],
    ids=["nothing", "the batch", "the threads"],
)
def test_the_check_sees_a_last_bit_and_leaves_no_thread(noise, expected):
    def run(batch):
        return torch.ones(len(batch), 40_000) + noise(batch) * 2.0**-23

    torch.set_num_threads(1)
    before = set(os.listdir("/proc/self/task"))
    assert is_equal_to_the_bit(run, 3) is expected
    assert torch.get_num_threads() == 1
    deadline = time.monotonic() + 10  # a thread is listed for a moment after it has ended
    while set(os.listdir("/proc/self/task")) - before:
        assert time.monotonic() < deadline
        time.sleep(0.01)
