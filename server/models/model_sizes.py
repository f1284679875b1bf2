"""What a model will take: an estimate from its files at first, and then what it took the last time."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from v2serve.archives.reader import MANIFEST, UnpackedModel
from v2serve.common.archive_info import READY_MADE
from v2serve.server.pool.backend import ModelPlan

from .budget import RAM, Sizes

logger = logging.getLogger("v2serve")

CUDA_CONTEXT_BYTES = 500 * 10**6
"""What CUDA takes on the GPU for each process. A container cannot read the real figure."""
_CUDA_HOST_BYTES = 1000 * 10**6
SERVER_BYTES = 280 * 10**6
"""The least that the server takes with no model, once a first load has imported torch."""
_TRANSFORMERS_BYTES = 280 * 10**6
_PROCESS_BYTES = 25 * 10**6
_ANY_GPU = "gpu"
_MOST_REMEMBERED = 4096
_MOST_BYTES_DIGESTED = 64 << 10


class Files(NamedTuple):
    digest: str
    """It changes with the model's settings, with its small files, and with the size of any other."""
    weights: int
    """The bytes that a load will probably read."""
    least_weights: int
    uses_transformers: bool = False


class Measured(msgspec.Struct, frozen=True):
    """Bytes by device. A GPU has no number here, as the next load may go to another."""

    loaded: dict[str, int]
    """What it took right after its load."""
    load_peak: dict[str, int]
    most: dict[str, int]
    """The most that it took until it was unloaded, caches included."""
    server: int
    """What the server took beside it, with the libraries that it needs."""


class Forecast(NamedTuple):
    need: Sizes
    least: Sizes
    steady: Sizes
    """What it is expected to take once it is loaded and in use. It is empty for a model that was never measured."""


def survey(name: str, model: UnpackedModel) -> Files:
    """A folder may hold the same weights in several formats, or many checkpoints, and only one is loaded."""
    digest = hashlib.sha256(repr((name, model.info.handler, model.settings)).encode(errors="replace"))
    by_suffix, largest = Sizes(), 0
    # `serve` links whatever lies beside a handler, though it may load none of it.
    counts_links = model.info.handler in READY_MADE or "serializedFile" in model.manifest["model"]
    for file in sorted(model.folder.rglob("*")):
        if file.is_file() and (counts_links or not file.is_symlink()):
            size = file.stat().st_size
            digest.update(os.fsencode(f"{file.relative_to(model.folder)} {size}"))
            if size <= _MOST_BYTES_DIGESTED and file != model.folder / MANIFEST:  # That has the time of packing.
                digest.update(file.read_bytes())
            by_suffix[file.suffix] += size
            largest = max(largest, size)
    uses_transformers = (model.folder / "config.json").exists()
    return Files(digest.hexdigest()[:24], max(by_suffix.values(), default=0), largest, uses_transformers)


class ModelSizes:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._measured: dict[str, Measured] = {}
        self._unsaved: dict[str, Measured] = {}
        self._errors: dict[str, int] = {}
        """How much more RAM than its estimate each model took at its first load."""

    def open(self, path: Path | None) -> None:
        self._path = path
        self._measured = self._read()

    def forecast(self, files: Files, plan: ModelPlan, server_bytes: int) -> Forecast:
        """`server_bytes` is what the server takes now. The model may make it import more."""
        measured = self._measured.get(_key(files, plan))
        if measured:
            steady, least = _placed(measured.most, plan), _placed(measured.loaded, plan)
            need = steady | _placed(measured.load_peak, plan)
            need[RAM] += max(0, measured.server - server_bytes)
            return Forecast(need, least, steady)
        need, least, steady = self.estimate(files, plan)
        if files.uses_transformers:
            need[RAM] += max(0, SERVER_BYTES + _TRANSFORMERS_BYTES - server_bytes)
        if self._errors:  # A store's models tend to be alike.
            need[RAM] += max(0, int(median(self._errors.values())))
        return Forecast(need, least, steady)

    @staticmethod
    def estimate(files: Files, plan: ModelPlan) -> Forecast:
        """A load holds the weights twice for a moment. A model's CPU workers then share one copy, if they may."""
        need, least = Sizes({RAM: _PROCESS_BYTES * (1 + len(plan.gpu_ids) * (1 + plan.feeders))}), Sizes({RAM: 1})
        for gpu in plan.gpu_ids:
            if gpu is not None:
                need[RAM] += _CUDA_HOST_BYTES + files.weights
                need[gpu_name(gpu)] += CUDA_CONTEXT_BYTES + files.weights * 5 // 4
                least[gpu_name(gpu)] += CUDA_CONTEXT_BYTES + files.least_weights // 2  # in half precision
        if None in plan.gpu_ids:
            need[RAM] += 2 * files.weights * (1 if plan.shares_weights else len(plan.gpu_ids))
            least[RAM] += files.least_weights
        return Forecast(need, least, Sizes())

    def remember(
        self, files: Files, plan: ModelPlan, loaded: Sizes, load_peak: Sizes, server: int, most: Sizes
    ) -> None:
        key = _key(files, plan)
        if key in self._measured:  # A later load is measured while it serves, so it may have grown already.
            loaded = loaded & _placed(self._measured[key].loaded, plan) or loaded
        else:
            self._errors[key] = load_peak[RAM] - self.estimate(files, plan).need[RAM]
        measured = Measured(_unplaced(loaded), _unplaced(load_peak), _unplaced(most), server)
        if measured != self._measured.get(key):
            self._measured[key] = self._unsaved[key] = measured

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def save(self) -> None:
        """The figures can be measured again, so a file that cannot be written costs only a better forecast."""
        unsaved, self._unsaved = self._unsaved, {}
        if self._path is None or not unsaved:
            return
        others = {key: measured for key, measured in self._read().items() if key not in unsaved}
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(dict(list((others | unsaved).items())[-_MOST_REMEMBERED:])))
            draft.replace(self._path)
        except OSError as error:
            logger.debug("the models' sizes are not saved in %s: %s", self._path, error.strerror)
            self._path = None

    def _read(self) -> dict[str, Measured]:
        if self._path:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                return msgspec.json.decode(self._path.read_bytes(), type=dict[str, Measured])
        return {}


def gpu_name(index: int) -> str:
    return f"cuda:{index}"


def _key(files: Files, plan: ModelPlan) -> str:
    return f"{files.digest} {len(plan.gpu_ids)} {len(set(plan.gpu_ids) - {None})} {plan.feeders} {plan.batch_size}"


def _unplaced(sizes: Sizes) -> dict[str, int]:
    return {RAM: sizes[RAM], _ANY_GPU: max((size for device, size in sizes.items() if device != RAM), default=0)}


def _placed(sizes: dict[str, int], plan: ModelPlan) -> Sizes:
    on_gpus = {gpu_name(gpu): sizes.get(_ANY_GPU, 0) for gpu in plan.gpu_ids if gpu is not None}
    return +Sizes({RAM: sizes.get(RAM, 0), **on_gpus})
