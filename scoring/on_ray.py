"""Scores on a Ray cluster, through Ray Data. Only this machine reads the input and writes the parts."""

import logging
import os
import pickle
import socket
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data

from v2serve.archives.reader import UnpackedModel
from v2serve.common.settings import word

from .chunking import Span
from .columns import Task, deserialize, serialize
from .errors import ScoreError
from .local import worker_count
from .messages import Load, Placement
from .model_files import model_files
from .source import Source
from .worker import Scored, Worker

_PIECE_BYTES = 32 << 20
_MAX_TRIES_WITHOUT_PROGRESS = 4
# Ray takes some seconds to notice that a node has died. Until then it would plan actors for that node.
_SECONDS_BEFORE_RETRY = 3

ShippedFiles = dict[str, list[Any]]
"""Each of the model's files, as references to its pieces in Ray's object store."""


class RayBackend:
    def __init__(
        self,
        address: str,
        model: UnpackedModel,
        task: Task,
        source: Source,
        workers: int | None,
        say: Callable[[str], None],
    ) -> None:
        _connect(address)
        self._model, self._task, self._source = model, task, source
        self._wanted_workers, self._say = workers, say
        self._files = {name: list(_put_pieces(file)) for name, file in model_files(model).items()}
        self._plan()

    def score(self, span: Span) -> Iterator[Scored]:
        """When a node is lost, the rows that have not come back are planned again for the nodes that are left.

        Ray's own retry would wait for ever to restart an actor on a cluster that no longer has room for it.
        """
        tries = 0
        while span.start < span.stop:
            try:
                for scored in self._run(span):
                    span, tries = span._replace(start=span.start + len(scored.table)), 0
                    yield scored
            except (ray.exceptions.RayError, _NodeLost) as error:
                tries += 1
                reason = str(error).strip().rpartition("\n")[2]
                if tries == _MAX_TRIES_WITHOUT_PROGRESS:
                    raise ScoreError(f"Ray failed {tries} times in a row: {error}") from None
                self._say(f"Ray lost a worker, so the run goes on from row {span.start + 1:,}: {reason}")
                time.sleep(_SECONDS_BEFORE_RETRY)
                self._plan()

    def close(self) -> None:
        ray.shutdown()

    def _plan(self) -> None:
        """Plans an actor for each GPU, or else for each share of the cores. A share must fit on every node."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        self.on_gpu = gpus > 0 and word(self._model.settings.get("deviceType")) != "cpu"
        nodes = [node for node in nodes if node.get("CPU", 0) >= 1 and (node.get("GPU") or not self.on_gpu)]
        if not nodes:
            raise ScoreError("the Ray cluster has no node with a CPU to work on")
        if self.on_gpu:
            self._cores = min(int(node["CPU"] // node["GPU"]) for node in nodes)
            fitting = gpus
        else:
            smallest = min(nodes, key=lambda node: node["CPU"])
            cores = int(smallest["CPU"])
            self._cores = cores // worker_count(self._model, cores, int(smallest.get("memory", 0)), 0)
            fitting = sum(int(node["CPU"]) // self._cores for node in nodes)
        self.workers = min(self._wanted_workers or fitting, fitting)

    def _run(self, span: Span) -> Iterator[Scored]:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # a chunk is one of Ray's rows, and must not wait for others to fill a block
        context.enable_progress_bars = context.print_on_execution_start = False
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        placement = Placement(0 if self.on_gpu else None, max(1, self._cores))
        order = Load(self._model, self._task, self._source.schema.names, placement)
        chunk_count = -(-(span.stop - span.start) // span.size.rows)
        chunks = ray.data.from_items([0]).map_batches(
            _read_chunks, fn_args=(self._source, span), batch_size=None, num_cpus=0, label_selector=here
        )
        results = chunks.map_batches(
            _Actor,
            fn_constructor_args=(order, self._files, span),
            compute=ray.data.ActorPoolStrategy(size=min(self.workers, chunk_count), max_tasks_in_flight_per_actor=2),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=self._cores,
            num_gpus=int(self.on_gpu),
            max_restarts=0,
        )
        start = span.start
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in block.to_pylist():
                if row["refusal"]:
                    raise ScoreError(row["refusal"])
                if row["start"] != start:
                    raise _NodeLost(f"row {start + 1} did not come back")
                scored: Scored = pickle.loads(row["chunk"])
                start += len(scored.table)
                yield scored
        if start < span.stop:
            raise _NodeLost(f"row {start + 1} did not come back")


class _NodeLost(Exception):
    pass


class _Actor:
    def __init__(self, order: Load, files: ShippedFiles, span: Span) -> None:
        self._span = span
        self._scratch = tempfile.TemporaryDirectory(prefix="v2serve-")
        folder = Path(self._scratch.name, "model").resolve()
        for name, pieces in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.writelines(map(ray.get, pieces))
        self._worker = Worker(order._replace(model=replace(order.model, folder=folder)))

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for row in block.to_pylist():
            if not row["refusal"]:
                try:
                    scored = self._worker.score(deserialize(row["chunk"]), self._span.schema, self._span.max_crashes)
                    row["chunk"] = pickle.dumps(scored)
                except ScoreError as error:
                    row["refusal"] = str(error)
            yield _block(**row)

    def __del__(self) -> None:
        self._worker.close()
        self._scratch.cleanup()


def _read_chunks(_: object, source: Source, span: Span) -> Iterator[pa.Table]:
    source.enter_home()
    start = span.start
    try:
        for chunk in source.chunks(span.start, span.stop, lambda: span.size.rows):
            yield _block(start, serialize(chunk), "")
            start += len(chunk)
    except ScoreError as error:
        yield _block(start, b"", str(error))


def _block(start: int, chunk: bytes, refusal: str) -> pa.Table:
    """A refusal travels as a value, as Ray would bury an exception's message in its own tracebacks."""
    return pa.table({"start": [start], "chunk": pa.array([chunk], pa.large_binary()), "refusal": [refusal]})


def _put_pieces(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream:
        yield from map(ray.put, iter(lambda: stream.read(_PIECE_BYTES), b""))


def _connect(address: str) -> None:
    """Only these two forms are passed on. With others, such as `local`, Ray would start a cluster of its own."""
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and "://" not in host):
        raise ScoreError(
            f"--ray {address}: expected the HOST:PORT of a running cluster's head, or auto. "
            "Run the command on one of the cluster's nodes"
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if os.environ.get("RAY_ADDRESS") == "local":  # `auto` would follow it
        del os.environ["RAY_ADDRESS"]
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise ScoreError(f"--ray {address}: no Ray cluster can be joined there, and none is started: {error}") from None
    # `max_restarts` has no named parameter yet, which is why the extra stops below Ray 2.64.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
