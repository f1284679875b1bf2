"""The process that holds the model. A row can kill it, so it is never the one that reads or writes the table."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa
import torch

from v2serve.archives.context import new_context
from v2serve.common.allocator import keep_freed_memory
from v2serve.common.worker_config import DEFAULT_MAX_RESPONSE_BYTES
from v2serve.handlers import Handler
from v2serve.handlers.loading.check_record import check_in_one_worker
from v2serve.handlers.loading.finding import explain, find_handler, is_native
from v2serve.handlers.loading.model import load_model
from v2serve.in_process import UsedModels
from v2serve.server.worker.interpreter import no_full_collections

from .columns import deserialize, serialize
from .errors import ScoreError
from .messages import Answered, Load, Loaded, Refused, Score
from .model_files import written_count
from .rows import RowRunner
from .used_models import USED_MODELS

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 64, 256
_STARTUP_TIMEOUT, _RESPONSE_TIMEOUT = 600, 120
_used_models = ExitStack()
"""Keeps a pipeline's models loaded."""


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    order: Load = connection.recv()
    threading.Thread(target=_watch_parent, args=(int(sys.argv[2]), order.model.folder), daemon=True).start()
    logging.basicConfig(format="%(message)s")
    keep_freed_memory()
    pa.set_cpu_count(1)
    pa.array([0])  # the first call imports pandas, which would count as the time of the first rows
    try:
        with no_full_collections():
            runner = _load(order, connection.send)
        while runner:
            signal.alarm(0)
            reply = _answer(connection.recv(), runner)
            signal.alarm(0)
            connection.send(reply)
    except (EOFError, ConnectionError):
        _end_as_orphan(order.model.folder)


def _answer(request: Score, runner: RowRunner) -> Answered | Refused:
    started = time.perf_counter()
    try:
        table, truncated = runner.score(deserialize(request.table), request.schema)
    except ScoreError as error:
        return Refused(str(error))
    return Answered(serialize(table), truncated, time.perf_counter() - started)


def _load(order: Load, reply: Callable[[Loaded | Refused], None]) -> RowRunner | None:
    model, task, columns, placement = order
    # Nothing handles this signal, so it ends a process that hangs, even in native code.
    signal.alarm(written_count(model, "startupTimeout") or _STARTUP_TIMEOUT)
    default_size = _CPU_BATCH_SIZE if placement.gpu_id is None else _GPU_BATCH_SIZE
    size = written_count(model, "batchSize") or (default_size if "batchSize" in model.info.filled_in else 1)
    config = replace(model.worker, batch_size=size, max_response_bytes=DEFAULT_MAX_RESPONSE_BYTES)
    try:
        os.chdir(model.folder)  # a server's worker runs there too
        if placement.threads:
            torch.set_num_threads(placement.threads)
        context = new_context(model.folder, model.manifest, model.settings, placement.gpu_id, size)
        found = find_handler(model.info.handler, model.folder)
        if is_native(found):  # its class may tell of a wrong column before the weights are read
            task.check_clashes(found.outputs, columns)
            if found.inputs:
                task.feeds(found.inputs, columns)
        loaded = load_model(found, model.info, config, context, partial(check_in_one_worker, model.folder))
        # This process ends by a signal, so what its models unpack goes in the folder that is deleted after it.
        UsedModels(model.folder / USED_MODELS, _used_models, placement.gpu_id or 0, model.folder).connect(loaded)
        handler = loaded.handler
        feeds = task.feeds(handler.inputs if handler else {}, columns)
        unknown = sorted(task.parameters.keys() - loaded.info.parameters.keys())
        if unknown and isinstance(handler, Handler) and handler.reports_ignored_parameters:
            raise ScoreError(f"the model has no parameter {unknown[0]!r}, only {list(loaded.info.parameters)}")
    except ScoreError as error:
        reply(Refused(str(error)))
        return None
    except Exception as error:
        hint = ". --extra-files gives a handler the files that it opens" if type(error) is FileNotFoundError else ""
        reply(Refused(f"the model did not load: {explain(error)}{hint}"))
        return None
    gc.collect()
    gc.freeze()  # else each full collection walks all of the model's objects
    reply(Loaded(feeds, loaded.info.retry))
    timeout = written_count(model, "responseTimeout") or _RESPONSE_TIMEOUT
    return RowRunner(loaded, task, feeds, size, on_step=partial(signal.alarm, timeout))


def _watch_parent(parent: int, folder: Path) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    _end_as_orphan(folder)


def _end_as_orphan(folder: Path) -> None:
    """A parent that was killed, as Ray kills its actors, has left its private copy of the model behind."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # this process leads a group of its own, which holds what the handler started
