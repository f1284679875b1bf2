"""`v2serve serve`, as one who tries a model or writes a handler uses it. test_manual.py serves a hub model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from typer.testing import CliRunner

from support import MODELS, ROOT
from support.bodies import body, tensor
from support.packing import V2SERVE, pack
from support.servers import Server
from support.tiny_models import RESNET, labels, tiny_bert, tiny_decoder, tiny_resnet
from v2serve.archives.errors import ArchiveError
from v2serve.archives.hub import download
from v2serve.cli.main import app
from v2serve.server.dev.watching import named_beside

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SCALER = """import factor
from v2serve.handlers import Handler, Spec


class Scaler(Handler):
    inputs = {"x": Spec("INT64", [-1])}

    def load(self):
        self.offset = int((self.model_dir / "offset.txt").read_text())

    def forward(self, batch):
        return {"y": batch["x"] * factor.FACTOR + self.offset}
"""
CHAIN = """from v2serve.handlers import Pipeline


class Chain(Pipeline):
    uses = ["scaler"]

    async def run(self, request):
        return await self.call("scaler", {"x": request["x"] + 1})
"""


def serve(target, *flags, **options):
    return Server(None, *flags, command=[V2SERVE, "serve", target, "--drain-delay=0"], **options)


def scaled(server, model="scaler"):
    return server.infer(model, body(tensor("x", [10])))["y"][0]


def run_printed_request(server, model=".*"):
    (line,) = re.findall(rf"^  (curl .*/{model}/infer .*)", server.log, re.MULTILINE)
    printed = subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout
    return {output["name"]: output["data"] for output in json.loads(printed)["outputs"]}


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "it's a [project] é").mkdir()
    for name, text in {"scaler.py": SCALER, "factor.py": "FACTOR = 2\n", "offset.txt": "1"}.items():
        (folder / name).write_text(text)
    return folder


def test_edits_are_loaded_and_one_that_fails_leaves_the_old_code_serving(project):
    (handler := project / "scaler.py").write_text(SCALER.replace("import factor", "import factor("))
    archive = pack(project.parent / "store", "words", "words.py")
    (chain := project.parent / "store/chain.py").write_text(CHAIN)
    with serve(handler, f"other={archive}", chain, "--reload") as server, ThreadPoolExecutor(1) as pool:
        assert "SyntaxError" in server.log and server.get("/v2/health/ready").status == 503
        assert len(run_printed_request(server)["length"]) == 1
        (project / "saved.tmp").write_text(SCALER)
        (project / "saved.tmp").replace(handler)  # as editors save
        server.wait_for(lambda: "scaler/infer" in server.log, 60)
        assert scaled(server) == 21 and len(run_printed_request(server, "scaler")["y"]) == 1
        answers, done = [], threading.Event()

        def keep_asking():
            while not done.wait(0.02):
                answers.append(scaled(server))

        asking = pool.submit(keep_asking)
        try:
            handler.write_text(SCALER.replace("factor.FACTOR", "factor.FACTOR // 0.0 // {}[1]"))
            server.wait_for(lambda: "the last version that loaded goes on serving" in server.log, 60)
            assert f'File "{handler}", line 12, in forward' in server.log and "KeyError: 1" in server.log
            (project / "factor.py").write_text("FACTOR = 3\n")
            handler.write_text(SCALER)
            server.wait_for(lambda: asking.done() or answers[-1] == 31, 60)
            (project / "offset.txt").write_text("5")
            server.wait_for(lambda: asking.done() or answers[-1] == 35, 60)
        finally:
            done.set()
        asking.result()
        assert list(dict.fromkeys(answers)) == [21, 31, 35]
        assert scaled(server, "chain") == 38
        chain.write_text(CHAIN.replace("+ 1", "+ 10"))
        server.wait_for(lambda: scaled(server, "chain") == 65, 60)
        assert server.log.count("model other 1.0: loaded") == 1 and server.get("/v2/health/ready").status == 200
    assert sorted(path.name for path in project.iterdir()) == ["factor.py", "offset.txt", "scaler.py"]


def test_files_that_a_handler_quotes_are_watched_in_subfolders_too(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("a.txt", "b c.json", "d.csv", "own.log", "other.txt"):
        (data / name).touch()
    (code := tmp_path / "h.py").write_text(
        """d / "data/a.txt", d / 'data' / 'b c.json', f"{d}/data/d.csv", "own.log" """
    )
    assert {path.name for path in named_beside(code, with_data=True)} == {"a.txt", "b c.json", "d.csv"}
    assert not named_beside(code, with_data=False)


def test_debug_stops_at_a_breakpoint_for_longer_than_any_timeout(project):
    stop = '        if batch["x"][0] == 10:\n            breakpoint()\n        return {"y"'
    (project / "scaler.py").write_text(SCALER.replace('        return {"y"', stop))
    (project / "m.yaml").write_text("responseTimeout: 1\nclientTimeoutInMills: 200\nfeeders: 2")
    keyboard, terminal = os.openpty()
    flags = ["--debug", "--config", "m.yaml"]
    with ThreadPoolExecutor(1) as pool, serve("scaler.py", *flags, cwd=project, stdin=terminal, workers=None) as server:
        answer = pool.submit(scaled, server)
        server.wait_for(lambda: "(Pdb)" in server.log, 60)
        assert f"> {project}/scaler.py(" in server.log
        time.sleep(1.5)
        assert server.get("/v2/health/live").status == 200
        os.write(keyboard, b"p self.offset + 4241\n!self.offset = 100\ncontinue\n")
        assert answer.result() == 120 and "4242" in server.log
        pool.submit(scaled, server)
        server.wait_for(lambda: server.log.count(f"> {project}/scaler.py(") == 2, 60)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(15)
    os.close(keyboard)
    os.close(terminal)


def test_an_archive_is_served_under_another_name_and_passes_a_breakpoint_by(project):
    (project / "h.py").write_text(
        (MODELS / "words.py").read_text().replace("        return", "        breakpoint()\n        return")
    )
    with serve(pack(project / "store", "words", project / "h.py", version="3"), "--name", "other") as server:
        assert server.get("/v2/models/other").json["versions"] == ["3"]
        assert len(run_printed_request(server)["length"]) == 1
        assert "breakpoint() is ignored" in server.log


def test_a_folder_is_served_from_where_it_is_and_a_long_request_is_printed_as_a_file(tmp_path):
    folder = tiny_resnet(tmp_path / "pets")
    (scratch := tmp_path / "t").mkdir()
    with serve(folder, env=os.environ | {"TMPDIR": str(scratch)}) as server:
        assert "using the image handler, as it is a ResNetForImageClassification" in server.log
        assert [path.resolve() for path in scratch.rglob("*.safetensors")] == [tmp_path / "pets/model.safetensors"]
        assert " -d @" in server.log and set(run_printed_request(server)["label"]) <= set("abcdef")


def test_each_kind_is_guessed_and_answers_the_request_that_is_printed(tmp_path):
    torch.export.save(torch.export.export(torch.nn.Linear(64, 2), (torch.ones(2, 64),)), tmp_path / "net.pt2")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(tmp_path / "vit")
    transformers.AutoImageProcessor.from_pretrained(RESNET).save_pretrained(tmp_path / "vit")

    def bert(name, head, **config):
        return tiny_bert(tmp_path / name, f"Bert{head}", **config)

    models = {
        tmp_path / "net.pt2": ["module", "predictions"],
        bert("bare", "Model"): ["embedding", "embedding"],
        bert("cross", "ForSequenceClassification", num_labels=1): ["rerank", "score"],
        bert("classes", "ForSequenceClassification"): ["pipeline", "label"],
        bert("nli", "ForSequenceClassification", **labels("contradiction", "entailment")): ["pipeline", "label"],
        bert("tokens", "ForTokenClassification"): ["pipeline", "entity"],
        bert("answers", "ForQuestionAnswering"): ["pipeline", "answer"],
        bert("masks", "ForMaskedLM"): ["pipeline", "token"],
        tmp_path / "vit": ["embedding", "embedding"],
        tiny_decoder(tmp_path / "llama"): ["generation", "text"],
        download("openai/whisper-tiny")[0]: ["speech", "text"],
    }
    command = [sys.executable, "-m", "support.shown_requests", tmp_path, *models]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == list(models.values())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent.py", "absent.py: no such file"),
        ("absent.mar", "absent.mar: no such file or folder"),
        ("~nobody-at-all/a.py", "a.py: no such file"),
        ("~nobody-at-all/model", "model: no such file"),
        ("./a/b/c", "nor is it a Hugging Face id"),
        ("store", "v2serve start --model-store store"),
        ("scaler.py --handler embedding", "is a handler"),
        ("store/m.mar --config m.yaml", "is packed"),
        ("store/m.mar --model store", "is a model"),
        ("scaler.py --name ../up", "model name"),
        ("scaler.py store/m.mar --name a", "NAME=TARGET"),
        ("scaler.py factor.py --config m.yaml", "describes one model"),
        ("scaler.py scaler=store/m.mar", "would be named 'scaler'"),
        ("a=scaler.py --name b", "names the model"),
        ("scaler.py b=absent.py", "absent.py: no such file"),
        ("scaler.py --debug --workers 2", "one worker"),
    ],
)
def test_a_mistake_in_the_command_is_named(project, monkeypatch, arguments, words):
    pack(project / "store", "m", "words.py")
    monkeypatch.chdir(project)
    result = CliRunner().invoke(app, ["serve", *arguments.split()])
    assert result.exit_code and words in (str(result.exception) if result.exit_code == 1 else result.stderr)


def test_without_reload_a_model_that_does_not_load_ends_the_command(project):
    ports = [f"--{role}-port=0" for role in ("http", "grpc", "metrics")]
    done = subprocess.run([V2SERVE, "serve", project, *ports], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert re.search(r"^error: .* did not load: no ready-made handler is known", done.stderr, re.MULTILINE)


def test_a_failed_load_leaves_no_task_behind(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "model-config.yaml").write_text("handler: {unknown: 1}")
    with Server(tmp_path) as server:
        assert server.get("/v2/health/ready").status == 503
        assert "did not load" in server.log and "Task was destroyed" not in server.log


def test_with_no_network_a_cached_model_is_used_but_not_half_of_one(monkeypatch, tmp_path, capsys):
    folder, names = download(MINILM)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert download(MINILM) == (folder, sorted(names))
    assert f"using the cached {MINILM}" in capsys.readouterr().err
    model = folder.parents[1]
    shutil.copytree(model, tmp_path / model.name, ignore=shutil.ignore_patterns("blobs", "*.safetensors"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ArchiveError, match=f"{MINILM}: no such file.*offline"):
        download(MINILM)
