"""A model's YAML and config.properties, as people type and save them."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from devtools import released
from support.packing import archive_for_torchserve, pack
from support.plans import plan_for
from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import read_checked_yaml, read_yaml
from v2serve.archives.properties import read_properties
from v2serve.common.settings import BatchLimits
from v2serve.server.config.server_config import Counts, ServerConfig, read_server_config
from v2serve.server.models.machine import Machine
from v2serve.server.models.store import Store

COUNTS = [
    *("batchSize", "maxBatchDelay", "minWorkers", "maxWorkers", "responseTimeout", "startupTimeout"),
    *("clientTimeoutInMills", "jobQueueSize", "feeders"),
]


def checked(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    return read_checked_yaml(tmp_path / "m.yaml")


@pytest.mark.parametrize("typed", ['"10"', "' 10 '", "10.0", "1e1", "+10", "1_0"])
def test_every_number_may_be_typed_alike(tmp_path, typed):
    assert checked(tmp_path, "".join(f"{key}: {typed}\n" for key in COUNTS)) == dict.fromkeys(COUNTS, 10)
    keys = ["max_rows", "max_tokens", "forward_cost", "buckets", "length_buckets"]
    section = checked(tmp_path, "batching:\n" + "".join(f"  {key}: {typed}\n" for key in keys))["batching"]
    assert BatchLimits.parse(section) == BatchLimits(10, 10, (10,), 10, length_buckets=(10,))


@pytest.mark.parametrize("typed", ["[1, 2]", "1, 2", "1,2", "'[1, 2]'", "['1', 2.0]", "1 2"])
def test_every_list_may_be_typed_alike(tmp_path, typed):
    read = checked(tmp_path, f"deviceIds: {typed}\nbatching:\n  buckets: {typed}\n  length_buckets: {typed}")
    limits = BatchLimits.parse(read["batching"])
    assert (read["deviceIds"], limits.buckets, limits.length_buckets) == ([1, 2], (1, 2), (1, 2))


@pytest.mark.parametrize("typed", ["false", "FALSE", '"false"', "No", "'off'", "0"])
def test_every_switch_may_be_typed_alike(tmp_path, typed):
    """Each becomes a true boolean, as a handler may test it with `is`, and "false" is a true text."""
    switches = "".join(f"  {key}: {typed}\n" for key in ("retry", "interleave", "cuda_graphs"))
    read = checked(tmp_path, f"json_output: {typed}\nretry: {typed}\nbatching:\n{switches}")
    assert {repr(flag) for flag in (read["json_output"], read["retry"], *read["batching"].values())} == {"False"}


def test_every_word_may_be_typed_alike(tmp_path):
    assert checked(tmp_path, "deviceType: ' GPU'\nprecision: BF16") == {"deviceType": "gpu", "precision": "bf16"}


def test_the_archivers_yaml_is_read_as_tolerantly_as_packs(tmp_path):
    settings = {"batchSize": "8", "maxBatchDelay": 5.0, "minWorkers": "2 ", "deviceType": "GPU", "deviceIds": "1"}
    archive_for_torchserve(tmp_path / "store", "theirs", "pairs_handler.py", settings)
    pack(tmp_path / "store", "ours", "words.py", settings)
    for source in Store(tmp_path / "store").scan():
        plan = plan_for(source.open(tmp_path / source.name), source, ServerConfig(), Machine(8, 1 << 36, 2), None)
        assert (plan.batch_size, plan.delay_ms, plan.gpu_ids) == (8, 5, [1, 1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_variables_are_expanded_in_each_encoding_and_only_once(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SIZE", "7")
    monkeypatch.setenv("WHERE", "$$SIZE$$")
    text = (
        'job_queue_size=$$SIZE$$\nmodel_store=é$$WHERE$$$5\nmodels={"m": {"1": {"batchSize": $$SIZE$$}}}\nvmargs=$$NO$$'
    )
    (tmp_path / "p").write_text(text, encoding=encoding)
    read = read_server_config(tmp_path / "p")
    assert (read.counts, str(read.model_store)) == (Counts(job_queue_size=7), "é$$SIZE$$$5")
    assert read.model_defaults == {"m": {"1": {"batchSize": 7}}}


READ_AS_RELEASED = """
import json, pathlib, sys
from v2serve.archives.model_yaml import read_yaml
from v2serve.archives.properties import read_properties
results = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        results[path.name] = (read_yaml if path.suffix == ".yaml" else read_properties)(path)
    except Exception:
        pass
print(json.dumps(results))
"""
TEXTS = {
    "yaml": ["", "# é\n", "a: é\n", "---\na: [1, 2]\n---\n", "a: 日本語 🐈\n", "a: |\n  x\n  y\n", "a: 1\n...\n"],
    "properties": [
        *("", "a", "é", "a=é", "a=Ã", "k=«ß»\x85\xa0ÿþ\n", "a=日本語 🐈\n", "a=x\\\n  y\n", "a=\\", "a=1\n\x1a"),
        *("a=\\ud83d\\udc08\n", "a\\ b : c\n!d\n\x0ce\n", "a=\x00\x1b[0m\n", "# coding: cp1251\na=é\n", "+/v8=1\n"),
        "# plain\n" * 3000 + "a=é\n",
    ],
}
SAVED_AS = {
    **{name: (b"", name) for name in ("utf-8", "utf-8-sig", "latin-1", "cp1252", "shift_jis", "utf-16")},
    "utf-16-be": (b"\xfe\xff", "utf-16-be"),
    "marked-then-latin": (b"\xef\xbb\xbf# \n", "latin-1"),
}


@pytest.mark.skipif(not released.is_in_history(), reason=f"needs commit {released.COMMIT} in the clone")
def test_every_file_that_the_release_opened_reads_the_same(tmp_path):
    (files := tmp_path / "files").mkdir()
    for suffix, texts in TEXTS.items():
        for (number, text), name, end in itertools.product(enumerate(texts), SAVED_AS, ["\n", "\r\n", "\r"]):
            mark, encoding = SAVED_AS[name]
            saved = mark + text.replace("\n", end).encode(encoding, "replace")
            (files / f"{number}-{name}-{end.encode().hex()}.{suffix}").write_bytes(saved)
    environment = os.environ | released.check_out(tmp_path / "released")
    then = json.loads(subprocess.check_output([sys.executable, "-Pc", READ_AS_RELEASED, files], env=environment))
    assert len(then) > 450

    def read(name):
        try:
            return (read_yaml if name.endswith(".yaml") else read_properties)(files / name)
        except ArchiveError as error:
            return error

    assert {name: (read(name), value) for name, value in then.items() if read(name) != value} == {}
