"""Equality to the bit is known to hold on one kind of processor. On any other, a model's own claim is tested."""

from pathlib import Path

import numpy as np
import torch

_CPU_INFO = Path("/proc/cpuinfo")
_IS_AMD = _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()
MUST_BE_EXACT = _IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX2"


def checked_claim(equal_to_the_bit):
    assert equal_to_the_bit is True or (equal_to_the_bit is False and not MUST_BE_EXACT)
    return equal_to_the_bit


def assert_same(actual, expected, to_the_bit):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if to_the_bit:
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
