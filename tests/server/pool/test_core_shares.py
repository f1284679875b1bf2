import asyncio

from v2serve.server.pool.core_shares import CoreShares


class Model:
    most_threads, is_computing, one_in = 8, False, None

    def share_cores(self, models):
        self.one_in = models


def test_cores_are_divided_among_the_models_that_stay_busy():
    models = [Model() for _ in range(3)]
    shares = CoreShares(lambda: models)

    def after(samples, *computing):
        for model in models:
            model.is_computing = models.index(model) in computing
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
