"""Checks the handler's half of the promise: that a request's answer does not depend on its company."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from v2serve.envelopes import Response, V2Error
from v2serve.envelopes.datatypes import Array, widen

Trial = Mapping[str, Any]
Run = Callable[[Sequence[Trial]], tuple[list[Response | V2Error], bool]]
"""Answers the requests together, and tells whether any row was padded."""

_NUMBER = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")
_PADDING = (
    "Rows are padded to the longest in their batch, and the padding reaches the result: "
    "use batch.mask(name), or batch.unpad for a result that has an entry for each position"
)
_MIXING = (
    "Rows affect each other: look for a model that is not in eval() mode, a sum, mean or softmax over the first axis, "
    "or something of one request that is used for all"
)


def broken_promises(run: Run, groups: Sequence[Sequence[Trial]], tolerance: float) -> list[str]:
    """Where a group has several requests, they are alike but for their values."""
    trials = [trial for group in groups for trial in group]
    first, again = ({id(trial): run([trial])[0][0] for trial in trials} for _ in range(2))
    alone = {key: result for key, result in first.items() if isinstance(result, Response)}
    trials = [trial for trial in trials if id(trial) in alone]
    if len(trials) < 2:
        return [
            "answers alone and in a batch were not compared, as made-up requests fail: give the handler an `example`"
        ]

    def differences(some: Sequence[Trial], results: Sequence[Response | V2Error]) -> dict[str, str]:
        pairs = ((alone[id(trial)], result) for trial, result in zip(some, results, strict=True))
        gaps = [gap for expected, result in pairs for gap in _gaps(expected, result, tolerance)]
        return {name: words for _, name, words in sorted(gaps)}

    unsteady = differences(trials, [again[id(trial)] for trial in trials])
    findings = [
        f"{name} changes from one run of a request to the next, {words}, so it was not compared with a batch's. "
        "The handler is random, or keeps something between requests"
        for name, words in unsteady.items()
    ]
    crowded: dict[str, str] = {}
    was_padded = False
    for order in (trials[::-1], trials):
        results, padded = run(order)
        crowded, was_padded = crowded | differences(order, results), was_padded or padded
    alike = [[trial for trial in group if id(trial) in alone] for group in groups if crowded]
    mixed = {name for some in alike if len(some) > 1 for name in differences(some, run(some)[0])}
    for name, words in crowded.items():
        if name not in unsteady:
            cause = _PADDING if was_padded and name not in mixed else _MIXING
            findings.append(f"{name} differs alone and in a batch, {words}. {cause}")
    return findings


def _gaps(expected: Response, result: Response | V2Error, tolerance: float) -> list[tuple[float, str, str]]:
    if isinstance(result, V2Error):
        return [(np.inf, "the answer", f"where it is an error ({result.message})")]
    gaps = []
    for name in expected.outputs.keys() | result.outputs.keys():
        if gap := _gap(expected.outputs.get(name), result.outputs.get(name), tolerance):
            gaps.append((gap[0], f"output {name!r}", gap[1]))
    return gaps


def _gap(alone: Array | None, other: Array | None, tolerance: float) -> tuple[float, str] | None:
    if alone is None or other is None:
        return np.inf, "as only one of them has it"
    if (alone.dtype, alone.shape) != (other.dtype, other.shape):
        return np.inf, f"as {alone.dtype} {list(alone.shape)} and {other.dtype} {list(other.shape)}"
    if alone.dtype.kind == "O":
        for one, two in zip(alone.flat, other.flat, strict=True):
            if not _is_same_text(one, two, tolerance):
                return np.inf, f"as {one[:60]!r} and {two[:60]!r}"
        return None
    is_float = widen(alone).dtype.kind == "f"
    rounding = max(tolerance, 2e-2) if alone.itemsize == 2 else tolerance
    left, right = (widen(own).astype(np.float64) for own in (alone, other))
    largest = float(np.abs(left[np.isfinite(left)]).max(initial=0))
    if np.allclose(left, right, 0, rounding * largest + 1e-6, equal_nan=True) if is_float else (alone == other).all():
        return None
    with np.errstate(invalid="ignore"):
        size = float(np.nan_to_num(np.abs(left - right)[left != right], nan=np.inf, posinf=np.inf).max(initial=1e-300))
    return size, f"by up to {size:.3g} where its values reach {largest:.3g}"


def _is_same_text(one: str | bytes, two: str | bytes, tolerance: float) -> bool:
    """Numbers in it, as in JSON, may differ by rounding."""
    if one == two or not (isinstance(one, str) and isinstance(two, str)):
        return one == two
    left, right = _NUMBER.split(one), _NUMBER.split(two)
    numbers = [np.array(own[1::2], float) for own in (left, right)]
    return left[::2] == right[::2] and _gap(numbers[0], numbers[1], tolerance) is None
