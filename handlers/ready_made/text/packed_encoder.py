"""Runs a BERT encoder on packed rows. Only attention mixes tokens, so it alone has to know where the rows end."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.handlers.ready_made.exactness import is_equal_to_the_bit

_SAMPLE_LENGTHS = (2, 1, 3, 7, 18, 45, 110)
# So many FP32 values fill the processor's widest vector.
_ALIGNED = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# Attention sizes its scratch memory by the queries that it takes at once.
_QUERIES_AT_ONCE = 32


@dataclass
class TokenRows:
    """Says which row each token of a flat run is in. A token of padding has the row after the last."""

    starts: torch.Tensor
    lengths: torch.Tensor
    row_of_token: torch.Tensor
    positions: torch.Tensor
    width: int
    offsets: torch.Tensor | None = None

    @classmethod
    def packed(cls, offsets: torch.Tensor, tokens: int, width: int) -> "TokenRows":
        edges, places = offsets.long(), torch.arange(tokens, device=offsets.device)
        row_of_token = torch.searchsorted(edges[1:], places, right=True)
        return cls(
            edges[:-1],
            edges.diff(),
            row_of_token,
            (places - edges[row_of_token]) * (places < edges[-1]),
            width,
            offsets,
        )

    @classmethod
    def padded(cls, mask: torch.Tensor) -> "TokenRows":
        """The padding is on the right."""
        count, width = mask.shape
        rows, positions = (torch.arange(size, device=mask.device) for size in mask.shape)
        row_of_token = torch.where(mask, rows[:, None], count).reshape(-1)
        return cls(rows * width, mask.sum(1), row_of_token, positions.repeat(count), width)

    def without_first(self, counts: torch.Tensor) -> "TokenRows":
        """Positions still count from each row's first token. A row may be left with none."""
        rows, counts = len(self.starts), counts.minimum(self.lengths)
        row_of_token = self.row_of_token.masked_fill(
            self.positions < counts[self.row_of_token.clamp(max=rows - 1)], rows
        )
        starts = self.starts + counts * (counts < self.lengths)
        return TokenRows(starts, self.lengths - counts, row_of_token, self.positions, self.width)

    @cached_property
    def host_lengths(self) -> list[int]:
        return self.lengths.tolist()

    @cached_property
    def grid(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's token indices, and which are real. A row is padded with its last token, never a neighbour's."""
        steps, last = torch.arange(self.width, device=self.starts.device), self.lengths[:, None] - 1
        return self.starts[:, None] + steps.minimum(last), steps <= last


Heads = torch.Tensor
"""Tokens by heads by features."""


def _by_row(query: Heads, key: Heads, value: Heads, rows: TokenRows) -> Heads:
    """Makes a call for each row, which is cheap only on a CPU."""
    each = zip(*(part.transpose(0, 1)[None].split(rows.host_lengths, 2) for part in (query, key, value)), strict=True)
    return torch.cat([_attend_aligned(*row).transpose(1, 2) for row in each], 1)[0]


def _attend_aligned(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The kernel's rounding depends on the alignment of its operands, and of each thread's scratch memory."""
    length = query.shape[2]
    if query.stride(2) % _ALIGNED:
        query, key, value = query.clone(), key.clone(), value.clone()
    if length >= _QUERIES_AT_ONCE or length % _ALIGNED == 0:
        return scaled_dot_product_attention(query, key, value)
    return scaled_dot_product_attention(pad(query, (0, 0, 0, -length % _ALIGNED)), key, value)[:, :, :length]


def _by_flash(query: Heads, key: Heads, value: Heads, rows: TokenRows) -> Heads:
    """Runs one kernel, which needs CUDA and half precision."""
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    result: Heads = attend(query, key, value, rows.offsets, rows.offsets, rows.width, rows.width)
    return result


def _by_gathering(query: Heads, key: Heads, value: Heads, rows: TokenRows) -> Heads:
    """Pads for attention alone, on any device and in any precision."""
    index, is_real = rows.grid
    padded = [part[index].transpose(1, 2) for part in (query, key, value)]
    result = scaled_dot_product_attention(padded[0], padded[1], padded[2], is_real[:, None, None])
    return result.transpose(1, 2)[rows.row_of_token.clamp(max=len(index) - 1), rows.positions]


Attention = Callable[[Heads, Heads, Heads, TokenRows], Heads]


def packed_attention(encoder: Any, on_gpu: bool) -> Attention | None:
    """The quickest way to attend under which `encode_packed` gives what the encoder itself does."""
    # Other architectures may count positions otherwise, or attend within windows. An ONNX graph has no layers.
    if encoder.config.model_type != "bert" or encoder.config.is_decoder or not hasattr(encoder, "embeddings"):
        return None
    is_half = encoder.dtype != torch.float32
    ways: dict[str, Attention] = {"flash attention over packed rows": _by_flash} if on_gpu and is_half else {}
    ways["packed rows"] = _by_gathering if on_gpu else _by_row
    offsets = [0, 3, 5, 11]
    count = offsets[-1] + on_gpu  # a CUDA graph adds tokens that are in no row
    ids = torch.arange(1, count + 1, device=encoder.device) % encoder.config.vocab_size
    types = ids % encoder.config.type_vocab_size

    def check(attend: Attention) -> None:
        each = [(ids[None, start:end], types[None, start:end]) for start, end in pairwise(offsets)]
        expected = torch.cat([encoder(row, token_type_ids=kinds).last_hidden_state[0] for row, kinds in each])
        rows = TokenRows.packed(torch.tensor(offsets, dtype=torch.int32, device=encoder.device), len(ids), 8)
        whole, firsts = (encode_packed(encoder, attend, ids, rows, types, only) for only in (False, True))
        require_same([whole[: offsets[-1]], firsts], [expected, expected[offsets[:-1]]], 4e-2 if is_half else 1e-4)

    return next((way for name, way in ways.items() if passes_check(name, partial(check, way))), None)


def keeps_its_bits(model: Any, attend: Attention | None) -> bool:
    """Whether a `SentenceModel` gives a row the same bits alone and in a batch. Only packed rows on a CPU can."""
    encoder = model.transformer.base_model
    if attend is not _by_row:
        return False
    config, generator = encoder.config, torch.Generator().manual_seed(0)
    lengths = [min(length, config.max_position_embeddings) for length in _SAMPLE_LENGTHS]
    samples = [torch.randint(config.vocab_size, (length,), generator=generator) for length in lengths]

    def run(numbers: Sequence[int]) -> Any:
        ids = torch.cat([samples[number] for number in numbers])
        offsets = torch.tensor([0, *accumulate(lengths[number] for number in numbers)], dtype=torch.int32)
        return model.packed(attend, ids, TokenRows.packed(offsets, len(ids), max(lengths)), None, None)

    # All layers have the same shapes, and so the same kernels. Two keep a large model's load short.
    layers = encoder.encoder.layer
    encoder.encoder.layer = layers[:2]
    try:
        return is_equal_to_the_bit(run, len(samples))
    finally:
        encoder.encoder.layer = layers


def encode_packed(
    encoder: Any,
    attend: Attention,
    ids: torch.Tensor,
    rows: TokenRows,
    types: torch.Tensor | None = None,
    only_firsts: bool = False,
) -> Any:
    """Returns a vector for each token, or with `only_firsts` for each row's first, which spares most of a layer."""
    first, heads = encoder.embeddings, (len(ids), encoder.config.num_attention_heads, -1)
    kinds = first.token_type_embeddings
    tokens = first.word_embeddings(ids) + (kinds.weight[0] if types is None else kinds(types))
    tokens = first.LayerNorm(tokens.add_(first.position_embeddings(rows.positions)))
    for layer in encoder.encoder.layer:
        attention, after, last = layer.attention.self, layer.attention.output, layer.output
        query, key, value = attention.query(tokens), attention.key(tokens), attention.value(tokens)
        mixed = attend(query.view(heads), key.view(heads), value.view(heads), rows)
        if only_firsts and layer is encoder.encoder.layer[-1]:
            mixed, tokens = mixed[rows.starts], tokens[rows.starts]
        tokens = after.LayerNorm(after.dense(mixed.flatten(1)).add_(tokens))
        tokens = last.LayerNorm(last.dense(layer.intermediate(tokens)).add_(tokens))
    return tokens
