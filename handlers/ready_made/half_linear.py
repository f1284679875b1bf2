"""FP32 products with weights that are stored as FP16, for a checkpoint that was saved in half precision.

The arithmetic is FP32's. A lone row is bound by reading the weights, so it takes half the time.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from v2serve.batching.fast_paths import require_same

# FBGEMM takes the rows in runs of this many.
_RUN = 120
# FP16 rounds only the tiniest BF16 weights. They may change by this share of the matrix's norm, as FP32 rounds.
_MAX_LOSS = 1e-7
_ROWS_AT_ONCE = 256
# FBGEMM pads the inputs to a multiple of 512, so a narrower matrix would grow.
_MIN_WIDTH = 256


def fits_half(weight: Tensor) -> bool:
    """Whether FBGEMM runs here, and FP16 holds the weights."""
    parts = weight.detach().split(_ROWS_AT_ONCE)
    is_held = (torch.dist(part.half().float(), part) <= _MAX_LOSS * part.norm() for part in parts)
    return weight.shape[1] >= _MIN_WIDTH and all(is_held) and bool(_filler_rows())


class HalfLinear:
    """Like `PackedLinear`. With `is_tied` it keeps a table for `look_up`, as FBGEMM's layout cannot be read."""

    def __init__(self, weight: Tensor, bias: Tensor | None, is_tied: bool = False) -> None:
        weight = weight.detach().contiguous()
        self.outputs, self.width = weight.shape
        # `_op` skips a check in Python that costs as much as a small product.
        self._multiply, self._filler = torch.ops.quantized.linear_dynamic_fp16.default._op, _filler_rows()
        self._matrix = torch.ops.quantized.linear_prepack_fp16(weight, None if bias is None else bias.detach())
        self._table = weight.half() if is_tied else None

    def __call__(self, rows: Tensor) -> Any:
        count = rows.numel() // self.width
        filler = self._filler[count % _RUN]
        if not filler:
            return self._multiply(rows, self._matrix)
        if count == 1:
            return self._multiply(rows.expand(1 + filler, *rows.shape), self._matrix)[0]
        filled = torch.nn.functional.pad(rows.reshape(count, rows.shape[-1]), (0, 0, 0, filler))
        return self._multiply(filled, self._matrix)[:count].view(*rows.shape[:-1], -1)

    def plain(self) -> Tensor:
        weight: Tensor = torch.ops.quantized.linear_unpack_fp16(self._matrix)[0]
        return weight

    def look_up(self, ids: Tensor) -> Tensor:
        return torch.embedding(self.plain() if self._table is None else self._table, ids).float()


@cache
def _filler_rows() -> list[int]:
    """For each count of rows in a run, how many more avoid the kernels that add up in another order.

    It is empty where FBGEMM cannot be used.
    """
    generator = torch.Generator().manual_seed(0)
    weight, rows = torch.randn(40, 600, generator=generator).half().float(), torch.randn(_RUN, 600, generator=generator)
    try:
        matrix = torch.ops.quantized.linear_prepack_fp16(weight, None)
        results = [torch.ops.quantized.linear_dynamic_fp16(rows[:count], matrix) for count in range(1, _RUN + 1)]
        require_same(results[-1], rows @ weight.T, 1e-5)
    except Exception:  # torch was built without it, or the processor lacks AVX2
        return []
    good = [0, *(len(result) for result in results if torch.equal(result, results[-1][: len(result)]))]
    return [min(size for size in good if size >= count) - count for count in range(_RUN)]
