import base64
import io
from functools import partial

import numpy as np
import pytest
import torch
import transformers
import tritonclient.http as triton
from PIL import Image

from support.bodies import body, tensor
from support.packing import pack_by_command
from support.servers import Server
from support.tiny_models import RESNET, encode, picture
from v2serve.handlers.ready_made.pixels import Pixels


def as_json(*files, **parameters):
    return body(tensor("image", [base64.b64encode(file).decode() for file in files]), **parameters)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("image") / "store"
    pack_by_command(
        store, "resnet", "--handler", "image", "--model", RESNET, settings={"handler": {"max_pixels": 1_000_000}}
    )
    with Server(store) as running:
        yield running


def test_every_form_equals_the_model_on_the_picture_as_a_person_sees_it(server):
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET)
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    wide, tall, grey = picture(320, 200, 0), picture(90, 260, 1), picture(100, 100, 2).convert("L")
    jpeg = encode(wide, "JPEG")
    sideways = Image.Exif()
    sideways[0x0112] = 6  # "turn me clockwise"
    half_clear, half_white = tall.convert("RGBA"), tall.copy()
    half_clear.paste((9, 9, 9, 0), (0, 0, 90, 130))
    half_white.paste("white", (0, 0, 90, 130))
    deep_grey = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)

    def by_json(sent):
        answer = server.infer("resnet", sent)
        return answer["label"].tolist(), answer["score"]

    def by_triton(name, datatype, array):
        with triton.InferenceServerClient(f"127.0.0.1:{server.http}") as client:
            result = client.infer(
                "resnet", [triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)]
            )
        return [[label.decode() for label in row] for row in result.as_numpy("label")], result.as_numpy("score")

    cases = [
        (partial(by_json, as_json(encode(wide), encode(tall, "WEBP", lossless=True), top_k=2)), [wide, tall], 2),
        (partial(by_json, as_json(encode(grey), encode(deep_grey), top_k=1)), [grey, grey], 1),
        (partial(by_json, as_json(encode(half_clear), top_k=3)), [half_white], 3),
        (partial(by_json, as_json(encode(tall.rotate(90, expand=True), exif=sideways))), [tall], 5),
        (partial(by_triton, "image", "BYTES", np.array([jpeg], object)), [Image.open(io.BytesIO(jpeg))], 5),
        (partial(by_triton, "pixels", "UINT8", np.asarray(tall)), [tall], 5),
        (partial(by_triton, "pixel_values", "FP32", processor(wide, return_tensors="np").pixel_values), [wide], 5),
    ]
    damaged = partial(server.infer, "resnet", as_json(jpeg, jpeg[: len(jpeg) // 2]))
    *results, refused = server.share_forwards("resnet", [*(call for call, _, _ in cases), damaged])
    assert refused.status == 400 and "image 1: the file is damaged" in refused.error
    for (_, images, top_k), (names, scores) in zip(cases, results, strict=True):
        with torch.inference_mode():
            best = (
                model(**processor([image.convert("RGB") for image in images], return_tensors="pt"))
                .logits.softmax(-1)
                .topk(top_k)
            )
        assert names == [[model.config.id2label[index] for index in row] for row in best.indices.tolist()]
        np.testing.assert_allclose(scores, best.values, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (encode(Image.new("1", (2000, 2000))), "limit of 1000000 pixels"),
        (encode(Image.new("1", (5000, 1))), "sides within"),
        (encode(Image.new("L", (8, 8)), "GIF"), "PNG, JPEG or WebP"),
    ],
    ids=["pixels", "strip", "format"],
)
def test_refusals(server, file, words):
    answer = server.infer("resnet", as_json(file))
    assert answer.status == 400 and words in answer.error


@pytest.mark.parametrize(
    ("kind", "options", "way"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}, "_by_pillow"),
        ("ConvNext", {"size": {"shortest_edge": 384}}, "_by_pillow"),
        ("ViT", {"size": {"height": 48, "width": 64}, "do_normalize": False}, "_by_pillow"),
        ("Bit", {"size": {"shortest_edge": 57}, "crop_size": {"height": 51, "width": 60}}, "_by_pillow"),
        ("DeiT", {}, "_by_pillow"),
        ("PoolFormer", {}, "_by_processor"),
    ],
)
def test_uint8_pixels_normalised_later_equal_the_processors_own(kind, options, way):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    pixels, random = Pixels(processor, torch.device("cpu"), may_split=True), np.random.default_rng(0)
    assert pixels.prepare.__name__ == way
    for width, height in [(1, 1), (224, 224), *random.integers(3, 600, (12, 2))]:
        image = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        result = pixels.normalize(torch.tensor(pixels.prepare(image)[None]))
        np.testing.assert_allclose(result, processor(image, return_tensors="np").pixel_values, atol=1e-5)


def test_a_processor_that_does_more_after_normalising_is_left_whole(caplog):
    processor = transformers.ViTImageProcessorPil(do_pad=True, pad_size={"height": 230, "width": 230})
    pixels, image = Pixels(processor, torch.device("cpu"), may_split=True), picture(50, 40, 0)
    np.testing.assert_array_equal(pixels.prepare(image), processor(image).pixel_values[0])
    assert "running without images as uint8" in caplog.text
