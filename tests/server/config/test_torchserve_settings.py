"""Each of TorchServe's settings is followed, harmless or refused, and nothing is more open than it would be there."""

import json
import os
import re
import shutil
import zipfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
from ts.arg_parser import ArgParser
from typer.main import get_command
from typer.testing import CliRunner

from devtools.certificates import certify
from support import ROOT
from support.packing import pack
from support.plans import plan_for
from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import unpack
from v2serve.archives.torchserve_settings import SETTINGS, TABLE, VARIABLES, Place
from v2serve.cli.main import app
from v2serve.server.config.files import check_working_folder, read_named_config, read_store_config
from v2serve.server.config.reference import page
from v2serve.server.config.server_config import NamedModel, read_server_config
from v2serve.server.models.machine import Machine
from v2serve.server.models.store import Source
from v2serve.server.options import Options, StartError
from v2serve.server.startup.addresses import choose_addresses, withheld_apis

JAR = str(files("ts") / "frontend/model-server.jar")
OPEN = "disable_token_authorization=true\n"
BY_VARIABLES = "enable_envvars_config=true\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TS_")]:
        monkeypatch.delenv(name)


def saved(text, name="c.properties"):
    Path(name).write_text(text)
    return Path(name)


def named(text, **flags):
    return read_named_config(Options(ts_config=saved(text), **flags))


def test_the_page_is_current():
    assert (ROOT / "docs/torchserve-settings.md").read_text() == page(), "run make docs"


def test_no_setting_has_two_rows():
    for place, rows in TABLE.items():
        assert sum(len(row.names) for row in rows) == len(SETTINGS[place])


def java_strings(class_name):
    """The string literals in a class of the installed TorchServe, from its constant pool."""
    with zipfile.ZipFile(JAR) as jar:
        data = jar.read(f"org/pytorch/serve/{class_name}.class")
    sizes = {5: 8, 6: 8, 7: 2, 8: 2, 15: 3, 16: 2}
    texts, literals, at, index = {}, [], 10, 1
    while index < int.from_bytes(data[8:10]):
        tag, number = data[at], int.from_bytes(data[at + 1 : at + 3])
        if tag == 1:
            texts[index] = data[at + 3 : at + 3 + number].decode(errors="replace")
        elif tag == 8:
            literals.append(number)
        at += 3 + number if tag == 1 else 1 + sizes.get(tag, 4)
        index += 2 if tag in (5, 6) else 1
    return {texts[number] for number in literals}, set(texts.values())


def test_the_table_has_every_key_of_the_installed_torchserve():
    literals, names = java_strings("util/ConfigManager")
    keys = {text for text in literals if re.fullmatch(r"[a-z]+(_[a-z]+)+", text) and "ts_request_" not in text}
    assert len(keys) > 60
    assert keys - SETTINGS[Place.PROPERTIES].keys() == {"torchelastic_ts"}  # the name of a folder
    fields = {name for name in names if re.fullmatch(r"TS_[A-Z_]+", name)} - {"TS_METRICS", "TS_CONFIG_FILE"}
    assert fields == set(VARIABLES.values())
    launcher = (files("ts") / "model_server.py").read_text()
    assert set(re.findall(r'props\.get\("(\w+)"', launcher)) <= SETTINGS[Place.PROPERTIES].keys()
    in_yaml = {text for text in java_strings("archive/model/ModelConfig")[0] if text.isalpha()}
    assert len(in_yaml) > 20
    assert in_yaml - SETTINGS[Place.MODEL].keys() == set()
    in_entry = {text for text in java_strings("wlm/Model")[0] if text.isalpha()}
    # TorchServe drops these two from an entry. They are refused, because a model that needs them would answer wrongly.
    assert in_entry | {"sequenceBatching", "continuousBatching"} == SETTINGS[Place.ENTRY].keys()


def test_start_takes_every_flag_of_the_installed_torchserve():
    theirs = {name for action in ArgParser.ts_parser()._actions for name in action.option_strings} - {"-h", "--help"}
    assert theirs == SETTINGS[Place.FLAG].keys()
    assert theirs <= {name for flag in get_command(app).commands["start"].params for name in flag.opts}


@pytest.mark.parametrize("flags", [["--stop"], ["--plugins-path", "jars"]])
def test_a_refused_flag_is_named(flags):
    assert str(CliRunner().invoke(app, ["start", *flags]).exception).startswith(f"{flags[0]} is refused: ")


@pytest.mark.parametrize(
    ("text", "flag", "variable", "wanted"),
    [
        ("", False, None, True),
        ("disable_token_authorization=false", False, None, True),
        ("disable_token_authorization=yes", False, None, True),
        ("disable_token_authorization=", False, None, True),
        ("disable_token_authorization=TRUE", False, None, False),
        ("disable_token_authorization=false", True, None, False),
        ("", False, "true", True),
        (BY_VARIABLES, False, "true", False),
        (BY_VARIABLES + OPEN, True, "false", True),
    ],
)
def test_tokens_are_wanted_as_in_torchserve(monkeypatch, text, flag, variable, wanted):
    if variable:
        monkeypatch.setenv("TS_DISABLE_TOKEN_AUTHORIZATION", variable)
    assert named(text, disable_token_auth=flag).wants_tokens is wanted


