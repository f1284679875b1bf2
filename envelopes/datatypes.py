"""The 14 V2 datatypes as numpy dtypes, and casts between them that never wrap or overflow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import Mismatch, show

Array = NDArray[Any]

try:
    import ml_dtypes

    BF16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
except ImportError:
    # A bundled archive may have numpy alone. This dtype then only holds the bits.
    BF16 = np.dtype([("bfloat16", "<u2")])

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": BF16,
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})
INTEGER_RANGES = {
    name: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for name, dtype in DTYPES.items() if "INT" in name
} | {"BOOL": (0, 1)}


def parse_datatype(value: object) -> str:
    name = value.upper() if isinstance(value, str) else None
    if name not in DTYPES:
        raise Mismatch(f"expected a datatype among {', '.join(DTYPES)}, got {show(value)}")
    return name


def objects(items: list[Any]) -> Array:
    """A flat object array. `np.array` would make fixed-width strings, which drop trailing NULs."""
    return np.fromiter(items, dtype=object, count=len(items))


def widen(array: Array) -> Array:
    """Half floats as FP32, which holds them exactly. Any other array is returned as it is."""
    if array.itemsize != 2:
        return array
    if array.dtype == BF16:
        return (array.reshape(-1).view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(array.shape)
    if array.dtype == np.float16:
        return array.astype(np.float32)
    return array


def cast(array: Array, datatype: str) -> Array:
    """Numbers as another datatype. Floats are rounded; a value that does not fit is a Mismatch."""
    dtype = DTYPES[datatype]
    if array.dtype == dtype:
        return array
    if array.itemsize == 2:
        array = widen(array)
    if datatype in FLOATS:
        if datatype != "BF16":
            try:
                return _narrow(array, dtype)
            except FloatingPointError:
                pass  # the slower way finds the value that overflowed
        return _cast_to_float(array, datatype)
    if array.size:
        if array.dtype.kind == "f":
            whole = np.isfinite(array) & (array == np.trunc(array))
            if not whole.all():
                raise misfit(array[~whole][0].item(), datatype)
        low, high = INTEGER_RANGES[datatype]
        for extreme in (array.min().item(), array.max().item()):
            if not low <= extreme <= high:
                raise misfit(extreme, datatype)
    return array.astype(dtype)


def misfit(value: object, datatype: str) -> Mismatch:
    return Mismatch(f"expected {datatype} values, got {show(value)}, which does not fit")


def _cast_to_float(array: Array, datatype: str) -> Array:
    with np.errstate(all="ignore"):
        result = _round_to_bf16(array) if datatype == "BF16" else array.astype(DTYPES[datatype])
    infinite = np.isinf(widen(result))
    if infinite.any():
        overflowed = infinite & np.isfinite(array)
        if overflowed.any():
            raise misfit(array[overflowed][0].item(), datatype)
    return result


@np.errstate(all="ignore", over="raise")
def _narrow(array: Array, dtype: np.dtype[Any]) -> Array:
    return array.astype(dtype)


def _round_to_bf16(array: Array) -> Array:
    single = array.astype(np.float32).reshape(-1)
    bits = single.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16).view(BF16).reshape(array.shape)
