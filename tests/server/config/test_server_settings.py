"""Reading config.properties."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import ROOT
from v2serve.archives.errors import ArchiveError
from v2serve.archives.properties import format_properties, read_properties
from v2serve.server.config.server_config import Counts, NamedModel, ServerConfig, read_server_config
from v2serve.server.options import Options, StartError
from v2serve.server.pool.java.process import BUFFER_FLAGS
from v2serve.server.startup.addresses import choose_addresses


def test_javas_syntax(tmp_path):
    text = "# a \\\n! b\n a = 1\nb:2\r\nc 3\rd=x\\\n   y\ne=\\u00e9\\t\\\\\nf\\ g\\==h=i\nbare\na=last\\"
    (tmp_path / "p").write_bytes(text.encode())
    properties = read_properties(tmp_path / "p")
    assert properties == {"a": "last", "b": "2", "c": "3", "d": "xy", "e": "é\t\\", "f g=": "h=i", "bare": ""}
    properties["#"] = " two\nlines 🐈"
    (tmp_path / "p").write_text(format_properties(properties))
    assert read_properties(tmp_path / "p") == properties


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@settings(max_examples=40)
@given(st.text("aé ßñx", max_size=12).map(str.strip), st.sampled_from([0, 1, 2000]))
def test_properties_in_each_encoding_that_editors_save(tmp_path, encoding, value, lines):
    (tmp_path / "p").write_bytes(("# plain\r\n" * lines + f"key={value}\r\n").encode(encoding))
    assert read_properties(tmp_path / "p") == {"key": value}


@pytest.mark.parametrize("value", ["aЯa", "a°a", "a日aa"])
def test_utf_8_is_never_taken_for_latin_1(tmp_path, value):
    (tmp_path / "p").write_text(f"k={value}\n", encoding="utf-8")
    assert read_properties(tmp_path / "p") == {"k": value}


@given(st.dictionaries(st.text("a:\\ =#é", min_size=1), st.text("a:\\ =#é\n")))
def test_properties_are_read_as_they_were_written(tmp_path, properties):
    (tmp_path / "p").write_text(format_properties(properties), encoding="ascii")
    assert read_properties(tmp_path / "p") == properties


def test_variables_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "9000")
    monkeypatch.setenv("WHERE", "a\\1")
    read = config(tmp_path, "inference_address=http://127.0.0.1:$$PORT$$\nmodel_store=$$WHERE$$/$$PORT$$")
    assert (read.ports, str(read.model_store)) == ({"http": 9000}, "a\\1/9000")


@pytest.mark.parametrize(
    ("line", "role"),
    [
        ("metrics_address=unix:/tmp/m", "metrics"),
        ("management_address=unix:/tmp/m", "management"),
        ("grpc_inference_port=x", "grpc"),
        ("inference_address=h", "http"),
    ],
)
def test_an_address_that_cannot_be_used_matters_only_if_no_flag_replaces_it(tmp_path, line, role):
    with pytest.raises(StartError, match=f"{line.partition('=')[0]}.*--{role}-port"):
        choose_addresses(Options(), config(tmp_path, line))
    assert choose_addresses(Options(**{f"{role}_port": 5}), config(tmp_path, line))[0][role].port == 5


def test_torchserves_default_ports_are_served(tmp_path):
    addresses, management = choose_addresses(Options(), ServerConfig())
    assert sorted(address.port for address in addresses.values()) == [7070, 8080, 8081, 8082]
    assert "grpc" in management.roles


def config(tmp_path, text):
    (tmp_path / "config.properties").write_text(text)
    return read_server_config(tmp_path / "config.properties")


def test_load_models_and_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TS_JOB_QUEUE_SIZE", "7")
    read = config(tmp_path, "load_models=a.mar, b=c.mar\njob_queue_size=5 \n")
    assert (read.named, read.counts) == ([NamedModel("a.mar"), NamedModel("c.mar", "b")], Counts(job_queue_size=5))
    assert config(tmp_path, "enable_envvars_config=true\njob_queue_size=5").counts == Counts(job_queue_size=7)
    assert (config(tmp_path, "load_models=ALL").named, config(tmp_path, "load_models=standalone").named) == (None, [])


@pytest.mark.parametrize(
    "line",
    [
        "job_queue_size=ten",
        "model_snapshot={",
        "model_snapshot=[]",
        'models={"a": {"1": {"batchSize": "x"}}}',
        "job_queue_size=$$NO_SUCH_VARIABLE$$",
    ],
)
def test_a_bad_value_names_its_key(tmp_path, line):
    with pytest.raises(ArchiveError, match=f"config.properties: {line.partition('=')[0]}"):
        config(tmp_path, line)


def test_the_top_level_config():
    read = read_server_config(ROOT / "config.properties")
    assert set(read.hosts.values()) == {"127.0.0.1"}
    assert read.ports == {"http": 8080, "management": 8081, "grpc": 7070, "metrics": 8082}


def test_the_top_level_config_gives_java_the_engines_flags():
    assert read_properties(ROOT / "config.properties")["vmargs"].split() == list(BUFFER_FLAGS)


def test_kserves_sample_config_has_its_places_ignored(shared):
    read = read_server_config(shared / "samples/kserve_config.properties", in_store=True)
    assert (read.hosts, read.ports, read.model_store, read.counts) == ({}, {}, None, Counts(job_queue_size=10))
    assert [(m.name, m.file, m.overrides["batchSize"]) for m in read.named] == [("mnist", "mnist.mar", 2)]
    assert "inference_address" in read.ignored
