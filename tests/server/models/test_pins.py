"""What operators' choices leave serving, live and after a restart. The loader is played, so no worker runs."""

import asyncio
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support.played_models import PlayedLoader, put
from v2serve.envelopes.errors import V2Error
from v2serve.server.api.torchserve.registry import Registry
from v2serve.server.config.server_config import listed_models
from v2serve.server.models import state_file
from v2serve.server.models.choices import Choice, Registration, Scale
from v2serve.server.models.repository import Repository
from v2serve.server.models.state_file import StateFile
from v2serve.server.models.store import Store
from v2serve.server.observe.metrics import Metrics
from v2serve.server.options import Options, StartError


class Played(PlayedLoader):
    """A server's models, with no ports and no processes."""

    def __init__(self, folder, models=None, **options):
        super().__init__()
        self.folder, self.store, self.models = folder, Store(folder / "store"), models
        options = Options(**{"model_control": True, "state_dir": folder / "state", **options})
        self.repository = Repository(self.store, Metrics(), None, options)
        self.registry = Registry(self.repository, self.store)

    def __await__(self):
        sources = self.store.named(listed_models(self.models)) if self.models else self.store.at_start()
        yield from self.repository.open(self, sources, not self.models).__await__()
        return self

    async def configure(self, name="m", versions=None, **config):
        if versions:
            config["version_policy"] = {"specific": {"versions": versions}}
        return await self.repository.load(name, {"config": json.dumps(config)} if config else {})

    async def register(self, url, name="", waits=True, **settings):
        return await self.registry.register(name, Registration(url, settings, 1), waits)

    async def settle(self, name="m"):
        async with self.repository.loading.lock(name):
            pass

    @property
    def serving(self):
        """Workers and batch size, by name and version. The default has a star."""
        found = {}
        for model in self.repository.models:
            star = "*" if model is self.repository.default_of(model.name) else ""
            found[f"{model.name} {model.version}{star}"] = (model.workers, model.plan and model.plan.batch_size)
        return found


@pytest.fixture
def folder(tmp_path):
    put(tmp_path, "m", "1.0")
    put(tmp_path, "m", "2.0")
    return tmp_path


@pytest.fixture
def run():
    with asyncio.Runner() as runner:

        async def wait(awaitable):
            return await awaitable

        yield lambda awaitable: runner.run(wait(awaitable))


PLAIN, GONE = (1, 1), (0, None)
UNPINNED = {"m 1.0": PLAIN, "m 2.0*": PLAIN}


@pytest.mark.parametrize("models", [None, "m-1.0.mar"])
@pytest.mark.parametrize("seed", range(5))
def test_after_any_calls_a_restart_serves_the_same_and_a_release_serves_as_at_first(folder, run, seed, models):
    put(folder, "m", "3.0")
    put(folder, "other", "1.0")
    draw, server = random.Random(seed), run(Played(folder, models))
    first = server.serving
    for _ in range(25):
        repository, registry = server.repository, server.registry
        name, version = draw.choice(["m", "m", "m", "other", "alias"]), draw.choice(["1.0", "2.0", "3.0"])
        model = draw.choice(repository.models or [None])
        calls = [
            (server.configure, name),
            (server.configure, name, [version[0]]),
            (repository.load, name, {"config": {"max_batch_size": draw.randint(2, 9)}}),
            (repository.load, name, {"config": {"instance_group": [{"count": 2}]}}),
            (repository.load, name, {"config": {"version_policy": {"latest": {"num_versions": 2}}}}),
            (repository.unload, name, {}),
            *[(registry.register, name, Registration(f"m-{version}.mar", {"batchSize": 7}, 1), True)] * 3,
        ]
        if model:
            calls += [(registry.set_default, model), (registry.unregister, model)] * 2
            calls += [(registry.scale, model, Scale(draw.choice([0, 3, 13]) if model.instance else 2, 20), True)] * 2
        call, *arguments = draw.choice(calls)
        with suppress(V2Error):
            run(call(*arguments))
        restarted = run(Played(folder, models))
        assert restarted.serving == server.serving, (call.__name__, arguments)
        assert len(server.running) == sum(bool(model.instance) for model in repository.models)
        server = draw.choice([server, restarted])
    for name in list(server.repository.pins.choices):
        assert run(server.repository.release(name))["released"]
    assert server.serving == run(Played(folder, models)).serving == first
    assert server.repository.pins.file.read() == {}


