"""A loader whose models have no processes, for tests of the catalogue and of the memory budget."""

import asyncio
import json
import zipfile
from collections import Counter
from types import SimpleNamespace

from v2serve.envelopes.messages import ModelInfo
from v2serve.server.ipc.messages import Done
from v2serve.server.models.loader import Prepared
from v2serve.server.models.memory_use import Measurement, ModelUse
from v2serve.server.models.model_sizes import Files
from v2serve.server.pool.backend import Deployment, LoadError, ModelPlan, WorkerState

MB = 10**6


def put(folder, name, version, file=None):
    (folder / "store").mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / "store" / (file or f"{name}-{version}.mar"), "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": {"modelName": name, "modelVersion": version}}))


class PlayedPool:
    """It answers with its model's name and version, after it has awaited `work`, if the model has any."""

    ready, has_lasting_work, waiting, queued = True, False, 0, 0

    def __init__(self, loader, deployment):
        self._loader, self.deployment, self.settings = loader, deployment, deployment.model.settings
        self.info = ModelInfo(uses=self.settings.get("uses", []))
        self.size = self.settings.get("size", MB)
        self.workers = [WorkerState(slot, 0, True, 0, gpu) for slot, gpu in enumerate(deployment.plan.gpu_ids)]
        self._tasks = {}
        loader.running.add(self)

    def submit(self, ticket):
        async def answer():
            await self.settings.get("work", asyncio.sleep)(0)
            ticket.future.set_result(Done(0, 200, f"{self.deployment.name} {self.deployment.model.version}".encode()))

        assert self in self._loader.running
        self._tasks[ticket] = asyncio.create_task(answer())

    def cancel(self, ticket):
        self._tasks[ticket].cancel()

    async def scale(self, count):
        if count == 13:
            raise LoadError("out of memory")
        self.workers = self.workers[:1] * count

    def end_lasting_work(self, cause):
        pass

    async def close(self):
        for task in self._tasks.values():
            task.cancel()
        self._loader.running.discard(self)


class PlayedLoader:
    gpus, parallel_loads = 0, 2

    def __init__(self, settings=None, **memory_limits):
        """`settings` are each model's YAML, with its `size`, the size of its `files`, its `gpu`, and its hooks."""
        self.settings, self.memory_limits = settings or {}, {"cpu": 10**12, **memory_limits}
        self.running, self.loads, self.peak = set(), Counter(), 0

    async def prepare(self, source, metrics):
        await asyncio.sleep(0)
        if "broken" in source.path.name:
            raise LoadError("it is broken")
        settings = self.settings.get(source.name, {})
        count = source.overrides.get("workers_each") or source.initial_workers or 1
        count = count if source.workers is None else source.workers
        gpus = [settings["gpu"]] if "gpu" in settings else []
        plan = ModelPlan([], 0, 1, source.overrides.get("batchSize", 1), 1, 0, 64, 1, 1, None, gpus).with_workers(count)
        if not count:
            return plan
        model = SimpleNamespace(version=source.version, settings=settings, info=SimpleNamespace(handler="h.py"))
        files = Files(source.name, settings.get("files", 0), settings.get("files", 0))
        return Prepared(Deployment(source.name, model, plan, metrics, None, None), source.path / "none", files)

    async def start(self, deployment):
        self.loads[deployment.name] += 1
        if "load" in deployment.model.settings:
            await deployment.model.settings["load"](deployment)
        pool = PlayedPool(self, deployment)
        self.peak = max(self.peak, sum(each.size for each in self.running))
        return pool

    async def measure(self, pools):
        sizes = [getattr(pool, "size", 0) for pool in pools]
        # No process has a size of -1 GB, so each model is measured again at every chance.
        return Measurement(0, [ModelUse(size, size, [], -1000 * MB) for size in sizes], 0)
