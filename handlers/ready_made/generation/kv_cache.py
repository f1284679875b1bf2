"""Keys and values for all rows in one pool, and a causal model's forward over it.

The model is transformers'. It sees the tokens of all rows as one sequence, each with its own position, and only its
attention is ours.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2serve.batching.fast_paths import Differs
from v2serve.envelopes.datatypes import Array
from v2serve.handlers.ready_made.padding import has_ropes_by_length
from v2serve.handlers.ready_made.pretrained import require

from .attention import Attend, Attention, Span
from .llama_layers import LlamaLayers

_NAME = "v2serve_pooled"
_KNOWN_LAYERS = {"full_attention", "sliding_attention"}
# A model may pass these to its attention, and they have no effect on the result.
_BOOKKEEPING = {"dropout", "position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_BOOKKEEPING |= {"output_router_logits", "is_causal", "return_dict", "encoder_attention_mask", "head_mask"}


@dataclass(slots=True)
class _Pass:
    pools: list[tuple[Tensor, Tensor]]
    windows: list[int | None]
    cells: Tensor
    attend: Attend
    size: int
    layer: int = 0

    def next_layer(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None = None
    ) -> Tensor:
        """Stores the keys and values, and attends. Each tensor is [tokens, heads, width]."""
        if self.layer == len(self.pools):
            self.pools.append((_pool_like(key, self.size), _pool_like(value, self.size)))
        (keys, values), window = self.pools[self.layer], window or self.windows[self.layer]
        self.layer += 1
        keys.index_copy_(0, self.cells, key)
        values.index_copy_(0, self.cells, value)
        return self.attend(query, keys, values, scale, window)


_current: ContextVar[_Pass] = ContextVar("current_pass")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    state = _current.get()
    scale, window = options.pop("scaling", None), options.pop("sliding_window", None)
    if state.layer == len(state.pools):
        # transformers' own default attention leaves out the cap on scores too.
        unknown = [name for name in options.keys() - _BOOKKEEPING - {"softcap"} if options[name] is not None]
        if unknown or mask is not None:
            raise Differs(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return state.next_layer(query, key, value, scale, window)[None], None


def _pool_like(states: Tensor, size: int) -> Tensor:
    return torch.empty((size, *states.shape[1:]), dtype=states.dtype, device=states.device)


class PooledModel:
    """Each layer's keys and values are one tensor of cells, which is handed out in blocks."""

    def __init__(
        self, model: Any, for_prompts: Attention, for_steps: Attention, layers: LlamaLayers | None = None
    ) -> None:
        """`for_steps` serves forwards of one token a row. `layers` takes the place of the model's own forward."""
        config = model.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ()
        if odd := set(kinds) - _KNOWN_LAYERS:
            raise Differs(f"it has layers of the kind {min(odd)}")
        if has_ropes_by_length(config):
            raise Differs("its positions are encoded by the length of the longest text")
        require("transformers", "transformers").AttentionInterface.register(_NAME, _attention)
        window = getattr(config, "sliding_window", None)
        self._windows = [window if kind == "sliding_attention" else None for kind in kinds]
        self._windows = self._windows or [window] * config.num_hidden_layers
        self.model = model
        self.layers = layers
        self.for_prompts, self.for_steps = for_prompts, for_steps
        self.block_size = for_prompts.block_size
        self.resize(0)

    @cached_property
    def block_bytes(self) -> int:
        """It must first be read after a forward, and before a `resize`."""
        return self.block_size * sum(pool[0].nbytes for pair in self.pools for pool in pair)

    def resize(self, blocks: int) -> None:
        """Empties the cache. The next forward allocates it, and on a CPU a page takes memory once it is written."""
        self.blocks = blocks
        self.pools: list[tuple[Tensor, Tensor]] = []

    def layout(self, spans: Sequence[Span], attention: Attention) -> list[Array]:
        """The integers that `forward` needs on the device: the tokens' positions and cells, and the attention's."""
        positions = [np.arange(span.before, span.end) for span in spans]
        cells = [span.cells(places, self.block_size) for span, places in zip(spans, positions, strict=True)]
        return [np.concatenate(positions), np.concatenate(cells), *attention.tables(spans)]

    def forward(
        self, tokens: Tensor, spans: Sequence[Span], attention: Attention, layout: Sequence[Tensor], kept: Tensor | int
    ) -> Tensor:
        """The logits of the `kept` tokens, or with 0 of all."""
        config, (positions, cells, *tables) = self.model.config, layout
        size = (self.blocks + 1) * self.block_size  # one block is for filler
        state = _Pass(self.pools, self._windows, cells, attention.bind(spans, tables), size)
        if self.layers:
            return self.layers(tokens, positions, state.next_layer, kept)
        before = config._attn_implementation
        config._attn_implementation, entered = _NAME, _current.set(state)
        try:
            result = self.model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=kept
            )
        finally:
            config._attn_implementation = before
            _current.reset(entered)
        if state.layer != len(self._windows):
            raise Differs("its attention cannot be replaced")
        logits: Tensor = result.logits[0]
        return logits
