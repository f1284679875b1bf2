"""Which YAML a model gets, and which files go into its archive."""

import zipfile
from pathlib import Path

import pytest
import yaml

from v2serve.archives import writer
from v2serve.archives.errors import ArchiveError
from v2serve.common.archive_info import BATCH_CHECK_FILE
from v2serve.server.dev.target import Target

TEN, TWO = "handler: {scale: 10}", "handler: {scale: 2}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"code/h.py": "", "model/w.pt": ""})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def packed(check=lambda _: None, **recipe):
    """The archive's files, and what `pack` said."""
    said = []
    recipe = writer.Recipe(**{"name": "m", "handler": "code/h.py"} | recipe)
    with zipfile.ZipFile(writer.pack(recipe, Path("store"), check, True, said.append)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}, "\n".join(said)


@pytest.mark.parametrize(
    ("files", "recipe", "words"),
    [
        ({"code/model-config.yaml": TEN}, {}, "using the settings in code/model-config.yaml"),
        ({"model/model-config.yaml": TEN}, {"handler": None, "model": "model/w.pt"}, "in model/model-config.yaml"),
        ({"code/model-config.yaml": TEN, "model/model-config.yaml": TEN}, {"model": "model"}, "using the settings"),
        ({"code/model-config.yaml": TEN}, {"extra_files": [Path("code/model-config.yaml")]}, "using the settings"),
        ({"code/model-config.yaml": "[", "my.yaml": TEN}, {"config": Path("my.yaml")}, "--config outranks it"),
        ({"code/model_config.yml": TEN}, {"config": Path("code/model_config.yml")}, ""),
    ],
)
def test_the_yaml_that_is_applied(files, recipe, words):
    write(files)
    archived, said = packed(**recipe)
    assert yaml.safe_load(archived["model-config.yaml"])["handler"] == {"scale": 10}
    assert words in said


@pytest.mark.parametrize(
    ("files", "recipe"),
    [
        ({"code/model-config.yaml": TEN, "model/model-config.yaml": TWO}, {"model": "model"}),
        ({"code/model-config.yaml": TEN, "model/model-config.yaml": TWO}, {"model": "model/w.pt"}),
        ({"code/model-config.yaml": TEN, "model-config.yaml": TWO}, {"extra_files": [Path("model-config.yaml")]}),
        ({"code/model-config.yaml": TEN, "code/model-config.yml": TWO}, {}),
        ({"code/model_config.yaml": TEN}, {}),
        ({"model/Model-Config.YML": TEN}, {"model": "model"}),
    ],
)
def test_an_unclear_yaml_is_refused(files, recipe):
    write(files)
    with pytest.raises(ArchiveError, match="--config") as refusal:
        packed(**recipe)
    assert all(name in str(refusal.value) for name in files)


def test_serve_applies_and_watches_the_yaml_beside_the_handler(tmp_path):
    target = Target("m", tmp_path / "code/h.py", writer.Recipe(name="m", handler="code/h.py"), True)
    assert "handler" not in target.source().open(tmp_path / "first").settings
    before = target.snapshot()
    write({"code/model-config.yaml": TEN})
    assert target.snapshot().keys() - before.keys() == {tmp_path / "code/model-config.yaml"}
    assert target.source().open(tmp_path / "second").settings["handler"] == {"scale": 10}


def test_only_the_checks_own_record_is_packed():
    write({f"model/{BATCH_CHECK_FILE}": "forged", BATCH_CHECK_FILE: "forged"})
    recipe = {"model": "model", "extra_files": [Path(BATCH_CHECK_FILE)]}
    assert BATCH_CHECK_FILE not in packed(**recipe)[0]

    def check(folder):
        write({folder / BATCH_CHECK_FILE: "checked", folder / "cache/litter": ""})

    archived, _ = packed(check, **recipe)
    assert archived[BATCH_CHECK_FILE] == "checked"
    assert "cache/litter" not in archived


def test_each_file_is_packed_or_named():
    kept = {"model/data/MANIFEST.json": "1", "model/__MACOSX/a": "2", "model/b.pyc": "3"}
    left = ["model/.env", "model/old.mar", "model/key_file.json", "code/labels.txt", "code/vocab.txt"]
    write(kept | dict.fromkeys(left, "x") | {"inner.mar": "4", "code/h.py": "NAME = 'vocab.txt'"})
    archived, said = packed(model="model", extra_files=[Path("inner.mar")])
    assert [archived[name.removeprefix("model/")] for name in (*kept, "inner.mar")] == ["1", "2", "3", "4"]
    for name in left:
        assert name in said
        assert Path(name).name not in archived


def test_trust_is_recorded_only_where_it_is_given():
    assert "trust" not in packed()[0]["v2serve.json"]
    assert '"trust_remote_code": true' in packed(trust_remote_code=True)[0]["v2serve.json"]
