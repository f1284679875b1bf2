"""Loading on demand, with a played loader: no process runs."""

import asyncio
import time
from functools import wraps
from types import SimpleNamespace

import pytest
import torch

from support.affine import Affine
from support.played_models import MB, PlayedLoader, put
from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.runtime.placement import gpu_bytes
from v2serve.server.api.torchserve.registry import Registry
from v2serve.server.ipc.messages import Recorded
from v2serve.server.models import budget
from v2serve.server.models.choices import Scale
from v2serve.server.models.repository import Repository
from v2serve.server.models.store import Store
from v2serve.server.observe.metrics import Metrics
from v2serve.server.options import Options
from v2serve.server.pool.backend import LoadError
from v2serve.server.pool.ticket import Ticket
from v2serve.server.worker.report import Report

BIG = {"size": 600 * MB, "files": 300 * MB}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(budget, "MIN_TURN_SECONDS", 0.03)


def in_a_loop(test):
    @wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 60))

    return run


class Played(PlayedLoader):
    def __init__(self, folder, limits=None, **settings):
        super().__init__(settings, **{"cpu": 1000 * MB, **(limits or {})})
        for name in settings:
            put(folder, name, "1.0")
        self.store, self.metrics = Store(folder / "store"), Metrics()
        options = Options(model_control=True, state_dir=folder / "state")
        self.repository = Repository(self.store, self.metrics, None, options)

    def __await__(self):
        yield from self.repository.open(self, self.store.at_start()).__await__()
        return self

    async def ask(self, name, seconds=1e6):
        now = time.monotonic()
        ticket = Ticket("rest", {}, [b""], 0, None, RequestId(), now, deadline=now + seconds)
        return (await self.repository.find(name).submit(ticket)).body.decode()

    async def refusal(self, *arguments):
        with pytest.raises(V2Error) as raised:
            await self.ask(*arguments)
        return raised.value

    @property
    def loaded(self):
        return sorted(pool.deployment.name for pool in self.running)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def gate():
    """Returns an event, and a hook that waits for it."""
    event = asyncio.Event()
    return event, lambda _: event.wait()


@in_a_loop
async def test_callers_of_a_cold_model_share_one_load_while_others_answer(tmp_path):
    opened, wait = gate()
    server = await Played(tmp_path, a=BIG, b=BIG | {"load": wait}, kept={"keepLoaded": True})
    assert server.loaded == ["a", "kept"] and server.repository.ready and server.repository.find("b").ready
    callers = [asyncio.create_task(server.ask("b")) for _ in range(70)]
    await until(lambda: server.loads["b"])
    assert await server.ask("kept") == "kept 1.0"
    callers.pop(0).cancel()
    await asyncio.sleep(0.01)
    assert (await server.refusal("b", 0.01)).kind is Kind.DEADLINE
    opened.set()
    replies = await asyncio.gather(*callers, return_exceptions=True)
    assert replies[:63] == ["b 1.0"] * 63 and all("queue of model 'b' is full" in str(r) for r in replies[63:])
    assert (server.loaded, server.loads["b"], server.peak) == (["b", "kept"], 1, 601 * MB)


@in_a_loop
async def test_a_restart_remembers_what_each_model_took(tmp_path):
    models = {"a": {"size": 600 * MB}, "b": {"size": 5 * MB}, "c": {"size": 600 * MB}, "huge": {"size": 1200 * MB}}
    first = await Played(tmp_path, **models)
    await first.ask("c")
    await asyncio.gather(first.ask("huge"), return_exceptions=True)
    await first.repository.close()
    second = await Played(tmp_path, **models)
    assert second.peak == 605 * MB and "huge" not in second.loads
    assert "it needs 1200 MB, but the budget is 1000 MB" in (await second.refusal("huge")).message


@in_a_loop
async def test_files_that_can_never_fit_are_not_loaded(tmp_path):
    server = await Played(tmp_path, huge={"files": 2000 * MB})
    assert "needs 2000 MB by its files, but the budget is 1000 MB" in server.repository.find("huge").reason
    assert not server.loads


@in_a_loop
async def test_a_failed_load_on_demand_is_told_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr("v2serve.server.models.residency.back_off", lambda failures: 0.2)
    failures = ["no disk"]

    async def load(deployment):
        if failures:
            raise LoadError(failures.pop())

    server = await Played(tmp_path, a=BIG, b=BIG | {"load": load})
    assert (await server.refusal("b")).message == "model 'b' is not ready: it did not load: no disk"
    assert server.repository.ready and not server.repository.find("b").ready
    await until(lambda: server.repository.find("b").ready)
    assert await server.ask("b") == "b 1.0"


@in_a_loop
async def test_an_idle_model_is_unloaded_but_not_one_with_a_request(tmp_path):
    done, work = gate()
    server = await Played(tmp_path, busy={"idleTimeout": 0.1, "work": work}, idle={"idleTimeout": "0.1"})
    asking = asyncio.create_task(server.ask("busy"))
    await until(lambda: server.loaded == ["busy"])
    done.set()
    assert (await asking, await server.ask("idle")) == ("busy 1.0", "idle 1.0")
    assert server.metrics.of("idle", "1.0").evictions == {"memory": 0, "idle": 1}


