"""Opens a `.mar`, a `.tar.gz` or a model folder, as a private copy that has our entry module."""

import gzip
import json
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from packaging.version import InvalidVersion, Version

from v2serve.common.archive_info import ArchiveInfo
from v2serve.common.worker_config import WorkerConfig

from .entry_module import ENTRY_FILE, write_entry
from .errors import ArchiveError
from .model_yaml import read_yaml
from .sources import link_or_copy, walk_files

MANIFEST = "MAR-INF/MANIFEST.json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
TAR_SUFFIXES = (".tar.gz", ".tgz")
_BAD_COMPRESSION = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
_DAMAGE = (*_BAD_COMPRESSION, RuntimeError, ValueError)


@dataclass(frozen=True)
class UnpackedModel:
    folder: Path
    manifest: dict[str, Any]
    info: ArchiveInfo
    settings: dict[str, Any]
    """The model's YAML."""
    worker: WorkerConfig = field(default_factory=WorkerConfig)
    """The part of the worker's configuration that is known on opening. The loader fills in the rest."""

    @property
    def version(self) -> str:
        return str(self.manifest["model"].get("modelVersion") or "1.0")

    @property
    def requirements(self) -> Path | None:
        name = self.manifest["model"].get("requirementsFile")
        return self.folder / name if name else None

    def replace_settings(self, settings: dict[str, Any]) -> None:
        self.manifest["model"]["configFile"] = name = "v2serve-config.yaml"
        (self.folder / name).write_text(yaml.safe_dump(settings), encoding="utf-8")
        (self.folder / MANIFEST).write_text(json.dumps(self.manifest), encoding="utf-8")

    def tell_worker(self, config: WorkerConfig) -> None:
        write_entry(self.folder, replace(self.info, serving=config))


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ArchiveError(
            f"model name {name!r}: expected up to 200 letters, digits, dots, dashes or underscores, "
            "the first a letter or a digit"
        )


def version_order(version: str) -> tuple[Any, ...]:
    """Returns a key that sorts any versions: by PEP 440, so 1.9 < 1.10 < 2.0-rc1 < 2.0.

    Other versions sort by the longest part that PEP 440 can read. Text after that part marks a pre-release, as in
    2.0-SNAPSHOT. Text before it, as in build-7, ranks below any plain number.
    """
    tokens = re.findall(r"[0-9]+|[a-z]+|.", version.lower().strip()[:200])
    first_number = next((index for index, token in enumerate(tokens) if token.isdecimal()), len(tokens))
    prefix = "".join(tokens[:first_number]).strip("-_. ").removesuffix("v")
    # PEP 440 would read the date 2024-02 as a patch of 2024.
    text = re.sub(r"^[0-9]+([-_][0-9]+)+", lambda date: re.sub("[-_]", ".", date[0]), "".join(tokens[first_number:]))
    tokens = re.findall(r"[0-9]+|[a-z]+|.", text)
    release, suffix = Version("0"), tokens
    for end in range(1, len(tokens) + 1):
        with suppress(InvalidVersion):
            release, suffix = Version("".join(tokens[:end])), tokens[end:]
    in_suffix = [(int(token), "") if token.isdecimal() else (-1, token) for token in suffix if token.isalnum()]
    return not prefix, prefix, release, not suffix, in_suffix, version


def is_model(path: Path) -> bool:
    return (path / MANIFEST).is_file() if path.is_dir() else path.name.endswith((".mar", *TAR_SUFFIXES))


def refuse_workflow(path: str | Path) -> None:
    name = Path(path).name
    if name.endswith(".war"):
        raise ArchiveError(
            f"{name} is a TorchServe workflow, not a model. Put it in the model store with its models, run "
            f"`v2serve start`, and register it at the management address: POST /workflows?url={name}"
        )


def peek(source: Path) -> tuple[str | None, str]:
    """Returns the model's name and version without unpacking it. Damage is left for `unpack` to report."""
    try:
        if source.is_dir():
            model = json.loads((source / MANIFEST).read_bytes())["model"]
        elif source.name.endswith(TAR_SUFFIXES):
            model = json.loads(_manifest_in_tar(source, source.stat().st_mtime_ns, source.stat().st_size))["model"]
        else:
            with zipfile.ZipFile(source) as archive, archive.open(MANIFEST) as file:
                model = json.loads(file.read(1 << 20))["model"]
        name = model.get("modelName")
        return name if isinstance(name, str) else None, str(model.get("modelVersion") or "1.0")
    except (*_DAMAGE, OSError, KeyError, TypeError, AttributeError):
        return None, "1.0"


