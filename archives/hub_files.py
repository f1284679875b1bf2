"""Chooses which of a Hugging Face repository's files to download: all that the model needs, and its weights only once.

A file is left out only if its name shows that it is spare. Weights with other names stay, as a handler may load them.
"""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any

from v2serve.common.onnx_files import choose_graph

from .kinds import WEIGHTS

ReadJson = Callable[[str], dict[str, Any]]

_OTHER_FRAMEWORKS = (
    *("*.h5", "*.keras", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.llamafile", "*.mlmodel", "*.nemo", "*.pte"),
    *("*.onnx", "*.onnx_data*", "*.onnx.data", "*openvino_model*", "*.ckpt.data-*", "*saved_model.pb"),
    *("onnx/*", "openvino/*", "coreml/*", "*.mlpackage/*", "*.mlmodelc/*", ".*"),
)
# These are spare where the top folder holds the model: the authors' first format, and what training left behind.
_LEFTOVERS = ("original/*", "metal/*", "checkpoint-[0-9]*/*", "optimizer.pt", "scheduler.pt", "rng_state*.pth")
# Each family's files, in the order in which their libraries look for them.
_ENTRIES = {
    "model|pytorch_model|consolidated": ("model.safetensors", "pytorch_model.bin"),
    "adapter_model": ("adapter_model.safetensors", "adapter_model.bin"),
    "diffusion_pytorch_model": ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    "open_clip_model|open_clip_pytorch_model": ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
}
_INDEX = ".index.json"
# What may follow a family's name: a variant, a shard's number, a format, or the ending of an index.
_SUFFIX = r"[._-]((fp|bf|int|float|bfloat)\d+|(non_)?ema|\d+-of-\d+)|\.(\d+|safetensors|bin|index|pth?|ckpt)"


def needed_files(listed: list[str], read_json: ReadJson) -> list[str]:
    """`read_json` is asked only for config.json and for indexes of shards. A shard is returned even if not listed."""
    names = [name for name in listed if not any(fnmatch(name, pattern) for pattern in _OTHER_FRAMEWORKS)]
    config: dict[str, Any] = {}
    if "config.json" in names:
        with suppress(ValueError, TypeError):  # Outside transformers, this file may hold anything.
            config = {**read_json("config.json")}
    # Outside transformers, a model.pt may be the program that is to be served, and not a copy of the weights.
    formats = "safetensors|bin|pth?|ckpt" if "model_type" in config else "safetensors|bin"
    needed = _with_shards(config["transformers_weights"], read_json) if config.get("transformers_weights") else set()
    spare: set[str] = set()
    for folder in {posixpath.dirname(name) for name in names}:
        for family, files in _ENTRIES.items():
            entries = [posixpath.join(folder, file + ending) for file in files for ending in ("", _INDEX)]
            entry = next((entry for entry in entries if entry in names), None)
            if entry is None:
                continue
            needed |= _with_shards(entry, read_json)
            prefix = re.escape(posixpath.join(folder, ""))
            copy = re.compile(rf"{prefix}({family})({_SUFFIX})*\.({formats})(\.index(\.\w+)?\.json)?")
            spare.update(filter(copy.fullmatch, names))
    if any("/" not in name and name.endswith(WEIGHTS) for name in needed):
        spare.update(name for name in names if any(fnmatch(name, pattern) for pattern in _LEFTOVERS))
        needed = {name for name in needed if not any(fnmatch(name, pattern) for pattern in _LEFTOVERS)}
    return sorted(set(names) - spare | needed | _graph_files(listed))


def _graph_files(listed: list[str]) -> set[str]:
    """Of a repository that holds only ONNX: one graph, and all beside it that does not belong to another graph."""
    graph = choose_graph(listed)
    if not graph:
        return set()
    others = tuple(name for name in listed if name.endswith(".onnx") and name != graph)
    beside = [name for name in listed if posixpath.dirname(name) == posixpath.dirname(graph)]
    return {name for name in beside if name.startswith(graph) or not name.startswith((*others, "."))}


def _with_shards(entry: str, read_json: ReadJson) -> set[str]:
    if not entry.endswith(_INDEX):
        return {entry}
    shards = read_json(entry)["weight_map"].values()
    return {entry, *(posixpath.join(posixpath.dirname(entry), shard) for shard in shards)}
