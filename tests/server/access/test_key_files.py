"""Files of API keys: which lines are keys, and when a change takes effect."""

import base64
import random
import uuid
from types import SimpleNamespace

import pytest

from v2serve.server.access import keys as keys_module
from v2serve.server.access.key_strength import weakness
from v2serve.server.access.keys import Keys, read_keys
from v2serve.server.options import StartError

ONE, TWO = "5c1e97d04b7a83f2", "u3+Jq8/Zr0xTbA=="
WEAK = """
    key Key KEYS token name x 1234567 api_key API-Keys api_keys apikeys ApiKeyValue AccessToken password Password
    PASSWORD changeme ChangeMe change-me username customer password1 Password123! api_key_1 Description customer_name
    Authorization key,owner,created name;key <your-api-key-goes-here> ${API_KEY} PRODUCTION_INFERENCE_API_KEYS
    aaaaaaaa -------- abababab abcabcabc x9Tqx9Tq 00000000000000000000000000000000 12345678 87654321 1234567890
    abcdefgh qwertyui passwordpasswordpasswordpassword 00000000-0000-0000-0000-000000000000 undefined [REDACTED]
"""
MAKERS = {
    "TorchServe": lambda rng: base64.urlsafe_b64encode(rng.randbytes(6)).decode(),
    "openssl rand -hex 16": lambda rng: rng.randbytes(16).hex(),
    "openssl rand -hex 32": lambda rng: rng.randbytes(32).hex(),
    "openssl rand -base64 12": lambda rng: base64.b64encode(rng.randbytes(12)).decode(),
    "openssl rand -base64 32": lambda rng: base64.b64encode(rng.randbytes(32)).decode(),
    "uuid": lambda rng: str(uuid.UUID(bytes=rng.randbytes(16), version=4)),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys").write_text(ONE)
    return tmp_path / "keys"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(keys_module, "time", clock)
    return clock


@pytest.mark.parametrize("maker", MAKERS)
def test_random_keys_are_strong_enough(maker):
    rng = random.Random(0)
    keys = (MAKERS[maker](rng) for _ in range(50_000 if maker == "TorchServe" else 3000))
    assert list(filter(weakness, keys)) == []


def test_tokens_that_happen_to_look_plain_pass_and_so_does_a_passphrase():
    keys = ["qzmwhxkt", "QZMWHXKT", "Bqzmwhxk", "40917358", "-a_b-c_d", "aaB3aaB9", "correct-horse-battery-staple"]
    assert list(filter(weakness, keys)) == []


def test_a_weak_line_is_refused_by_its_number(file):
    for line in WEAK.split():
        file.write_text(f"# the web shop\n{ONE}\n\n{line}\n")
        with pytest.raises(StartError, match="line 4: too weak to be a key") as raised:
            Keys(file)
        assert line in ("key", "x") or line not in str(raised.value).partition("line 4")[2]


def test_a_weak_line_that_is_added_later_admits_nobody_and_the_others_stay(file, caplog):
    keys = Keys(file)
    file.write_text(f"changeme\n{TWO}\n")
    assert [keys.accepts(key.encode()) for key in ("changeme", ONE, TWO)] == [False, False, True]
    assert "line 1: too weak" in caplog.text and "changeme" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_key_file_as_editors_save_it(file, encoding, end):
    rng = random.Random(0)
    for maker in MAKERS.values():
        first, second = maker(rng), maker(rng)
        file.write_bytes(end.join([first, "", "# café", f"\t{second} \xa0"]).encode(encoding))
        assert read_keys(file) == ([first, second], "")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "no key"),
        ("# none", "no key"),
        (f"{TWO}\nBearer {ONE}", "line 2"),
        (f'"{ONE}"', "line 1"),
        (f"{ONE} é", "line 1"),
        ("\0".join(ONE), "save the file as UTF-8"),
    ],
)
def test_a_key_file_that_is_not_clear_is_refused_without_being_quoted(file, text, problem):
    file.write_text(text)
    with pytest.raises(StartError, match=problem) as raised:
        Keys(file)
    assert ONE not in str(raised.value)


@pytest.mark.parametrize("revoke", [lambda file: file.write_text(""), lambda file: file.unlink()])
@pytest.mark.parametrize("is_asked_meanwhile", [True, False])
def test_a_file_that_stays_empty_or_gone_admits_nobody(file, clock, revoke, is_asked_meanwhile):
    keys = Keys(file)
    revoke(file)
    clock.now = 0.9
    if is_asked_meanwhile:  # as in the middle of saving it
        assert keys.accepts(ONE.encode())
    clock.now = 1.1
    assert not keys.accepts(ONE.encode())
    file.write_text(ONE)
    assert keys.accepts(ONE.encode())
