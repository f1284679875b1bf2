"""Decides which rows share a forward. Pure functions of lengths and limits."""

from collections.abc import Sequence

import numpy as np

from v2serve.common.settings import Limits


def bucket_for(rows: int, buckets: Sequence[int]) -> int:
    return next((size for size in buckets if size >= rows), rows) if rows and buckets else rows


def row_limit(limits: Limits, width: int = 0) -> int:
    """The most rows of this width in one forward, such that rounding up to a bucket stays within the limits too."""
    most = max(1, min(limits.max_rows, limits.max_tokens // width)) if width else limits.max_rows
    return max((size for size in limits.buckets if size <= most), default=most) if limits.buckets else most


def cut_even(counts: Sequence[int], limit: int) -> list[list[tuple[int, range]]]:
    """Forwards of (request, its rows), in order. Only a request larger than the limit is run in parts."""
    forwards: list[list[tuple[int, range]]] = []
    room = -1
    for request, count in enumerate(counts):
        for start in range(0, count or 1, limit):
            rows = range(start, min(start + limit, count))
            if len(rows) > room:
                forwards.append([])
                room = limit
            forwards[-1].append((request, rows))
            room -= len(rows)
    return forwards


def cut_ragged(lengths: Sequence[int], limits: Limits, forward_cost: int) -> list[list[int]]:
    """Forwards of row indices. A forward costs its rows times its longest row, plus `forward_cost`."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    ordered = [lengths[row] for row in order]
    forwards = []
    for start, end in _cheapest_runs(ordered, forward_cost):
        while end > start:
            first = max(start, end - row_limit(limits, ordered[end - 1]))
            forwards.append(order[first:end])
            end = first
    return forwards


def _cheapest_runs(ordered: list[int], forward_cost: int) -> list[tuple[int, int]]:
    """The cheapest split of ascending lengths into runs: dynamic programming over the places where length changes."""
    if len(ordered) * ordered[-1] - sum(ordered) <= forward_cost:
        return [(0, len(ordered))]
    edges = np.concatenate([[0], np.flatnonzero(np.diff(ordered)) + 1, [len(ordered)]])
    cost = np.zeros(len(edges), np.int64)
    previous = [0] * len(edges)
    for last in range(1, len(edges)):
        options = cost[:last] + (edges[last] - edges[:last]) * ordered[edges[last] - 1]
        previous[last] = int(options.argmin())
        cost[last] = options[previous[last]] + forward_cost
    runs = []
    last = len(edges) - 1
    while last:
        runs.append((int(edges[previous[last]]), int(edges[last])))
        last = previous[last]
    return runs[::-1]
