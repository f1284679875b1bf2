"""Reads and writes sizes in bytes, such as 1500MB and 2Gi."""

import re

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def read_size(text: str) -> int:
    """As in Kubernetes, M and MB are powers of 1000, and Mi and MiB are powers of 1024. Raises ValueError."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError(f"expected a size like 1500MB, 1.5GB or 2Gi, got {text!r}")
    number, unit, is_binary = found.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    size: int = round(float(number) * (1024 if is_binary else 1000) ** power)
    if size < 10**6:
        raise ValueError(f"{text!r} is only {size} bytes: give a size with its unit, like 1500MB or 2Gi")
    return size


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def budget_lines(memory: dict[str, dict[str, int]]) -> list[str]:
    """Describes each device's budget, for the banner and for `v2serve status`."""
    return [
        f"Memory   {megabytes(figures['used'])} of {megabytes(figures['budget'])} on {device}"
        for device, figures in memory.items()
    ]
