"""sentence-transformers' modules after the transformer. Each reads one named feature and writes one."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from v2serve.handlers.ready_made.pretrained import read_json

from .packed_encoder import TokenRows
from .sentence_files import NeedsLibrary

TOKENS, SENTENCE, SCORES, LAST_LOGITS = "token_embeddings", "sentence_embedding", "scores", "causal_logits"


def _sum(tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    return tokens.new_zeros(len(rows.starts) + 1, tokens.shape[1]).index_add_(0, rows.row_of_token, tokens)[:-1]


def _max(tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    lowest = tokens.new_full((len(rows.starts) + 1, tokens.shape[1]), -torch.inf)
    return lowest.scatter_reduce_(0, rows.row_of_token[:, None].expand_as(tokens), tokens, "amax")[:-1]


def _weighted_mean(tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
    weights = (rows.positions[:, None] + 1).float()
    return _sum(tokens * weights, rows) / _sum(weights, rows).clamp(min=1)


def _counts(rows: TokenRows) -> torch.Tensor:
    return rows.lengths.clamp(min=1)[:, None]


# Each pooling has its flag in the older config format. That format joins them in this order.
_POOLINGS: dict[str, tuple[str, Callable[[torch.Tensor, TokenRows], torch.Tensor]]] = {
    "cls": ("cls_token", lambda tokens, rows: tokens[rows.starts]),
    "max": ("max_tokens", _max),
    "mean": ("mean_tokens", lambda tokens, rows: _sum(tokens, rows) / _counts(rows)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens, rows: _sum(tokens, rows) / _counts(rows).sqrt()),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda t, rows: t[rows.starts + rows.lengths - 1] * (rows.lengths > 0)[:, None]),
}


class Layer(torch.nn.Module):
    default_source = SENTENCE

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.source: str = config.get("module_input_name") or self.default_source
        self.target: str = config.get("module_output_name") or self.source


class Pooling(Layer):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__({"module_input_name": TOKENS, "module_output_name": SENTENCE})
        flagged = [mode for mode, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        self.includes_prompt = config.get("include_prompt", True)
        if unknown := [mode for mode in self.modes if mode not in _POOLINGS]:
            raise NeedsLibrary(f"the pooling mode {unknown[0]!r}")

    def forward(self, tokens: torch.Tensor, rows: TokenRows) -> torch.Tensor:
        return torch.cat([_POOLINGS[mode][1](tokens, rows) for mode in self.modes], -1)


class Dense(Layer):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        sizes = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(*sizes, config.get("bias", True))
        self.activation_function = activation(config.get("activation_function", "torch.nn.Tanh"))
        shortcut = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, bias=False)
        self.residual = shortcut if config.get("use_residual") else None

    def forward(self, values: torch.Tensor) -> Any:
        result = self.activation_function(self.linear(values))
        return result if self.residual is None else result + self.residual(values)


class LayerNorm(Layer):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.norm = torch.nn.LayerNorm(config["dimension"])

    def forward(self, values: torch.Tensor) -> Any:
        return self.norm(values)


class Normalize(Layer):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(values, dim=-1)


class LogitScore(Layer):
    default_source = LAST_LOGITS

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__({**config, "module_output_name": SCORES})
        self._yes, self._no = config["true_token_id"], config.get("false_token_id")

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, self._yes] - (0 if self._no is None else logits[:, self._no]))[:, None]


_LAYERS = {kind.__name__: kind for kind in (Pooling, Dense, LayerNorm, Normalize, LogitScore)}


def load_layers(modules: list[tuple[str, Path]]) -> list[Layer]:
    layers: list[Layer] = []
    for name, path in modules:
        if name == "Dropout":  # dropout acts only in training
            continue
        if name not in _LAYERS:
            raise NeedsLibrary(f"a {name} module")
        if name != "Normalize" and not (path / "config.json").is_file():  # pooling would fall back on the mean
            raise ValueError(
                f"the model lacks {path.name}/config.json, which modules.json names: copy its subfolders too"
            )
        layer = _LAYERS[name](read_json(path / "config.json"))
        layers.append(layer)
        if (path / "model.safetensors").is_file():
            layer.load_state_dict(importlib.import_module("safetensors.torch").load_file(path / "model.safetensors"))
        elif layer.state_dict():
            layer.load_state_dict(torch.load(path / "pytorch_model.bin", map_location="cpu", weights_only=True))
    return layers


def activation(name: str) -> torch.nn.Module:
    kind = pkgutil.resolve_name(name) if name.startswith("torch.nn.") else None
    if not isinstance(kind, type) or not issubclass(kind, torch.nn.Module):
        raise NeedsLibrary(f"an activation that is not one of torch.nn's, {name}")
    return kind()
