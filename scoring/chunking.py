"""A chunk is the rows that one worker gets at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from .worker import Scored

_SECONDS, _MAX_ROWS = 1, 16384
_MIN_CPU_ROWS, _MIN_GPU_ROWS = 32, 1024
_MAX_CPU_BYTES, _MAX_GPU_BYTES = 4 << 20, 64 << 20


@dataclass
class ChunkSize:
    """A chunk takes about a second, but has enough rows to fill the batches, and few enough to fit in memory."""

    rows: int
    input_row_bytes: int
    workers: int
    on_gpu: bool

    def learn(self, last: Scored, rows_left: int) -> None:
        count = len(last.table)
        least, room = (_MIN_GPU_ROWS, _MAX_GPU_BYTES) if self.on_gpu else (_MIN_CPU_ROWS, _MAX_CPU_BYTES)
        by_time = int(count * _SECONDS / max(last.seconds, 1e-6))
        by_size = room // max(self.input_row_bytes, last.table.nbytes // count)
        share = -(-rows_left // self.workers)
        self.rows = max(1, min(max(least, min(by_time, share)), by_size, _MAX_ROWS))


class Span(NamedTuple):
    """Rows to score, and how."""

    start: int
    stop: int
    size: ChunkSize
    schema: pa.Schema | None
    max_crashes: int
