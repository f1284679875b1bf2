import json
import os
import zipfile

import pytest
import yaml

from support import MODELS
from support.packing import pack, v2serve
from v2serve.archives import writer
from v2serve.archives.errors import ArchiveError
from v2serve.archives.model_yaml import read_checked_yaml
from v2serve.archives.reader import unpack

HEAD = "from v2serve.handlers import Handler, Spec\nclass Mine(Handler):\n    inputs = {'x': Spec('FP32', [-1])}\n"
FORWARD = "    def forward(self, batch): return batch['x']\n"


def test_the_archive_is_standard_and_has_a_format_version(tmp_path):
    with zipfile.ZipFile(pack(tmp_path / "store", "words", "words.py", {"batchSize": 4}, version="2.1")) as archive:
        model = json.loads(archive.read("MAR-INF/MANIFEST.json"))["model"]
        assert model == {
            "modelName": "words",
            "modelVersion": "2.1",
            "handler": "v2serve_entry.py",
            "configFile": "model-config.yaml",
        }
        assert yaml.safe_load(archive.read("model-config.yaml")) == {
            "batchSize": 4,
            "maxBatchDelay": 1,
            "minWorkers": 1,
            "maxWorkers": 1,
        }
        assert json.loads(archive.read("v2serve.json")) == {
            "format": 1,
            "handler": "words.py",
            "filled_in": ["maxBatchDelay", "minWorkers", "maxWorkers"],
            "batch_multi_input": False,
        }


def test_it_overwrites_only_with_force_and_never_leaves_half_a_file(tmp_path, monkeypatch):
    recipe = writer.Recipe(name="words", handler=str(MODELS / "words.py"))
    (tmp_path / "words.mar").write_bytes(b"old")
    with pytest.raises(ArchiveError, match="--force"):
        writer.pack(recipe, tmp_path, lambda _: None)

    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", disk_full)
    with pytest.raises(ArchiveError, match="No space"):
        writer.pack(recipe, tmp_path, lambda _: None, force=True)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("words.mar", b"old")]


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"name": "../up"}, "model name"),
        ({"version": "1 0"}, "version"),
        ({"handler": "embeding"}, "did you mean embedding"),
        ({"handler": "embedding"}, "needs --model"),
        ({"handler": "absent.py"}, "absent.py: no such file"),
        ({"handler": "random.py"}, "would hide the module 'random'"),
        ({"model": "weights.pt2"}, "weights.pt2: no such file"),
        ({"extra_files": [MODELS / "words.py", MODELS / "absent"]}, "absent: no such file"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(tmp_path, recipe, words):
    with pytest.raises(ArchiveError, match=words):
        writer.pack(
            writer.Recipe(**{"name": "m", "handler": str(MODELS / "words.py"), **recipe}), tmp_path, lambda _: None
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_installed\n" + HEAD + FORWARD, "line 1: ModuleNotFoundError: No module named 'not_installed'"),
        (HEAD + FORWARD.replace("forward", "foward"), "did you mean 'forward'"),
        (HEAD + FORWARD + "    output = {}\n", "did you mean 'outputs'"),
        (HEAD + FORWARD.replace("return batch", "return bacth"), "line 4: NameError: name 'bacth'"),
        (HEAD.replace("FP32", "FLOAT") + FORWARD, "'FLOAT'"),
        (HEAD + "    def forward(self, batch)\n", "line 4: SyntaxError"),
        ("x = 1\n", "defines no handler"),
        (HEAD + FORWARD + "    def load(self): open(self.model_dir / 'w.bin')\n", "'w.bin'"),
    ],
    ids=["import", "hook", "attribute", "name", "spec", "syntax", "empty", "load"],
)
def test_a_mistake_in_the_handler_is_reported_at_pack_time(tmp_path, source, words):
    (tmp_path / "mine.py").write_text(source)
    done = v2serve("pack", "mine", "--handler", "mine.py", cwd=tmp_path)
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.rglob("*.mar"))