def test_a_new_version_stays_out_of_a_rollback_until_a_plain_load(folder, run):
    run(run(Played(folder)).configure(versions=["1"]))
    put(folder, "m", "3.0")
    server = run(Played(folder))
    assert run(server.configure(max_batch_size=4)) == {}
    assert server.serving == {"m 1.0*": (1, 4)}
    assert server.repository.pinned()["models"][0]["note"] == "this keeps out version 2.0 and 3.0"
    assert "serves only version 1.0" in run(server.configure())["released"]
    assert server.serving == run(Played(folder)).serving == {"m 1.0": PLAIN, "m 2.0": PLAIN, "m 3.0*": PLAIN}


def test_a_new_version_serves_beside_a_pinned_default(folder, run):
    server = run(Played(folder))
    run(server.registry.set_default(server.repository.find("m", "1.0")))
    put(folder, "m", "3.0")
    assert run(Played(folder)).serving == {"m 1.0*": PLAIN, "m 2.0": PLAIN, "m 3.0": PLAIN}


@pytest.mark.parametrize("is_rollback", [True, False])
def test_no_version_takes_the_place_of_a_pinned_one_that_has_gone(folder, run, is_rollback):
    server = run(Played(folder))
    default = server.repository.find("m", "1.0")
    run(server.configure(versions=["1.0"]) if is_rollback else server.registry.set_default(default))
    (folder / "store/m-1.0.mar").unlink()
    server = run(Played(folder))
    assert server.repository.ready
    with pytest.raises(V2Error, match=r"version 1\.0 is pinned, but the store no longer holds it.*v2serve release m"):
        server.repository.find("m").loaded()
    with pytest.raises(V2Error, match=r"'1\.0' is to serve"):
        run(server.configure(max_batch_size=4))
    put(folder, "m", "1.0", "back.mar")
    assert run(Played(folder)).serving["m 1.0*"] == PLAIN
    (folder / "store/back.mar").unlink()
    run(server.repository.release("m"))
    assert server.serving == run(Played(folder)).serving == {"m 2.0*": PLAIN}


def test_a_registered_file_that_now_holds_another_version_is_not_served(folder, run):
    run(run(Played(folder)).register("m-1.0.mar", "alias"))
    put(folder, "m", "5.0", "m-1.0.mar")
    server = run(Played(folder))
    assert (server.serving["alias 1.0*"], server.repository.ready) == (GONE, True)
    put(folder, "m", "1.0")
    run(server.register("m-1.0.mar", "alias"))
    assert server.serving["alias 1.0*"] == PLAIN


def test_a_call_that_does_not_wait_is_kept_before_its_reply_and_dropped_if_it_fails(folder, run):
    put(folder, "x", "1.0", "broken.mar")
    server = run(Played(folder, "m-1.0.mar"))
    file, lock = server.repository.pins.file, server.repository.loading.lock("m")
    run(lock.acquire())
    run(server.registry.scale(server.repository.find("m"), Scale(13, 13), False))
    assert file.read() == {"m": Choice(scaled={"1.0": Scale(13, 13)})}
    lock.release()
    run(server.register("broken.mar", waits=False))
    run(server.settle("m"))
    run(server.settle("x"))
    assert (file.read(), server.serving) == ({}, {"m 1.0*": PLAIN})


