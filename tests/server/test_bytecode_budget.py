"""What a request costs in Python bytecodes, which unlike a time does not drift with the machine."""

import sys

import pytest

from benchmarks.bytecodes.counting import counted_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other versions of Python compile to other bytecodes"),
]

# With 32 clients, each request with an id and values of its own: the most for the front, and for the worker.
BUDGETS = {"binary": (1550, 1200), "json": (1550, 1500), "grpc": (1850, 1200)}


@pytest.fixture(scope="module")
def count():
    with counted_server() as count:
        yield count


@pytest.mark.parametrize("protocol", BUDGETS)
def test_a_request_stays_within_its_budget(count, protocol):
    counted = count(protocol, 32)
    for role, budget in zip(("front", "worker"), BUDGETS[protocol], strict=True):
        assert 100 < counted[role].total() <= budget, counted[role].most_common(20)
