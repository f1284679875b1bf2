"""The `embedding` handler for an image encoder: images in, a vector for each out."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from v2serve.common.onnx_files import graph_in
from v2serve.handlers import Batch, Request
from v2serve.handlers.ready_made import vectors
from v2serve.handlers.ready_made.pretrained import MissingWeights, load_model, read_config, require

from .base import PixelsHandler

_PURPOSE = "image embedding"


class ImageEmbeddingHandler(PixelsHandler):
    outputs = vectors.OUTPUTS

    def load(self) -> None:
        super().load()
        with torch.inference_mode():
            width = self._run(self._probe).shape[1]
        self.params = {**vectors.vector_params(width), **self.params}

    def _load_model(self, dtype: torch.dtype) -> Any:
        config = read_config(self.model_dir)
        if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide patches at random
            config.mask_ratio = 0.0
        saved_class = (config.architectures or [""])[0]
        auto_class = saved_class if saved_class.endswith("VisionModelWithProjection") else "AutoModel"
        self._has_pooler = True
        try:
            return load_model(auto_class, self.model_dir, _PURPOSE, (), dtype, config, self.device)
        except MissingWeights:  # a ViT that was trained for a task is saved without its pooler
            self._has_pooler = False
            return load_model(auto_class, self.model_dir, _PURPOSE, ("pooler.",), dtype, config, self.device)

    def _run(self, pixel_values: torch.Tensor) -> Any:
        """Returns the model's own summary of each image, or else its class token, or else the mean of its positions."""
        output = self.model(pixel_values=pixel_values)
        if "image_embeds" in output:
            return output["image_embeds"]
        if "pooler_output" in output and self._has_pooler:
            return output["pooler_output"].flatten(1)
        hidden = output["last_hidden_state"]
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    @cached_property
    def _has_class_token(self) -> bool:
        model = self.model
        if graph_in(self.model_dir):  # a graph does not show its parts, but transformers' class for it does
            with torch.device("meta"):
                model = require("transformers", "image").AutoModel.from_config(model.config, trust_remote_code=False)
        return hasattr(getattr(model, "embeddings", None), "cls_token")

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {"embedding": self._run_rows(batch)}

    def finish(self, request: Request, outputs: dict[str, Any]) -> Mapping[str, Any]:
        return {"embedding": vectors.shape_vectors(request, outputs["embedding"])}
