"""The front, and its two engines. The front's process never imports torch."""
