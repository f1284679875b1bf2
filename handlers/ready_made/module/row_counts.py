"""Finds the batch sizes that a model takes. A request must not fail alone and succeed in a batch."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

_SIZES_TRIED = 128
_SECONDS_OF_FAILURES = 5


@torch.inference_mode()
def accepted_rows(run: Callable[[int], Mapping[str, Any]], least: int, most: int) -> Sequence[int]:
    """`run` calls the model on so many made-up rows. The first three sizes that work show the rule."""
    found: list[int] = []
    wasted = 0.0
    for rows in range(least, min(least + _SIZES_TRIED, most + 1)):
        if len(found) == 3 or wasted > _SECONDS_OF_FAILURES or (found and rows > 3 * found[0] + 2):
            break
        started = time.monotonic()
        with suppress(Exception):  # a squeeze() takes the rows' axis from a lone row, with no error
            if all(len(value) == rows for value in run(rows).values()):
                found.append(rows)
                continue
        wasted += time.monotonic() - started
    if len(found) == 3 and found[2] - found[1] == found[1] - found[0]:
        return range(found[0], most + 1, found[1] - found[0])
    return found or range(least, most + 1)  # if none works, the made-up values are at fault
