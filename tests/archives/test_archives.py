"""What goes into an archive, the forms that it comes in, and what a store makes of them."""

import io
import json
import random
import shutil
import tarfile
import zipfile

import pytest
from typer.testing import CliRunner

from support import MODELS
from support.packing import archive_for_torchserve, pack
from v2serve.archives import writer
from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import peek, unpack
from v2serve.archives.upload import list_in_config
from v2serve.cli.main import app
from v2serve.server.config.server_config import read_server_config
from v2serve.server.models.store import Store

WORDS = (MODELS / "words.py").read_text()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def packed_files(archive):
    ours = ("MAR-INF/", "v2serve", "model-config.yaml")
    return sorted(name for name in zipfile.ZipFile(archive).namelist() if not name.startswith(ours))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """`v2serve pack` in `tmp_path`, without the check that imports torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("v2serve.cli.pack._check", lambda folder, load: None)
    return lambda *words: CliRunner().invoke(app, ["pack", *map(str, words)], catch_exceptions=False).stdout


@pytest.mark.parametrize("form", ["default", "tgz", "no-archive", "zip-store"])
def test_each_format_of_the_archiver_opens_to_the_same_files(tmp_path, form):
    write(tmp_path, {"w.bin": "weights", "more/deep/a.json": "[1]"})
    options = {"serialized_file": str(tmp_path / "w.bin"), "extra_files": str(tmp_path / "more")}
    archive_for_torchserve(
        tmp_path / "store", "m", "pairs_handler.py", {"batchSize": 3}, "2.5", archive_format=form, **options
    )
    (source,) = Store(tmp_path / "store").scan()
    assert (source.name, source.version, Store(tmp_path / "store").skipped([source])) == ("m", "2.5", [])
    assert Store(source.path).scan() == [source]
    model = source.open(tmp_path / "out")
    assert (model.info.handler, model.settings, model.version) == ("pairs_handler.py", {"batchSize": 3}, "2.5")
    assert [(model.folder / name).read_text() for name in ("w.bin", "deep/a.json")] == ["weights", "[1]"]


def member(name, kind=tarfile.REGTYPE, target=""):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, target
    return made


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (member("../x"), "leaves"),
        (member("m/x", tarfile.SYMTYPE, "../../y"), "symbolic link"),
        (member("m/x", tarfile.LNKTYPE, "../y"), "leaves"),
        (member("m/x", tarfile.LNKTYPE, "m/absent"), "damaged"),
        (member("m/x", tarfile.FIFOTYPE), "not a file"),
        (member("m/x"), "no MAR-INF"),
    ],
)
def test_a_bad_tar_is_refused_by_name(tmp_path, bad, words):
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as archive:
        archive.addfile(bad, io.BytesIO())
    with pytest.raises(ArchiveError, match=f"bad.tar.gz: .*{words}"):
        unpack(tmp_path / "bad.tar.gz", tmp_path / "out")


@pytest.mark.parametrize("damage", ["cut short", "a flipped bit", "not gzip"])
def test_a_damaged_tar_is_listed_and_then_refused(tmp_path, damage):
    (weights := tmp_path / "w.bin").write_bytes(random.Random(0).randbytes(200_000))
    archive = archive_for_torchserve(
        tmp_path / "store", "m", "pairs_handler.py", archive_format="tgz", serialized_file=str(weights)
    )
    whole = archive.read_bytes()
    flipped = whole[:90_000] + bytes([whole[90_000] ^ 1]) + whole[90_001:]
    archive.write_bytes({"cut short": whole[:90_000], "a flipped bit": flipped, "not gzip": b"<html>"}[damage])
    (source,) = Store(archive.parent).scan()
    assert source.name == "m"
    with pytest.raises(ArchiveError, match=r"m\.tar\.gz: the archive is damaged"):
        source.open(tmp_path / "out")


def test_whatever_is_skipped_is_named_with_the_reason(tmp_path):
    store = tmp_path / "top/model-store"
    for form in ("default", "tgz", "no-archive"):
        archive_for_torchserve(store, "m", "pairs_handler.py", archive_format=form)
    pack(store / "words", "words", "words.py")
    shutil.copy(store / "m.mar", store / "words/other.mar")
    shutil.copy(store / "m.mar", store.parent / "stray.mar")
    write(store, {"flow.war": "", "m.zip": "", "notes/a.txt": "", "words/w.pt": "", "../config/config.properties": ""})
    (store / "gone").symlink_to("nowhere")
    (store / "lost+found").mkdir()
    sources = Store(store.parent).scan()
    assert [(source.name, source.path.name) for source in sources] == [("m", "m.mar"), ("words", "words.mar")]
    assert Store(store.parent).skipped(sources) == [
        "top/model-store/flow.war (as on TorchServe, a workflow is served once it is registered, with POST /workflows)",
        "top/model-store/gone (a link to nothing)",
        "top/model-store/m (m.mar has the same name and version)",
        "top/model-store/m.tar.gz (m.mar has the same name and version)",
        "top/model-store/m.zip (not a .mar or a .tar.gz)",
        "top/model-store/notes (it has no MAR-INF/MANIFEST.json, nor a model's config.json)",
        "top/model-store/words/other.mar (its folder holds another model)",
        "top/model-store/words/w.pt (not a .mar or a .tar.gz)",
        "top/stray.mar (only what is in model-store/ beside it is served)",
    ]
    assert Store(store / "m.zip").skipped([]) == ["m.zip (not a .mar or a .tar.gz)"]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["a.json,b.json"], ["a.json", "b.json"]),
        (["a.json, sub/c.txt,"], ["a.json", "c.txt"]),
        (["a.json", "b.json,sub"], ["a.json", "b.json", "sub/c.txt"]),
        (["?.json"], ["a.json", "b.json"]),
        (["x,y.txt"], ["x,y.txt"]),
        (["[1].txt,a.json"], ["[1].txt", "a.json"]),
    ],
)
def test_extra_files_in_the_archivers_spelling(tmp_path, command, given, names):
    write(
        tmp_path, dict.fromkeys(["a.json", "b.json", "sub/c.txt", "x,y.txt", "[1].txt", "1.txt"], "") | {"z.py": WORDS}
    )
    command("m", "--handler", "z.py", *(f"--extra-files={path}" for path in given))
    assert packed_files("model_store/m.mar") == [*names, "z.py"]


def test_a_missing_one_of_the_extra_files_is_named(tmp_path, command):
    write(tmp_path, {"a.json": "", "z.py": WORDS})
    with pytest.raises(ArchiveError, match=r"^b\.json: no such file"):
        command("m", "--handler", "z.py", "--extra-files", "a.json,b.json")


@pytest.mark.parametrize(
    ("handler", "code", "files"),
    [
        ("h.py", "import pkg.inner", {"pkg/__init__.py": "", "pkg/inner.py": "", "pkg/labels.txt": ""}),
        ("h.py", "from space.deep import leaf", {"space/deep/leaf.py": ""}),
        ("h.py", "from space import deep", {"space/deep/leaf.py": ""}),
        ("h.py", "import pkg", {"pkg/__init__.py": "from . import a", "pkg/a.py": "import last", "last.py": ""}),
        ("h.py", "import pkg", {"pkg/__init__.py": "", "pkg/python2.py": "print 'unused'"}),
        ("h.py", "def later():\n    import lazy", {"lazy.py": ""}),
        ("h.py", "import importlib\nimportlib.import_module('by_name')", {"by_name.py": ""}),
        ("h.py", "import importlib\nlambda k: importlib.import_module(f'nets.{k}')", {"nets/a.py": ""}),
        ("serving/h.py", "import project.net", {"project/__init__.py": "", "project/net.py": ""}),
    ],
)
def test_the_local_packages_that_a_handler_imports_come_along(tmp_path, command, handler, code, files):
    unrelated = {"unused/__init__.py": "", "numpy/data.txt": "", "json/a.py": ""}
    write(tmp_path, {handler: f"import json, numpy\n{code}\n{WORDS}", **files, **unrelated})
    command("m", "--handler", handler)
    assert packed_files("model_store/m.mar") == sorted(["h.py", *files])


def test_a_handler_inside_a_package_brings_the_package_from_any_folder(tmp_path):
    files = {"app/__init__.py": "", "app/net.py": "", "app/h.py": f"from app import net\n{WORDS}"}
    write(tmp_path / "src", files)
    assert packed_files(pack(tmp_path / "store", "m", tmp_path / "src/app/h.py")) == sorted([*files, "h.py"])


def test_versions_are_kept_side_by_side(tmp_path, command):
    write(tmp_path, {"h.py": WORDS})

    def versions():
        return {path.name: peek(path) for path in (tmp_path / "model_store").iterdir()}

    command("m", "--handler", "h.py")
    first = (tmp_path / "model_store/m.mar").read_bytes()
    assert "note" not in command("m", "--handler", "h.py", "--version", "2.0")
    assert "m-2.0.mar has a higher version" in command("m", "--handler", "h.py", "--version", "1.10")
    for version, file in (("1.0", "m.mar"), ("2.0", "m-2.0.mar")):
        with pytest.raises(ArchiveError, match=f"{file} exists: add --force"):
            command("m", "--handler", "h.py", "--version", version)
    command("m", "--handler", "h.py", "--version", "2.0", "--force")
    assert versions() == {"m.mar": ("m", "1.0"), "m-1.10.mar": ("m", "1.10"), "m-2.0.mar": ("m", "2.0")}
    assert (tmp_path / "model_store/m.mar").read_bytes() == first
    with pytest.raises(ArchiveError, match=r"holds version 2\.0 of the model m"):
        command("m-2.0", "--handler", "h.py", "--force")
    (tmp_path / "model_store/m.mar").unlink()
    command("m", "--handler", "h.py", "--version", "2.0", "--force")
    assert sorted(versions()) == ["m-1.10.mar", "m-2.0.mar"]


def test_an_upload_folder_lists_each_version_and_the_newest_is_the_default(tmp_path):
    def listed(version):
        path = list_in_config(tmp_path / "up", pack(tmp_path / "up/model-store", "m", "words.py", version=version))
        return [(model.file, model.is_default) for model in read_server_config(path).named]

    assert listed("1.0") == [("m.mar", True)]
    assert listed("2.0") == listed("1.0") == [("m.mar", False), ("m-2.0.mar", True)]
    (tmp_path / "up/model-store/m-2.0.mar").unlink()
    assert listed("0.9") == [("m-0.9.mar", False), ("m.mar", True)]


def test_a_models_own_code_is_left_out_for_a_ready_made_handler(tmp_path):
    config = json.dumps({"model_type": "bert"})
    write(
        tmp_path, {"model/config.json": config, "model/transformers.py": "", "model/numpy/__init__.py": "", "e.py": ""}
    )

    def files(handler):
        recipe = writer.Recipe(name="m", handler=handler, model=f"{tmp_path}/model", extra_files=[tmp_path / "e.py"])
        said = []
        return packed_files(writer.pack(recipe, tmp_path, lambda _: None, True, said.append)), " ".join(said)

    for handler in (None, "embedding"):
        names, said = files(handler)
        assert names == ["config.json", "e.py"] and "leaving out numpy/__init__.py, transformers.py" in said
    assert "transformers.py" in files(str(MODELS / "words.py"))[0]
