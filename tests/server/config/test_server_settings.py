"""config.properties, the store's layouts, the machine, and how they settle into workers."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import ROOT
from support.packing import pack
from support.plans import plan_for
from v2serve.archives.errors import ArchiveError
from v2serve.archives.properties import format_properties, read_properties
from v2serve.archives.reader import unpack
from v2serve.archives.upload import list_in_config
from v2serve.server.config.server_config import Counts, NamedModel, ServerConfig, read_server_config
from v2serve.server.models.machine import Machine
from v2serve.server.models.store import Source, Store
from v2serve.server.options import Options, StartError
from v2serve.server.pool.java.process import BUFFER_FLAGS
from v2serve.server.startup.addresses import choose_addresses

GB = 1 << 30


def test_javas_syntax(tmp_path):
    text = "# a \\\n! b\n a = 1\nb:2\r\nc 3\rd=x\\\n   y\ne=\\u00e9\\t\\\\\nf\\ g\\==h=i\nbare\na=last\\"
    (tmp_path / "p").write_bytes(text.encode())
    properties = read_properties(tmp_path / "p")
    assert properties == {"a": "last", "b": "2", "c": "3", "d": "xy", "e": "é\t\\", "f g=": "h=i", "bare": ""}
    properties["#"] = " two\nlines 🐈"
    (tmp_path / "p").write_text(format_properties(properties))
    assert read_properties(tmp_path / "p") == properties


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@settings(max_examples=40)
@given(st.text("aé ßñx", max_size=12).map(str.strip), st.sampled_from([0, 1, 2000]))
def test_properties_in_each_encoding_that_editors_save(tmp_path, encoding, value, lines):
    (tmp_path / "p").write_bytes(("# plain\r\n" * lines + f"key={value}\r\n").encode(encoding))
    assert read_properties(tmp_path / "p") == {"key": value}


@pytest.mark.parametrize("value", ["aЯa", "a°a", "a日aa"])
def test_utf_8_is_never_taken_for_latin_1(tmp_path, value):
    (tmp_path / "p").write_text(f"k={value}\n", encoding="utf-8")
    assert read_properties(tmp_path / "p") == {"k": value}


@given(st.dictionaries(st.text("a:\\ =#é", min_size=1), st.text("a:\\ =#é\n")))
def test_properties_are_read_as_they_were_written(tmp_path, properties):
    (tmp_path / "p").write_text(format_properties(properties), encoding="ascii")
    assert read_properties(tmp_path / "p") == properties


def test_variables_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "9000")
    monkeypatch.setenv("WHERE", "a\\1")
    read = config(tmp_path, "inference_address=http://127.0.0.1:$$PORT$$\nmodel_store=$$WHERE$$/$$PORT$$")
    assert (read.ports, str(read.model_store)) == ({"http": 9000}, "a\\1/9000")


@pytest.mark.parametrize(
    ("line", "role"),
    [
        ("metrics_address=unix:/tmp/m", "metrics"),
        ("management_address=unix:/tmp/m", "management"),
        ("grpc_inference_port=x", "grpc"),
        ("inference_address=h", "http"),
    ],
)
def test_an_address_that_cannot_be_used_matters_only_if_no_flag_replaces_it(tmp_path, line, role):
    with pytest.raises(StartError, match=f"{line.partition('=')[0]}.*--{role}-port"):
        choose_addresses(Options(), config(tmp_path, line))
    assert choose_addresses(Options(**{f"{role}_port": 5}), config(tmp_path, line))[0][role].port == 5


def test_torchserves_default_ports_are_served(tmp_path):
    addresses, management = choose_addresses(Options(), ServerConfig())
    assert sorted(own.port for own in addresses.values()) == [7070, 8080, 8081, 8082]
    assert "grpc" in management.roles


def config(tmp_path, text):
    (tmp_path / "config.properties").write_text(text)
    return read_server_config(tmp_path / "config.properties")


def test_load_models_and_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TS_JOB_QUEUE_SIZE", "7")
    read = config(tmp_path, "load_models=a.mar, b=c.mar\njob_queue_size=5 \n")
    assert (read.named, read.counts) == ([NamedModel("a.mar"), NamedModel("c.mar", "b")], Counts(job_queue_size=5))
    assert config(tmp_path, "enable_envvars_config=true\njob_queue_size=5").counts == Counts(job_queue_size=7)
    assert (config(tmp_path, "load_models=ALL").named, config(tmp_path, "load_models=standalone").named) == (None, [])


@pytest.mark.parametrize(
    "line",
    [
        "job_queue_size=ten",
        "model_snapshot={",
        "model_snapshot=[]",
        'models={"a": {"1": {"batchSize": "x"}}}',
        "job_queue_size=$$NO_SUCH_VARIABLE$$",
    ],
)
def test_a_bad_value_names_its_key(tmp_path, line):
    with pytest.raises(ArchiveError, match=f"config.properties: {line.partition('=')[0]}"):
        config(tmp_path, line)


def test_the_top_level_config():
    read = read_server_config(ROOT / "config.properties")
    assert set(read.hosts.values()) == {"127.0.0.1"}
    assert read.ports == {"http": 8080, "management": 8081, "grpc": 7070, "metrics": 8082}


def test_the_top_level_config_gives_java_the_engines_flags():
    assert read_properties(ROOT / "config.properties")["vmargs"].split() == list(BUFFER_FLAGS)


def test_kserves_sample_config_has_its_places_ignored(shared):
    read = read_server_config(shared / "samples/kserve_config.properties", in_store=True)
    assert (read.hosts, read.ports, read.model_store, read.counts) == ({}, {}, None, Counts(job_queue_size=10))
    assert [(m.name, m.file, m.overrides["batchSize"]) for m in read.named] == [("mnist", "mnist.mar", 2)]
    assert "inference_address" in read.ignored


def test_the_stores_layouts(tmp_path):
    archive = pack(tmp_path / "mount/model-store", "words", "words.py")

    def names(path):
        return [source.name for source in Store(path).scan()]

    assert names(tmp_path / "mount") == names(archive.parent) == names(archive) == ["words"]
    many = tmp_path / "many"
    zipfile.ZipFile(archive).extractall(many / "unpacked")
    shutil.copytree(tmp_path / "mount", many / "by-agent")
    (many / "linked.mar").symlink_to(archive)
    shutil.copy(archive, many / "words.mar")
    (many / "empty").mkdir()
    (many / "README.md").touch()
    assert names(many) == ["by-agent", "linked", "unpacked", "words"]
    assert (names(many / "unpacked"), names(many / "empty")) == (["words"], [])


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
    ("handler", "machine", "settings", "feeders", "window"),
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
def test_only_ready_made_handlers_on_a_gpu_get_feeders_unasked(tmp_path, handler, machine, settings, feeders, window):
    (tmp_path / "model").mkdir()
    archive = pack(tmp_path / "store", "m", handler, settings, model=str(tmp_path / "model"))
    source = Source("m", "1.0", archive)
    planned = plan_for(unpack(archive, tmp_path / "out"), source, ServerConfig(), Machine(*machine), None)
    assert (planned.feeders, planned.window) == (feeders, window)


@pytest.mark.parametrize(
    ("handler", "settings", "precision"),
    [("generation", None, "auto"), ("generation", {"precision": "fp32"}, "fp32"), ("embedding", None, None)],
)
def test_pack_writes_auto_precision_for_generation(tmp_path, handler, settings, precision):
    (tmp_path / "model").mkdir()
    archive = pack(tmp_path / "store", "m", handler, settings, model=str(tmp_path / "model"))
    assert unpack(archive, tmp_path / "out").settings.get("precision") == precision


def test_a_gpus_window_has_room_for_many_large_requests(tmp_path):
    images_as_json = 3_100_000
    assert plan(tmp_path).window_bytes // images_as_json == 2
    assert plan(tmp_path, machine=(8, 64 * GB, 1)).window_bytes // images_as_json >= 32


def test_only_a_delay_that_the_user_wrote_is_kept_and_torchserves_precedence_holds(tmp_path):
    assert (plan(tmp_path).delay_ms, plan(tmp_path).window) == (0, 32)
    defaults = {"m": {"1.0": {"maxBatchDelay": 7, "batchSize": 3}}}
    planned = plan(tmp_path, {"maxBatchDelay": 50}, model_defaults=defaults)
    assert (planned.delay_ms, planned.window) == (50, 3)
    assert plan(tmp_path, {"maxBatchDelay": 50}, overrides={"maxBatchDelay": 9}).delay_ms == 9


def test_an_upload_folder_lists_each_model_and_adds_no_delay(tmp_path):
    for name in ("first", "m"):
        listed = list_in_config(tmp_path / "up", pack(tmp_path / "up/model-store", name, "words.py"))
    assert Store(tmp_path / "up").config_file == listed
    first, second = read_server_config(listed, in_store=True).named
    assert (first.file, second.file) == ("first.mar", "m.mar")
    planned = plan(tmp_path, overrides=second.overrides)
    assert (planned.delay_ms, len(planned.gpu_ids)) == (0, 4)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": str(GB)}, 2),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000", "pod/memory.max": str(GB)}, 1),
        ("0::/", {"cpu.max": "max 100000", "memory.max": str(GB)}, 64),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(GB),
            },
            3,
        ),
    ],
)
def test_the_containers_limits_count_not_the_nodes(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    machine = Machine.detect(tmp_path)
    assert (machine.cores, machine.memory) == (cores, GB)


def test_the_committed_descriptor_is_the_proto_files(tmp_path):
    command = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-Ienvelopes/codecs",
        f"--descriptor_set_out={tmp_path}/d",
        "inference.proto",
        "torchserve.proto",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "d").read_bytes() == (ROOT / "envelopes/codecs/inference.desc").read_bytes()
