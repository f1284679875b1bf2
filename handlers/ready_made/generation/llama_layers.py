"""A Llama's forward in few operations, for a CPU.

A lone step is hundreds of tiny operations between the products, and in torch they take as long as the products do.
numpy's cost a fraction of that, so they run on arrays that share their memory with the products' tensors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2serve.common.allocator import return_freed_memory
from v2serve.envelopes.datatypes import Array
from v2serve.handlers.ready_made.half_linear import HalfLinear
from v2serve.handlers.ready_made.prepack import Product, join_layers

# These have the same layers, but for biases, sliding windows, and Qwen3's norms of queries and keys.
_MODELS = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
# `HalfLinear` would fill fewer rows up to this count in each product.
_MIN_HALF_ROWS = 3

CachedAttention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""Takes the next layer's queries, keys and values, each [tokens, heads, width], and the scale."""


class _Norm:
    def __init__(self, module: Any) -> None:
        self._weight, self._epsilon = module.weight.detach().numpy(), module.variance_epsilon

    def __call__(self, values: Array, out: Array) -> None:
        squares = np.add.reduce(values * values, -1, keepdims=True)
        np.divide(values, np.sqrt(squares / len(self._weight) + self._epsilon), out)
        out *= self._weight


class _Layer:
    def __init__(self, module: Any, products: list[Product]) -> None:
        attention = module.self_attn
        self.query_key_value, self.output, self.gate_and_up, self.down = products
        self.first_norm, self.second_norm = _Norm(module.input_layernorm), _Norm(module.post_attention_layernorm)
        self.head_norms = (_Norm(attention.q_norm), _Norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self.scale = attention.scaling


class LlamaLayers:
    def __init__(self, model: Any, layers: list[_Layer]) -> None:
        self._model, config = model, model.config
        self._layers = layers
        self._last_norm = _Norm(model.model.norm)
        self._sizes = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
        self._min_rows = _MIN_HALF_ROWS if isinstance(layers[0].down, HalfLinear) else 1

    @np.errstate(all="ignore")  # torch gives no warning of an overflow either
    def __call__(self, tokens: Tensor, positions: Tensor, attend: CachedAttention, kept: Tensor | int) -> Tensor:
        """The logits of the `kept` tokens, or with 0 of all."""
        body, (heads, groups, inner), count = self._model.model, self._sizes, len(tokens)
        embedded = body.embed_tokens(tokens)
        cos, sin = (part.numpy().reshape(count, 1, 2, -1) for part in body.rotary_emb(embedded, positions[None]))
        sin[:, :, 0] *= -1  # so that swapping the halves of a head is enough to rotate it
        rows, width, rotated = max(count, self._min_rows), 2 * sin.shape[-1], heads + groups
        hidden, _ = _shared(rows, embedded.shape[1])
        hidden[:count] = embedded.numpy()
        normed, normed_tensor = _shared(*hidden.shape)
        attended, attended_tensor = _shared(rows, heads * width)
        activated, activated_tensor = _shared(rows, inner)
        states, states_tensor = _shared(count, rotated + groups, 2, width // 2)
        query, key, value = states_tensor.flatten(2).split_with_sizes([heads, groups, groups], 1)

        for layer in self._layers:
            layer.first_norm(hidden, normed)
            projected = layer.query_key_value(normed_tensor).numpy()[:count].reshape(count, -1, width)
            if layer.head_norms:
                for norm, part in zip(layer.head_norms, np.split(projected, [heads, rotated], 1), strict=False):
                    norm(part, part)
            halves = projected.reshape(states.shape)
            np.add(halves[:, :rotated] * cos, halves[:, :rotated, ::-1] * sin, states[:, :rotated])
            states[:, rotated:] = halves[:, rotated:]
            attended[:count] = attend(query, key, value, layer.scale).numpy().reshape(count, -1)
            hidden += layer.output(attended_tensor).numpy()

            layer.second_norm(hidden, normed)
            both = layer.gate_and_up(normed_tensor).numpy()
            gate, up = both[:count, :inner], both[:count, inner:]
            np.multiply(gate / (1 + np.exp(-gate)), up, activated[:count])
            hidden += layer.down(activated_tensor).numpy()

        self._last_norm(hidden, normed)
        last = normed_tensor[:count] if isinstance(kept, int) else normed_tensor[kept]
        logits: Tensor = self._model.lm_head(last[None])[0]
        return logits


def llama_layers(model: Any) -> LlamaLayers | None:
    """Packs the layers, and those that take the same rows into one product. Returns None for any other model."""
    if type(model).__name__ not in _MODELS or model.config.hidden_act != "silu":
        return None
    layers = []
    for module in model.model.layers:
        attention, mlp = module.self_attn, module.mlp
        joined = (
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.o_proj],
            [mlp.gate_proj, mlp.up_proj],
        )
        products = list(filter(None, map(join_layers, (*joined, [mlp.down_proj]))))
        if len(products) < 4:
            return None
        layers.append(_Layer(module, products))
        return_freed_memory()  # or the peak would hold the plain weights and the packed ones
    return LlamaLayers(model, layers)


def _shared(*shape: int) -> tuple[Array, Tensor]:
    tensor = torch.zeros(shape)
    return tensor.numpy(), tensor
