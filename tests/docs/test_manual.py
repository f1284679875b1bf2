"""The commands and the code that the README and the docs show."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from sentence_transformers import SentenceTransformer

from support import ROOT
from support.bodies import body, tensor
from support.servers import Process, Server, write_torchserve_config
from v2serve.archives.model_yaml import read_checked_yaml

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ACTIVATED = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def shell(line, cwd=ROOT):
    done = subprocess.run(["sh", "-ec", line], cwd=cwd, env=ACTIVATED, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outputs(printed):
    return {output["name"]: output["data"] for output in json.loads(printed)["outputs"]}


def make(command, **variables):
    variables["MAKEFLAGS"] = ""  # it carries the ARGS of an outer `make test`, which would win over these
    return Process(shlex.split(command), cwd=ROOT, env=os.environ | {k: str(v) for k, v in variables.items()})


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


def test_the_readmes_first_screen():
    install, serve = blocks("README.md", "sh")[0].splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.fullmatch(r"pip install '\.\[(.*)\]'", install)[1].split(",")) <= extras.keys()
    with Server(None, "--drain-delay=0", command=shlex.split(serve), env=ACTIVATED) as server:
        server.wait_for(lambda: "Try:" in server.log)
        curl = blocks("README.md", "sh")[1].replace("\\\n  ", "").replace(":8080", f":{server.http}")
        assert f"Try:\n  {curl}" in server.log
        expected = SentenceTransformer(serve.split()[-1], device="cpu").encode("What a lovely day.")
        assert outputs(shell(curl))["embedding"] == pytest.approx(expected.tolist(), abs=1e-5)


def test_the_readmes_handler_is_served(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    export, serve = blocks("README.md", "sh")[2].splitlines()
    shell(export, cwd=tmp_path)
    with Server(None, "--drain-delay=0", command=shlex.split(serve), cwd=tmp_path, env=ACTIVATED) as server:
        printed = shell(f"{blocks('README.md', 'sh')[3].strip()} --url 127.0.0.1:{server.http}")
        assert re.search(r"probabilities +FP32 \[1, 3\]\s+\[\[0\.99", printed)


def test_the_readmes_store(tmp_path):
    pack, start = blocks("README.md", "sh")[4].splitlines()
    assert "using the pipeline handler" in shell(pack, cwd=tmp_path)
    with Server(None, "--drain-delay=0", command=shlex.split(start), cwd=tmp_path, env=ACTIVATED) as server:
        answer = server.infer("sentiment", body(tensor("text", ["A fine film.", "Dull."])))
        assert answer["label"].tolist() == [["POSITIVE"], ["NEGATIVE"]]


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


def test_make_run_torchserve(java, store, tmp_path):
    http, *_ = write_torchserve_config(tmp_path / "config.properties")
    with make("make run-torchserve", STORE=store, TS_CONFIG=tmp_path / "config.properties") as server:
        server.http, server.patience = http, 0
        request = body(tensor("text", ["A fine film.", "Dull."]))
        server.wait_for(lambda: server.infer("sentiment", request).status == 200, 500)
        assert server.infer("sentiment", request)["label"].tolist() == ["POSITIVE", "NEGATIVE"]
        assert server.infer("iris", body(tensor("features", [[6.6, 3.0, 5.6, 2.0]])))["probabilities"].argmax() == 2


def test_the_readmes_handler_is_the_example():
    assert blocks("README.md", "python") == [(ROOT / "examples/iris/handler.py").read_text()]


def test_the_handler_page():
    names = {"__name__": "page"}
    for code in blocks("docs/handlers.md", "python"):
        exec(code, names)  # it holds its own assertions
    assert names["first"].parameters == {"words": 3}


@pytest.mark.parametrize("page", ["docs/packing.md", "docs/ready-made.md"])
def test_the_yaml_examples_are_accepted(page, tmp_path):
    (text,) = blocks(page, "yaml")
    (tmp_path / "model.yaml").write_text(text)
    assert read_checked_yaml(tmp_path / "model.yaml") == yaml.safe_load(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
