"""What the ready-made handlers share: extras, their settings, and Hugging Face folders."""

import importlib
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.common.settings import refuse_unknown_keys, truth, whole_number

from .tokens import tokenize as tokenize
from .tokens import try_backend
from .weights_only import is_trusted, refusal

# Tokenizers say this, or more, where they have no limit.
_NO_LIMIT = 1_000_000
# Left unsaid, transformers asks on standard input.
_NO_CODE = {"trust_remote_code": False}
_MAY_NAME_CODE = ("", "tokenizer_", "preprocessor_", "processor_", "video_preprocessor_")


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
    options = dict(defaults)
    for key, given in ((key, given) for key, given in config.items() if given is not None):
        kind = type(defaults[key])
        options[key] = value = whole_number(given) if kind is int else truth(given) if kind is bool else given
        if defaults[key] is not None and type(value) is not kind:
            raise ValueError(f"handler.{key}: expected a {kind.__name__}, like {defaults[key]!r}, got {given!r}")
        if kind is int and options[key] < 1:
            raise ValueError(f"handler.{key}: expected at least 1, got {value}")
    return options


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"the model's {path.name} is not JSON ({error}): mend it, or save the model again") from None


def custom_code_error(where: str) -> ValueError:
    return ValueError(
        f"the model has code of its own ({where}), which a ready-made handler does not run: write a handler that "
        "loads it with trust_remote_code=True, or remove that from the model if transformers' own code does the same"
    )


def _refuse_custom_code(folder: Path) -> None:
    """transformers would run its own class in the place of the model's, without a word."""
    for name in (f"{prefix}config.json" for prefix in _MAY_NAME_CODE):
        for reference in _custom_classes(read_json(folder / name)):
            raise custom_code_error(f"{reference}, in the auto_map of {name}")
    if (folder / "custom_generate").is_dir():
        raise custom_code_error("the folder custom_generate")


def _custom_classes(config: Any) -> Iterator[str]:
    """A config may hold the configs of its parts, each with an `auto_map`."""
    if not isinstance(config, dict):
        return
    named = config.get("auto_map") or {}
    for entry in named.values() if isinstance(named, dict) else [named]:
        yield from filter(None, entry if isinstance(entry, list) else [entry])
    for part in config.values():
        yield from _custom_classes(part)


def read_config(folder: Path, **changes: Any) -> Any:
    if (folder / "adapter_config.json").is_file():
        raise ValueError("the model is a PEFT adapter: merge it into its base with merge_and_unload(), and save that")
    if not (folder / "config.json").is_file():
        raise ValueError(
            "the model has no config.json: give --model a Hugging Face id, or a folder from save_pretrained"
        )
    _refuse_custom_code(folder)
    return require("transformers", "transformers").AutoConfig.from_pretrained(folder, **changes | _NO_CODE)


def load_model(
    auto_class: str,
    folder: Path,
    purpose: str,
    unused: tuple[str, ...] = (),
    dtype: torch.dtype = torch.float32,
    config: Any = None,
) -> Any:
    """Refuses a model that lacks weights for the purpose, where transformers would make up random ones."""
    config = config or read_config(folder)
    kind = (config.architectures or [config.model_type])[0]
    try:
        auto = getattr(require("transformers", "transformers"), auto_class)
        model, report = auto.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            weights_only=not is_trusted(folder),
            **_NO_CODE,
        )
    except pickle.UnpicklingError:
        raise refusal(folder / "pytorch_model.bin", "it holds a pickle of more than tensors") from None
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise ValueError(f"a {kind} cannot do {purpose}: choose another model or another handler") from None
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise ValueError(
            f"a {kind} has no weights for {purpose} ({missing[0]} is missing): choose a model trained for it"
        )
    # transformers passes over a file that it cannot read, such as one with a byte order mark.
    if model.can_generate() and (saved := read_json(folder / "generation_config.json")):
        model.generation_config = type(model.generation_config).from_dict(saved)
    return model.eval()


def load_tokenizer(folder: Path, **changes: Any) -> Any:
    tokenizer = require("transformers", "transformers").AutoTokenizer.from_pretrained(folder, **changes | _NO_CODE)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds from no files at all
        raise ValueError("the model has no tokenizer files: save the tokenizer into the same folder")
    try_backend(tokenizer)
    return tokenizer


def context_length(config: Any, tokenizer: Any) -> int | None:
    limits = (getattr(config, "max_position_embeddings", None), tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def within_positions(model: Any, length: int | None) -> int | None:
    """A table of positions may be shorter than the config says: RoBERTa's begins after its padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if not length or not isinstance(table, torch.nn.Embedding):
        return length
    return min(length, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))


def by_length(run: Callable[..., torch.Tensor], mask: torch.Tensor, *inputs: Any, by_token: bool = False) -> Any:
    """`run(mask, *inputs)` for a model that cannot be padded: once for each length. An input may be None."""
    lengths, results = mask.sum(1), []
    alike = {length: (lengths == length).nonzero()[:, 0] for length in set(lengths.tolist())}
    for length, own in alike.items():
        picked = [None if x is None else x[own, :length] if x.ndim > 1 else x[own] for x in (mask, *inputs)]
        result = run(*picked)
        results.append(torch.nn.functional.pad(result, (0, 0, 0, mask.shape[1] - length)) if by_token else result)
    return torch.cat(results)[torch.cat(list(alike.values())).argsort()]


def ignores_padding(model: Any, pad: int) -> bool:
    """Some models take a mask and still let the padding count, as FNet does. Their rows must run by length."""

    def check() -> None:
        ids = torch.tensor([[5, 6, 7, 8, 9, *[pad] * 6]], device=model.device)
        mask = (torch.arange(11, device=model.device) < 5).long()[None]
        padded, alone = (model(input_ids=ids[:, :n], attention_mask=mask[:, :n])[0] for n in (11, 5))
        require_same(padded[:, : alone.shape[1]], alone, max(1e-3, 8 * torch.finfo(model.dtype).eps))

    return passes_check("padded batches", check)
