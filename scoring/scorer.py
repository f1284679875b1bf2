"""`Scorer`: the callable that users give to Ray Data's `map_batches`, or call themselves."""

import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from v2serve.archives.model_yaml import as_file
from v2serve.archives.writer import Recipe
from v2serve.server.models.machine import Machine

from .columns import ERROR, Task, to_arrow
from .local import gpu_ids
from .messages import Load, Placement
from .model_files import open_model
from .worker import Worker

AnyPath = str | os.PathLike[str]


class Scorer:
    """Takes a batch of rows, and returns it with a column for each output, and `error`.

    The options are those of `v2serve score`. The model runs in a child process, which is replaced if a row kills it.
    """

    def __init__(
        self,
        target: AnyPath,
        *,
        columns: Mapping[str, str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        prefix: str = "",
        model: AnyPath | None = None,
        config: AnyPath | Mapping[str, Any] | None = None,
        handler: str | None = None,
        model_file: AnyPath | None = None,
        extra_files: Sequence[AnyPath] = (),
        trust_remote_code: bool = False,
        model_store: AnyPath | None = None,
    ) -> None:
        self._resources = ExitStack()
        self.close = weakref.finalize(self, self._resources.close)
        scratch = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="v2serve-"))).resolve()
        recipe = Recipe(
            name="",
            handler=handler,
            model=None if model is None else os.fspath(model),
            model_file=None if model_file is None else Path(model_file),
            config=as_file(config, scratch),
            extra_files=[Path(path) for path in extra_files],
            trust_remote_code=trust_remote_code,
        )
        store = None if model_store is None else Path(model_store)
        self._model = open_model(os.fspath(target), recipe, scratch / "model", store)
        self._task = Task(columns or {}, parameters or {}, prefix)
        self._worker: Worker | None = None
        self._schema: pa.Schema | None = None

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is an Arrow table, a pandas frame, or a dict of columns."""
        if isinstance(batch, Mapping):
            batch = {name: _as_column(values) for name, values in batch.items()}
        table = pa.table(batch)
        if not len(table):
            return table
        if self._worker is None:
            self._task.check_clashes([ERROR], table.column_names)
            gpus = gpu_ids(self._model, Machine.detect().gpus)
            placement = Placement(gpus[0] if gpus else None)
            self._worker = Worker(Load(self._model, self._task, table.column_names, placement))
            self._resources.callback(self._worker.close)
        scored = self._worker.score(table, self._schema)
        if len(scored.errors) < len(table):
            self._schema = scored.schema
        return scored.table


def _as_column(values: Any) -> Any:
    return to_arrow(values) if isinstance(values, np.ndarray) and values.ndim > 1 else values
