"""Archives made by torch-model-archiver for stock TorchServe, served unchanged on both engines."""

import base64
import io
import json
import runpy
from functools import partial

import numpy as np
import pytest
import torch
from model_archiver import ModelArchiver, ModelArchiverConfig
from PIL import Image
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support import MODELS
from support.bodies import body, tensor
from support.packing import pack_by_command
from support.servers import PlainTorchServe, Server, together
from support.tiny_models import tiny_bert

pytestmark = pytest.mark.slow

STOCK = MODELS / "stock"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    (folder / "store").mkdir()
    torch.manual_seed(0)
    torch.save(runpy.run_path(STOCK / "digits_model.py")["Digits"]().state_dict(), folder / "digits.pt")
    (folder / "batched.yaml").write_text("batchSize: 8\nmaxBatchDelay: 50\nretry: true\n")
    common = {"version": "1.0", "export_path": str(folder / "store"), "config_file": str(folder / "batched.yaml")}
    for item in (
        {
            "model_name": "stock-digits",
            "handler": str(STOCK / "digits_handler.py"),
            "model_file": str(STOCK / "digits_model.py"),
            "serialized_file": str(folder / "digits.pt"),
        },
        {
            "model_name": "stock-text",
            "handler": str(STOCK / "text_handler.py"),
            "extra_files": tiny_bert(folder / "bert", "BertForSequenceClassification"),
        },
        {"model_name": "stock-vision", "handler": "image_classifier", "serialized_file": str(folder / "digits.pt")},
    ):
        ModelArchiver.generate_model_archive(ModelArchiverConfig(**common, **item))
    return folder


@pytest.fixture(scope="module")
def server(engine, folder):
    with Server(folder / "store", engine=engine) as running:
        yield running


def digits(folder, image):
    model = runpy.run_path(STOCK / "digits_model.py")["Digits"]()
    model.load_state_dict(torch.load(folder / "digits.pt"))
    return model(torch.tensor(image, dtype=torch.float32).reshape(1, 1, 28, 28))[0].detach()


def logits(folder, texts):
    encoded = AutoTokenizer.from_pretrained(folder / "bert")(texts, padding=True, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(folder / "bert")(
        encoded["input_ids"], encoded["attention_mask"]
    ).logits.detach()


IMAGES = np.random.default_rng(0).random((12, 1, 28, 28), np.float32)


def test_a_base_handler_batches_and_a_bad_request_fails_alone(server, folder):
    sent = [body(tensor(f"input-{n}", image)) for n, image in enumerate(IMAGES)] + [body(tensor("x", [1.0]))]
    *answers, bad = server.share_forwards("stock-digits", [partial(server.infer, "stock-digits", one) for one in sent])
    assert bad.status == 500
    for n, answer in enumerate(answers):
        np.testing.assert_allclose(answer[f"input-{n}"], digits(folder, IMAGES[n]), atol=1e-5)


def test_a_handle_function_sees_each_requests_own_texts_parameters_and_headers(server, folder):
    texts = [["good " * (1 + n), "bad"][: 1 + n % 2] for n in range(12)]
    calls = [
        partial(server.infer, "stock-text", body(tensor("t", item), scale=n), {"X-Tenant": f"t{n}"})
        for n, item in enumerate(texts)
    ]
    for n, answer in enumerate(server.share_forwards("stock-text", calls)):
        np.testing.assert_allclose(answer["logits"], logits(folder, texts[n]) * n, atol=1e-4)
        assert answer["tenant"].tolist() == [f"t{n}"]


def test_the_sample_requests(server, folder, shared):
    files = {"mnist_v2_bytes": "digits", "mnist_v2_tensor": "digits", "bert_bytes_v2": "text", "bert_tensor_v2": "text"}
    raw = [(shared / f"samples/{file}.json").read_bytes() for file in files]
    png, pixels, text, ids = together(
        [partial(server.infer, f"stock-{m}", sent) for m, sent in zip(files.values(), raw, strict=True)]
    )
    png_input, pixels_input = (json.loads(sent)["inputs"][0] for sent in raw[:2])
    decoded = np.asarray(Image.open(io.BytesIO(base64.b64decode(png_input["data"][0])))) / 255
    np.testing.assert_allclose(png[png_input["name"]], digits(folder, decoded), atol=1e-5)
    np.testing.assert_allclose(pixels["input-0"], digits(folder, pixels_input["data"]), atol=1e-5)
    expected = logits(folder, ["this year business is good"])
    np.testing.assert_allclose(text["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(ids["input_ids"], expected[0], atol=1e-4)
    assert png.json["id"] == json.loads(raw[0])["id"]


def test_torchserves_vision_handler_names_all_that_it_lacks(server):
    reason = server.index()["stock-vision"]["reason"]
    assert "captum" in reason and "torchvision" in reason


def test_pack_wraps_them_for_a_stock_torchserve(java, folder, tmp_path):
    store, settings = tmp_path / "store", {"maxBatchDelay": 100}
    weights = ("--model", folder / "digits.pt", "--model-file", STOCK / "digits_model.py")
    pack_by_command(store, "digits", "--handler", STOCK / "digits_handler.py", *weights)
    pack_by_command(store, "pairs", "--handler", STOCK / "pairs_handler.py", "--batch-multi-input", settings=settings)
    with PlainTorchServe(store, service_envelope="kservev2") as server:
        answers = together([partial(server.infer, "digits", body(tensor("x", image))) for image in IMAGES])
        pairs = together([partial(server.infer, "pairs", body(tensor("a", [n]), tensor("b", [10]))) for n in range(8)])
    for image, answer in zip(IMAGES, answers, strict=True):
        np.testing.assert_allclose(answer["x"], digits(folder, image), atol=1e-5)
    assert [answer["sum"][0] for answer in pairs] == list(range(10, 18))
    assert max(answer["company"][0] for answer in pairs) > 1
