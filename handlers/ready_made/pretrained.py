"""What the ready-made handlers share: extras, their settings, and Hugging Face folders."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from v2serve.batching.proof import proves_itself, require_same
from v2serve.common.settings import refuse_unknown_keys
from v2serve.handlers import InvalidRequest

# Tokenizers say this, or more, where they have no limit.
_NO_LIMIT = 1_000_000
_PROBE_TEXTS = ("What a lovely day.", "", "  Été, 猫 and\tA_B\n🙂 ", "Once upon a time, " * 8)
_with_proven_backend: WeakSet[Any] = WeakSet()


def require(module: str, extra: str) -> Any:
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this handler needs {error.name or module}: install v2serve with its {extra!r} extra "
            f"(in a clone: pip install '.[{extra}]')"
        ) from None
    if module == "transformers":
        imported.logging.disable_progress_bar()
        imported.logging.set_verbosity_error()
    return imported


def read_options(config: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The YAML's `handler:` section, checked against the keys and the types of the defaults."""
    refuse_unknown_keys("handler", config, defaults)
    for key, value in config.items():
        kind = type(defaults[key])
        if value is not None and defaults[key] is not None and type(value) is not kind:
            raise ValueError(f"handler.{key}: expected a {kind.__name__}, like {defaults[key]!r}, got {value!r}")
        if kind is int and value is not None and value < 1:
            raise ValueError(f"handler.{key}: expected at least 1, got {value}")
    return defaults | {key: value for key, value in config.items() if value is not None}


def read_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise ValueError(
            "the model has no config.json: give --model a Hugging Face id, or a folder from save_pretrained"
        )
    return require("transformers", "transformers").AutoConfig.from_pretrained(folder)


def load_model(
    auto_class: str, folder: Path, purpose: str, unused: tuple[str, ...] = (), dtype: torch.dtype = torch.float32
) -> Any:
    """Refuses a model that lacks weights for the purpose, where transformers would make up random ones."""
    config = read_config(folder)
    kind = (config.architectures or [config.model_type])[0]
    try:
        auto = getattr(require("transformers", "transformers"), auto_class)
        model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise ValueError(f"a {kind} cannot do {purpose}: choose another model or another handler") from None
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise ValueError(
            f"a {kind} has no weights for {purpose} ({missing[0]} is missing): choose a model trained for it"
        )
    return model.eval()


def load_tokenizer(folder: Path) -> Any:
    tokenizer = require("transformers", "transformers").AutoTokenizer.from_pretrained(folder)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds from no files at all
        raise ValueError("the model has no tokenizer files: save the tokenizer into the same folder")
    if hasattr(tokenizer, "backend_tokenizer") and proves_itself("the tokenizer's backend", lambda: _check(tokenizer)):
        _with_proven_backend.add(tokenizer)
    return tokenizer


def context_length(config: Any, tokenizer: Any) -> int | None:
    limits = (getattr(config, "max_position_embeddings", None), tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def tokenize(tokenizer: Any, texts: list[str], limit: int | None, truncate: bool) -> list[list[int]]:
    """Token ids, at most `limit` a text: cut to that if `truncate`, else refused."""
    if not texts:
        return []
    encode = _by_backend if tokenizer in _with_proven_backend else _by_wrapper
    ids = encode(tokenizer, texts, limit + (not truncate) if limit else None)
    for index, row in enumerate(ids):
        if limit and len(row) > limit:
            raise InvalidRequest(f"input 'text': text {index} is longer than the model's {limit} tokens")
    return ids


def _by_wrapper(tokenizer: Any, texts: list[str], limit: int | None) -> list[list[int]]:
    options = {"truncation": True, "max_length": limit} if limit else {}
    encoded = tokenizer(texts, return_attention_mask=False, return_token_type_ids=False, **options)
    return list(encoded["input_ids"])


def _by_backend(tokenizer: Any, texts: list[str], limit: int | None) -> list[list[int]]:
    """For a short text, the wrapper costs several times what the tokenising does."""
    backend = tokenizer.backend_tokenizer
    # The wrapper sets these for each of its own calls, so they may have changed.
    backend.enable_truncation(limit, direction=tokenizer.truncation_side) if limit else backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return [encoded.ids for encoded in backend.encode_batch_fast(texts)]


def _check(tokenizer: Any) -> None:
    """A tokenizer's class may do more to a text than its backend does."""
    texts = [*_PROBE_TEXTS, *(f"a {special} b" for special in tokenizer.all_special_tokens[:16])]
    for limit in (None, 12):
        require_same(_by_backend(tokenizer, texts, limit), _by_wrapper(tokenizer, texts, limit))