@in_a_loop
async def test_a_request_that_lasting_work_keeps_out_is_told_why(tmp_path):
    server = await Played(tmp_path, a=BIG, b=BIG | {"batching": {"max_wait": 1}})
    (pool,) = server.running
    pool.has_lasting_work = True
    long_open = SimpleNamespace(home=server.repository.find("a").instance, began_at=time.monotonic() - 100)
    server.repository.sessions_of("a").table.open["id"] = long_open
    waiting = asyncio.create_task(server.refusal("b"))
    assert await server.ask("a") == "a 1.0"
    assert "no room for 1 s (batching.max_wait)" in (await waiting).message
    assert "a (in use) takes 600 MB" in waiting.result().message
    pool.has_lasting_work = False
    assert await server.ask("b") == "b 1.0"


@in_a_loop
async def test_what_an_operator_unloads_stays_unloaded_and_leaves_no_metrics(tmp_path):
    server = await Played(tmp_path, gone=BIG, never=BIG | {"load": gate()[1]})
    server.metrics.torchserve.record("gone", [Recorded("counter", "Calls", {"ModelName": "gone"}, 1)])
    assert b'Calls{ModelName="gone"' in server.metrics.text()
    waiting = asyncio.create_task(server.refusal("never"))
    await until(lambda: server.loads["never"])
    for name in ("never", "gone"):
        await server.repository.unload(name, {})
        assert (await server.refusal(name)).kind is Kind.NOT_FOUND
    assert "it was unloaded" in (await waiting).message
    assert not server.running and not any(name in server.metrics.text() for name in (b'"gone"', b'"never"'))


@in_a_loop
async def test_a_reload_with_no_room_for_both_copies_loses_no_request(tmp_path):
    server = await Played(tmp_path, m=BIG)
    put(tmp_path, "m", "2.0", "m-1.0.mar")
    loading, replies = asyncio.create_task(server.repository.load("m", {})), []
    while not loading.done():
        replies += await asyncio.gather(server.ask("m"), server.ask("m"))
    assert replies == sorted(replies) and await server.ask("m") == "m 2.0" and server.peak == 600 * MB
    assert b'version="1.0"' not in server.metrics.text()


@in_a_loop
async def test_scaling_makes_room_and_outlasts_an_eviction(tmp_path):
    server = await Played(tmp_path, a={"size": 400 * MB}, b={"size": 560 * MB}, c={"size": 700 * MB})
    await server.ask("a"), await server.ask("b")
    await Registry(server.repository, server.store).scale(server.repository.find("a"), Scale(3, 3), waits=True)
    assert server.loaded == ["a"]
    await server.ask("c"), await server.ask("a")
    assert [len(pool.workers) for pool in server.running] == [3]


@in_a_loop
async def test_busy_pipelines_get_their_cold_models_and_give_way_to_others(tmp_path):
    async def chain(_):
        await server.ask("first"), await server.ask("second")

    async def keep_asking(name):
        return [await server.ask(name) for _ in range(3)]

    pipeline = {"size": 100 * MB, "uses": ["first", "second/1"], "work": chain}
    server = await Played(tmp_path, chain=pipeline, first=BIG, second=BIG, whole={"size": 950 * MB, "files": 500 * MB})
    assert server.repository.find("chain").ready
    names = ["chain", "whole", "chain"]
    assert await asyncio.gather(*map(keep_asking, names)) == [[f"{name} 1.0"] * 3 for name in names]
    assert server.peak <= 1000 * MB


@in_a_loop
async def test_a_pipeline_is_ready_when_its_models_are(tmp_path):
    server = await Played(tmp_path, p={"uses": ["m"]}, m={}, x={"uses": ["y"]}, y={"uses": ["x"]})
    assert server.repository.find("p").ready and "x -> y -> x" in server.repository.find("x").reason
    await server.repository.unload("m", {})
    assert "it uses 'm', which is not ready: no model named 'm'" in server.repository.find("p").reason


@in_a_loop
async def test_the_server_stays_ready_when_a_pipelines_model_fails_to_load_on_demand(tmp_path):
    async def load(_):
        raise LoadError("no luck")

    server = await Played(tmp_path, a=BIG, b=BIG | {"load": load}, p={"uses": ["b"]})
    assert "no luck" in (await server.refusal("b")).message
    assert "no luck" in server.repository.find("p").reason and server.repository.ready


@in_a_loop
async def test_each_gpu_has_a_budget(tmp_path, stand_in, monkeypatch):
    """A byte on the stand-in counts as 10 MB, so the weights of each model take 640 MB."""

    async def load(deployment):
        handler = Affine()
        context = SimpleNamespace(system_properties={"gpu_id": 0}, model_yaml_config={})
        handler.initialize(context)
        for reading in ("memory_allocated", "memory_reserved"):
            monkeypatch.setattr(torch.cuda, reading, lambda gpu_id: handler.weight.nbytes * 10 * MB)
        deployment.metrics.gpu_bytes[0] = Report(lambda: gpu_bytes(0)).take().gpu_bytes

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu_id: (0, 0))
    limits = {"cpu": 10**12, "cuda:0": 1500 * MB, "cuda:1": 1500 * MB, "cuda:2": 1000 * MB}
    gpus = {"a": 1, "b": 0, "c": 0, "d": 2}
    server = await Played(tmp_path, limits, **{name: {"gpu": gpu, "load": load} for name, gpu in gpus.items()})
    for name, expected in (("b", ["a", "b"]), ("c", ["a", "c"])):
        assert (await server.ask(name), server.loaded) == (f"{name} 1.0", expected)
    assert server.repository.memory["cuda:0"] == {"budget": 1500 * MB, "used": 1140 * MB}
    refusal = "it needs 1140 MB on cuda:2, but the budget is 1000 MB: raise --max-gpu-memory"
    assert refusal in (await server.refusal("d")).message
