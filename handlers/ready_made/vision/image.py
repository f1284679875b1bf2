"""The `image` handler: classification of image files or tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from v2serve.envelopes.labels import name_classes
from v2serve.handlers import Batch, Param, Request, Spec
from v2serve.handlers.ready_made.pretrained import load_model

from .base import PixelsHandler


class ImageHandler(PixelsHandler):
    outputs = {"label": Spec("BYTES", [-1, -1]), "score": Spec("FP32", [-1, -1])}

    def load(self) -> None:
        super().load()
        self.model.config.id2label = name_classes(self.model.config.id2label, self.model_dir)
        self.params = {"top_k": Param(5, per_row=True, minimum=1), **self.params}

    def _load_model(self, dtype: torch.dtype) -> Any:
        return load_model(
            "AutoModelForImageClassification", self.model_dir, "image classification", dtype=dtype, device=self.device
        )

    def _run(self, pixel_values: torch.Tensor) -> Any:
        return self.model(pixel_values=pixel_values).logits

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        logits = self._run_rows(batch)
        if self.model.config.problem_type == "regression":
            return {"score": logits}
        independent = self.model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        return {"score": logits.sigmoid() if independent else logits.softmax(-1)}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        scores, indices = outputs["score"].topk(min(request.params["top_k"], outputs["score"].shape[1]))
        labels = self.model.config.id2label
        return {"label": [[labels[i] for i in row] for row in indices.tolist()], "score": scores}
