"""One loaded model: requests in, events out. No socket, and no change to the process."""

from .engine import Engine, Progress

__all__ = ["Engine", "Progress"]
