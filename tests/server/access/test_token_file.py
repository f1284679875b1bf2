"""When TorchServe's tokens expire, and what happens if key_file.json cannot be written."""

from types import SimpleNamespace

import pytest

from v2serve.server.access import tokens as tokens_module
from v2serve.server.access.tokens import API, INFERENCE, MANAGEMENT, Tokens, read_tokens
from v2serve.server.api.auth import Gate
from v2serve.server.options import StartError


def test_a_token_expires_and_renewing_it_leaves_the_other_expired(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, time=lambda: clock.now)
    monkeypatch.setattr(tokens_module, "time", clock)
    tokens = Tokens(tmp_path, 0.25)
    tokens.issue(MANAGEMENT, INFERENCE, API)

    def valid():
        return [tokens.name_of(key.encode()) for key in read_tokens(tokens.path).values()]

    assert '"expiration time": "1970-01-01T00:00:15.000000Z"' in tokens.path.read_text()
    clock.now = 14.9
    assert valid() == [INFERENCE, MANAGEMENT]
    clock.now = 15
    assert valid() == [None, None]
    tokens.issue(INFERENCE)
    clock.now = 29.9
    assert valid() == [INFERENCE, None]


def test_a_token_stays_valid_if_its_successor_cannot_be_written(tmp_path):
    tokens = Tokens(tmp_path, 60)
    tokens.issue(MANAGEMENT, INFERENCE, API)
    key = read_tokens(tokens.path)[INFERENCE]
    tokens.path.unlink()
    tokens.path.mkdir()
    with pytest.raises(IsADirectoryError):
        tokens.issue(INFERENCE)
    assert tokens.name_of(key.encode()) == INFERENCE
    assert list(tmp_path.iterdir()) == [tokens.path]


def test_a_link_in_the_files_place_is_not_followed(tmp_path):
    (other := tmp_path / "other").write_text("untouched")
    (tmp_path / "key_file.json").symlink_to(other)
    Tokens(tmp_path, float("inf")).issue(MANAGEMENT, INFERENCE, API)
    assert other.read_text() == "untouched"
    assert (tmp_path / "key_file.json").stat().st_mode & 0o777 == 0o600


def test_a_folder_that_cannot_be_written_to_stops_the_start(tmp_path):
    with pytest.raises(StartError, match=r"cannot write .*absent/key_file.json.*--disable-token-auth"):
        Gate(None, None, Tokens(tmp_path / "absent", 60)).start()
