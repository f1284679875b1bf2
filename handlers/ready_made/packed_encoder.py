"""Runs a BERT encoder on packed rows. Only attention mixes tokens, so it alone has to know where the rows end."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from v2serve.batching.proof import proves_itself, require_same

from .pretrained import require


@dataclass
class TokenRows:
    """Which row each of a flat run of tokens is in. Those that are in none have the row after the last."""

    starts: torch.Tensor
    lengths: torch.Tensor
    owners: torch.Tensor
    positions: torch.Tensor
    width: int
    offsets: torch.Tensor | None = None

    @classmethod
    def packed(cls, offsets: torch.Tensor, tokens: int, width: int) -> "TokenRows":
        edges, places = offsets.long(), torch.arange(tokens, device=offsets.device)
        owners = torch.searchsorted(edges[1:], places, right=True)
        return cls(edges[:-1], edges.diff(), owners, (places - edges[owners]) * (places < edges[-1]), width, offsets)

    @classmethod
    def padded(cls, mask: torch.Tensor) -> "TokenRows":
        """The padding is on the right."""
        count, width = mask.shape
        rows, positions = (torch.arange(size, device=mask.device) for size in mask.shape)
        owners = torch.where(mask, rows[:, None], count).reshape(-1)
        return cls(rows * width, mask.sum(1), owners, positions.repeat(count), width)

    @cached_property
    def host_lengths(self) -> list[int]:
        return self.lengths.tolist()

    @cached_property
    def grid(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows by width: each one's tokens, and which are real. Its own last fills it out, never a neighbour's."""
        steps, last = torch.arange(self.width, device=self.starts.device), self.lengths[:, None] - 1
        return self.starts[:, None] + steps.minimum(last), steps <= last


Heads = torch.Tensor
"""Tokens by heads by features."""


def _by_row(query: Heads, key: Heads, value: Heads, rows: TokenRows, scale: float | None) -> Heads:
    """A call for each row, which is cheap only on a CPU."""
    each = zip(*(own.transpose(0, 1)[None].split(rows.host_lengths, 2) for own in (query, key, value)), strict=True)
    return torch.cat([scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in each], 2)[0].transpose(0, 1)


def _by_flash(query: Heads, key: Heads, value: Heads, rows: TokenRows, scale: float | None) -> Heads:
    """One kernel, on CUDA in half precision. Not every torch lets it take a scale: the proof shows if that matters."""
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    result: Heads = attend(query, key, value, rows.offsets, rows.offsets, rows.width, rows.width)
    return result


def _by_gathering(query: Heads, key: Heads, value: Heads, rows: TokenRows, scale: float | None) -> Heads:
    """Pads for attention alone, on any device and in any precision."""
    index, is_real = rows.grid
    padded = [own[index].transpose(1, 2) for own in (query, key, value)]
    result = scaled_dot_product_attention(padded[0], padded[1], padded[2], is_real[:, None, None], scale=scale)
    return result.transpose(1, 2)[rows.owners.clamp(max=len(index) - 1), rows.positions]


def take_packed_rows(encoder: Any, on_gpu: bool) -> bool:
    """Changes the encoder in place for `encode_packed`, if some way to attend gives the same results."""
    # Other architectures may count positions otherwise, or attend within windows.
    if encoder.config.model_type != "bert" or encoder.config.is_decoder:
        return False
    is_half = encoder.dtype != torch.float32
    ways = {"flash attention over packed rows": _by_flash} if on_gpu and is_half else {}
    ways["packed rows"] = _by_gathering if on_gpu else _by_row
    ids, offsets = torch.arange(1, 13, device=encoder.device), [0, 3, 5, 11]  # the last token is in no row
    with torch.inference_mode():
        expected = torch.cat([encoder(row[None]).last_hidden_state[0] for row in ids.tensor_split(offsets[1:])[:-1]])
    original = encoder.config._attn_implementation

    def check(way: Callable[..., Heads]) -> None:
        name = f"v2serve{way.__name__}"
        require("transformers", "transformers").AttentionInterface.register(name, partial(_attend, way))
        encoder.set_attn_implementation(name)
        given = ids if on_gpu else ids[: offsets[-1]]
        rows = TokenRows.packed(torch.tensor(offsets, dtype=torch.int32, device=encoder.device), len(given), 8)
        require_same(encode_packed(encoder, given, rows)[: offsets[-1]], expected, 4e-2 if is_half else 1e-4)

    if any(proves_itself(name, partial(check, way)) for name, way in ways.items()):
        return True
    encoder.set_attn_implementation(original)
    return False


def encode_packed(encoder: Any, ids: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    """A vector for each token."""
    ids = ids[None]
    output = encoder(ids, position_ids=rows.positions[None], token_type_ids=torch.zeros_like(ids), token_rows=rows)
    vectors: torch.Tensor = output.last_hidden_state[0]
    return vectors


def _attend(
    way: Callable[..., Heads], module: Any, *tensors: Any, token_rows: TokenRows, scaling: float | None = None, **_: Any
) -> tuple[torch.Tensor, None]:
    return way(*(tensor[0].transpose(0, 1) for tensor in tensors[:3]), token_rows, scaling)[None], None
