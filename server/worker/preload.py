"""What a fork server imports for the workers. Never the user's code, which may start threads."""

import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from v2serve.common.archive_info import READY_MADE, ArchiveInfo
from v2serve.handlers.entry import Entry
from v2serve.handlers.loading.finding import find_handler

# What torch imports as it opens a `.pt2`.
_FOR_EXPORTED_MODELS = (
    "torch._dynamo",
    "torch.export.pt2_archive._package",
    "torch.export._unlift",
    "torch._functorch.aot_autograd",
    "torch._inductor.sizevars",
    "torch.fx.experimental.validator",
    "sympy.tensor.tensor",
)


def set_up_for_forks() -> None:
    for module in (".main", ".template"):
        importlib.import_module(module, __package__)
    with suppress(ImportError):  # even a hidden progress bar would start a thread, and take a lock between processes
        tqdm = importlib.import_module("tqdm.std")
        tqdm.tqdm.monitor_interval, tqdm.TqdmDefaultWriteLock.mp_lock = 0, None
    Entry()  # it sets variables that transformers reads on import
    os.register_at_fork(after_in_child=_reseed)


def preload(folder: Path) -> None:
    if any(folder.glob("*.pt2")):
        for module in _FOR_EXPORTED_MODELS:
            with suppress(ImportError):  # they differ between versions of torch
                importlib.import_module(module)
    handler = ArchiveInfo.read(folder).handler
    if handler in READY_MADE:
        find_handler(handler, folder)
        if "transformers" in sys.modules:
            _preload_transformers(folder)


def _preload_transformers(folder: Path) -> None:
    """transformers imports each class at its first use."""
    transformers = sys.modules["transformers"]
    for name in ("PreTrainedModel", "AutoModel", "AutoTokenizer"):
        getattr(transformers, name)
    for file in folder.rglob("config.json"):
        for name in json.loads(file.read_bytes()).get("architectures") or ():
            getattr(transformers, name, None)


def _reseed() -> None:
    """Forked workers would otherwise all draw the same random numbers."""
    torch.default_generator.seed()
    np.random.seed()
