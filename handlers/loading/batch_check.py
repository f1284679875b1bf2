"""Checks that a handler gives a request the same answer alone and in a batch."""

import inspect
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from v2serve.envelopes import Response, V2Error
from v2serve.envelopes.datatypes import Array, widen
from v2serve.envelopes.stats import BatchStats
from v2serve.handlers.handler import Handler
from v2serve.runtime.drivers import CallersDriver, Sample

from .sample_requests import Inputs, made_up_pairs

Result = Response | V2Error
Run = Callable[[Sequence[Sample]], tuple[list[Result], bool]]
"""Answers the requests together, and tells whether any row was padded."""

_NUMBER = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")
# A model in half precision rounds more, and so does an output in a 16-bit datatype.
_TOLERANCE, _HALF_MODEL_TOLERANCE, _HALF_TOLERANCE = 2e-3, 5e-2, 2e-2
# Rounding can tip an integer that is made from a float, such as a pixel or a class, but only a few of them.
_TIPPED_SHARE = 0.01
# A random output may repeat by chance, so a difference counts only if it is the same in this many runs.
_REPEATS = 3
# Enough for two that differ in their values, and a third of another length.
_MIN_SAMPLES = 3
_PADDING = (
    "Rows are padded to the longest in their batch, and the padding reaches the result: "
    "use batch.mask(name), or batch.unpad for a result that has an entry for each position"
)
_MIXING = (
    "Rows affect each other: look for a model that is not in eval() mode, a sum, mean or softmax over the first axis, "
    "or something of one request that is used for all"
)


@dataclass(frozen=True)
class Finding:
    message: str
    is_failure: bool = False
    """The answer depends on the batch. Other findings only say what could not be compared."""


class _Gap(NamedTuple):
    size: float
    description: str


def check_batching(
    handler: Handler, driver: CallersDriver, requests: Sequence[Sample] | None = None, seconds: float = math.inf
) -> list[Finding]:
    """With no `requests`, it makes some up. Once running them alone has taken `seconds`, it leaves the rest out."""
    if not (handler.retry and handler.batched):  # it must not run twice, or never shares a forward
        return []

    def run(batch: Sequence[Sample]) -> tuple[list[Result], bool]:
        results, stats = (
            _run_as_sessions(driver, batch) if handler.runtime_stages.has_sessions else driver.run_together(batch)
        )
        return results, any(real < cells for _, _, real, cells in stats.forwards)

    groups: list[Sequence[Sample]] = [[request] for request in requests or ()]
    if requests is None:
        parameters = dict(handler.example_parameters)
        groups = [[{"inputs": inputs, "parameters": parameters} for inputs in pair] for pair in _made_up(handler)]
    stages = handler.runtime_stages
    ready = stages.steps.ready
    forward_cost, ready.forward_cost = ready.forward_cost, 1 << 40  # so that rows of all lengths meet
    try:
        with stages.cutting_streams_short():
            return _compare(run, groups, _HALF_MODEL_TOLERANCE if stages.precision.is_reduced else _TOLERANCE, seconds)
    finally:
        ready.forward_cost = forward_cost


def _run_as_sessions(driver: CallersDriver, batch: Sequence[Sample]) -> tuple[list[Result], BatchStats]:
    """Each request is sent twice in a session of its own. The second answer shows whether states were mixed up."""
    with driver.shared.scratch_sessions():
        for mark in ("sequence_start", "sequence_end"):
            marked = []
            for number, sample in enumerate(batch, 1):
                marks = {"sequence_id": number, "sequence_start": False, "sequence_end": False, mark: True}
                marked.append({**sample, "parameters": {**(sample.get("parameters") or {}), **marks}})
            results, stats = driver.run_together(marked)
    return results, stats


def _made_up(handler: Handler) -> list[list[Inputs]]:
    pairs = [list(pair) for pair in made_up_pairs(handler)]
    if handler.runtime_settings.stepper or inspect.isgeneratorfunction(handler.forward):
        # Streams are cut short by their count of chunks, which for several rows depends on how those are batched.
        return [[{name: array[:1] for name, array in inputs.items()} for inputs in pair] for pair in pairs]
    return pairs


