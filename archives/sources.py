"""Gathers what goes into an archive: the handler's code and the model's files."""

import ast
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder, all_suffixes
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from v2serve.common.archive_info import BATCH_CHECK_FILE
from v2serve.common.saved_models import ADAPTER_BASE, ADAPTER_CONFIG

from .errors import ArchiveError
from .hub import download, is_hub_id
from .kinds import WEIGHTS, adapter_base, is_pretrained, refuse_pointers
from .onnx_graphs import external_data
from .paths import real_path

_BUNDLED = ("common", "envelopes", "batching", "runtime", "handlers")
_WORKER_MODULES = {*sys.stdlib_module_names, "torch", "numpy", "ts", "yaml", "v2serve", "transformers"}
_MOST_BYTES_TO_COPY = 1 << 20
# A server writes its tokens to this file, in its working folder.
TOKENS_FILE = "key_file.json"


class Staging:
    """A folder being filled. Two different files under one name are an error, never a silent overwrite."""

    def __init__(self, folder: Path, links: bool = False) -> None:
        """With `links`, weights and other large files stay where they are."""
        self.folder = folder
        self.origins: dict[str, Path] = {}
        self.left_out: list[str] = []
        """What the given folders hold that was not added."""
        self._put = link_or_copy if links else shutil.copyfile
        self._checks_syntax = not links  # With links, a worker is about to import the code, and shows more.

    def add(self, source: Path, name: str) -> None:
        if source.is_dir():
            for file in walk_files(source, on_skip=lambda path: self.left_out.append(str(path))):
                self.add(file, os.path.join(name, file.relative_to(source)))
            return
        if not source.is_file():
            raise ArchiveError(f"{source}: no such file or folder")
        name = os.path.normpath(name)
        if Path(name).parts[0] == BATCH_CHECK_FILE:  # Only this pack's check may vouch for the model.
            self.left_out.append(str(source))
            return
        if name in self.origins:
            if not self.origins[name].samefile(source):
                raise ArchiveError(f"{self.origins[name]} and {source} would both be {name} in the archive")
            return
        self.origins[name] = source
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        self._put(source, target)

    def add_code(self, file: Path) -> None:
        """Adds a Python file, and the modules and packages beside it that it imports, directly or not."""
        if file.stem in _WORKER_MODULES:
            raise ArchiveError(f"{file.name} would hide the module {file.stem!r} from the worker: rename the file")
        self.add(file, file.name)
        self.add_imports_of(file)

    def add_imports_of(self, code: Path) -> None:
        """Adds what a file or a folder imports from beside it, from beside its package, or from the working folder."""
        home = real_path(code).parent
        packages = takewhile(lambda folder: (folder / "__init__.py").is_file(), [home, *home.parents])
        others = [*(package.parent for package in packages), Path.cwd()]
        pending, seen = [code], set(sys.stdlib_module_names) | {"v2serve"}
        while pending:
            source = pending.pop()
            for file in walk_files(source) if source.is_dir() else [source]:
                for name in sorted(_imports(file, must_parse=self._checks_syntax and file == source)):
                    top = name.partition(".")[0]
                    found = None if top in seen else _find_local(name, code.parent, others)
                    if found:
                        seen.add(top)
                        self.add(found, found.name)
                        pending.append(found)

    def add_model(self, model: str, under: str = "") -> str | None:
        """Adds a file, a folder's contents, or a Hugging Face model. Returns the file's name, if it is one."""
        path = Path(os.path.expanduser(model))
        if path.is_file():
            self.add(path, path.name)
            if path.suffix == ".onnx":
                refuse_pointers([path])
                for name in external_data(path):
                    self.add(path.parent / name, name)
            return path.name
        if path.is_dir():
            self.add(path, under)
        elif is_hub_id(model):
            snapshot, names = download(model)
            for name in names:
                self.add(snapshot / name, os.path.join(under, name))
        else:
            raise ArchiveError(f"--model {model}: no such file or folder")
        return None

    def add_adapter_bases(self) -> None:
        """Adds the model that each PEFT adapter adapts, so that the archive works offline."""
        for adapter in [Path(name).parent for name in self.origins if Path(name).name == ADAPTER_CONFIG]:
            is_checkpoint = any(part.startswith("checkpoint-") for part in adapter.parts)
            if is_checkpoint or (self.folder / adapter / ADAPTER_BASE).is_dir():
                continue
            base = adapter_base(self.folder / adapter)
            path = Path(os.path.expanduser(base))
            if not (is_pretrained(path) if path.exists() else is_hub_id(base)):
                raise ArchiveError(
                    f"the adapter's base model, {base}, is neither a model's folder nor a Hugging Face id: "
                    f"correct base_model_name_or_path in its {ADAPTER_CONFIG}"
                )
            self.add_model(base, os.fspath(adapter / ADAPTER_BASE))

    def remove_code(self, names: set[str]) -> list[str]:
        """Takes out those of these files that Python could import, and returns their names."""
        code = sorted(name for name in names if name.endswith(tuple(all_suffixes())))
        for name in code:
            (self.folder / name).unlink()
            del self.origins[name]
        return code

    def add_v2serve(self) -> None:
        for folder in _BUNDLED:
            spec = find_spec(f"v2serve.{folder}")
            assert spec is not None and spec.origin is not None
            self.add(Path(spec.origin).parent, f"v2serve/{folder}")
        (self.folder / "v2serve/__init__.py").touch()  # Without it, an installed v2serve would win.


