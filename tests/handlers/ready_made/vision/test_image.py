import base64
import io
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
import tritonclient.http as triton
from PIL import Image

from support.batch_checks import alone_and_together, cut_rows, refusal
from support.bodies import body, tensor
from support.packing import pack_by_command
from support.servers import Server
from support.tiny_models import RESNET, encode, picture, tiny_resnet
from v2serve.handlers.ready_made.text.pipeline import PipelineHandler
from v2serve.handlers.ready_made.vision.image import ImageHandler
from v2serve.handlers.ready_made.vision.pixels import Pixels
from v2serve.handlers.testing import Harness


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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "words"),
    [
        (encode(Image.new("1", (2000, 2000))), "limit of 1000000 pixels"),
        (encode(Image.new("1", (70_000, 1))), "sides within"),
        (encode(Image.new("L", (8, 8)), "EPS"), "PNG, JPEG, WebP, GIF, BMP or TIFF"),
    ],
    ids=["pixels", "strip", "format"],
)
def test_refusals(server, file, words):
    answer = server.infer("resnet", as_json(file))
    assert answer.status == 400 and words in answer.error


@pytest.mark.slow
def test_a_request_is_taken_as_meant(server):
    image = picture(40, 30, 0)
    text, pixels = base64.b64encode(encode(image)).decode(), np.asarray(image)
    values = transformers.AutoImageProcessor.from_pretrained(RESNET)(image, return_tensors="np").pixel_values
    expected = server.infer("resnet", as_json(encode(image)))["score"]
    for sent in [
        tensor("input-0", [text]),
        tensor("data", text, "bytes"),
        tensor("image", [[f"data:image/png;base64,{text}"]]),
        tensor("x", pixels),
        tensor("x", pixels[None].astype(np.int64)),
        tensor("x", pixels.astype(np.float32)),
        tensor("input-0", values),
        tensor("x", values[0].astype(np.float64)),
    ]:
        np.testing.assert_allclose(server.infer("resnet", body(sent))["score"], expected, atol=1e-4)
    raw = server.request("POST", "/v2/models/resnet/infer", encode(image), {"Inference-Header-Content-Length": "0"})
    assert raw.status == 200 and raw.body.endswith(expected.astype(np.float32).tobytes())
    wrong = server.infer("resnet", body(tensor("x", values[:, :, :100])))
    assert "expected shape [-1, 3, 224, 224]" in wrong.error


@pytest.mark.parametrize("handler", [ImageHandler, PipelineHandler])
def test_gif_bmp_and_tiff(tmp_path, handler):
    harness, image = Harness(handler, tiny_resnet(tmp_path)), picture(60, 40, 0)
    few, grey = image.quantize(64), image.convert("L")
    frames = {"save_all": True, "append_images": [picture(60, 40, 1).quantize(64)]}
    seen = {
        encode(few, "GIF"): few,
        encode(image, "BMP"): image,
        encode(image, "TIFF", compression="tiff_lzw"): image,
        encode(image.convert("CMYK"), "TIFF"): image,
        encode(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "TIFF"): grey,
        encode(Image.fromarray(np.asarray(grey) / np.float32(255)), "TIFF"): grey,
        (moving := encode(few, "GIF", **frames)): few,
        (pages := encode(few, "TIFF", **frames)): few,
    }
    library = transformers.pipeline("image-classification", str(tmp_path))

    def check(inputs, parameters, reply):
        (file,), outputs = inputs["image"], reply.outputs
        scores = (
            outputs["score"][0] if "score" in outputs else [entry["score"] for entry in json.loads(outputs["json"][0])]
        )
        np.testing.assert_allclose(scores, [entry["score"] for entry in library(seen[file].convert("RGB"))], atol=1e-6)
        assert cut_rows(reply) == [0] * (file in (moving, pages))

    assert alone_and_together(harness, [({"image": [file]}, {}) for file in seen], check) == [8]
    good = {"image": [encode(image)]}
    assert "only the first of its frames" in refusal(harness, good, {"image": [moving]}, truncate=False)
    for file in list(seen)[:3]:
        assert "image 0: " in refusal(harness, good, {"image": [file[: len(file) // 2]]})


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
    pixels, random = Pixels(processor, torch.device("cpu")), np.random.default_rng(0)
    assert pixels.prepare.__name__ == way
    for width, height in [(1, 1), (224, 224), *random.integers(3, 600, (12, 2))]:
        image = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        result = pixels.normalize(torch.tensor(pixels.prepare(image)[None]))
        np.testing.assert_allclose(result, processor(image, return_tensors="np").pixel_values, atol=1e-5)


def test_a_processor_that_keeps_proportions(tmp_path):
    tiny_resnet(tmp_path)
    transformers.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False).save_pretrained(tmp_path)
    harness, files = Harness(ImageHandler, tmp_path), [encode(picture(40, 30 + n % 2 * 20, n)) for n in range(3)]
    alone = [harness.infer({"image": [file]})["score"][0] for file in files]
    np.testing.assert_allclose(harness.infer({"image": files})["score"], alone, atol=1e-6)


def test_a_processor_that_does_more_after_normalising_is_left_whole(caplog):
    processor = transformers.ViTImageProcessorPil(do_pad=True, pad_size={"height": 230, "width": 230})
    pixels, image = Pixels(processor, torch.device("cpu")), picture(50, 40, 0)
    np.testing.assert_array_equal(pixels.prepare(image), processor(image).pixel_values[0])
    assert "running without images as uint8" in caplog.text
