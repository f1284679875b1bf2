"""Made-up requests that differ in their values, lengths and row counts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from v2serve.envelopes import Spec
from v2serve.envelopes.datatypes import FLOATS, Array, cast, objects, widen
from v2serve.envelopes.outputs import to_array
from v2serve.handlers.handler import Handler

# Each row's length, for each pair of requests.
_LENGTHS = ((3,), (7, 2, 5), (12, 9), (21,))
# The scale of the floats in each pair's two requests: a handler may branch on a batch's range. Small values come
# first, as a value may stand for an amount of work, and a slow model is given only the first pairs.
_SCALES = ((0.03, 0.1), (0.05, 0.15), (-1, 1), (8, 1))
# The words have one length, so that the two texts of a pair do too.
_WORDS = ("good", "poor", "film", "rain", "city", "love", "dark", "time", "home", "best", "cold", "play")

Inputs = dict[str, Array]


def made_up_pairs(handler: Handler) -> Iterator[tuple[Inputs, Inputs]]:
    """The two of a pair have the same shapes and other values. Some may be more than the handler can take."""
    random = np.random.default_rng(0)
    example = {name: to_array(value) for name, value in (handler.example or {}).items()}
    specs = {name: spec for name, spec in handler.inputs.items() if name in example or not spec.optional}
    specs = specs or dict(list(handler.inputs.items())[:1])
    for lengths, (first, second) in zip(_LENGTHS, _SCALES, strict=True):
        if specs:
            yield _from_specs(specs, lengths, first, random), _from_specs(specs, lengths, second, random)
        if example and all(array.ndim and len(array) for array in example.values()):
            yield _from_example(example, lengths, random), _from_example(example, lengths, random)


def _from_specs(
    specs: Mapping[str, Spec], lengths: tuple[int, ...], scale: float, random: np.random.Generator
) -> Inputs:
    inputs = {}
    for name, spec in specs.items():
        shape = [len(lengths), *(lengths[0] if axis == -1 else axis for axis in spec.shape[1:])]
        if spec.datatype == "BYTES":
            texts = [_text(length, random) for length in lengths for _ in range(int(np.prod(shape[1:])))]
            inputs[name] = objects(texts).reshape(shape)
        else:
            low, high = _small_range(spec)
            values = low + (high - low) * random.uniform(0.1, 0.9, shape)
            if spec.datatype in FLOATS and spec.minimum is None and spec.maximum is None:
                values *= scale
            inputs[name] = cast(values if spec.datatype in FLOATS else values.round(), spec.datatype)
    return inputs


def _small_range(spec: Spec) -> tuple[float, float]:
    """Most models take small positive numbers, whether as ids, counts or pixels."""
    width = 1 if spec.datatype == "BOOL" else 4
    low = 0.0 if spec.maximum is None or spec.maximum > 0 else spec.maximum - width
    if spec.minimum is not None:
        low = max(low, spec.minimum)
    return low, low + width if spec.maximum is None else min(low + width, spec.maximum)


def _from_example(example: Inputs, lengths: tuple[int, ...], random: np.random.Generator) -> Inputs:
    inputs = {}
    for name, array in example.items():
        rows = array[np.arange(len(lengths)) % len(array)]
        if rows.dtype.kind == "O":
            for index, length in enumerate(lengths):
                row = rows[index : index + 1]
                row[...] = objects([_longer(element, length, random) for element in row.flat]).reshape(row.shape)
        elif widen(rows).dtype.kind == "f":
            rows = (widen(rows) * random.uniform(0.5, 1, rows.shape)).astype(widen(rows).dtype)
        inputs[name] = rows
    return inputs


def _text(words: int, random: np.random.Generator) -> bytes:
    return " ".join(random.choice(_WORDS, words)).encode()


def _longer(element: Any, words: int, random: np.random.Generator) -> Any:
    """A file, or a text with a structure of its own, is left as it is."""
    is_prose = element[:1].isalpha() and b" " in element and element.decode(errors="replace").isprintable()
    return element + b" " + _text(words, random) if is_prose else element
