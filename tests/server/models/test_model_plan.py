"""How a model's settings and the machine decide its workers, threads and batches."""

import shutil

import pytest

from support.packing import pack
from support.plans import plan_for
from v2serve.archives.reader import unpack
from v2serve.archives.upload import list_in_config
from v2serve.server.config.server_config import ServerConfig, read_server_config
from v2serve.server.models.machine import Machine
from v2serve.server.models.store import Source, Store

GB = 1 << 30


def plan(tmp_path, settings=None, machine=(8, 64 * GB, 0), overrides=None, **config):
    archive = pack(tmp_path / "store", "m", "words.py", settings)
    source = Source("m", "1.0", archive, overrides=overrides or {})
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    return plan_for(unpack(archive, tmp_path / "out"), source, ServerConfig(**config), Machine(*machine), None)


@pytest.mark.parametrize(
    ("machine", "settings", "gpu_ids", "threads"),
    [
        ((1, 64 * GB, 0), None, [None], 1),
        ((2, 64 * GB, 0), None, [None] * 2, 1),
        ((6, 64 * GB, 0), None, [None] * 3, 2),
        ((64, 64 * GB, 0), None, [None] * 4, 16),
        ((8, 1 * GB, 0), None, [None], 8),
        ((8, 64 * GB, 0), {"minWorkers": 1}, [None], 8),
        ((8, 64 * GB, 2), None, [0, 1], 4),
        ((8, 64 * GB, 2), {"minWorkers": 4}, [0, 1, 0, 1], 2),
        ((8, 64 * GB, 4), {"deviceIds": [3]}, [3], 8),
        ((2, 64 * GB, 2), {"deviceType": "cpu"}, [None] * 2, 1),
    ],
)
def test_workers_and_threads(tmp_path, monkeypatch, machine, settings, gpu_ids, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    planned = plan(tmp_path, settings, machine)
    assert (planned.gpu_ids, planned.threads) == (gpu_ids, threads)


@pytest.mark.parametrize(
    ("handler", "machine", "settings", "feeders", "batch_size"),
    [
        ("image", (16, 64 * GB, 1), None, 14, 128),
        ("image", (16, 64 * GB, 4), {"batchSize": 8}, 2, 8),
        ("image", (64, 64 * GB, 1), None, 16, 128),
        ("image", (2, 64 * GB, 1), None, 0, 32),
        ("image", (16, 64 * GB, 1), {"feeders": 0}, 0, 32),
        ("image", (16, 64 * GB, 0), None, 0, 32),
        ("words.py", (16, 64 * GB, 1), None, 0, 32),
        ("words.py", (2, 64 * GB, 0), {"feeders": 3}, 3, 32),
    ],
)
def test_only_ready_made_handlers_on_a_gpu_get_feeders_unasked(
    tmp_path, handler, machine, settings, feeders, batch_size
):
    (tmp_path / "model").mkdir()
    archive = pack(tmp_path / "store", "m", handler, settings, model=str(tmp_path / "model"))
    source = Source("m", "1.0", archive)
    planned = plan_for(unpack(archive, tmp_path / "out"), source, ServerConfig(), Machine(*machine), None)
    assert (planned.feeders, planned.batch_size) == (feeders, batch_size)


@pytest.mark.parametrize(
    ("handler", "settings", "precision"),
    [("generation", None, "auto"), ("generation", {"precision": "fp32"}, "fp32"), ("embedding", None, None)],
)
def test_pack_writes_auto_precision_for_generation(tmp_path, handler, settings, precision):
    (tmp_path / "model").mkdir()
    archive = pack(tmp_path / "store", "m", handler, settings, model=str(tmp_path / "model"))
    assert unpack(archive, tmp_path / "out").settings.get("precision") == precision


def test_a_gpus_batch_has_room_for_many_large_requests(tmp_path):
    images_as_json = 3_100_000
    assert plan(tmp_path).batch_bytes // images_as_json == 2
    assert plan(tmp_path, machine=(8, 64 * GB, 1)).batch_bytes // images_as_json >= 32


def test_only_a_delay_that_the_user_wrote_is_kept_and_torchserves_precedence_holds(tmp_path):
    assert (plan(tmp_path).delay_ms, plan(tmp_path).batch_size) == (0, 32)
    defaults = {"m": {"1.0": {"maxBatchDelay": 7, "batchSize": 3}}}
    planned = plan(tmp_path, {"maxBatchDelay": 50}, model_defaults=defaults)
    assert (planned.delay_ms, planned.batch_size) == (50, 3)
    assert plan(tmp_path, {"maxBatchDelay": 50}, overrides={"maxBatchDelay": 9}).delay_ms == 9


def test_an_upload_folder_lists_each_model_and_adds_no_delay(tmp_path):
    for name in ("first", "m"):
        listed = list_in_config(tmp_path / "up", pack(tmp_path / "up/model-store", name, "words.py"))
    assert Store(tmp_path / "up").config_file == listed
    first, second = read_server_config(listed, in_store=True).named
    assert (first.file, second.file) == ("first.mar", "m.mar")
    planned = plan(tmp_path, overrides=second.overrides)
    assert (planned.delay_ms, len(planned.gpu_ids)) == (0, 4)
