"""What a process tells the front of its work."""

import os
import time

from v2serve.envelopes.stats import WindowStats, active_stats

from .messages import Message, Recorded, Stats

# The front takes a process that holds work for hung once it has been silent for this and the model's responseTimeout.
BEAT_SECONDS = 0.1
# The values of a handler's metrics since the last report.
recorded: list[Recorded] = []
os.register_at_fork(after_in_child=recorded.clear)


class Report:
    def __init__(self) -> None:
        self.stats = WindowStats()
        self._sent_at = time.monotonic()
        active_stats.set(self.stats)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= BEAT_SECONDS

    def take(self, with_metrics: bool = True) -> Message:
        """Not `with_metrics` in the middle of a call: if that fails it is run, and counted, again."""
        values = recorded[:] if with_metrics else []
        del recorded[: len(values)]
        stats, self._sent_at = self.stats, time.monotonic()
        message = Stats(stats.seconds, stats.forwards, stats.first_chunks, stats.later_chunks, values)
        stats.seconds, stats.forwards, stats.first_chunks, stats.later_chunks = {}, [], [], []
        return message

    def rest(self) -> None:
        """It has just been given work, from which the front counts anew."""
        self._sent_at = time.monotonic()
