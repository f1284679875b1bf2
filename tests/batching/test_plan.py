from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from v2serve.batching.job import Job
from v2serve.batching.plan import bucket_for, cut_ragged, round_length
from v2serve.batching.ready import ReadyRows
from v2serve.common.settings import BatchLimits


def job(lengths, form="padded", key=None):
    made = Job(None, {}, len(lengths), key)
    made.lengths, made.packed = () if form == "even" else lengths, form == "packed"
    return made


def forwards(ready, jobs):
    for item in jobs:
        ready.add(item)
    while ready.waiting:
        yield [(jobs.index(piece.job), list(piece.rows)) for piece in ready.take(False)]


def test_requests_that_fit_are_not_split_and_small_ones_pass_between_the_parts_of_a_large_one():
    assert list(forwards(ReadyRows(BatchLimits(4), 24), [job([0] * count, "even") for count in (9, 3, 2, 2)])) == [
        [(0, [0, 1, 2, 3])],
        [(1, [0, 1, 2]), (0, [4])],
        [(2, [0, 1]), (3, [0, 1])],
        [(0, [5, 6, 7, 8])],
    ]


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 60), max_size=12), st.booleans()), min_size=1, max_size=12),
    st.sampled_from(["even", "padded", "packed"]),
    st.builds(BatchLimits, st.integers(1, 9), st.integers(1, 200)),
    st.integers(1, 5),
)
def test_ready_rows_each_run_once_within_the_limits_and_in_their_own_group(requests, form, limits, max_requests):
    jobs = [job(lengths, form, key if lengths else object()) for lengths, key in requests]
    ready = ReadyRows(limits, 24)
    ready.max_requests = max_requests
    planned = list(forwards(ready, jobs))
    for index, item in enumerate(jobs):
        seen = [row for forward in planned for owner, rows in forward if owner == index for row in rows]
        assert sorted(seen) == list(range(item.rows))
    for forward in planned:
        lengths = [requests[owner][0][row] for owner, rows in forward for row in rows]
        tokens = {"even": 0, "packed": sum(lengths), "padded": len(lengths) * max(lengths, default=0)}[form]
        assert len(forward) <= max_requests and len({jobs[owner].key for owner, _ in forward}) == 1
        assert len(lengths) <= limits.max_rows and (len(lengths) == 1 or tokens <= limits.max_tokens)


@pytest.mark.parametrize("form", ["padded", "packed"])
def test_a_long_row_runs_next_however_many_short_ones_keep_coming(form):
    ready, long = ReadyRows(BatchLimits(8, 100), 24), job([90], form)
    for item in (job([2] * 8, form), long):
        ready.add(item)
    taken = []
    for _ in range(2):
        for _ in range(8):
            ready.add(job([2], form))
        taken += [piece.job for piece in ready.take(False)]
    assert long in taken


def test_rows_that_came_apart_share_a_forward_by_length():
    jobs = [job([length]) for length in (200, 3, 199, 4, 3)]
    assert list(forwards(ReadyRows(BatchLimits(), 24), jobs)) == [[(0, [0]), (2, [0])], [(1, [0]), (3, [0]), (4, [0])]]


def test_rounded_lengths_are_few_and_waste_little():
    rounded = [round_length(length) for length in range(1, 513)]
    assert len(set(rounded)) == 16
    assert all(length <= item <= max(length + 15, 1.25 * length) for length, item in enumerate(rounded, 1))


@given(st.lists(st.integers(0, 60), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_every_row_runs_once_within_the_limits(lengths, max_rows, max_tokens, bucketed):
    limits = BatchLimits(max_rows, max_tokens, (1, max_rows) if bucketed else ())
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
    forwards = cut_ragged(lengths, BatchLimits(), forward_cost)
    assert sum(len(rows) * max(lengths[row] for row in rows) + forward_cost for rows in forwards) == cheapest
