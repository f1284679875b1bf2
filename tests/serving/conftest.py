import pytest

from support.packing import pack


@pytest.fixture
def store(tmp_path):
    return pack(tmp_path / "store", "lab", "lab.py").parent
