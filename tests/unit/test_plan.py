from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from v2serve.batching.plan import bucket_for, cut_even, cut_ragged
from v2serve.common.settings import Limits


def test_requests_that_fit_are_not_split():
    assert cut_even([3, 2, 2, 9], 4) == [
        [(0, range(3))],
        [(1, range(2)), (2, range(2))],
        [(3, range(4))],
        [(3, range(4, 8))],
        [(3, range(8, 9))],
    ]


@given(st.lists(st.integers(0, 60), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_every_row_runs_once_within_the_limits(lengths, max_rows, max_tokens, bucketed):
    limits = Limits(max_rows, max_tokens, (1, max_rows) if bucketed else ())
    forwards = cut_ragged(lengths, limits, 24)
    assert sorted(row for forward in forwards for row in forward) == list(range(len(lengths)))
    for forward in forwards:
        rows = bucket_for(len(forward), limits.buckets)
        assert rows <= max_rows
        assert rows == 1 or rows * max(lengths[row] for row in forward) <= max_tokens


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(1, 60))
def test_the_cut_is_the_cheapest_there_is(lengths, forward_cost):
    ordered = sorted(lengths)
    every_cut = [cut for count in range(len(ordered)) for cut in combinations(range(1, len(ordered)), count)]
    cheapest = min(
        sum((end - start) * ordered[end - 1] + forward_cost for start, end in pairwise([0, *cut, len(ordered)]))
        for cut in every_cut
    )
    forwards = cut_ragged(lengths, Limits(), forward_cost)
    assert sum(len(rows) * max(lengths[row] for row in rows) + forward_cost for rows in forwards) == cheapest