def test_a_tokens_life(monkeypatch):
    assert (named("").token_minutes, named("token_expiration_min=0.25").token_minutes) == (60, 0.25)
    monkeypatch.setenv("TS_TOKEN_EXPIRATION_TIME_MIN", "5")
    assert named(BY_VARIABLES + "token_expiration_min=1").token_minutes == 5


def test_ts_config_file_outranks_the_flag(monkeypatch):
    assert not read_named_config(Options()).wants_tokens
    monkeypatch.setenv("TS_CONFIG_FILE", str(saved("load_models=a.mar", "other")))
    for config in (read_named_config(Options()), named(OPEN + "load_models=b.mar")):
        assert (config.named, config.wants_tokens) == ([NamedModel("a.mar")], True)


def test_a_file_with_no_list_loads_all_that_the_store_holds():
    assert [named(text).named for text in ("", "load_models=", "load_models=all")] == [None] * 3
    assert read_store_config(saved(""), Options()).named is None


@pytest.mark.parametrize(
    "text", ["management_address=http://127.0.0.1:9001", "grpc_inference_address=127.0.0.2\ngrpc_inference_port=9002"]
)
def test_a_server_with_tokens_needs_the_port_that_renews_them(text):
    assert choose_addresses(Options(), named(text))[0]["management"].is_needed
    assert not choose_addresses(Options(), named(OPEN + text))[0]["management"].is_needed


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("disable_token_authorization=false", {"api_key_file": Path("keys")}),
        ("disable_token_authorization=false", {"disable_token_auth": True}),
        ("inference_address=https://0.0.0.0:8443", {"tls_cert_file": Path("a.pem")}),
        ("enable_grpc_ssl=true", {"tls_cert_file": Path("a.pem")}),
    ],
)
def test_a_stores_file_may_ask_only_for_guards_that_flags_give(line, flags):
    with pytest.raises(StartError, match="--" + next(iter(flags)).replace("_", "-")):
        read_store_config(saved(line), Options())
    config = read_store_config(saved(line), Options(**flags))
    assert (config.wants_tokens, config.secured) == (False, set())


