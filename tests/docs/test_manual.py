"""The commands and the code that the README and the docs show."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from sentence_transformers import SentenceTransformer

from support import ROOT
from support.bodies import body, tensor
from support.servers import Process, Server, write_torchserve_config
from support.tiny_models import from_the_hub
from v2serve.archives.model_yaml import read_checked_yaml

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_KINDS = ["embedding", "rerank", "pipeline", "generation", "image", "speech"]
ACTIVATED = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def blocks(page, language, section=None):
    text = (ROOT / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def example(kind, language):
    """The blocks on a ready-made kind, which has a page or a section."""
    if (ROOT / f"docs/{kind}.md").exists():
        return blocks(f"docs/{kind}.md", language)
    return blocks("docs/ready-made.md", language, kind)


def shell(line, cwd=ROOT):
    done = subprocess.run(["sh", "-ec", line], cwd=cwd, env=ACTIVATED, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outputs(printed):
    return {output["name"]: output["data"] for output in json.loads(printed)["outputs"]}


def serving(command, cwd):
    return Server(None, "--drain-delay=0", command=shlex.split(command), cwd=cwd, env=ACTIVATED)


def ask(server, curl, cwd=ROOT):
    return json.loads(shell(curl.replace(":8080", f":{server.http}"), cwd))


def roughly(shown):
    """A reply as a page shows it, equal to one whose floats are rounded otherwise."""
    if isinstance(shown, dict):
        return {key: roughly(value) for key, value in shown.items()}
    if isinstance(shown, list):
        return [roughly(value) for value in shown]
    return pytest.approx(shown, rel=1e-3) if isinstance(shown, float) else shown


def run_python(page):
    names = {"__name__": "page"}
    for code in blocks(page, "python"):
        exec(code, names)  # it holds its own assertions
    return names


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def make(command, **variables):
    variables["MAKEFLAGS"] = ""  # it carries the ARGS of an outer `make test`, which would win over these
    return Process(shlex.split(command), cwd=ROOT, env=os.environ | {k: str(v) for k, v in variables.items()})


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A folder in which the README's iris model has been exported."""
    folder = tmp_path_factory.mktemp("clone")
    (folder / "examples").symlink_to(ROOT / "examples")
    shell(blocks("README.md", "sh", "Write a handler")[0].splitlines()[0], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def hub_models(tmp_path_factory):
    """One server with the model that each kind's example serves, under the example's name."""
    store = tmp_path_factory.mktemp("hub")
    for kind in HUB_KINDS:
        serve = example(kind, "sh")[0].splitlines()[-1]
        model, name = re.fullmatch(r"v2serve serve (\S+) --name (\S+)", serve).groups()
        (store / name).symlink_to(from_the_hub(model))
    with Server(store) as server:
        yield server


@pytest.mark.slow
def test_the_readmes_first_screen():
    install, serve = blocks("README.md", "sh")[1].splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.fullmatch(r"pip install '\.\[(.*)\]'", install)[1].split(",")) <= extras.keys()
    with serving(serve, ROOT) as server:
        server.wait_for(lambda: "Try:" in server.log)
        curl = blocks("README.md", "sh")[2].replace("\\\n  ", "").replace(":8080", f":{server.http}")
        assert f"Try:\n  {curl}" in server.log
        expected = SentenceTransformer(serve.split()[-1], device="cpu").encode("What a lovely day.")
        assert outputs(shell(curl))["embedding"] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.slow
def test_the_readmes_handler_is_served(clone):
    start, infer = blocks("README.md", "sh", "Write a handler")
    with serving(start.splitlines()[-1], clone) as server:
        printed = shell(f"{infer.strip()} --url 127.0.0.1:{server.http}")
        assert re.search(r"probabilities +FP32 \[1, 3\]\s+\[\[0\.99", printed)


def test_the_readmes_python(clone, monkeypatch, capsys):
    monkeypatch.chdir(clone)
    exec(blocks("README.md", "python", "Use it from Python")[0], {})
    assert capsys.readouterr().out.splitlines()[-1] == "0"


