"""Decides which rows share the next forward. Pure functions of lengths and limits.

The requests are given in the order of their turns. The first one's first row is always chosen, so none starves.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

from v2serve.common.settings import BatchLimits


def bucket_for(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, size)] if buckets and 0 < size <= buckets[-1] else size


def round_width(length: int) -> int:
    """Rounds the width of padded rows for a graph. A coarser step could pass the last position that a model has."""
    return -(-length // 16) * 16


def round_length(length: int) -> int:
    """Rounds the sum of packed rows: to a multiple of 16, and from 128 on to one of four sizes in each doubling."""
    step = 1 << max(4, length.bit_length() - 3)
    return -(-length // step) * step


def row_limit(limits: BatchLimits, width: int = 0) -> int:
    """The most rows of this width in one forward, such that rounding up to a bucket stays within the limits too."""
    most = max(1, min(limits.max_rows, limits.max_tokens // width)) if width else limits.max_rows
    if limits.buckets and limits.buckets[0] <= most:
        return limits.buckets[bisect_right(limits.buckets, most) - 1]
    return most


def take_packed(requests: Iterable[Iterable[int]], limits: BatchLimits, max_requests: int) -> list[tuple[int, int]]:
    """Plans a forward that costs the sum of its lengths. Returns each chosen request, with its number of rows."""
    taken: list[tuple[int, int]] = []
    rows, tokens = row_limit(limits), limits.max_tokens
    for request, lengths in enumerate(requests):
        count = 0
        for length in lengths:
            if count == rows or (length > tokens and (taken or count)):
                break
            count, tokens = count + 1, tokens - length
        if count:
            taken.append((request, count))
            rows -= count
            if not rows or tokens <= 0 or len(taken) == max_requests:
                break
    return taken


def take_padded(
    requests: Sequence[Sequence[int]], limits: BatchLimits, max_requests: int, forward_cost: int
) -> list[tuple[int, list[int]]]:
    """Plans the cheapest forwards for all these rows, and returns the one that holds the first row.

    The result has each chosen request, with the places of its chosen rows.
    """
    places = [(request, place) for request, lengths in enumerate(requests) for place in range(len(lengths))]
    forwards = cut_ragged([length for lengths in requests for length in lengths], limits, forward_cost)
    taken: dict[int, list[int]] = {}
    for index in sorted(next(forward for forward in forwards if 0 in forward)):
        request, place = places[index]
        taken.setdefault(request, []).append(place)
    return list(taken.items())[:max_requests]


def cut_ragged(lengths: Sequence[int], limits: BatchLimits, forward_cost: int) -> list[list[int]]:
    """Groups the rows' indices into forwards. A forward costs its rows times its longest row, plus `forward_cost`."""
    # Forwards are cut from the long end. Of equal rows the earlier stand there, and so are in the full ones.
    order = sorted(range(len(lengths) - 1, -1, -1), key=lengths.__getitem__)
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
