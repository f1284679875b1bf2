"""The Dockerfile's install steps, in a fresh virtual environment, and the other ways to install."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import transformers

from support import MODELS, ROOT
from support.bodies import body, tensor
from support.servers import Server
from support.tiny_models import tiny_bert

pytestmark = pytest.mark.slow
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
FOLDERS = sorted(ast.literal_eval(re.search(r"^FOLDERS = (\[.*?\])", (ROOT / "setup.py").read_text(), re.M | re.S)[1]))
COPIED = re.findall(r"^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The build stage's RUN lines as they are, but for two paths, and with torch from wherever pip finds it here."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "src").mkdir()
    for name in COPIED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / "src" / name)
    environment = {**os.environ, "TORCH_SOURCE": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["PIP_COMPILE"] = "false"  # most of the install's time, for modules that are never imported
    build_stage = DOCKERFILE.partition(" AS build\n")[2].partition("\nFROM ")[0]
    for step in re.findall(r"^RUN (.*)", build_stage, re.MULTILINE):
        run("sh", "-c", re.sub(r"/opt(/venv)|(/src)", rf"{folder}\1\2", step), env=environment)
    yield folder
    shutil.rmtree(folder)


def test_the_image_is_given_every_folder():
    assert {*FOLDERS, "python_api"} <= set(COPIED)


def test_the_image_serves_as_its_user_from_a_read_only_store_with_no_home(image):
    if os.geteuid():
        pytest.skip("only root can become the image's user")
    user, group = re.search(r"^USER (\d+):(\d+)", DOCKERFILE, re.MULTILINE).groups()
    entry_point, arguments = map(json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.*)", DOCKERFILE, re.MULTILINE))
    # It may read everything, as pytest's folders are root's alone, but it may write only to its /tmp.
    capability = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    become = [shutil.which("setpriv"), f"--reuid={user}", f"--regid={group}", "--clear-groups", *capability]
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as scratch:
        os.chmod(store, 0o755)
        os.chmod(scratch, 0o1777)
        folder = tiny_bert(Path(store, "films"), "BertForSequenceClassification")
        (expected,) = transformers.pipeline("text-classification", folder)("A fine film.")
        command = [*become, *entry_point, *(argument.replace("/mnt/models", store) for argument in arguments)]
        environment = {"PATH": str(image / "venv/bin"), "HOME": "/nonexistent", "TMPDIR": scratch}
        with Server(None, "--drain-delay=0", command=command, env=environment, cwd="/") as server:
            assert {process.uids().real for process in server.descendants()} == {int(user)}
            answer = server.infer("films", body(tensor("text", ["A fine film."])))
    assert (answer["label"].item(), answer["score"].item()) == (expected["label"], pytest.approx(expected["score"]))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_image_keeps_every_header_that_torch_compile_includes(image):
    (headers,) = image.glob("venv/lib/*/site-packages/torch/include")
    prefix = headers / "torch/csrc/inductor/cpp_prefix.h"
    included = run("g++", "-std=c++20", "-fopenmp", "-M", f"-I{headers}", f"-I{sysconfig.get_path('include')}", prefix)
    assert f"{headers}/ATen/" in included


def test_the_image_packs_and_serves_with_no_java_outside_the_checkout(image, tmp_path):
    programs = image / "venv/bin"
    (tmp_path / "handlers.py").write_text((MODELS / "words.py").read_text())  # a user's own `handlers` does not clash
    run(programs / "v2serve", "pack", "words", "--handler", "handlers.py", cwd=tmp_path)
    assert not list(image.glob("venv/**/*.jar"))
    assert re.search(r"^USER [1-9]\d*", DOCKERFILE, re.MULTILINE)
    with Server(
        tmp_path / "model_store", command=[programs / "v2serve", "start"], cwd=tmp_path, env={"PATH": "/bin"}
    ) as server:
        assert server.infer("words", body(tensor("text", ["four"])))["length"].tolist() == [4]
    run(
        programs / "python",
        "-c",
        "import v2serve.handlers.ready_made.vision.image, v2serve.handlers.ready_made.text.embedding",
        cwd=tmp_path,
    )


USES_THE_PYTHON_API = """
import json, sys, urllib.request
import v2serve

assert v2serve.__file__.startswith(sys.prefix) and "torch" not in sys.modules
with v2serve.load("words.py") as model:
    print(model.infer({"text": ["four"]})["length"].tolist())
with v2serve.serve("words.py") as server:
    request = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["seven"]}]}
    with urllib.request.urlopen(f"{server.url}/v2/models/words/infer", json.dumps(request).encode()) as reply:
        print(json.load(reply)["outputs"][0]["data"])
"""


def test_the_python_api_works_from_the_installed_wheel(image, tmp_path):
    shutil.copy(MODELS / "words.py", tmp_path)
    assert run(image / "venv/bin/python", "-I", "-c", USES_THE_PYTHON_API, cwd=tmp_path).split() == ["[4]", "[5]"]


def test_a_wheel_and_a_git_url_install_the_one_name(image, tmp_path):
    source = image / "src"
    run("git", "init", "-q", cwd=source)
    run("git", "add", *FOLDERS, "python_api", "setup.py", "pyproject.toml", "README.md", "LICENSE", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "test", cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+file://{source}", cwd=tmp_path)
    wheel = next(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel, cwd=tmp_path)
    assert {path.name for path in (tmp_path / "site").iterdir() if ".dist-info" not in path.name} == {"bin", "v2serve"}
    assert sorted(path.parent.name for path in tmp_path.glob("site/v2serve/*/py.typed")) == FOLDERS
    assert (tmp_path / "site/v2serve/server/pool/java/log4j2.xml").exists()
