"""Three ways to attend over the blocks of the KV cache.

In each, a row reads no cell but its own. So its cost follows its length, and not even a NaN passes to another row.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from v2serve.envelopes.datatypes import Array

from .blocks import FILLER_BLOCK

Attend = Callable[[Tensor, Tensor, Tensor, float | None, int | None], Tensor]
"""Takes queries [tokens, heads, width], a layer's keys and values [cells, groups, width], the scale and the window."""

_TILE = 64
# For fewer queries than this, the matrix product takes another kernel, which rounds differently.
_QUERY_MULTIPLE = 4
_MAX_GATHERED_CELLS = 4096


class Span(NamedTuple):
    """One row's part of a forward: so many `tokens`, after those `before` them."""

    blocks: Sequence[int]
    before: int
    tokens: int

    @property
    def end(self) -> int:
        return self.before + self.tokens

    def cells(self, positions: Array, block_size: int) -> Array:
        cells: Array = np.asarray(self.blocks)[positions // block_size] * block_size + positions % block_size
        return cells


FILLER = Span([FILLER_BLOCK], 0, 1)


class Attention(Protocol):
    block_size: int

    def tables(self, spans: Sequence[Span]) -> list[Array]:
        """The integers that `bind` needs on the device."""

    def bind(self, spans: Sequence[Span], tables: Sequence[Tensor]) -> Attend:
        """The attention of one forward, for all its layers."""


@dataclass(slots=True)
class _Call:
    """Tiles of one shape, which share a call of torch's attention."""

    cells: Tensor
    mask: Tensor
    """Has the shape [tiles, 1, queries, keys]."""


class TiledAttention:
    """Gives a token the same bits whichever tokens are read with it.

    A row's positions are cut into tiles. Each query sees the keys up to the end of its tile, with the later ones
    masked. So the length and the order of its sums depend on its position alone.
    """

    block_size = 16

    def tables(self, spans: Sequence[Span]) -> list[Array]:
        return []

    def bind(self, spans: Sequence[Span], tables: Sequence[Tensor]) -> Attend:
        plans: dict[tuple[int, int, int | None], tuple[Tensor, list[_Call], Tensor]] = {}

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
            (tokens, heads, width), groups = query.shape, keys.shape[1]
            if (heads, groups, window) not in plans:
                plans[heads, groups, window] = self._plan(spans, query, groups, window)
            order, calls, back = plans[heads, groups, window]
            queries, results, start = query.reshape(-1, width).index_select(0, order), [], 0
            for call in calls:
                tiles, _, count, length = call.mask.shape
                end = start + tiles * count * groups
                result = scaled_dot_product_attention(
                    queries[start:end].view(tiles, count, groups, width).transpose(1, 2),
                    keys.index_select(0, call.cells).view(tiles, length, groups, -1).transpose(1, 2),
                    values.index_select(0, call.cells).view(tiles, length, groups, -1).transpose(1, 2),
                    call.mask,
                    scale=scale,
                )
                results.append(result.transpose(1, 2).flatten(0, 2))
                start = end
            joined = torch.cat(results) if len(results) > 1 else results[0]
            return joined.index_select(0, back).view(tokens, heads, -1)

        return attend

    def _plan(
        self, spans: Sequence[Span], query: Tensor, groups: int, window: int | None
    ) -> tuple[Tensor, list[_Call], Tensor]:
        """The order in which the calls take the queries, the calls, and where each query's result is in theirs."""
        heads, device = query.shape[1], query.device
        sharing = heads // groups  # the heads that share keys go as further queries of one head
        shapes: defaultdict[tuple[int, int], list[tuple[Array, Array, Array]]] = defaultdict(list)
        offset = 0
        for span in spans:
            for start in range(span.before // _TILE * _TILE, span.end, _TILE):
                first, end = max(start, span.before), min(start + _TILE, span.end)
                oldest = max(0, start + 1 - window) // _TILE * _TILE if window else 0
                real = (end - first) * sharing
                # Filler repeats the last query and the last key.
                token, head = np.divmod(np.arange(real + -real % _QUERY_MULTIPLE).clip(max=real - 1), sharing)
                cells = span.cells(np.arange(oldest, start + _TILE).clip(max=end - 1), self.block_size)
                picked = ((offset + token) * heads + head)[:, None] + np.arange(groups) * sharing
                shapes[len(token), len(cells)].append((picked.ravel(), cells, first + token - oldest))
                offset += end - first
        orders, calls = [], []
        for (_, length), tiles in shapes.items():
            most = max(1, _MAX_GATHERED_CELLS // length)
            for start in range(0, len(tiles), most):
                picked, cells, places = map(np.stack, zip(*tiles[start : start + most], strict=True))
                behind = torch.from_numpy(places).to(device)[:, None, :, None] - torch.arange(length, device=device)
                is_seen = (behind >= 0) & (behind < window) if window else behind >= 0
                mask = torch.where(is_seen, 0.0, -torch.inf).to(query.dtype)
                calls.append(_Call(torch.from_numpy(cells.ravel()).to(device), mask))
                orders.append(picked.ravel())
        order = np.concatenate(orders)
        _, back = np.unique(order, return_index=True)
        return torch.from_numpy(order).to(device), calls, torch.from_numpy(back).to(device)


class BlockwiseAttention:
    """Attends for one token a row, over one list of all the rows' blocks. Its shapes recur, as a CUDA graph needs."""

    block_size = TiledAttention.block_size

    def tables(self, spans: Sequence[Span]) -> list[Array]:
        """For each block: its row, its number, and how far its first cell is behind the row's token."""
        size = self.block_size
        counts = [span.before // size + 1 for span in spans]
        rows = np.repeat(np.arange(len(spans)), counts)
        blocks = np.concatenate([span.blocks[:count] for span, count in zip(spans, counts, strict=True)])
        behind = np.concatenate([np.arange(span.before, -1, -size) for span in spans])
        filler = 0, _bucket(max(len(rows), 8 * len(spans))) - len(rows)
        return [
            np.pad(rows, filler, "edge"),
            np.pad(blocks, filler, "edge"),
            np.pad(behind, filler, constant_values=-1),
        ]

    def bind(self, spans: Sequence[Span], tables: Sequence[Tensor]) -> Attend:
        rows, blocks, first_behind = tables
        offsets = torch.arange(self.block_size, device=rows.device)
        behind = first_behind[:, None] - offsets
        # A cell that is not written yet may hold another row's NaN, so the last written one is read in its place.
        cells = (blocks[:, None] * self.block_size + offsets.minimum(first_behind.clamp(min=0)[:, None])).flatten()

        @cache
        def is_hidden(window: int | None) -> Tensor:
            return ((behind < 0) | (behind >= window) if window else behind < 0)[:, None, None]

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
            (count, heads, width), groups = query.shape, keys.shape[1]
            seen_keys, seen_values = (
                pool.index_select(0, cells).view(len(rows), self.block_size, groups, -1).transpose(1, 2).float()
                for pool in (keys, values)
            )
            queries = query.reshape(count, groups, -1, width).float() * (scale or width**-0.5)
            scores = (queries.index_select(0, rows) @ seen_keys.mT).masked_fill(is_hidden(window), -torch.inf)
            peaks = scores.amax(-1, keepdim=True)
            highest = torch.full_like(queries[..., :1], -torch.inf)
            highest = highest.scatter_reduce(0, rows[:, None, None, None].expand_as(peaks), peaks, "amax")
            weights = (scores - highest.index_select(0, rows)).exp()
            parts = torch.cat([weights @ seen_values, weights.sum(-1, keepdim=True)], -1)
            sums = parts.new_zeros(count, *parts.shape[1:]).index_add(0, rows, parts)
            return (sums[..., :-1] / sums[..., -1:]).reshape(count, heads, -1).to(query.dtype)

        return attend


class PagedAttention:
    """torch's flash attention, which reads the blocks in place. It needs CUDA and half precision."""

    block_size = 256  # the kernel takes only multiples of this

    def tables(self, spans: Sequence[Span]) -> list[Array]:
        table = np.full((len(spans), _bucket(max(len(span.blocks) for span in spans))), FILLER_BLOCK)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.blocks)] = span.blocks
        return [table, np.array([(0, 0), *((span.tokens, span.end) for span in spans)]).T]

    def bind(self, spans: Sequence[Span], tables: Sequence[Tensor]) -> Attend:
        from torch.nn.attention.varlen import varlen_attn  # an older torch lacks it, and then fails the check at load

        table, (counts, lengths) = tables[0].int(), tables[1].int()
        query_starts, key_starts = counts.cumsum(0, dtype=torch.int32), lengths.cumsum(0, dtype=torch.int32)
        lengths, (rows, width) = lengths[1:].clone(), table.shape

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
            result = varlen_attn(
                query.contiguous(),
                keys.unflatten(0, (-1, self.block_size)),
                values.unflatten(0, (-1, self.block_size)),
                query_starts,
                key_starts,
                len(query) - rows + 1,
                width * self.block_size,
                scale=scale,
                window_size=(window - 1 if window else -1, 0),
                enable_gqa=query.shape[1] != keys.shape[1],
                seqused_k=lengths,
                block_table=table,
            )
            assert isinstance(result, Tensor)
            return result

        return attend


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()
