"""What an archive's entry module calls. It sets up the worker's process, and loads the model into it.

Stored archives import `Entry` from here, so its name and arguments are part of the archive format.
"""

import logging
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from v2serve.common.allocator import keep_freed_memory
from v2serve.common.archive_info import READY_MADE, ArchiveInfo
from v2serve.common.worker_config import WorkerConfig
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.stock import server as stock_server
from v2serve.runtime.placement import why_no_gpu
from v2serve.runtime.torch_settings import enable_native_jit

from .loading import developing
from .loading.check_record import check_in_one_worker
from .loading.finding import explain, find_handler, is_native
from .loading.model import LoadedModel, load_model
from .loading.pipelines import is_pipeline

logger = logging.getLogger("v2serve")


class Entry:
    """An archive's `handle` function. It is called first with no data, to load."""

    model: LoadedModel

    def __init__(self) -> None:
        stock_server.disable_stock_envelopes()
        stock_server.read_with_buffer()
        keep_freed_memory()
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would fill the server's log

    def __call__(self, data: Any, context: Any) -> Any:
        if data is not None:
            return self.model.envelope.handle(data, context)
        model_dir = Path(context.system_properties["model_dir"])
        archive = ArchiveInfo.read(model_dir)
        config = archive.serving
        try:
            self.model = in_this_process(_load, archive, model_dir, context)
        except (Exception, SystemExit) as error:
            if not (config and config.error_file):
                raise
            reason = _report(error, Path(config.error_file))
            raise _NotLoaded(reason) from developing.from_users_code_on(error, config)
        return None


class _NotLoaded(Exception):
    """After a RuntimeError or MemoryError, TorchServe would give the queued requests to the worker as it dies."""


def _load(archive: ArchiveInfo, model_dir: Path, context: Any) -> LoadedModel:
    config = archive.serving
    root, level = logging.getLogger(), logging.getLogger().level
    if config:
        _set_up_process(config, model_dir)
        if archive.handler not in READY_MADE:
            root.setLevel(logger.getEffectiveLevel())  # TorchServe shows a handler's INFO lines, from its import on
    else:
        config = WorkerConfig(batch_size=sys.maxsize)  # plain TorchServe has made the batch already
    if not config.max_response_bytes:
        config = replace(config, max_response_bytes=stock_server.max_response_bytes())
    found = find_handler(archive.handler, model_dir)
    if is_native(found):
        root.setLevel(level)
    if is_pipeline(found) and not config.keeps_sessions:  # only the embedded engine sets this
        raise ValueError("a Pipeline cannot reach other models under TorchServe: serve it with v2serve's own engine")
    gpu_id = context.system_properties.get("gpu_id")
    if gpu_id is not None and not is_pipeline(found):
        _set_up_gpu(gpu_id, is_required=archive.serving is not None, is_stock=not is_native(found))
    return load_model(found, archive, config, context, partial(check_in_one_worker, model_dir), strict=config.is_edit)


def _set_up_process(config: WorkerConfig, model_dir: Path) -> None:
    developing.set_up(config, model_dir)
    if config.packages:
        sys.path.insert(1, config.packages)
    if config.threads:
        torch.set_num_threads(config.threads)


def _set_up_gpu(gpu_id: int, is_required: bool, is_stock: bool) -> None:
    """Our server assigns only a GPU that it has seen work. Plain TorchServe assigns any that the machine lists."""
    if is_required and not torch.cuda.is_available():
        raise RuntimeError(f"the worker was given GPU {gpu_id}, but cannot use it: {why_no_gpu()}")
    # A request would wait while Triton builds a kernel. A stock handler keeps them, unless they cannot be built.
    has_compiler = any(map(shutil.which, (os.environ.get("CC", ""), "gcc", "clang")))
    if not (is_stock and has_compiler):
        enable_native_jit(False)


def _report(error: BaseException, file: Path) -> str:
    """Writes down why the model did not load. TorchServe itself would only say that a worker died."""
    reason = explain(error).encode(errors="backslashreplace")
    draft = Path(f"{file}.{os.getpid()}")  # the front may read, and another worker write, at any time
    draft.write_bytes(reason)
    draft.replace(file)
    return reason.decode()