@pytest.mark.slow
def test_modules_beside_the_handler_come_along_whatever_the_paths_are_called(tmp_path):
    code = tmp_path / "a, [b] é*"
    (code / "parts").mkdir(parents=True)
    (code / "my-handler.py").write_text("import helper\n" + HEAD + FORWARD)
    (code / "helper.py").write_text("from parts import leaf\n")
    (code / "parts/leaf.py").touch()
    (code / "unused.py").touch()
    os.utime(code / "helper.py", (0, 0))  # older than zip can date
    done = v2serve("pack", "mine", "--handler", code / "my-handler.py", "--model-store", code / "store")
    assert done.returncode == 0, done.stderr
    names = zipfile.ZipFile(code / "store/mine.mar").namelist()
    assert sorted(name for name in names if name.endswith((".py", ".pyc"))) == [
        "helper.py",
        "my-handler.py",
        "parts/leaf.py",
        "v2serve_entry.py",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("batchsize: 4", "did you mean 'batchSize'"),
        ("max_batch_delay: 4", "did you mean 'maxBatchDelay'"),
        ("bacthing: {max_rows: 4}", "did you mean 'batching'"),
        ("batching: {max_rows: 0}", "batching.max_rows"),
        ("batching: {buckets: [8], max_rows: 4}", "above max_rows"),
        ("batchSize: many", "batchSize: expected a whole number"),
        ("batchSize: 1\nbatchSize: 2", "line 2.*repeated"),
        ("batchSize:4", "keys and values"),
        ("handler:\n\ta: 1", "line 2"),
        ("batchSize:\xa04\nfeeders: 1", "line 1 has a no-break space"),
        ("# a\nbatchSize:\xa04", "line 2 has a no-break space"),
        ("deviceType: cuda", "cpu, gpu"),
    ],
)
def test_a_mistake_in_the_yaml_is_named(tmp_path, text, words):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(ArchiveError, match=f"m.yaml.*{words}"):
        read_checked_yaml(tmp_path / "m.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(tmp_path, encoding):
    text = '---\r\n# café\r\nbatchSize: "8"\r\ndeviceType: GPU\r\nhandler:\r\nmine: {a: 1}\r\n---\r\n'
    (tmp_path / "m.yaml").write_bytes(text.encode(encoding))
    assert read_checked_yaml(tmp_path / "m.yaml") == {"batchSize": 8, "deviceType": "gpu", "mine": {"a": 1}}


def link():
    member = zipfile.ZipInfo("link")
    member.external_attr = 0o120777 << 16
    return member


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"/etc/x": ""}, "leaves"),
        ({"a\\..\\..\\x": ""}, "leaves"),
        ({link(): "/etc"}, "symbolic link"),
        ({"a": ""}, "no MAR-INF"),
        ({"MAR-INF/MANIFEST.json": "[]"}, "damaged"),
        ({"MAR-INF/MANIFEST.json": '{"model": {"handler": "h.py", "configFile": "../x"}}'}, "leaves"),
        (
            {"MAR-INF/MANIFEST.json": '{"model": {"handler": "v2serve_entry.py"}}', "v2serve.json": '{"format": 2}'},
            "upgrade",
        ),
    ],
)
def test_a_bad_archive_is_refused_by_name(tmp_path, members, words):
    with zipfile.ZipFile(tmp_path / "bad.mar", "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    with pytest.raises(ArchiveError, match=f"bad.mar: .*{words}"):
        unpack(tmp_path / "bad.mar", tmp_path / "out")


def test_a_flipped_bit_is_noticed(tmp_path):
    archive = pack(tmp_path / "store", "words", "words.py")
    archive.write_bytes(archive.read_bytes().replace(b"class Words", b"class Wards"))
    with pytest.raises(ArchiveError, match=r"words\.mar: the archive is damaged"):
        unpack(archive, tmp_path / "out")


@pytest.mark.slow
def test_the_handler_is_checked_with_its_requirements_which_stay_out_of_this_environment(tmp_path):
    with zipfile.ZipFile(tmp_path / "factor-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("factor.py", "FACTOR = 7\n")
        wheel.writestr("factor-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: factor\nVersion: 1\n")
        wheel.writestr("factor-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("factor-1.dist-info/RECORD", "")
    (tmp_path / "h.py").write_text(f"import factor\nassert factor.FACTOR == 7\n{HEAD}{FORWARD}")
    (tmp_path / "good.txt").write_text(f"--no-index\r\n{wheel.filename}\r\n", encoding="utf-16")
    (tmp_path / "bad.txt").write_text("--no-index\nfactor\n")
    done = v2serve("pack", "m", "--handler", "h.py", "--requirements", "good.txt", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(tmp_path / "model_store/m.mar") as archive:
        assert "requirements.txt" in archive.namelist() and "factor.py" not in archive.namelist()
    done = v2serve("pack", "n", "--handler", "h.py", "--requirements", "bad.txt", cwd=tmp_path)
    assert done.returncode == 1 and "No matching distribution found for factor" in done.stderr
