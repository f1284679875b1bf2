"""A sentence-transformers folder, read without that library: transformer, pooling, dense layers, normalisation."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .pretrained import context_length, load_model, load_tokenizer, read_config

Pooling = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _weighted_mean(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _last_token(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    last = (mask.sum(1, keepdim=True).long() - 1).clamp(min=0)
    return tokens.take_along_dim(last, 1)[:, 0]


# Each with its flag in the older config format, in the order in which that format joins them. Padding is on the right.
_POOLINGS: dict[str, tuple[str, Pooling]] = {
    "cls": ("cls_token", lambda tokens, mask: tokens[:, 0]),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _weighted_mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).sqrt()),
    "weightedmean": ("weightedmean_tokens", lambda tokens, mask: _weighted_mean(tokens, mask * mask.cumsum(1))),
    "lasttoken": ("lasttoken", _last_token),
}


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


class SentenceModel(torch.nn.Module):
    """Its own last normalisation is left to the caller, as `normalizes`. A plain transformer is mean-pooled."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        listed = _read_json(folder / "modules.json") or [{"type": "Transformer", "path": ""}]
        (first, root), *rest = [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]
        if first != "Transformer":
            raise ValueError(f"the model starts with a {first} module: this handler needs a Transformer")
        config = read_config(root)
        kind = (config.architectures or [""])[0]
        if len(listed) == 1 and (
            config.is_encoder_decoder or kind.endswith(("Classification", "CausalLM", "LMHeadModel"))
        ):
            raise ValueError(
                f"a {kind} is not an embedding model: choose one from sentence-transformers, or another handler"
            )
        auto_class = "AutoModelForTextEncoding" if config.is_encoder_decoder or "T5" in kind else "AutoModel"
        self.transformer = load_model(auto_class, root, "embedding", unused=("pooler.",))
        if hasattr(self.transformer, "pooler"):
            self.transformer.pooler = None  # computed for nothing
        self.tokenizer = load_tokenizer(root)
        own = _read_json(root / "sentence_bert_config.json")
        self.max_length: int = own.get("max_seq_length") or context_length(config, self.tokenizer) or 512
        self.lower_case = bool(own.get("do_lower_case"))
        general = _read_json(folder / "config_sentence_transformers.json")
        self.prompt: str = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
        self.normalizes = bool(rest) and rest[-1][0] == "Normalize"
        self._poolings = [_POOLINGS["mean"][1]]
        self.head = torch.nn.Sequential()
        for name, path in rest[: -1 if self.normalizes else None]:
            self._add(name, path)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.pool(self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state.float(), mask)

    def pool(self, tokens: torch.Tensor, mask: torch.Tensor) -> Any:
        weights = mask.unsqueeze(-1).to(tokens.dtype)
        return self.head(torch.cat([pool(tokens, weights) for pool in self._poolings], -1))

    def _add(self, name: str, path: Path) -> None:
        config = _read_json(path / "config.json")
        if name == "Pooling":
            if self.prompt and not config.get("include_prompt", True):
                raise ValueError("the model leaves its default prompt out of the pooling, which this handler cannot")
            modes = config.get("pooling_mode") or [
                m for m, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
            ]
            self._poolings = [_POOLINGS[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)]
        elif name == "Normalize":
            self.head.append(_Normalize())
        elif name == "Dense":
            linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
            if (path / "model.safetensors").is_file():
                state = importlib.import_module("safetensors.torch").load_file(path / "model.safetensors")
            else:
                state = torch.load(path / "pytorch_model.bin", map_location="cpu", weights_only=True)
            linear.load_state_dict({key.removeprefix("linear."): value for key, value in state.items()})
            self.head.extend([linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])()])
        else:
            raise ValueError(f"the model has a {name} module; this handler knows Pooling, Dense and Normalize")


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
