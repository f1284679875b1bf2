"""Runs a BERT encoder on rows laid end to end, with no padding. Only attention mixes tokens: it alone runs by row."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from .pretrained import require

# Enough for efficient matrix products, and few enough for the activations to stay small.
_TOKENS_A_CALL = 512
_ATTENTION = "v2serve_by_row"


def make_unpadded(encoder: Any) -> bool:
    """Changes the encoder in place for `encode_unpadded`, if it is on a CPU and that gives the same results."""
    # Other architectures may count positions otherwise, or attend within windows.
    if encoder.device.type != "cpu" or encoder.config.model_type != "bert" or encoder.config.is_decoder:
        return False
    rows = [[1, 2, 3], [4, 5]]
    original = encoder.config._attn_implementation
    require("transformers", "transformers").AttentionInterface.register(_ATTENTION, _attend_by_row)
    with torch.inference_mode():
        expected = pad_sequence([encoder(torch.tensor([row])).last_hidden_state[0] for row in rows], batch_first=True)
        encoder.set_attn_implementation(_ATTENTION)
        try:
            if torch.allclose(encode_unpadded(encoder, rows)[0], expected, atol=1e-4):
                return True
        except TypeError:  # this release of transformers does not pass `lengths` on
            pass
    encoder.set_attn_implementation(original)
    return False


def encode_unpadded(encoder: Any, rows: Sequence[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens' vectors, padded on the right, and their mask."""
    lengths = [len(row) for row in rows]
    ids = torch.tensor([list(chain.from_iterable(rows))])
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    positions = mask.nonzero()[None, :, 1]
    output = encoder(input_ids=ids, position_ids=positions, token_type_ids=torch.zeros_like(ids), lengths=lengths)
    return pad_sequence(list(output.last_hidden_state[0].split(lengths)), batch_first=True), mask


def in_calls(rows: Sequence[list[int]]) -> Iterator[list[list[int]]]:
    """The rows in order, a call's worth at a time."""
    call: list[list[int]] = []
    tokens = 0
    for row in rows:
        if call and tokens + len(row) > _TOKENS_A_CALL:
            yield call
            call, tokens = [], 0
        call.append(row)
        tokens += len(row)
    yield call


def _attend_by_row(
    module: Any, *tensors: Any, lengths: list[int], scaling: float | None = None, **_: Any
) -> tuple[torch.Tensor, None]:
    queries, keys, values = (tensor.split(lengths, 2) for tensor in tensors[:3])
    rows = zip(queries, keys, values, strict=True)
    return torch.cat([scaled_dot_product_attention(*row, scale=scaling).transpose(1, 2) for row in rows], 1), None
