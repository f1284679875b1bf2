"""Where a waiting worker is woken."""

import os

import pytest

from v2serve.server.worker.own_core import OwnCore

pytestmark = pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores")


@pytest.fixture
def cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, two := sorted(allowed)[-2:])
    yield two
    os.sched_setaffinity(0, allowed)


def while_waiting(own):
    with own.waiting():
        return sorted(os.sched_getaffinity(0))


def test_each_worker_waits_on_its_own_core_and_then_has_all_again(cores):
    assert [while_waiting(OwnCore(index, 2)) for index in (0, 1)] == [cores[:1], cores[1:]]
    with pytest.raises(EOFError), OwnCore(0, 2).waiting():
        raise EOFError
    assert sorted(os.sched_getaffinity(0)) == cores


@pytest.mark.parametrize(("index", "workers"), [(0, 1), (2, 3), (1, 0)])
def test_with_more_or_fewer_workers_than_cores_none_is_pinned(cores, index, workers):
    assert while_waiting(OwnCore(index, workers)) == cores


def test_cores_that_were_chosen_later_are_kept(cores):
    own = OwnCore(0, 2)
    with own.waiting():
        os.sched_setaffinity(0, cores[1:])
    assert while_waiting(own) == sorted(os.sched_getaffinity(0)) == cores[1:]


def test_a_system_that_refuses_is_no_error(cores, monkeypatch):
    def refuse(*_):
        raise PermissionError

    own = OwnCore(0, 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_setaffinity", refuse)
        assert while_waiting(own) == cores
