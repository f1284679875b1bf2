"""Runs images of several sizes with no padding, which would change their answers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array


def run_by_size(run: Callable[..., Any], rows: Iterable[Mapping[str, Array]], device: torch.device) -> list[Any]:
    """Each row holds one image's arguments for `run`, which is called once for all rows of the same shapes."""
    groups: dict[object, dict[int, Mapping[str, Array]]] = defaultdict(dict)
    for index, row in enumerate(rows):
        groups[tuple(array.shape for array in row.values())][index] = row
    results: dict[int, Any] = {}
    for group in groups.values():
        alike = list(group.values())
        stacked = {name: torch.from_numpy(np.stack([row[name] for row in alike])).to(device) for name in alike[0]}
        results.update(zip(group, run(**stacked), strict=True))
    return [results[index] for index in range(len(results))]
