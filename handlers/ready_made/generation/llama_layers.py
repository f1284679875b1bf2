"""A Llama's forward in few operations, for a CPU. There, calling transformers' modules is a third of a lone step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from v2serve.common.allocator import return_freed_memory
from v2serve.handlers.ready_made.prepack import Product, join_layers

# These have the same layers, but for biases, sliding windows, and Qwen3's norms of queries and keys.
_MODELS = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}

CachedAttention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""Takes the next layer's queries, keys and values, each [tokens, heads, width], and the scale."""


@dataclass(slots=True)
class _Layer:
    module: Any
    query_key_value: Product
    gate_and_up: Product


class LlamaLayers:
    def __init__(self, model: Any, layers: list[_Layer]) -> None:
        self._model = model
        self._layers = layers
        self._heads = [model.config.num_attention_heads, model.config.num_key_value_heads]

    def __call__(self, tokens: Tensor, positions: Tensor, attend: CachedAttention, kept: Tensor | int) -> Tensor:
        """The logits of the `kept` tokens, or with 0 of all."""
        body, (heads, groups), count = self._model.model, self._heads, len(tokens)
        hidden = body.embed_tokens(tokens)
        cos, sin = (part[0, :, None] for part in body.rotary_emb(hidden, positions[None]))
        half = sin.shape[-1] // 2
        sin[..., :half].neg_()  # so that rolling the halves of a head is enough to rotate it
        for layer in self._layers:
            module = layer.module
            attention, mlp = module.self_attn, module.mlp
            projected = layer.query_key_value(_normed(hidden, module.input_layernorm)).view(count, -1, 2 * half)
            rotated, value = projected.split_with_sizes([heads + groups, groups], 1)
            if "q_norm" in attention._modules:
                query, key = rotated.split_with_sizes(self._heads, 1)
                rotated = torch.cat([_normed(query, attention.q_norm), _normed(key, attention.k_norm)], 1)
            query, key = rotated.roll(half, -1).mul_(sin).add_(rotated * cos).split_with_sizes(self._heads, 1)
            attended = attend(query, key, value, attention.scaling).view(count, -1)
            hidden = attention.o_proj.forward(attended).add_(hidden)
            gate, up = layer.gate_and_up(_normed(hidden, module.post_attention_layernorm)).chunk(2, -1)
            hidden = mlp.down_proj.forward(mlp.act_fn.forward(gate).mul_(up)).add_(hidden)
        hidden = hidden if isinstance(kept, int) else hidden[kept]
        logits: Tensor = self._model.lm_head(_normed(hidden, body.norm)[None])[0]
        return logits


def llama_layers(model: Any) -> LlamaLayers | None:
    """Packs the layers that take the same rows into one product. Returns None for any other model."""
    if type(model).__name__ not in _MODELS:
        return None
    layers = []
    for module in model.model.layers:
        attention, mlp = module.self_attn, module.mlp
        query_key_value = join_layers([attention.q_proj, attention.k_proj, attention.v_proj])
        gate_and_up = query_key_value and join_layers([mlp.gate_proj, mlp.up_proj])
        if not (query_key_value and gate_and_up):
            return None
        layers.append(_Layer(module, query_key_value, gate_and_up))
        return_freed_memory()  # or the peak would hold the plain weights and the packed ones
    return LlamaLayers(model, layers)


def _normed(values: Tensor, norm: Any) -> Tensor:
    return torch.rms_norm(values, values.shape[-1:], norm.weight, norm.variance_epsilon)
