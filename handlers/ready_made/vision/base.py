"""What classifying and embedding images share: three forms of input, and one row of results for each image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from v2serve.envelopes.datatypes import objects
from v2serve.handlers import Batch, InvalidRequest, Request, Spec
from v2serve.handlers.ready_made import pictures
from v2serve.handlers.ready_made.base import IMAGE_LIMITS, ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.channels_last import with_channels_last
from v2serve.handlers.ready_made.pretrained import load_image_processor, require
from v2serve.runtime.truncation import TRUNCATE

from .pixels import Pixels
from .sizes import run_by_size

require("transformers", "image")


class PixelsHandler(ReadyMadeHandler):
    batching = {"max_rows": 32}
    params = {"truncate": TRUNCATE}

    def load(self) -> None:
        self.options = read_options(self.config, **IMAGE_LIMITS)
        self.model = self._load_model(self.weights_dtype())
        if self.runtime_settings.precision.on_gpu:
            self.batching = {"max_rows": 256}
        self._pixels = Pixels(load_image_processor(self.model_dir), self.device)
        grey = np.full((1, 64, 64, 3), 128, np.uint8)
        self.example = {"pixels": grey}
        square = self._pixels.processed(pictures.from_pixels(grey[0], grey.size, ""))
        self._probe = torch.tensor(square[None], device=self.device, dtype=self.model.dtype)
        noise = torch.randn(self._probe.shape, generator=torch.Generator().manual_seed(0)).to(self._probe)
        self._run_model = with_channels_last(self.model, self._run, [noise])
        self.inputs = {
            "image": Spec("BYTES", [-1], optional=True, encoding="base64", any_name=True),
            "pixels": Spec("UINT8", [-1, -1, -1, -1], optional=True, any_name=True),
            "pixel_values": Spec("FP32", [-1, *square.shape], optional=True, any_name=True),
        }

    def prepare(self, request: Request) -> Mapping[str, Any]:
        if len(request.inputs) != 1:
            raise InvalidRequest(f"expected one of the inputs {list(self.inputs)}, got {list(request.inputs)}")
        (name,) = request.inputs
        if name == "pixel_values":
            pictures.check_count(request, name, self.options["max_images"])
            return {"pixel_values": request[name]}
        rows = pictures.convert_images(request, name, self._pixels.prepare, self._pixels.processed, self.options)
        if len({row.shape for row in rows}) > 1:  # some processors keep an image's proportions
            return {"of_several_sizes": objects([{"pixels": row} for row in rows])}
        return {"pixel_values": np.stack(rows) if rows else self._probe[:0].float().cpu()}

    def _load_model(self, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def _run(self, pixel_values: torch.Tensor) -> Any:
        """Returns the model's row of results for each image."""
        raise NotImplementedError

    def _run_rows(self, batch: Batch) -> Any:
        def run(pixels: torch.Tensor) -> Any:
            return self._run_model(self._pixels.normalize(pixels).to(self.model.dtype)).float()

        if "pixel_values" in batch:
            return run(batch["pixel_values"])
        return torch.stack(run_by_size(run, batch["of_several_sizes"], self.device))
