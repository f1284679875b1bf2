"""The front, its workers and its two backends. The front's process never imports torch."""
