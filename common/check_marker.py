"""The file that marks a check of batching as begun. A worker writes it, and the front reads it."""

from pathlib import Path


def marker_for(model_dir: Path) -> Path:
    """Its first line is the id of the process that began the check, and its second the outcome."""
    return model_dir.with_name(f"{model_dir.name}.batch-check")


def died_in_check(model_dir: Path, pid: int) -> bool:
    marker = marker_for(model_dir)
    return marker.exists() and marker.read_text(encoding="utf-8").splitlines() == [str(pid)]