def test_a_load_and_a_register_that_wait_behind_an_unload_leave_one_copy_running(folder, run):
    async def race():
        server = await Played(folder)
        instance = server.repository.find("m").instance
        instance.calls = 1  # the unload waits for this request
        calls = []
        for call in (server.repository.unload("m", {}), server.configure(), server.register("m-2.0.mar")):
            calls.append(asyncio.create_task(call))
            await asyncio.sleep(0.1)
        instance.calls = 0
        *_, refusal = await asyncio.gather(*calls, return_exceptions=True)
        assert (refusal.status, server.serving, len(server.running)) == (409, UNPINNED, 2)
        await server.repository.unload("m", {})
        assert not server.running

    run(race())


def test_ncs_neither_reads_nor_writes(folder, run):
    run(run(Played(folder)).configure(versions=["1.0"]))
    server = run(Played(folder, no_config_snapshots=True))
    assert (server.serving, run(server.repository.unload("m", {}))) == (UNPINNED, {})
    assert run(Played(folder)).serving == {"m 1.0*": PLAIN}


def test_each_store_has_its_file_however_it_is_named(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    a, link, inner, b = (StateFile(tmp_path, tmp_path / path).path for path in ("a", "link", "a/model-store", "b"))
    assert a == link == inner != b


def test_two_servers_on_one_store_keep_each_others_changes(folder, run):
    one, two = run(Played(folder)), run(Played(folder))
    run(one.configure(versions=["1.0"]))
    run(two.registry.scale(two.repository.find("m", "1.0"), Scale(3, 3), True))
    assert run(Played(folder)).serving == {"m 1.0*": (3, 1)}
    file = one.repository.pins.file
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: file.change(f"n{number}", lambda _: Choice(is_unloaded=True)), range(20)))
    assert len(file.read()) == 21


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "damaged"),
        ('{"format": 1, "store": "", "mod', "damaged"),
        ("[" * 100_000, "damaged"),
        ('{"format": 0, "store": "", "models": {}}', "no format 0"),
        ('{"format": 2, "anything": []}', "format 2.*upgrade v2serve"),
        *[
            (json.dumps({"format": 1, "store": "", "models": {"m": choice}}), said)
            for choice, said in [
                ({"default": "1.0"}, "unknown field `default`"),
                ({"version_policy": {"specific": {}}}, "version_policy"),
                ({"settings": {"workers_each": "two"}}, "workers_each"),
                ({"settings": {"handler": "x"}}, "handler"),
                ({"scaled": {"1.0": {"min_workers": 10000, "max_workers": 1}}}, "min_workers"),
            ]
        ],
    ],
    ids=range(10),
)
def test_a_damaged_or_newer_file_is_refused_and_left_as_it_is(folder, run, text, said):
    running = run(Played(folder))
    path = running.repository.pins.file.path
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(StartError, match=f"{path}.*{said}.*--ncs"):
        run(Played(folder))
    assert "will not last" in run(running.repository.unload("m", {}))["warning"]
    assert path.read_text() == text


def test_a_failed_write_is_named_in_the_reply_and_made_up_for_by_the_next(folder, run):
    (folder / "state").touch()
    server = run(Played(folder))
    assert run(server.configure()) == {}  # there was nothing to keep
    assert "--state-dir" in run(server.configure(versions=["1.0"]))["warning"]
    (folder / "state").unlink()
    assert run(server.configure(max_batch_size=4)) == {}
    assert run(Played(folder)).serving == {"m 1.0*": (1, 4)}


def test_a_user_with_no_home_is_told(folder, run, monkeypatch):
    monkeypatch.setattr(state_file, "_USERS_FOLDER", None)
    assert "no home" in run(run(Played(folder, state_dir=None)).configure(versions=["1.0"]))["warning"]


def test_the_default_folder_is_never_the_scratch_folder_that_stands_in_for_a_home(tmp_path):
    code = "from v2serve.server import app; app.suit_any_user('/scratch'); import v2serve.server.models.state_file as s"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; print(s._USERS_FOLDER)"],
        env={"HOME": str(tmp_path / "absent")},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"{tmp_path}/absent/.local/state/v2serve\n", done.stderr


def test_a_state_folder_inside_the_store_is_refused(folder, run):
    with pytest.raises(StartError, match="inside the model store"):
        run(Played(folder, state_dir=folder / "store/state"))
