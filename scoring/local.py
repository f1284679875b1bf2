"""Scores on this machine: a worker for each share of the cores, or a few for each GPU."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import pyarrow as pa

from v2serve.archives.reader import UnpackedModel
from v2serve.common.settings import whole_numbers, word
from v2serve.server.models.machine import Machine

from .chunking import Span
from .columns import Task
from .errors import ScoreError
from .messages import Load, Placement
from .model_files import model_files, written_count
from .source import Source
from .worker import Scored, Worker

_PROCESS_BYTES, _GENERATION_CACHE_BYTES = 600 << 20, 2 << 30
# While one worker prepares rows, another keeps the GPU busy. Each holds a copy of the weights, so they must be small.
_WORKERS_PER_GPU, _MAX_SHARED_GPU_BYTES = 4, 2 << 30


class LocalBackend:
    def __init__(self, model: UnpackedModel, task: Task, source: Source, workers: int | None) -> None:
        machine = Machine.detect()
        if machine.gpu_problem and word(model.settings.get("deviceType")) == "gpu":
            raise ScoreError(f"the model has deviceType: gpu, but the GPU cannot be used: {machine.gpu_problem}")
        gpus = gpu_ids(model, machine.gpus)
        self.on_gpu = bool(gpus)
        self.workers = workers or worker_count(model, machine.cores, machine.memory, len(gpus))
        self._source = source
        self._threads = ThreadPoolExecutor(self.workers)
        self._all: list[Worker] = []
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for index in range(self.workers):
            placement = Placement(gpus[index % len(gpus)] if gpus else None, max(1, machine.cores // self.workers))
            self._all.append(Worker(Load(model, task, source.schema.names, placement)))
            self._idle.put(self._all[-1])

    def score(self, span: Span) -> Iterator[Scored]:
        """Yields the chunks in their order. Only a few are read ahead, so memory does not grow with the table."""
        running: deque[Future[Scored]] = deque()
        for chunk in self._source.chunks(span.start, span.stop, lambda: span.size.rows):
            running.append(self._threads.submit(self._score_chunk, chunk, span))
            while running and (running[0].done() or len(running) > 2 * self.workers):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.close()

    def _score_chunk(self, chunk: pa.Table, span: Span) -> Scored:
        worker = self._idle.get()
        try:
            return worker.score(chunk, span.schema, span.max_crashes)
        finally:
            self._idle.put(worker)


def gpu_ids(model: UnpackedModel, available: int) -> list[int]:
    if not available or word(model.settings.get("deviceType")) == "cpu":
        return []
    wanted = whole_numbers(model.settings.get("deviceIds") or list(range(available)))
    if not wanted or max(wanted) >= available:
        raise ScoreError(f"deviceIds is {model.settings['deviceIds']!r}, but there are {available} GPUs")
    return list(wanted)


def worker_count(model: UnpackedModel, cores: int, memory: int, gpus: int) -> int:
    """On a CPU, workers of one thread are fastest. Where memory holds fewer, the spare cores become their threads."""
    weights = sum(file.stat().st_size for file in model_files(model).values())
    generates = model.info.handler == "generation"
    needed = 2 * weights + _PROCESS_BYTES + (_GENERATION_CACHE_BYTES if generates else 0)
    most = max(1, min(cores, memory // 2 // needed, written_count(model, "maxWorkers") or cores))
    if not gpus:
        return max(range(1, most + 1), key=lambda count: (count * (cores // count), count))
    # A user's handler may take all of a GPU's memory, whatever the size of its files.
    may_share = not generates and 0 < weights <= _MAX_SHARED_GPU_BYTES and not model.info.handler.endswith(".py")
    return gpus * max(1, min(most // gpus, _WORKERS_PER_GPU if may_share else 1))
