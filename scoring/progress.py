"""Tells how far a run is: on one line of a terminal, or in a log every few seconds."""

import sys
import time
from datetime import timedelta

_LOG_SECONDS = 5


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self.done = done
        self.rate = 0.0
        """Rows a second, with the model's load left out."""
        self._total = total
        self._counted = 0
        self._started_at = self._shown_at = 0.0
        self._is_terminal = sys.stderr.isatty()

    def restart_clock(self) -> None:
        self._counted = 0

    def advance(self, rows: int, seconds: float) -> None:
        """The clock starts `seconds` before the first chunk's end, which is when its worker had loaded."""
        now = time.monotonic()
        if not self._counted:
            self._started_at = now - seconds
        self.done += rows
        self._counted += rows
        self.rate = self._counted / max(now - self._started_at, 1e-6)
        if self._is_terminal or now - self._shown_at > _LOG_SECONDS:
            self._shown_at = now
            left = timedelta(seconds=round((self._total - self.done) / self.rate))
            share = self.done * 100 // self._total
            line = f"{self.done:,} of {self._total:,} rows ({share}%), {self.rate:,.1f} rows/s, {left} left"
            print(f"\r{line}\033[K" if self._is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._is_terminal:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
