"""A weight matrix in oneDNN's layout, and its products. A row's result has the same bits among any other rows.

The layout is blocks of outputs: within a block, each input's weights lie side by side. oneDNN adds up each result in
the order of the inputs, whatever the count of rows. None of this is promised, so each shape is tried before it is used.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from v2serve.batching.fast_paths import require_same

_TYPICAL_ROWS = 64
_BLOCK_WIDTHS = (64, 48, 32, 24, 16, 8)
# oneDNN adds up a long row in parts of one of these lengths.
_PART_LENGTHS = (1024, 512, 2048, 4096, 256)
# oneDNN's own kernel reads blocks of this width straight through.
_NARROW = 16
_PROBE_ROWS = 12
_STATED_THREADS = 1024
# Below this many weights, oneDNN's own call is as quick for one row.
_MIN_STREAMED = 1 << 15


def can_pack() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


@dataclass
class _Plan:
    """What holds for all matrices of one shape on this processor."""

    block_width: int = 0
    """0 if the layout is none that we know."""
    min_rows: int = 1
    """Fewer rows are filled up to this count, as oneDNN would use another kernel for them."""
    part_length: int = 0
    """0 if streaming one row does not give oneDNN's bits."""


_plans: dict[tuple[int, ...], _Plan] = {}


class PackedLinear:
    """Keeps no reference to `weight`, an FP32 matrix of outputs by inputs. Raises if oneDNN's product is wrong.

    `narrow` asks for the layout that is best for many rows.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, narrow: bool = False) -> None:
        weight, self.bias = weight.detach().contiguous(), bias
        self.outputs, self.width = weight.shape
        self._multiply = torch.ops.mkldnn._linear_pointwise.default
        with _narrow_blocks() if narrow else nullcontext():
            self._matrix = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        key = *weight.shape, narrow, torch.get_num_threads()  # the layout may depend on the threads
        plan = _plans[key] = _plans.get(key) or self._try_shape(weight)
        self._min_rows = plan.min_rows
        self.blocks = self._as_blocks(plan.block_width) if plan.block_width else None
        """A view of the weights: blocks by inputs by a block's outputs. Either of the first two may be padded."""
        self._one_row = self._streamed(self.blocks, plan.part_length) if plan.part_length else None

    def __call__(self, rows: Tensor) -> Any:
        count, bias = rows.numel() // self.width, self.bias
        if count == 1 and self._one_row:
            result = self._one_row(rows)
            return result if bias is None else result.add_(bias)
        if 0 < count < self._min_rows:
            return self._filled_up(rows, bias, self._min_rows)
        return self._multiply(rows, self._matrix, bias, "none", [], "")

    def plain(self) -> Tensor:
        """A copy of the matrix as it was given."""
        weight: Tensor = self._matrix.to_dense()
        return weight

    def look_up(self, ids: Tensor) -> Tensor:
        """Rows of the matrix, for an embedding that is tied to it."""
        if self.blocks is None:
            return torch.embedding(self._table, ids)
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < self.outputs:
            raise IndexError("index out of range in self")
        block_width = self.blocks.shape[2]
        return self.blocks.transpose(1, 2)[ids // block_width, ids % block_width, : self.width].contiguous()

    @cached_property
    def _table(self) -> Tensor:
        return self.plain()

    def _filled_up(self, rows: Tensor, bias: Tensor | None, count: int) -> Any:
        flat = rows.reshape(-1, rows.shape[-1])
        filled = torch.nn.functional.pad(flat, (0, 0, 0, count - len(flat)))
        return self._multiply(filled, self._matrix, bias, "none", [], "")[: len(flat)].view(*rows.shape[:-1], -1)

    def _as_blocks(self, block_width: int) -> Tensor:
        memory: Any = ctypes.c_char * torch.ops.mkldnn._nbytes(self._matrix)
        memory = memory.from_address(torch.ops.mkldnn.data_ptr(self._matrix))
        memory.owner = self._matrix  # the view must keep the memory alive
        return torch.frombuffer(memory, dtype=torch.float32).view(-(-self.outputs // block_width), -1, block_width)

    def _streamed(self, blocks: Any, part_length: int) -> Callable[[Tensor], Tensor]:
        """One row's product is bound by memory, and oneDNN's kernel reads a wide block in strides.

        `embedding_bag` reads it straight through. A bag is a block's lines, weighted by the row's values.
        """
        (count, lines, block_width), width, outputs = blocks.shape, self.width, self.outputs
        table, parts = blocks.flatten(0, 1), -(-width // part_length)
        indices, offsets = _bags(count, lines, width, part_length)

        def one_row(row: Tensor) -> Tensor:
            *leading, given = row.shape
            values = row.expand(count, *leading, given).reshape(-1)
            if given != width:
                raise RuntimeError(f"expected a row of {width} values, got shape {list(row.shape)}")
            sums = torch.embedding_bag(table, indices, offsets, False, 0, False, values, True)[0]
            if parts > 1:
                sums = reduce(torch.add, sums.view(count, parts, block_width).unbind(1))
            if count * block_width > outputs:
                sums = sums.view(-1)[:outputs]
            return sums.view(*leading, outputs)

        return one_row

    def _try_shape(self, weight: Tensor) -> _Plan:
        generator, plan = torch.Generator().manual_seed(0), _Plan()
        rows = torch.randn(_PROBE_ROWS, self.width, generator=generator)
        together = self._multiply(rows, self._matrix, None, "none", [], "")
        require_same(together[:2], rows[:2] @ weight.T, 1e-3)
        for count in (4, 3, 2, 1):
            if not torch.equal(self._filled_up(rows[:count], None, count), together[:count]):
                plan.min_rows = count + 1
                break
        plan.block_width = next((width for width in _BLOCK_WIDTHS if self._holds(weight, width)), 0)
        if plan.block_width > _NARROW and weight.numel() >= _MIN_STREAMED:
            blocks = self._as_blocks(plan.block_width)
            for length in (self.width, *(length for length in _PART_LENGTHS if length < self.width)):
                if torch.equal(self._streamed(blocks, length)(rows[0]), together[0]):
                    plan.part_length = length
                    break
        return plan

    def _holds(self, weight: Tensor, block_width: int) -> bool:
        with suppress(RuntimeError):  # the memory does not divide into such blocks
            pairs = zip(self._as_blocks(block_width), weight.split(block_width), strict=True)
            return all(torch.equal(block.T[: len(plain), : self.width], plain) for block, plain in pairs)
        return False


@contextmanager
def _narrow_blocks() -> Iterator[None]:
    """With AVX2, blocks of 16 outputs multiply many rows a tenth faster than oneDNN's usual 64.

    oneDNN chooses them only when it has more threads than blocks. So OpenMP states many, and may start none.
    """
    openmp, threads = ctypes.CDLL(torch._C.__file__), torch.get_num_threads()
    if torch.backends.cpu.get_cpu_capability() != "AVX2" or not hasattr(openmp, "GOMP_parallel"):
        yield
        return
    levels = openmp.omp_get_max_active_levels()
    openmp.omp_set_max_active_levels(0)
    openmp.omp_set_num_threads(_STATED_THREADS)
    try:
        yield
    finally:
        openmp.omp_set_num_threads(threads)
        openmp.omp_set_max_active_levels(levels)


@lru_cache(maxsize=32)
def _bags(count: int, lines: int, width: int, part_length: int) -> tuple[Tensor, Tensor]:
    """The indices and offsets that make a bag of each part of each block."""
    blocks = torch.arange(count, dtype=torch.int32)[:, None]
    indices = (blocks * lines + torch.arange(width, dtype=torch.int32)).view(-1)
    starts = (blocks * width + torch.arange(0, width, part_length, dtype=torch.int32)).view(-1)
    return indices, torch.cat([starts, starts.new_tensor([len(indices)])])
