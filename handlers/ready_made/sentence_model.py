"""A sentence-transformers folder, read without that library: transformer, pooling, dense layers, normalisation."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .packed_encoder import TokenRows
from .pretrained import context_length, load_model, load_tokenizer, read_config

Pooling = Callable[[torch.Tensor, TokenRows], torch.Tensor]


def _sum(tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    return tokens.new_zeros(len(rows.starts) + 1, tokens.shape[1]).index_add_(0, rows.owners, tokens)[:-1]


def _max(tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    lowest = tokens.new_full((len(rows.starts) + 1, tokens.shape[1]), -torch.inf)
    return lowest.scatter_reduce_(0, rows.owners[:, None].expand_as(tokens), tokens, "amax")[:-1]


def _weighted_mean(tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    return _sum(tokens * (rows.positions[:, None] + 1), rows) / (rows.lengths * (rows.lengths + 1) / 2)[:, None]


# Each with its flag in the older config format, in the order in which that format joins them.
_POOLINGS: dict[str, tuple[str, Pooling]] = {
    "cls": ("cls_token", lambda tokens, rows: tokens[rows.starts]),
    "max": ("max_tokens", _max),
    "mean": ("mean_tokens", lambda tokens, rows: _sum(tokens, rows) / rows.lengths[:, None]),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda t, rows: _sum(t, rows) / rows.lengths[:, None].sqrt()),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda tokens, rows: tokens[rows.starts + rows.lengths - 1]),
}


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1)


class SentenceModel(torch.nn.Module):
    """Its own last normalisation is left to the caller, as `normalizes`. A plain transformer is mean-pooled."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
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
        self.transformer = load_model(auto_class, root, "embedding", unused=("pooler.",), dtype=dtype)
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
        tokens = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.pool(tokens.flatten(0, 1), TokenRows.padded(mask.bool()))

    def pool(self, tokens: torch.Tensor, rows: TokenRows) -> Any:
        """In FP32, whatever the transformer's precision."""
        return self.head(torch.cat([pool(tokens.float(), rows) for pool in self._poolings], -1))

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
