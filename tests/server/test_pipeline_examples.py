"""The pipelines of the docs, on one server with real models."""

import base64
import json
import re
from functools import partial
from pathlib import Path

import matplotlib.cbook
import numpy as np
import openai
import pytest
from PIL import Image, ImageOps

from support import ROOT
from support.bodies import body, tensor
from support.packing import pack
from support.servers import Server, together
from support.sounds import WHISPER, as_file, spoken
from support.tiny_models import RESNET, SST2, encode, from_the_hub, tiny_decoder
from support.torchvision_setup import torchvision_environment

CODE = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/pipelines.md").read_text(), re.MULTILINE | re.DOTALL)


def link(model, folder):
    """Packing would copy the weights."""
    folder.mkdir()
    for file in Path(from_the_hub(model)).iterdir():
        (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    store = folder / "store"
    for name in ("mood", "objects"):
        pack(store, name, str(ROOT / "examples" / name / "pipeline.py"))
    (folder / "page.py").write_text("\n".join(CODE[:-1]))
    pack(store, "assistant", f"{folder}/page.py:Assistant")
    pack(store, "chat", "generation", model=tiny_decoder(folder / "chat", says="the cat sat on a mat</s>"))
    # Its forward waits for four crops, and each photo has two.
    (link(RESNET, store / "resnet") / "model-config.yaml").write_text("{batchSize: 4, maxBatchDelay: 60000}")
    link(WHISPER, store / "whisper")
    link(SST2, store / "sentiment")
    processing = link("facebook/detr-resnet-50", store / "detr") / "preprocessor_config.json"
    smaller = json.loads(processing.read_text()) | {"size": {"shortest_edge": 256, "longest_edge": 400}}
    processing.unlink()
    processing.write_text(json.dumps(smaller))
    names = ",".join(entry.stem for entry in store.iterdir())
    with Server(store, f"--models={names}", env=torchvision_environment()) as running:
        yield running


def test_the_code_of_the_page():
    assert CODE[0] == (ROOT / "examples/mood/pipeline.py").read_text()
    names = {"__name__": "page"}
    exec("\n".join(CODE), names)  # it holds its own assertions
    careful = names["Harness"](names["Careful"], models={"large": lambda *_: 1 / 0, "small": {"y": [7]}})
    assert careful.infer({"x": [0]})["y"].tolist() == [7]


@pytest.mark.slow
def test_speech_to_sentiment(server):
    def ask(word):
        return server.request("PUT", "/predictions/mood", as_file(spoken(f"This is a {word} day."))).json

    glad, sad = together([partial(ask, "wonderful"), partial(ask, "terrible")])
    assert "wonderful" in glad["text"] and "terrible" in sad["text"]
    assert (glad["mood"], sad["mood"]) == ("POSITIVE", "NEGATIVE")


@pytest.mark.slow
def test_the_crops_of_all_callers_share_a_forward(server):
    def ask(image, **parameters):
        return server.infer("objects", body(tensor("image", [base64.b64encode(encode(image)).decode()]), **parameters))

    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).convert("RGB")
    answers = together([partial(ask, photo), partial(ask, ImageOps.mirror(photo))])
    for answer in answers:
        labels = dict(zip(answer["kind"], answer["label"], strict=True))
        assert labels.keys() == {"person", "tie"} and "tie" in labels["tie"], labels
        assert labels["person"] in ("military uniform", "mortarboard")
    tie, mirrored = (answer["box"][answer["kind"] == "tie"][0] for answer in answers)
    np.testing.assert_allclose(tie[[0, 2]], photo.width - mirrored[[2, 0]], atol=15)
    assert [server.metric(f"forward_requests_{part}", model="resnet") for part in ("count", "sum")] == [1, 4]
    nothing = ask(photo, threshold=1)
    assert (nothing["box"].shape, nothing["label"].shape) == ((0, 4), (0,))


@pytest.mark.slow
def test_a_chats_tokens_are_passed_on_as_they_come(server):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.http}/v1", api_key="none")
    ask = partial(client.chat.completions.create, messages=[{"role": "user", "content": " the"}], temperature=0)
    direct, passed_on = (
        [(chunk.choices[0].delta.content, chunk.choices[0].finish_reason) for chunk in stream]
        for stream in (ask(model=name, max_tokens=24, stream=True) for name in ("chat", "assistant"))
    )
    assert passed_on == direct and [text.strip() for text, _ in direct[:3]] == ["cat", "sat", "on"]
    direct, joined = (ask(model=name, max_tokens=24) for name in ("chat", "assistant"))
    assert joined.choices == direct.choices
    assert (joined.usage.prompt_tokens, joined.usage.completion_tokens) == (2, direct.usage.completion_tokens)
