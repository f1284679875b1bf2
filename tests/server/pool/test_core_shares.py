import asyncio
import time

import pytest

from v2serve.server.pool.core_shares import CoreShares, Sample


class Model:
    most_threads, one_in, taken = 8, None, None

    def __init__(self, **doing):
        self.doing = doing

    def sample(self):
        return Sample(**self.doing)

    def share_cores(self, models, taken):
        self.one_in, self.taken = models, taken


def test_cores_are_divided_among_the_models_that_stay_busy():
    models = [Model() for _ in range(3)]
    shares = CoreShares(lambda: models)

    def after(samples, *computing):
        for model in models:
            model.doing = {"is_computing": models.index(model) in computing}
        for _ in range(samples):
            shares.update()
        return [model.one_in for model in models]

    async def play():
        assert after(1) == [1, 1, 1]
        assert after(3, 0) == [1, 2, 2]
        assert after(1, 0, 1) == [1, 2, 2]
        assert after(2, 0, 1) == [2, 2, 3]
        assert after(2, 1) == [2, 2, 3]
        assert after(10, 1) == [2, 1, 2]
        del models[1]
        assert after(1) == [1, 1]

    asyncio.run(play())


SHORT_BATCHES = {"cpu_seconds": 0.025, "batches": 10}
LONG_BATCHES = {"is_computing": True, "cpu_seconds": 0.1, "batches": 1}


@pytest.mark.parametrize(
    ("doing", "one_in", "taken"),
    [
        ([SHORT_BATCHES, SHORT_BATCHES, SHORT_BATCHES], [3, 3, 3], [0.8, 0.8, 0.8]),
        ([SHORT_BATCHES, {}], [1, 2], [0, 0]),
        ([SHORT_BATCHES, LONG_BATCHES], [2, 2], [1.3, 0]),
        ([SHORT_BATCHES, SHORT_BATCHES | {"is_sleeping": True}], [2, 2], [0.55, 0]),
        ([LONG_BATCHES, {"cpu_seconds": 0.002, "batches": 10}], [1, 2], [0, 1.3]),
    ],
    ids=["a chain", "a lone model", "long batches", "a handler that sleeps", "a trickle"],
)
def test_short_batches_count_as_busy_and_stay_whole_when_others_use_the_cores(monkeypatch, doing, one_in, taken):
    monkeypatch.setattr(time, "process_time", iter([0.03 * sample for sample in range(12)]).__next__)
    models = [Model(**each) for each in doing]
    shares = CoreShares(lambda: models)

    async def play():
        for _ in range(10):
            shares.update()

    asyncio.run(play())
    assert [model.one_in for model in models] == one_in
    assert [model.taken for model in models] == pytest.approx(taken)