def _compare(run: Run, groups: Sequence[Sequence[Sample]], tolerance: float, seconds: float) -> list[Finding]:
    """The requests of one group have the same shapes, so they can share a forward with no padding."""
    alone: dict[int, Result] = {}
    deadline = time.monotonic() + seconds
    for sample in (sample for group in groups for sample in group):
        if len(alone) < _MIN_SAMPLES or time.monotonic() < deadline:
            (result,), _ = run([sample])
            if isinstance(result, Response):
                alone[id(sample)] = result
    groups = [[sample for sample in group if id(sample) in alone] for group in groups]
    samples = [sample for group in groups for sample in group]
    if len(samples) < 2:
        problem = "answers alone and in a batch were not compared, as made-up requests fail"
        return [Finding(f"{problem}: give the handler an `example`")]

    def alone_results(batch: Sequence[Sample]) -> list[Result]:
        return [alone[id(sample)] for sample in batch]

    differing: dict[str, str] = {}
    random: dict[str, str] = {}
    was_padded = False
    for batch in (samples[::-1], samples):
        results, padded = run(batch)
        was_padded |= padded
        differences = _differences(alone_results(batch), results, tolerance)
        differing |= differences
        for _ in range(_REPEATS - 1):
            if differences.keys() - random.keys():
                random |= _differences(results, run(batch)[0], tolerance)
    if differing.keys() - random.keys():
        again = [run([sample])[0][0] for sample in samples]
        random |= _differences(alone_results(samples), again, tolerance)

    findings = [
        Finding(
            f"{name} changes from one run of a request to the next, {description}, so it was not compared with a "
            "batch's. The handler is random, or keeps something between requests"
        )
        for name, description in random.items()
    ]
    failures = {name: description for name, description in differing.items() if name not in random}
    differing_unpadded: set[str] = set()
    for group in groups:
        if failures and was_padded and len(group) > 1:
            differing_unpadded.update(_differences(alone_results(group), run(group)[0], tolerance))
    for name, description in failures.items():
        cause = _PADDING if was_padded and name not in differing_unpadded else _MIXING
        findings.append(Finding(f"{name} differs alone and in a batch, {description}. {cause}", is_failure=True))
    return findings


def _differences(expected: Sequence[Result], results: Sequence[Result], tolerance: float) -> dict[str, str]:
    """Describes the largest difference in each output. A reply's parameters may report on the batch, and may differ."""
    gaps: list[tuple[_Gap, str]] = []
    for one, other in zip(expected, results, strict=True):
        if isinstance(one, Response) and isinstance(other, Response):
            first, second = one.outputs, other.outputs
            for name in first.keys() | second.keys():
                gap = _gap(first.get(name), second.get(name), tolerance)
                if gap:
                    gaps.append((gap, f"output {name!r}"))
        elif isinstance(one, Response) or isinstance(other, Response):
            error = one if isinstance(other, Response) else other
            gaps.append((_Gap(np.inf, f"where it is an error ({error})"), "the answer"))
    return {name: gap.description for gap, name in sorted(gaps)}


def _gap(alone: Array | None, other: Array | None, tolerance: float) -> _Gap | None:
    if alone is None or other is None:
        return _Gap(np.inf, "as only one of them has it")
    if (alone.dtype, alone.shape) != (other.dtype, other.shape):
        return _Gap(np.inf, f"as {alone.dtype} {list(alone.shape)} and {other.dtype} {list(other.shape)}")
    if alone.dtype.kind == "O":
        for one, two in zip(alone.flat, other.flat, strict=True):
            if not _is_same_text(one, two, tolerance):
                return _Gap(np.inf, f"as {one[:60]!r} and {two[:60]!r}")
        return None
    left, right = widen(alone).astype(np.float64), widen(other).astype(np.float64)
    largest = float(np.abs(left[np.isfinite(left)]).max(initial=0))
    if widen(alone).dtype.kind == "f":
        rounding = max(tolerance, _HALF_TOLERANCE) if alone.itemsize == 2 else tolerance
        is_same = np.allclose(left, right, 0, rounding * largest + 1e-6, equal_nan=True)
    else:
        is_same = bool(np.count_nonzero(alone != other) <= _TIPPED_SHARE * alone.size)
    if is_same:
        return None
    with np.errstate(invalid="ignore"):
        size = float(np.nan_to_num(np.abs(left - right)[left != right], nan=np.inf, posinf=np.inf).max(initial=1e-300))
    return _Gap(size, f"by up to {size:.3g} where its values reach {largest:.3g}")


def _is_same_text(one: str | bytes, two: str | bytes, tolerance: float) -> bool:
    """Numbers in a text, as in JSON, may differ by rounding."""
    if one == two or not (isinstance(one, str) and isinstance(two, str)):
        return one == two
    left, right = _NUMBER.split(one), _NUMBER.split(two)
    if left[::2] != right[::2]:
        return False
    return _gap(np.array(left[1::2], float), np.array(right[1::2], float), tolerance) is None