def link_or_copy(source: Path, target: Path) -> None:
    """Code and settings are always copied: they may be edited while they serve, and we rewrite some."""
    is_ours = target.parent.name == "MAR-INF" or target.name.startswith("v2serve")
    may_change = is_ours or target.name.endswith((".yaml", ".yml", *all_suffixes()))
    if not may_change and (target.suffix in WEIGHTS or source.stat().st_size > _MOST_BYTES_TO_COPY):
        target.symlink_to(real_path(source))
    else:
        shutil.copyfile(source, target)


def walk_files(folder: Path, hidden: bool = False, on_skip: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Yields every file, following symlinks but not loops. Dotfiles, archives and tokens need `hidden`."""

    def visit(current: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if any(map(current.samefile, above)):
            return
        for entry in sorted(current.iterdir()):
            if entry.name == "__pycache__" or entry.name.startswith(".."):  # Kubernetes keeps copies in ..data.
                continue
            is_archive = entry.suffix == ".mar" and not entry.is_dir()
            if not hidden and (entry.name.startswith(".") or entry.name == TOKENS_FILE or is_archive):
                on_skip(entry)
            elif entry.is_dir():
                yield from visit(entry, (*above, current))
            else:
                yield entry

    return visit(folder, ())


def _find_local(name: str, home: Path, others: list[Path]) -> Path | None:
    """Returns the module or package that holds `name`. Outside the handler's folder, an installed one comes first."""
    top, *inner = name.split(".")
    for root in [home, *others]:
        package = root / top
        modules = list(filter(Path.is_file, (root / f"{top}{suffix}" for suffix in (".py", *EXTENSION_SUFFIXES))))
        is_code = package.is_dir() and any(package.glob("*.py"))
        is_namespace = package.is_dir() and not is_code and any(package.joinpath(*inner[:1]).rglob("*.py"))
        is_beside = root == home and (modules or is_code)
        if is_beside or ((modules or is_code or is_namespace) and not _is_installed(top, root)):
            return package if (package / "__init__.py").is_file() or not modules else modules[0]
    return None


def _is_installed(name: str, root: Path) -> bool:
    elsewhere = [path for path in sys.path if real_path(Path(path)) != real_path(root)]
    return PathFinder.find_spec(name, elsewhere) is not None


def _imports(file: Path, must_parse: bool) -> set[str]:
    if file.suffix != ".py":
        return set()
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        if not must_parse:  # A package may hold files that nothing imports.
            return set()
        raise ArchiveError(f"{file.name}, line {getattr(error, 'lineno', '?')}: SyntaxError: {error.args[0]}") from None
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            match node.args:
                case [ast.Constant(str(name)) | ast.JoinedStr([ast.Constant(str(name)), *_]), *_]:
                    names.add(name.rstrip("."))
    return {name for name in names if name.partition(".")[0].isidentifier()}
