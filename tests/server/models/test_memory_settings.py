"""Sizes on the command line, the YAML's keys for unloading, and the estimate from a model's files."""

import math
from dataclasses import replace

import pytest

from support.packing import pack
from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import check_servable, read_checked_yaml
from v2serve.archives.reader import unpack
from v2serve.common.settings import Unloading
from v2serve.common.sizes import read_size
from v2serve.server.models.model_sizes import Files, ModelSizes, survey
from v2serve.server.pool.backend import ModelPlan


def test_sizes():
    expected = {"1500MB": 15 * 10**8, "1.5g": 15 * 10**8, "2Gi": 2 << 30, " 512 MiB\r": 512 << 20, "2000000": 2 * 10**6}
    assert {text: read_size(text) for text in expected} == expected
    for text in ("1500", "1,5GB", "80%", "-1GB", "", "2 gigs"):
        with pytest.raises(ValueError, match="like 1500MB"):
            read_size(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("idleTimeout: '300'", Unloading(False, 300)),
        ("idleTimeout: 0\nkeepLoaded: Yes", Unloading(True, math.inf)),
        ("idleTimeout: 5m", "expected a number of seconds"),
        ("idleTimeout: true", "expected a number of seconds"),
        ("idleTimeout: -1", "expected a number of seconds"),
        ("idle_timeout: 5", "did you mean 'idleTimeout'"),
        ("idleTimeout: 5\nkeepLoaded: true", "contradict each other"),
    ],
)
def test_the_yamls_keys(tmp_path, text, expected):
    (tmp_path / "m.yaml").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(ArchiveError, match=expected):
            read_checked_yaml(tmp_path / "m.yaml")
    else:
        assert Unloading.parse(read_checked_yaml(tmp_path / "m.yaml")) == expected


def test_a_misspelt_key_is_refused_in_an_archive_that_pack_did_not_check():
    with pytest.raises(ValueError, match="spell it keepLoaded"):
        check_servable({"keep_loaded": True})


def test_workers_that_may_not_share_are_estimated_with_a_copy_each():
    files, shared = Files("", 1000, 1000), ModelPlan([None] * 3, 0, 1, 1, 1, 0, 1, 1, 1, None)
    apart = replace(shared, shares_weights=False)
    assert ModelSizes.estimate(files, apart).need - ModelSizes.estimate(files, shared).need == {"cpu": 4000}


def test_weights_in_two_formats_count_once_and_an_edit_is_noticed(tmp_path):
    model = unpack(pack(tmp_path / "store", "m", "echo.py"), tmp_path / "m")
    for name, size in {"1.safetensors": 300_000, "2.safetensors": 200_000, "all.bin": 400_000}.items():
        (model.folder / name).write_bytes(bytes(size))
    before = survey("m", model)
    assert (before.weights, before.least_weights) == (500_000, 400_000) and survey("m", model) == before
    (model.folder / "echo.py").write_text((model.folder / "echo.py").read_text().swapcase())
    assert survey("m", model).digest != before.digest
