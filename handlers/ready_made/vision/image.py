"""The `image` handler: classification of image files or tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from v2serve.envelopes.labels import name_classes
from v2serve.handlers import Batch, InvalidRequest, Param, Request, Spec
from v2serve.handlers.ready_made import pictures
from v2serve.handlers.ready_made.base import ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.pretrained import load_image_processor, load_model, require
from v2serve.runtime.truncation import TRUNCATE

from .pixels import Pixels

require("transformers", "image")


class ImageHandler(ReadyMadeHandler):
    batching = {"max_rows": 32}

    def load(self) -> None:
        self.options = read_options(self.config, max_pixels=pictures.DEFAULT_MAX_PIXELS, max_images=256)
        self.model = load_model(
            "AutoModelForImageClassification",
            self.model_dir,
            "image classification",
            dtype=self.weights_dtype(),
            device=self.device,
        )
        self.model.config.id2label = name_classes(self.model.config.id2label, self.model_dir)
        if self.runtime_settings.precision.on_gpu:
            self.batching = {"max_rows": 256}
        self._pixels = Pixels(load_image_processor(self.model_dir), self.device)
        grey = np.full((1, 64, 64, 3), 128, np.uint8)
        self.example = {"pixels": grey}
        shape = self._pixels.processed(pictures.from_pixels(grey[0], grey.size, "")).shape
        self.inputs = {
            "image": Spec("BYTES", [-1], optional=True, encoding="base64", any_name=True),
            "pixels": Spec("UINT8", [-1, -1, -1, -1], optional=True, any_name=True),
            "pixel_values": Spec("FP32", [-1, *shape], optional=True, any_name=True),
        }
        self.outputs = {"label": Spec("BYTES", [-1, -1]), "score": Spec("FP32", [-1, -1])}
        self.params = {"top_k": Param(5, per_row=True, minimum=1), "truncate": TRUNCATE}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if len(request.inputs) != 1:
            raise InvalidRequest(f"expected one of the inputs {list(self.inputs)}, got {list(request.inputs)}")
        ((name, tensor),) = request.inputs.items()
        if len(tensor.data) > self.options["max_images"]:
            raise InvalidRequest(
                f"input {name!r}: expected at most {self.options['max_images']} images, got {len(tensor.data)}"
            )
        if name == "pixel_values":
            return {"pixel_values": tensor.data}
        rows, have_more_frames = [], []
        read = pictures.decode_image if name == "image" else pictures.from_pixels
        for index, given in enumerate(tensor.data):  # one at a time, as an image may be far larger than its row
            image = read(given, self.options["max_pixels"], f"input {name!r}, image {index}")
            rows.append(self._pixels.prepare(image))
            have_more_frames.append(pictures.has_more_frames(image))
        pictures.note_frames(request, have_more_frames)
        return {"pixel_values": np.stack(rows) if rows else rows}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        pixels = self._pixels.normalize(batch["pixel_values"]).to(self.model.dtype)
        logits = self.model(pixel_values=pixels).logits.float()
        if self.model.config.problem_type == "regression":
            return {"score": logits}
        independent = self.model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        return {"score": logits.sigmoid() if independent else logits.softmax(-1)}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        scores, indices = outputs["score"].topk(min(request.params["top_k"], outputs["score"].shape[1]))
        labels = self.model.config.id2label
        return {"label": [[labels[i] for i in row] for row in indices.tolist()], "score": scores}
