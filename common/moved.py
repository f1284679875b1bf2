"""Keeps the old names of modules that have moved, as a stored archive's handler may import them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVES = {
    ("envelopes", "common"): "allocator archive_info settings",
    ("envelopes", "envelopes.codecs"): "descriptors json_reader json_writer layouts protobuf raw rest",
    ("handlers", "handlers.ready_made"): "embedding exported generation image module pictures pipeline "
    "pipeline_tasks prepack pretrained sampling sentence_model",
}
_NEW_NAMES = {
    f"v2serve.{a}.{name}": f"v2serve.{b}.{name}" for (a, b), names in _MOVES.items() for name in names.split()
}


class _OldNames:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in _NEW_NAMES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_NEW_NAMES[module.__name__])


def keep_old_names() -> None:
    sys.meta_path.append(_OldNames())
