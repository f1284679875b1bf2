"""Searches what a user's handler keeps after its load for things that are meant to differ between processes."""

import ast
import gc
import os
import random
import re
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.BitGenerator, torch.Generator)
# A load may remove some modules, and so have added more than their count says.
_REMOVED_MODULES = 200
_LOAD_HOOKS = ("__init__", "initialize", "load")
# These make ids, ports and seeds. numpy's and torch's draws are left out, as every layer starts with random weights.
_DRAW = re.compile(
    r"(random|secrets)\.[a-z_]+|(os\.)?urandom|(uuid\.)?uuid[14]|randint|randrange|getrandbits|token_(hex|bytes|urlsafe)"
)
_TEMPORARY_NAME = re.compile(r"(tempfile\.)?(mk[ds]?temp|TemporaryDirectory|NamedTemporaryFile)")
_READS_PID = re.compile(rb"getpid|current_process|psutil")
_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}")


class KeptState:
    """Make it before the load, to tell which temporary files are new."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._temporary = f"{folder}/", f"{tempfile.gettempdir()}/"
        self._old_modules = len(sys.modules)
        self._old_names: set[str] = set()
        with suppress(OSError):
            self._old_names.update(os.listdir(folder), os.listdir(self._temporary))

    def obstacle(self, model: object) -> str:
        """Names the first such thing that `model`, or one of the user's modules, refers to."""
        # Only the newest modules are looked at, as a reference to any object copies its page from the fork server's.
        newest = islice(reversed(sys.modules.items()), max(0, len(sys.modules) - self._old_modules) + _REMOVED_MODULES)
        modules = {name: module for name, module in newest if isinstance(module, ModuleType)}
        files = {name: str(vars(module).get("__file__")) for name, module in modules.items()}
        users = {name for name, file in files.items() if file.startswith(self._folder)}
        # A number or a text may look like an id by chance, so it counts only if the code could have made one.
        written = [*(Path(files[name]) for name in users), *Path(self._folder).glob("*.y*ml")]
        source = b"".join(file.read_bytes() for file in written if file.is_file())
        reads_pid, makes_uuids = _READS_PID.search(source), b"uuid" in source
        calls = _calls_at_load([file for file in written if file.suffix == ".py" and file.is_file()])
        if _draws_at_random(calls):
            return "a value drawn at random"
        pid = os.getpid()
        holds_pid = re.compile(rf"(?<!\d){pid}(?!\d)").search

        # The global generators are seeded again at each fork.
        skipped = [random.random.__self__, np.random.get_bit_generator(), torch.default_generator]  # type: ignore[attr-defined]
        for value in _reachable([model, *(vars(modules[name]) for name in users)], skipped, users):
            kind = type(value)
            text = str(value) if issubclass(kind, (PurePath, uuid.UUID)) or kind is str else ""
            if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
                return "a random generator"
            if text.startswith("/") and self._is_new_temporary_path(text, source):
                return f"a temporary path ({text})"
            if reads_pid and (value == pid if kind is int else holds_pid(text.removeprefix(self._folder))):
                return "its process id"
            if makes_uuids and _RANDOM_UUID.search(text):
                return "a random UUID"
        return ""

    def _is_new_temporary_path(self, path: str, source: bytes) -> bool:
        """A name that the user has written down is the same in every worker anyway."""
        home = self._folder if path.startswith(self._folder + tempfile.gettempprefix()) else self._temporary
        name = path.removeprefix(home).partition("/")[0]
        return bool(name) and name not in self._old_names and os.fsencode(f"{home}{name}") not in source


def _calls_at_load(files: list[Path]) -> list[ast.Call]:
    """The calls at the top level and in the load's hooks, and those in any function that they call by its name."""
    nodes: list[ast.AST] = [ast.parse(file.read_bytes()) for file in files]
    functions: defaultdict[str, list[ast.AST]] = defaultdict(list)
    for tree in nodes:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                functions[node.name] += node.body
    for hook in _LOAD_HOOKS:
        nodes += functions.pop(hook, [])
    calls = []
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Call):
            calls.append(node)
            nodes += functions.pop(ast.unparse(node.func).rpartition(".")[2], [])
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            nodes += ast.iter_child_nodes(node)
    return calls


def _draws_at_random(calls: list[ast.Call]) -> bool:
    names = {call: ast.unparse(call.func) for call in calls}
    is_seeded = "random.seed" in names.values()  # workers then never differed anyway
    for call, name in names.items():
        if _DRAW.fullmatch(name) and not (is_seeded and name.startswith("random.")):
            return True
        # Outside the temporary folder, a kept path does not show that its name is random.
        if _TEMPORARY_NAME.fullmatch(name) and any(keyword.arg == "dir" for keyword in call.keywords):
            return True
    return False


def _reachable(roots: list[object], skipped: list[object], users_modules: set[str]) -> Iterator[object]:
    """It enters no module and no class but the user's."""
    seen = set(map(id, skipped))
    while roots:
        value = roots.pop()
        if id(value) not in seen and not _is_a_librarys(value, users_modules):
            seen.add(id(value))
            yield value
            roots += gc.get_referents(value)


def _is_a_librarys(value: Any, users_modules: set[str]) -> bool:
    kind = type(value)
    if kind is dict and "__loader__" in value:  # a function's globals
        return value.get("__name__") not in users_modules
    if issubclass(kind, type):
        return getattr(value, "__module__", None) not in users_modules
    return issubclass(kind, ModuleType)
