import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from v2serve.handlers.ready_made.generation.sampling import Sampler, choose

PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}
PLAIN |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "logit_bias": {}}
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.5},
    {"top_k": 3, "repetition_penalty": 1.5},
    {"temperature": 0, "frequency_penalty": 1.0, "presence_penalty": -0.5, "logit_bias": {"7": 4}},
]


def samplers(count):
    return [Sampler(PLAIN | SETTINGS[row % len(SETTINGS)], row, [1, 2, 3], 2) for row in range(count)]


def test_a_row_chooses_the_same_alone_and_in_a_batch():
    torch.manual_seed(0)
    together, apart = samplers(13), samplers(13)
    for logits in torch.randn(6, 13, 5003) * 2:
        chosen = choose(logits, together)
        for row, sampler in enumerate(apart):
            alone = choose(logits[row : row + 1].clone(), [sampler])
            assert all(torch.equal(one[0], all_rows[row]) for one, all_rows in zip(alone, chosen, strict=True))
            sampler.add(int(alone[0]))
            together[row].add(int(alone[0]))


def test_the_count_of_operations_does_not_grow_with_the_rows():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **kwargs or {})

    def operations(rows):
        with Counting() as counting:
            choose(torch.zeros(rows, 300), samplers(rows))
        return counting.count

    assert operations(128) == operations(6) < 100


def test_draws_follow_the_distribution_that_transformers_gives():
    likely, draws = [0, 5, 255, 256, 300, 511, 512, 599], 4000
    logits = torch.full((1, 600), -9.0)
    logits[0, likely] = torch.linspace(0, 2, len(likely))
    for settings, warpers in [
        ({"temperature": 0.8}, [transformers.TemperatureLogitsWarper(0.8)]),
        ({"top_k": 6, "top_p": 0.8}, [transformers.TopKLogitsWarper(6), transformers.TopPLogitsWarper(0.8)]),
    ]:
        expected = transformers.LogitsProcessorList(warpers)(None, logits).softmax(1)[0].numpy()
        tokens = choose(logits.expand(draws, -1), [Sampler(PLAIN | settings, seed, [], None) for seed in range(draws)])
        shares = np.bincount(tokens[0], minlength=600) / draws
        np.testing.assert_allclose(shares, expected, atol=0.02)
        assert not shares[expected == 0].any()
