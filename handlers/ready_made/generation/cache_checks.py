"""The checks at load that decide whether a model uses the pooled cache, and with which attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.handlers.ready_made.exactness import is_equal_to_the_bit

from .attention import Attention, BlockwiseAttention, PagedAttention, Span, TiledAttention
from .kv_cache import PooledModel
from .llama_layers import LlamaLayers

_TEXT = [5 + index % 9 for index in range(19)]
_OTHER_TEXT = [11, 12, 13]


def checked_pool(model: Any, is_gpu: bool, layers: LlamaLayers | None = None) -> PooledModel | None:
    """Returns None if the model cannot use the cache."""
    pools: list[PooledModel] = []

    def check_tiled(layers: LlamaLayers | None) -> None:
        pool = PooledModel(model, TiledAttention(), BlockwiseAttention() if is_gpu else TiledAttention(), layers)
        _require_the_models_logits(pool)
        pools.append(pool)

    def check_paged() -> None:
        pool = PooledModel(model, PagedAttention(), PagedAttention())
        _require_the_models_logits(pool)
        for keys, values in _distinct_layers(pool):
            _require_tiled_results(keys, values, model.config.get_text_config().num_attention_heads)
        pools.append(pool)

    if layers and passes_check("the quicker Llama layers", lambda: check_tiled(layers)):
        return pools[0]
    if not passes_check("continuous batching", lambda: check_tiled(None)):
        return None
    if is_gpu and model.dtype != torch.float32:
        passes_check("paged attention", check_paged)
    return pools[-1]


def has_same_bits(pool: PooledModel) -> bool:
    """Whether a token's logits have the same bits whole and alone, and in pieces beside other texts."""
    texts, heads = [_TEXT[:7], _OTHER_TEXT[:2]], pool.model.config.get_text_config().num_attention_heads

    def last_logits(batch: Sequence[int]) -> Tensor:
        if len(batch) > 1:
            spans = [Span([1 + n], 0, len(texts[n]) - 1) for n in batch]
            _run(pool, spans, [token for n in batch for token in texts[n][:-1]], pool.for_prompts)
            steps = [Span(span.blocks, span.end, 1) for span in spans]
            together = _run(pool, steps, [texts[n][-1] for n in batch], pool.for_steps)
            return torch.cat([_run(pool, steps[:1], texts[batch[0]][-1:], pool.for_steps), together[1:]])
        return _run(pool, [Span([3], 0, len(texts[batch[0]]))], texts[batch[0]], pool.for_prompts)[-1:]

    # The texts are short, so attention is tried apart on long rows. torch takes the keys 512 at a time.
    layers, lengths = [_random_inputs(*pair, heads, 640) for pair in _distinct_layers(pool)], (74, 250, 630)
    blocks = range(640 // pool.block_size)

    def last_attention(batch: Sequence[int]) -> list[Tensor]:
        results = []
        for query, keys, values in layers:
            count = len(query) if len(batch) > 1 else 1
            spans = [Span(blocks, lengths[n] - count, count) for n in batch]
            attended = _attend(pool.for_prompts, spans, query[-count:].repeat(len(batch), 1, 1), keys, values, None)
            results.append(attended[count - 1 :: count].flatten(1))
        return list(torch.cat(results, 1))

    return is_equal_to_the_bit(last_logits, len(texts)) and is_equal_to_the_bit(last_attention, len(lengths))


def _distinct_layers(pool: PooledModel) -> list[tuple[Tensor, Tensor]]:
    return list({keys.shape + values.shape: (keys, values) for keys, values in pool.pools}.values())


def _require_the_models_logits(pool: PooledModel) -> None:
    model = pool.model
    for text, logits in zip((_TEXT, _OTHER_TEXT), _in_pieces(pool), strict=True):
        plain = model(input_ids=torch.tensor([text], device=model.device), use_cache=False).logits[0]
        require_same(logits, plain, _tolerance(model.dtype))


def _in_pieces(pool: PooledModel) -> tuple[Tensor, Tensor]:
    """The logits of both texts. They are read beside each other, and each one's last token as a step."""
    pool.resize(3)
    blocks, other_blocks = [3, 1], [2]
    first = _run(pool, [Span(blocks, 0, 10)], _TEXT[:10], pool.for_prompts)
    spans = [Span(other_blocks, 0, 2), Span(blocks, 10, 6)]
    second = _run(pool, spans, _OTHER_TEXT[:2] + _TEXT[10:16], pool.for_prompts)
    third = _run(pool, [Span(blocks, 16, 1), Span(other_blocks, 2, 1)], [_TEXT[16], _OTHER_TEXT[2]], pool.for_steps)
    rest = [_run(pool, [Span(blocks, at, 1)], [_TEXT[at]], pool.for_steps) for at in range(17, len(_TEXT))]
    return torch.cat([first, second[2:], third[:1], *rest]), torch.cat([second[:2], third[1:]])


def _run(pool: PooledModel, spans: list[Span], tokens: list[int], attention: Attention) -> Tensor:
    device = pool.model.device
    layout = [torch.tensor(array, device=device) for array in pool.layout(spans, attention)]
    kept = torch.arange(len(tokens), device=device).flip(0)  # a model that ignores this fails the check
    return pool.forward(torch.tensor(tokens, device=device), spans, attention, layout, kept).flip(0)


def _require_tiled_results(keys: Tensor, values: Tensor, heads: int) -> None:
    """The texts above fit one page. These rows have several, out of order, and cells that they must not read."""
    size, small = PagedAttention.block_size, TiledAttention.block_size
    query, keys, values = _random_inputs(keys, values, heads, 5 * size)
    for pool in (keys, values):
        pool[:size] = pool[size + 40 : 2 * size] = pool[2 * size + 9 : 3 * size] = torch.nan
    prompts = [Span([4, 3, 1], 2 * size - 30, 70), Span([2], 5, 4)]
    for spans in (prompts, [Span(span.blocks, span.end - 1, 1) for span in prompts]):
        same_cells = [
            span._replace(
                blocks=[cell // small for page in span.blocks for cell in range(page * size, (page + 1) * size, small)]
            )
            for span in spans
        ]
        queries = query[: sum(span.tokens for span in spans)]
        for window in (None, 3):
            paged = _attend(PagedAttention(), spans, queries, keys, values, window)
            tiled = _attend(TiledAttention(), same_cells, queries, keys, values, window)
            require_same(paged, tiled, _tolerance(keys.dtype))


def _random_inputs(keys: Tensor, values: Tensor, heads: int, cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values that are like those of one of the model's layers."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(keys)

    return random(74, heads, keys.shape[2]), random(cells, *keys.shape[1:]), random(cells, *values.shape[1:])


def _attend(
    attention: Attention, spans: Sequence[Span], query: Tensor, keys: Tensor, values: Tensor, window: int | None
) -> Tensor:
    tables = [torch.tensor(array, device=query.device) for array in attention.tables(spans)]
    return attention.bind(spans, tables)(query, keys, values, None, window)


def _tolerance(dtype: torch.dtype) -> float:
    return max(1e-3, 16 * torch.finfo(dtype).eps)
