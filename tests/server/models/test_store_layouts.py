"""The layouts in which a store is mounted."""

import shutil
import zipfile

from support.packing import pack
from v2serve.server.models.store import Store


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