@pytest.mark.slow
def test_the_python_page(clone, monkeypatch):
    monkeypatch.chdir(clone)
    assert run_python("docs/python.md")["harness"].handler.outputs.keys() == {"y"}


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    page = "docs/tutorial.md"
    for name, code in zip(["train.py", "handler.py", "check.py"], blocks(page, "python"), strict=True):
        (tmp_path / name).write_text(code)
    train, check, serve, curl, pack_and_start, calls, deploy = blocks(page, "sh")
    shell(train + check, tmp_path)
    with serving(serve, tmp_path) as server:
        assert ask(server, curl) == roughly(json.loads(blocks(page, "json")[0]))

    (tmp_path / "model-config.yaml").write_text(blocks(page, "yaml")[0])
    pack, start = pack_and_start.splitlines()
    shell(pack, tmp_path)
    with serving(start, tmp_path) as server:
        answer, status = (shell(f"{call} --url 127.0.0.1:{server.http}") for call in calls.splitlines())
        assert re.search(r"y +FP32 \[1\]\s+\[(6\b|5\.99)", answer) and "line" in status
        assert server.get("/v2/models/line/config").json["max_batch_size"] == 64

    shell(deploy, tmp_path)
    service = yaml.safe_load((tmp_path / "service.yaml").read_text())
    assert service["spec"]["predictor"]["model"]["storageUri"] == "s3://my-bucket/line"
    assert (tmp_path / "upload/model-store/line.mar").is_file()


@pytest.mark.slow
def test_the_request_to_a_module(clone):
    start, curl = blocks("docs/ready-made.md", "sh", "module")
    with serving(start.splitlines()[-1], clone) as server:
        assert ask(server, curl) == roughly(json.loads(blocks("docs/ready-made.md", "json", "module")[0]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", HUB_KINDS)
def test_the_request_to_a_hub_model(kind, hub_models, tmp_path):
    if kind == "speech" and not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    if kind == "image":
        shutil.copy(files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg", tmp_path)
    start, curl, *_ = example(kind, "sh")
    shell("\n".join(start.splitlines()[:-1]), tmp_path)
    reply, shown = ask(hub_models, curl, tmp_path), json.loads(example(kind, "json")[0])
    assert reply | {"id": "any"} == roughly(shown) | {"id": "any"}


@pytest.mark.slow
def test_make_run(store):
    flags = "--http-port=0 --grpc-port=0 --metrics-port=0 --workers=1 --drain-delay=0"
    with make("make run", STORE=store, ARGS=flags) as server:
        server.wait_for(lambda: "Try:" in server.log, 500)
        printed = [outputs(shell(line)) for line in re.findall(r"^  (curl .*)", server.log, re.MULTILINE)]
        embed, iris, sentiment = printed
        assert len(embed["embedding"]) == 384 and sum(iris["probabilities"]) == pytest.approx(1)
        assert sentiment["label"] == ["POSITIVE"]
        server.http, long = int(re.search(r"REST +http://\S+:(\d+)", server.log)[1]), tensor("text", ["Dull. " * 600])
        assert server.infer("sentiment", body(long)).json["parameters"] == {"truncated": True}
        assert "over 512 tokens" in server.infer("sentiment", body(long, truncate=False)).error


@pytest.mark.slow
def test_make_run_torchserve(java, store, tmp_path):
    http, *_ = write_torchserve_config(tmp_path / "config.properties")
    with make("make run-torchserve", STORE=store, TS_CONFIG=tmp_path / "config.properties") as server:
        server.http, server.stop_timeout = http, 0
        request = body(tensor("text", ["A fine film.", "Dull."]))
        server.wait_for(lambda: server.infer("sentiment", request).status == 200, 500)
        assert server.infer("sentiment", request)["label"].tolist() == ["POSITIVE", "NEGATIVE"]
        assert server.infer("iris", body(tensor("features", [[6.6, 3.0, 5.6, 2.0]])))["probabilities"].argmax() == 2


def test_the_readmes_handler_is_the_example():
    assert blocks("README.md", "python", "Write a handler") == [(ROOT / "examples/iris/handler.py").read_text()]


def test_the_handler_page():
    assert run_python("docs/handlers.md")["first"].parameters == {"words": 3}


def test_the_code_of_the_page_on_sessions():
    assert run_python("docs/sessions.md")["Total"].sessions


@pytest.mark.parametrize("page", ["docs/packing.md", "docs/ready-made.md"])
def test_the_yaml_examples_are_accepted(page, tmp_path):
    for text in blocks(page, "yaml"):
        (tmp_path / "model.yaml").write_text(text)
        assert read_checked_yaml(tmp_path / "model.yaml") == yaml.safe_load(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {ROOT / path for path in listed} == set(PAGES[1:])


def test_the_paths_that_the_developers_page_names_exist():
    text = (ROOT / "docs/developing.md").read_text().split("\n## Layout\n")[1]
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
