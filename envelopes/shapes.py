"""Declared shapes, checked against the data before anything is allocated from them."""

import math
from typing import Any

from .errors import Mismatch, show

MAX_RANK = 32
# An empty tensor's shape costs its sender nothing, but each of its rows is work for the model.
MAX_EMPTY_AXIS = 1 << 16
MAX_EMPTY_EXTENT = 1 << 24


def parse_shape(value: object) -> list[int]:
    if type(value) is list and len(value) <= MAX_RANK:
        for axis in value:
            if type(axis) is not int or not 0 <= axis < 1 << 63:
                break
        else:
            return value
    axes: list[Any] = value if isinstance(value, list) else [value]
    shape = [int(axis) if isinstance(axis, float) and axis.is_integer() else axis for axis in axes[: MAX_RANK + 1]]
    if any(type(axis) is not int or not -1 <= axis < 1 << 63 for axis in shape) or shape.count(-1) > 1:
        raise Mismatch(f"expected a shape of whole numbers, with at most one -1, got {show(value)}")
    if len(shape) > MAX_RANK:
        raise Mismatch(f"expected a shape of at most {MAX_RANK} axes, got {len(axes)}")
    return shape


def resolve_shape(declared: list[int], count: int, nesting: list[int] | None = None) -> list[int]:
    """The true shape of `count` elements. `nesting` is the length of their lists at each depth, if they were nested."""
    shape = declared
    if -1 in shape:
        known = -math.prod(shape)
        unknown = shape.index(-1)
        seen = nesting[unknown] if nesting and unknown < len(nesting) else 0
        shape = [*shape[:unknown], count // known if known else seen, *shape[unknown + 1 :]]
    if math.prod(shape) != count:
        expected = f"a multiple of {-math.prod(declared)}" if -1 in declared else math.prod(declared)
        raise Mismatch(f"expected {expected} elements for shape {declared}, got {count}")
    # Lists cannot show the axes that follow an empty one.
    if nesting and nesting != (shape if count else shape[: shape.index(0) + 1]):
        raise Mismatch(f"expected data that is flat or nested as its shape {declared}, got nesting {show(nesting)}")
    if not count and (max(shape) > MAX_EMPTY_AXIS or math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT):
        raise Mismatch(
            f"expected an empty tensor's axes to be at most {MAX_EMPTY_AXIS} each "
            f"and {MAX_EMPTY_EXTENT} multiplied, got shape {declared}"
        )
    return shape
