"""Markdown tables of ratios."""

from statistics import median
from typing import Any


def divide(ours: list[float], theirs: list[float]) -> list[float]:
    """Divides round by round, because the machine's speed drifts between rounds."""
    return [numerator / denominator for numerator, denominator in zip(ours, theirs, strict=False) if denominator]


def middle(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}" if ratios else ""


def spread(ratios: list[float]) -> str:
    return f"{middle(ratios)} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
