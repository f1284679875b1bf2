"""Loads models and tokenizers from Hugging Face folders, and imports the extras that they need."""

import importlib
import json
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from v2serve.common.onnx_files import graph_in
from v2serve.common.saved_models import ADAPTER_CONFIG

from .tokens import try_backend
from .weights_only import is_trusted, refusal

# A tokenizer with no limit states at least this length.
_NO_LIMIT = 1_000_000
_MAY_NAME_CODE = ("", "tokenizer_", "preprocessor_", "processor_", "video_preprocessor_")
_CPU = torch.device("cpu")
_patching = threading.Lock()


class MissingWeights(ValueError):
    """The model's files lack weights that the class needs."""


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this handler needs {error.name or module}: install v2serve with its {extra!r} extra "
            f"(in a clone: pip install '.[{extra}]')"
        ) from error


@contextmanager
def naming_extras() -> Iterator[None]:
    """transformers finds out only during a load that a model needs timm, or its processor torchvision."""
    try:
        yield
    except ImportError as error:
        for module in ("timm", "torchvision"):
            if module in str(error).lower():
                require(module, "timm")
        raise


@contextmanager
def no_progress_bars() -> Iterator[None]:
    logging = require("transformers", "transformers").logging
    were_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            logging.enable_progress_bar()


@contextmanager
def _straight_onto(device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields the arguments with which `from_pretrained` sends each weight from its file to the device.

    transformers demands accelerate for any `device_map`, but uses it only to spread a model over several devices.
    For a model on a GPU it would also download kernels from the Hub and run them, unless told not to.
    """
    if device.type == "cpu":
        yield {}
        return
    checks = require("transformers.integrations.accelerate", "transformers")
    with _patching, patch.object(checks, "is_accelerate_available", lambda: True, create=True):
        yield {"device_map": {"": device}, "use_kernels": False}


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


def untrusted_code_error(where: str) -> ValueError:
    return ValueError(
        f"the model has code of its own ({where}). "
        "If you trust its author with this machine, give `pack` or `serve` --trust-remote-code"
    )


def find_custom_class(folder: Path) -> str | None:
    """Says where the model names a class of its own, if it does."""
    for name in (f"{prefix}config.json" for prefix in _MAY_NAME_CODE):
        for reference in _custom_classes(read_json(folder / name)):
            return f"{reference}, in the auto_map of {name}"
    return None


def _refuse_custom_code(folder: Path) -> None:
    """Without trust, transformers would run its own class in the place of the model's, with no warning."""
    where = find_custom_class(folder)
    if where and not is_trusted(folder):
        raise untrusted_code_error(where)
    if (folder / "custom_generate").is_dir():
        raise custom_code_error("the folder custom_generate")


def _trust(folder: Path) -> dict[str, bool]:
    """Without this argument, transformers asks on standard input."""
    return {"trust_remote_code": is_trusted(folder)}


def _custom_classes(config: Any) -> Iterator[str]:
    """A config may hold the configs of its parts, each with an `auto_map`."""
    if not isinstance(config, dict):
        return
    named = config.get("auto_map") or {}
    for entry in named.values() if isinstance(named, dict) else [named]:
        yield from filter(None, entry if isinstance(entry, list) else [entry])
    for part in config.values():
        yield from _custom_classes(part)


@naming_extras()
def read_config(folder: Path, **changes: Any) -> Any:
    if (folder / ADAPTER_CONFIG).is_file():
        raise ValueError("the model is a PEFT adapter: merge it into its base with merge_and_unload(), and save that")
    if not (folder / "config.json").is_file():
        raise ValueError(
            "the model has no config.json: give --model a Hugging Face id, or a folder from save_pretrained"
        )
    _refuse_custom_code(folder)
    transformers = require("transformers", "transformers")
    # Its warnings would come with each request. `v2serve.load` sets the level back when the model is closed.
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(folder, **changes | _trust(folder))
    if config.model_type == "timm_wrapper" and config.model_args:
        config.model_args.pop("num_classes", None)  # timm saves it here too, and transformers would pass it twice
    return config


@naming_extras()
@no_progress_bars()
def load_model(
    auto_class: str,
    folder: Path,
    purpose: str,
    unused: tuple[str, ...] = (),
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    device: torch.device = _CPU,
) -> Any:
    """Refuses a model that lacks weights for the purpose, where transformers would make up random ones."""
    config = config or read_config(folder)
    if graph := graph_in(folder):
        onnx = importlib.import_module("v2serve.handlers.ready_made.onnx.transformer")
        return onnx.OnnxTransformer(config, graph, purpose, dtype, device).eval()
    kind = (config.architectures or [config.model_type])[0]
    try:
        auto = getattr(require("transformers", "transformers"), auto_class)
        with _straight_onto(device) as placement:
            model, report = auto.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                weights_only=not is_trusted(folder),
                **_trust(folder) | placement,
            )
    except pickle.UnpicklingError:
        raise refusal(folder / "pytorch_model.bin", "it holds a pickle of more than tensors") from None
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise ValueError(f"a {kind} cannot do {purpose}: choose another model or another handler") from None
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise MissingWeights(
            f"a {kind} has no weights for {purpose} ({missing[0]} is missing): choose a model trained for it"
        )
    # transformers passes over a file that it cannot read, such as one with a byte order mark.
    if model.can_generate() and (saved := read_json(folder / "generation_config.json")):
        model.generation_config = type(model.generation_config).from_dict(saved)
    return model.to(device).eval()


def load_tokenizer(folder: Path, **changes: Any) -> Any:
    tokenizer = require("transformers", "transformers").AutoTokenizer.from_pretrained(
        folder, **changes | _trust(folder)
    )
    check_tokenizer(tokenizer)
    try_backend(tokenizer)
    return tokenizer


def check_tokenizer(tokenizer: Any) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers builds such a one from no files at all
        raise ValueError("the model has no tokenizer files: save the tokenizer into the same folder")


@naming_extras()
def load_image_processor(folder: Path) -> Any:
    return require("transformers", "image").AutoImageProcessor.from_pretrained(folder, **_trust(folder))


def context_length(config: Any, tokenizer: Any) -> int | None:
    limits = (getattr(config, "max_position_embeddings", None), tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def within_positions(model: Any, length: int | None) -> int | None:
    """A table of positions may be shorter than the config says: RoBERTa's begins after its padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if not length or not isinstance(table, torch.nn.Embedding):
        return length
    return min(length, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
