"""The `detection` handler: the objects in each image, each with a label, a score and a box."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array, objects
from v2serve.handlers import Batch, InvalidRequest, Param, Ragged, Request, Spec
from v2serve.handlers.ready_made import pictures
from v2serve.handlers.ready_made.base import IMAGE_LIMITS, ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.pretrained import load_image_processor, load_model, require
from v2serve.handlers.ready_made.strips import by_processor
from v2serve.runtime.truncation import TRUNCATE

from .sizes import run_by_size

require("transformers", "image")

# A detector's input is about 13 MB for each image, and its activations are several hundred.
_MAX_IMAGES, _CPU_ROWS, _GPU_ROWS = 32, 4, 16
_OBJECTS = {"label": Spec("BYTES", [-1, -1]), "score": Spec("FP32", [-1, -1]), "box": Spec("FP32", [-1, -1, 4])}


class DetectionHandler(ReadyMadeHandler):
    inputs = {"image": Spec("BYTES", [-1], encoding="base64")}
    outputs = _OBJECTS | {f"{name}_lengths": Spec("INT64", [-1]) for name in _OBJECTS}
    params = {"threshold": Param(0.5, per_row=True, minimum=0, maximum=1), "truncate": TRUNCATE}

    def load(self) -> None:
        self.options = read_options(self.config, **IMAGE_LIMITS | {"max_images": _MAX_IMAGES})
        self.batching = {"max_rows": _GPU_ROWS if self.runtime_settings.precision.on_gpu else _CPU_ROWS}
        self.model = load_model(
            "AutoModelForObjectDetection",
            self.model_dir,
            "object detection",
            dtype=self.weights_dtype(),
            device=self.device,
        )
        self._processor = load_image_processor(self.model_dir)
        self.example = {"image": [pictures.grey_png()]}

    def prepare(self, request: Request) -> Mapping[str, Any]:
        rows = pictures.convert_images(request, "image", self._process, by_processor(self._processor), self.options)
        return {"images": objects(rows)}

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {"found": objects(run_by_size(self._detect, batch["images"], self.device))}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        names = self.model.config.id2label
        labels, scores, boxes = [], [], []
        for found in outputs["found"]:
            order = np.argsort(-found["scores"], kind="stable")
            best = order[found["scores"][order] > request.params["threshold"]]
            labels.append(objects([names[number] for number in found["labels"][best].tolist()]))
            scores.append(found["scores"][best])
            boxes.append(found["boxes"][best])
        return {"label": Ragged(labels), "score": Ragged(scores), "box": Ragged(boxes)}

    def _process(self, image: Any) -> dict[str, Array]:
        """Each image is processed alone, so none is padded to another's size."""
        try:
            inputs = self._processor(images=[image], return_tensors="pt")
        except (ValueError, RuntimeError) as error:  # a thin picture's shorter side may shrink to nothing
            raise InvalidRequest(
                f"the model cannot take an image of {image.width} by {image.height}: {error}"
            ) from None
        return {"size": np.array([image.height, image.width])} | {name: inputs[name][0].numpy() for name in inputs}

    def _detect(self, size: torch.Tensor, pixel_values: torch.Tensor, **more: torch.Tensor) -> list[dict[str, Array]]:
        output = self.model(pixel_values=pixel_values.to(self.model.dtype), **more)
        output.logits, output.pred_boxes = output.logits.float(), output.pred_boxes.float()
        each = self._processor.post_process_object_detection(output, threshold=0.0, target_sizes=size)
        return [{name: values.numpy(force=True) for name, values in found.items()} for found in each]
