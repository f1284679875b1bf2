"""Loads a model with sentence-transformers: from its own folder alone, and running none of its code unless trusted."""

import json
import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from v2serve.common.saved_models import ADAPTER_BASE, ADAPTER_CONFIG
from v2serve.handlers.ready_made import pretrained
from v2serve.handlers.ready_made.pretrained import read_json, require
from v2serve.handlers.ready_made.weights_only import is_trusted, refusal

EXTRA = "sentence-transformers"
_LIBRARY_CLASS = re.compile(r"sentence_transformers(\.[A-Za-z]\w*)*\.[A-Z]\w*")
_READER_FILE = re.compile(r".*(token|vocab|merges|processor|chat_template).*|.*\.model")
_ACTIVATION_KEYS = ("activation_function", "activation_fn", "sbert_ce_default_activation_function")


@pretrained.naming_extras()
@pretrained.no_progress_bars()
def load_with_library(folder: Path, dtype: torch.dtype, device: torch.device, is_cross: bool) -> Any:
    trusted = is_trusted(folder)
    if not trusted:
        for where in _custom_code(folder):
            raise pretrained.untrusted_code_error(where)
    library = require("sentence_transformers", EXTRA)
    if any(folder.rglob(ADAPTER_CONFIG)):
        require("peft", EXTRA)
    require("transformers", EXTRA).logging.set_verbosity_error()
    saved_as = read_json(folder / "config_sentence_transformers.json").get("model_type") or "SentenceTransformer"
    # These outrank the model's own settings, which could ask for a pickle to be run, or for kernels from the Hub.
    arguments = {"dtype": dtype, "weights_only": not trusted, "use_kernels": False}
    options = {"device": str(device), "trust_remote_code": trusted, "local_files_only": not trusted}
    kind = getattr(library, "CrossEncoder" if is_cross else saved_as)
    try:
        with _with_packed_bases(folder.absolute()) as path:
            model = kind(str(path), model_kwargs=arguments, **options)
    except pickle.UnpicklingError:
        raise refusal(folder / "pytorch_model.bin", "it holds a pickle of more than tensors") from None
    return model.float().eval() if dtype is torch.float32 else model.eval()


def _custom_code(folder: Path) -> Iterator[str]:
    """Says where the model names code. Without trust, the library would often put something else in its place."""
    for part in [folder, *sorted(path for path in folder.rglob("*") if path.is_dir())]:
        where = pretrained.find_custom_class(part)
        if where:
            yield where
        for file in sorted([*part.glob("modules.json"), *part.glob("*config*.json")]):
            for key, value in _texts_in(read_json(file)):
                if _names_code(file.name, key, value):
                    yield f"{value}, in {file.relative_to(folder)}"


def _names_code(file: str, key: str, value: str) -> bool:
    if key == "types" or (file, key) in (("modules.json", "type"), ("wordembedding_config.json", "tokenizer_class")):
        return not _LIBRARY_CLASS.fullmatch(value)
    if key in _ACTIVATION_KEYS:
        return "." in value and not value.startswith("torch.nn.")
    return key.endswith("_implementation") and "/" in value  # it is a kernel on the Hub


def _texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each string with its key. A router lists the classes of its modules under "types"."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts_in(item, key if key == "types" else name)


@contextmanager
def _with_packed_bases(folder: Path) -> Iterator[Path]:
    """Yields a linked copy of the folder, in which each adapter names the base model that was packed with it."""
    configs = [file for file in folder.rglob(ADAPTER_CONFIG) if file.with_name(ADAPTER_BASE).is_dir()]
    if not configs:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="v2serve-adapter-") as scratch:
        linked = shutil.copytree(folder, Path(scratch, "model"), copy_function=os.symlink)
        for file in configs:
            copy = linked / file.relative_to(folder)
            copy.unlink()
            base = {"base_model_name_or_path": str(copy.with_name(ADAPTER_BASE))}
            copy.write_text(json.dumps(read_json(file) | base), encoding="utf-8")
            _link_tokenizer(copy.with_name(ADAPTER_BASE), copy.parent)
        yield linked


def _link_tokenizer(base: Path, adapter: Path) -> None:
    """PEFT saves an adapter with no tokenizer, and the library would not look for its base model's."""
    if not any(_READER_FILE.fullmatch(file.name) for file in adapter.iterdir()):
        for file in base.iterdir():
            if _READER_FILE.fullmatch(file.name):
                (adapter / file.name).symlink_to(file)
