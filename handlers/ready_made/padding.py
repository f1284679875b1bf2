"""Finds out whether padding changes a model's answers, and runs the models for which it does."""

from collections.abc import Callable
from typing import Any

import torch

from v2serve.batching.fast_paths import passes_check, require_same


def ignores_padding(model: Any, pad: int) -> bool:
    """Some models take a mask and still let the padding count, as FNet does. Their rows must run by length."""

    def check() -> None:
        ids = torch.tensor([[5, 6, 7, 8, 9, *[pad] * 6]], device=model.device)
        mask = (torch.arange(11, device=model.device) < 5).long()[None]
        padded, alone = (model(input_ids=ids[:, :n], attention_mask=mask[:, :n])[0] for n in (11, 5))
        require_same(padded[:, : alone.shape[1]], alone, max(1e-3, 8 * torch.finfo(model.dtype).eps))

    return passes_check("padded batches", check)


@torch.inference_mode()
def ignores_left_padding(model: Any, tokenizer: Any, pad: int) -> bool:
    """Some recurrent models take a mask and do not use it. Only prompts of one length can share their batches."""
    prompt = tokenizer("Once upon a time")["input_ids"]

    def logits(padding: int) -> torch.Tensor:
        ids = torch.tensor([[pad] * padding + prompt], device=model.device)
        mask = (torch.arange(ids.shape[1], device=model.device) >= padding).long()[None]
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(input_ids=ids, attention_mask=mask, **options).logits)

    plain, padded = logits(0), logits(5)
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    is_same = plain.shape == padded.shape and torch.allclose(plain, padded, atol=rounding * float(plain.abs().max()))
    return is_same and not has_ropes_by_length(model.config)


def has_ropes_by_length(config: Any) -> bool:
    """Whether the model's rotary embeddings depend on the longest text in the batch."""
    return "longrope" in repr(getattr(config, "rope_parameters", None))


def by_length(run: Callable[..., torch.Tensor], mask: torch.Tensor, *inputs: Any, by_token: bool = False) -> Any:
    """Calls `run(mask, *inputs)` once for each length of row, with no padding. An input may be None."""

    def select(tensor: Any, rows: torch.Tensor, length: int) -> Any:
        if tensor is None:
            return None
        return tensor[rows, :length] if tensor.ndim > 1 else tensor[rows]

    lengths, results = mask.sum(1), []
    groups = {length: (lengths == length).nonzero()[:, 0] for length in set(lengths.tolist())}
    for length, rows in groups.items():
        result = run(*(select(tensor, rows, length) for tensor in (mask, *inputs)))
        results.append(torch.nn.functional.pad(result, (0, 0, 0, mask.shape[1] - length)) if by_token else result)
    return torch.cat(results)[torch.cat(list(groups.values())).argsort()]
