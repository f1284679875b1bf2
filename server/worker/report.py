"""What a process tells the front of its work."""

import math
import os
import time
from collections.abc import Callable

from v2serve.envelopes.stats import BatchStats
from v2serve.server.ipc.messages import BEAT_SECONDS, Recorded, Stats

_GPU_POLL_SECONDS = 1
# The values of a handler's metrics since the last report.
recorded: list[Recorded] = []
os.register_at_fork(after_in_child=recorded.clear)


class Report:
    def __init__(self, gpu_bytes: Callable[[], dict[str, int] | None] | None = None) -> None:
        self._gpu_bytes, self._gpu_seen_at = gpu_bytes, -math.inf
        self.stats = BatchStats()
        self._sent_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= BEAT_SECONDS

    def take(self, with_metrics: bool = True) -> Stats:
        """Leave out the handler's metrics in the middle of a call: if that call is retried, they would count twice."""
        values = recorded[:] if with_metrics else []
        del recorded[: len(values)]
        stats, self._sent_at = self.stats, time.monotonic()
        gpu_bytes = None
        if self._gpu_bytes and self._sent_at - self._gpu_seen_at >= _GPU_POLL_SECONDS:
            gpu_bytes, self._gpu_seen_at = self._gpu_bytes(), self._sent_at
        message = Stats(stats.seconds, stats.forwards, stats.first_chunks, stats.later_chunks, values, gpu_bytes)
        if stats.tokens:
            message.tokens, stats.tokens = stats.tokens, {}
        stats.seconds, stats.forwards, stats.first_chunks, stats.later_chunks = {}, [], [], []
        return message

    def restart_clock(self) -> None:
        """The front counts silence from when an idle process is given work, so the beat starts then too."""
        self._sent_at = time.monotonic()
