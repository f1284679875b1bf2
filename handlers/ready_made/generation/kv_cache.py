"""Keys and values for all rows in one pool, and a causal model's forward over it.

The model is transformers'. It sees the tokens of all rows as one sequence, each with its own position, and only its
attention is ours. A row reads no cell but its own, so not even a NaN can pass from one to another.
"""

from bisect import insort
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from v2serve.batching.fast_paths import Differs
from v2serve.handlers.ready_made.padding import has_ropes_by_length
from v2serve.handlers.ready_made.pretrained import require

_NAME = "v2serve_pooled"
_KNOWN_LAYERS = {"full_attention", "sliding_attention"}
# A model may pass these to its attention, and they have no effect on the result.
_BOOKKEEPING = {"dropout", "position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_BOOKKEEPING |= {"output_router_logits", "is_causal", "return_dict", "encoder_attention_mask", "head_mask"}

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor, float | None, int | None], Tensor]
"""Takes queries [tokens, heads, width], a layer's pools, the scale and the sliding window."""


@dataclass(slots=True)
class _Pass:
    pools: list[tuple[Tensor, Tensor]]
    windows: list[int | None]
    cells: Tensor
    attend: Attend
    size: int
    layer: int = 0


_current: ContextVar[_Pass] = ContextVar("current_pass")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    state = _current.get()
    scale, window = options.pop("scaling", None), options.pop("sliding_window", None) or state.windows[state.layer]
    if state.layer == len(state.pools):
        # transformers' own default attention leaves out the cap on scores too.
        unknown = [name for name in options.keys() - _BOOKKEEPING - {"softcap"} if options[name] is not None]
        if unknown or mask is not None:
            raise Differs(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
        state.pools.append((_pool_like(key, state.size), _pool_like(value, state.size)))
    keys, values = state.pools[state.layer]
    state.layer += 1
    keys.index_copy_(0, state.cells, key[0].transpose(0, 1).to(keys.dtype))
    values.index_copy_(0, state.cells, value[0].transpose(0, 1).to(values.dtype))
    return state.attend(query[0].transpose(0, 1).to(keys.dtype), keys, values, scale, window)[None], None


def _pool_like(states: Tensor, size: int) -> Tensor:
    return torch.empty((size, states.shape[1], states.shape[3]), dtype=states.dtype, device=states.device)


class PooledModel:
    """Cell 0 is for filler. The others are handed out in runs, one for each row."""

    def __init__(self, model: Any) -> None:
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
        self._model = model
        self.resize(64)

    @property
    def bytes_for_each_token(self) -> int:
        """The size is known only after a forward."""
        return sum(pool[0].nbytes for pair in self._pools for pool in pair)

    def resize(self, cells: int) -> None:
        """Empties the pool. On a CPU only the cells that have been used take memory, and the lowest are used first."""
        self.cells = cells
        self._pools: list[tuple[Tensor, Tensor]] = []
        self._taken: list[tuple[int, int]] = []

    def take(self, count: int) -> int | None:
        """The first cell of a free run, if there is one."""
        start = 1
        for begins, ends in [*self._taken, (self.cells + 1, 0)]:
            if begins - start >= count:
                insort(self._taken, (start, start + count))
                return start
            start = ends
        return None

    def give_back(self, start: int) -> None:
        self._taken = [run for run in self._taken if run[0] != start]

    def forward(self, tokens: Tensor, positions: Tensor, starts: Tensor, attend: Attend, kept: Tensor | int) -> Tensor:
        """The logits of the `kept` tokens, or with 0 of all. `starts` is the first cell of each token's row."""
        config = self._model.config
        state = _Pass(self._pools, self._windows, starts + positions, attend, self.cells + 1)
        before = config._attn_implementation
        config._attn_implementation, entered = _NAME, _current.set(state)
        try:
            result = self._model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=kept
            )
        finally:
            config._attn_implementation = before
            _current.reset(entered)
        if state.layer != len(self._windows):
            raise Differs("its attention cannot be replaced")
        logits: Tensor = result.logits[0]
        return logits


def by_row(spans: list[tuple[int, int, int]]) -> Attend:
    """Each span is a row's first cell, its tokens before this pass, and its tokens in it."""
    masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
        (_, heads, width), groups = query.shape, keys.shape[1]
        keys, values, results, at = keys.transpose(0, 1)[None], values.transpose(0, 1)[None], [], 0
        for start, before, count in spans:
            first = max(0, before + 1 - window) if window else 0
            seen = (
                keys.narrow(2, start + first, before + count - first),
                values.narrow(2, start + first, before + count - first),
            )
            if count == 1:  # the heads that share keys go as one head's queries
                result = scaled_dot_product_attention(query[at].reshape(1, groups, -1, width), *seen, scale=scale)
                results.append(result.reshape(1, heads, -1))
            else:
                key = before, count, window
                if key not in masks:
                    places = torch.arange(first, before + count, device=query.device)
                    behind = places[-count:, None] - places
                    masks[key] = (behind >= 0) & (behind < window) if window else behind >= 0
                queries = query[at : at + count].transpose(0, 1)[None]
                result = scaled_dot_product_attention(
                    queries, *seen, masks[key], scale=scale, enable_gqa=heads != groups
                )
                results.append(result[0].transpose(0, 1))
            at += count
        return torch.cat(results)

    return attend


def all_at_once(positions: Tensor, starts: Tensor, width: int) -> Attend:
    """Attends for one token a row. The shapes depend only on the row count and `width`, as a CUDA graph needs."""
    behind = positions[:, None] - torch.arange(width, device=positions.device)
    cells = (starts[:, None] + positions[:, None] - behind.clamp(min=0)).flatten()  # padding repeats the row's last
    masks: dict[int | None, Tensor] = {}

    def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
        (rows, heads, size), groups = query.shape, keys.shape[1]
        if window not in masks:
            masks[window] = ((behind >= 0) & (behind < window) if window else behind >= 0)[:, None, None]
        keys, values = (
            pool.index_select(0, cells).view(rows, width, groups, -1).transpose(1, 2) for pool in (keys, values)
        )
        result = scaled_dot_product_attention(
            query.reshape(rows, groups, -1, size), keys, values, masks[window], scale=scale
        )
        return result.reshape(rows, heads, -1)

    return attend