def unpack(source: Path, folder: Path, links: bool = False) -> UnpackedModel:
    """Makes a private copy, as a handler may write to its folder and the source may change while it is served."""
    refuse_workflow(source)
    try:
        folder.mkdir()
        if source.is_dir():
            _copy(source, folder, links)
        elif source.name.endswith(TAR_SUFFIXES):
            _untar(source, folder)
        else:
            extract_zip(source, folder)
        return open_folder(folder)
    except (ArchiveError, ValueError) as error:
        raise ArchiveError(f"{source.name}: {error}") from None
    except OSError as error:
        raise ArchiveError(f"{source.name}: {error.strerror}: {error.filename}") from None


def _copy(source: Path, folder: Path, links: bool) -> None:
    copy = link_or_copy if links else shutil.copyfile
    for file in walk_files(source, hidden=True):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        copy(file, target)


def extract_zip(source: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                check_inside(member.filename)
                if stat.S_ISLNK(member.external_attr >> 16):
                    raise ArchiveError(f"the path {member.filename!r} is a symbolic link, which may leave its folder")
            _check_room(sum(member.file_size for member in archive.infolist()), folder)
            archive.extractall(folder)
    except _DAMAGE as error:
        raise ArchiveError(f"the archive is damaged: {error}") from None


@lru_cache(256)
def _manifest_in_tar(source: Path, *when_and_size: int) -> bytes:
    """The result is cached, as the manifest lies at the end, behind all the weights."""
    with tarfile.open(source, "r|gz") as archive:
        for member in archive:
            file = archive.extractfile(member) if _is_manifest(member) else None
            if file:
                return file.read(1 << 20)
    return b""


def _is_manifest(member: tarfile.TarInfo) -> bool:
    """The archiver puts every file in a folder named after the model."""
    path = PurePosixPath(member.name)
    return path.match(MANIFEST) and len(path.parts) <= 3


def _untar(source: Path, folder: Path) -> None:
    top = inside = folder.with_name(f"{folder.name}-tar")
    inside.mkdir()
    try:
        with gzip.open(source) as inflated, tarfile.open(fileobj=inflated, mode="r|") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4 on.
            for member in archive:
                check_inside(member.name)
                if member.islnk():
                    check_inside(member.linkname)
                if not (member.isfile() or member.isdir() or member.islnk()):
                    raise ArchiveError(f"the path {member.name!r} is a symbolic link or a device, not a file")
                _check_room(member.size, folder)
                archive.extract(member, inside, set_attrs=False)
                if _is_manifest(member):
                    top = (inside / member.name).parents[1]
            # The only checksum of the files is at gzip's end, which tarfile leaves unread.
            while inflated.read(1 << 20):
                pass
    except (*_DAMAGE, KeyError) as error:
        raise ArchiveError(f"the archive is damaged: {error}") from None
    top.replace(folder)


def _check_room(size: int, folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise ArchiveError(f"it unpacks to {size} bytes, and the temporary folder (TMPDIR) has {free} free")


def check_inside(name: str) -> None:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ArchiveError(f"the path {name!r} leaves the archive's folder")


def open_folder(folder: Path) -> UnpackedModel:
    """Rewrites the manifest, so the folder must be a private one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        model = manifest["model"]
        paths = [model["handler"], *(model[key] for key in model if key.endswith("File") and model[key])]
        for path in paths:
            check_inside(path)
    except FileNotFoundError:
        raise ArchiveError(f"it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArchiveError(f"its {MANIFEST} is damaged: {error!r}") from None
    if model["handler"] == ENTRY_FILE:
        info = ArchiveInfo.read(folder)
        shutil.rmtree(folder / "v2serve", ignore_errors=True)  # A bundled copy must not mix with the running version.
    else:  # The archive was made for TorchServe. The suffix keeps image.py from being read as a ready-made kind.
        file, colon, function = model["handler"].partition(":")
        info = ArchiveInfo(f"{file.removesuffix('.py')}.py{colon}{function}")
    model["handler"] = ENTRY_FILE
    model["modelVersion"] = str(model.get("modelVersion") or "1.0")
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    settings = read_yaml(folder / model["configFile"]) if model.get("configFile") else {}
    return UnpackedModel(folder, manifest, info, settings)
