"""Finds the batch sizes that a model takes. A request must not fail alone and be answered in company."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

_SIZES_TRIED = 128


@torch.inference_mode()
def accepted_rows(run: Callable[[int], Mapping[str, Any]], least: int, most: int) -> Sequence[int]:
    """`run` calls the model on so many made-up rows. The first three sizes that work show the rule."""

    def works(rows: int) -> bool:
        with suppress(Exception):  # a squeeze() takes the rows' axis from a lone row, with no error
            return all(len(value) == rows for value in run(rows).values())
        return False

    found = list(islice(filter(works, range(least, min(least + _SIZES_TRIED, most + 1))), 3))
    if len(found) == 3 and found[2] - found[1] == found[1] - found[0]:
        return range(found[0], most + 1, found[1] - found[0])
    return found or range(least, most + 1)  # if none works, it is the made-up values that do not