@pytest.mark.parametrize(
    "line",
    ["disable_token_authorization=false", "load_models=a.mar", "blacklist_env_vars=A", "enable_grpc_ssl=true"],
)
def test_guards_in_the_working_folders_file_are_not_passed_over(line):
    shutil.copy(ROOT / "config.properties", "config.properties")
    check_working_folder(Options(), None)
    saved(line, "config.properties")
    with pytest.raises(StartError, match=r"--ts-config config\.properties"):
        check_working_folder(Options(), None)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("plugins_path=/jars", "plugins_path is refused"),
        ("ipex_enable=true", "ipex_enable is refused"),
        ("limit_max_image_pixels=false", "limit_max_image_pixels is refused"),
        ("service_envelope=mine", "service_envelope: expected one of"),
        ("load_models=https://models.invalid/a.mar", "no URL is fetched"),
        ("metrics_config=/no/such.yaml", "metrics_config: there is no"),
        ("blacklist_env_vars=$$NO_SUCH$$", "blacklist_env_vars: the environment variable NO_SUCH is not set"),
        ("blacklist_env_vars=[A-Z&&[^B]]+", "blacklist_env_vars: expected a regular expression"),
        ("cors_allowed_headers=a\\r\\nb: c", "cors_allowed_headers: expected names"),
        ("token_expiration_min=soon", "token_expiration_min: expected"),
        ("max_request_size=0", "max_request_size: expected"),
        ("disable_token_authorization=true ", "because of the space"),
        ("blacklist_env_var=A", "did you mean 'blacklist_env_vars'"),
        ("load-models=a.mar", "did you mean 'load_models'"),
        ("Inference_Address=https://a:1", "did you mean 'inference_address'"),
        ('model_snapshot={"models": {"m": {"1": {"defaultversion": true}}}}', "did you mean 'defaultVersion'"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(line, said):
    with pytest.raises(ArchiveError, match=said):
        named(line)


def test_what_is_harmless_is_named_and_passes():
    config = named("ipex_enable=false\nlimit_max_image_pixels=true\nplugins_path=\nNUM_WORKERS=1\nallowed_urls=x\n")
    assert list(config.ignored) == ["NUM_WORKERS", "allowed_urls"]
    config = named("enable_model_api=yes\ndecode_input_request=False")
    assert (config.model_api, config.decodes_bodies) == (False, False)
    assert [warning.partition(",")[0] for warning in config.warnings] == ["enable_model_api is 'yes'"]


def test_metrics_that_are_held_back():
    assert named("").metrics.server is None
    assert not named("model_metrics_auto_detect=false").metrics.takes_unlisted
    assert not read_store_config(saved("metrics_config=/no/such.yaml"), Options()).metrics.takes_unlisted
    metrics = named("disable_system_metrics=true").metrics
    assert metrics.takes_unlisted
    assert {("counter", "Requests2XX"), ("gauge", "MemoryUsed")} & metrics.server.keys() == {("counter", "Requests2XX")}


def listeners(text, **flags):
    """By role, the URL, with a minus before each kind of inference that is withheld there."""
    config = named(text)
    addresses, _ = choose_addresses(Options(**flags), config)
    withheld = withheld_apis(addresses, config)
    return {role: " -".join([address.url, *sorted(withheld.get(role, ()))]) for role, address in addresses.items()}


@pytest.mark.parametrize(("text", "flags"), [("inference_address=http://0.0.0.0:8080", {}), ("", {"host": "0.0.0.0"})])
def test_opening_inference_opens_no_other_api(text, flags):
    assert listeners(text, **flags) == {
        "http": "http://0.0.0.0:8080 -grpc",
        "grpc": "http://127.0.0.1:8081",
        "TorchServe gRPC": "http://127.0.0.1:7070",
        "metrics": "http://127.0.0.1:8082",
    }
    assert not choose_addresses(Options(**flags), named(text))[1].is_elsewhere_too


def test_opening_management_opens_no_inference():
    assert listeners("management_address=http://0.0.0.0\nenable_metrics_api=false") == {
        "http": "http://127.0.0.1:8080",
        "grpc": "http://127.0.0.1:7070",
        "management": "http://0.0.0.0:8081 -grpc -rest",
    }
    found = listeners("inference_address=http://127.0.0.7:8080\nmanagement_address=http://127.0.0.8:8081")
    assert (found["grpc"], found["management"]) == ("http://127.0.0.1:8081 -rest", "http://127.0.0.8:8081 -grpc -rest")


def test_host_narrows_what_the_file_places_and_never_widens_it():
    assert listeners("metrics_address=http://0.0.0.0:5", host="127.0.0.1")["metrics"] == "http://127.0.0.1:5"
    assert listeners("metrics_address=http://127.0.0.1:5", host="::", metrics_port=6)["metrics"] == "http://127.0.0.1:6"
    assert listeners("", host="0.0.0.0", metrics_port=6)["metrics"] == "http://0.0.0.0:6"


def test_a_plain_port_serves_no_api_that_has_tls(tmp_path):
    certify(tmp_path, "a")
    pem = "certificate_file=a.pem\nprivate_key_file=a.key\n"
    found = listeners(pem + "inference_address=https://127.0.0.1:8443\nenable_grpc_ssl=false")
    assert (found["http"], found["grpc"]) == ("https://127.0.0.1:8443", "http://127.0.0.1:8081 -rest")
    found = listeners(pem + "enable_grpc_ssl=true")
    assert (found["http"], found["grpc"]) == ("http://127.0.0.1:8080 -grpc", "https://127.0.0.1:8081")


@pytest.mark.parametrize("keystore", ["", "keystore=a.p12"])
@pytest.mark.parametrize(
    "line",
    ["enable_grpc_ssl=true", *(f"{api}_address=https://127.0.0.1:1" for api in ("inference", "management", "metrics"))],
)
def test_tls_with_no_certificate_is_refused_whatever_the_ports(line, keystore):
    with pytest.raises(StartError, match="keystore is refused" if keystore else "certificate_file"):
        listeners(f"{line}\n{keystore}", http_port=5, grpc_port=6, metrics_port=7, management_port=8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return unpack(pack(folder / "store", "m", "words.py"), folder / "out")


def planned(model, place, settings):
    models = {"m": {"1.0": settings}}
    text = {"yaml": "", "models": json.dumps(models), "model_snapshot": json.dumps({"models": models})}[place]
    config = read_server_config(saved(text and f"{place}={text}"))
    source = Source("m", "1.0", Path("m.mar"), overrides=config.named[0].overrides if config.named else {})
    model = replace(model, settings=model.settings | (settings if place == "yaml" else {}))
    return plan_for(model, source, config, Machine(2, 1 << 36, 0), 1)


@pytest.mark.parametrize("place", ["yaml", "models", "model_snapshot"])
@pytest.mark.parametrize(
    ("key", "refused", "harmless"),
    [
        ("asyncCommunication", True, None),
        ("parallelType", "tp", ""),
        ("parallelLevel", 2, 1),
        ("torchrun", {"nproc-per-node": 4}, {"OMP_NUMBER_THREADS": 2}),
        ("sequence_batching", True, False),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused(model, place, key, refused, harmless):
    with pytest.raises(ArchiveError, match=f"{key}.* is refused: "):
        planned(model, place, {key: refused})
    assert planned(model, place, {key: harmless, "useVenv": True, "maxNumSequence": 4, "jobs": 1}).gpu_ids == [None]


def test_a_cpp_model_is_refused(model):
    with pytest.raises(ArchiveError, match="runtimeType is refused"):
        planned(model, "model_snapshot", {"runtimeType": "LSP"})
    assert planned(model, "model_snapshot", {"runtimeType": "python", "batchSize": 3}).batch_size == 3
