"""Splits an image processor in two: resizing on the CPU, to uint8, and normalising on the device."""

from typing import Any

import numpy as np
import torch

from v2serve.batching.proof import proves_itself, require_same
from v2serve.envelopes.datatypes import Array

from .pictures import Image

_PROBE_SIZES = ((500, 375), (97, 230), (31, 31))


class Pixels:
    """A quarter of the bytes cross to the device, and the arithmetic leaves the CPU."""

    def __init__(self, processor: Any, device: torch.device, may_split: bool) -> None:
        self._processor = processor
        self._is_split = may_split and proves_itself("images as uint8", lambda: self._check(device))

    def prepare(self, image: Any) -> Array:
        return self._resized(image) if self._is_split else self.processed(image)

    def processed(self, image: Any) -> Array:
        array: Array = self._processor(images=image, return_tensors="pt")["pixel_values"][0].numpy()
        return array

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self._shift, pixels, self._scale) if pixels.dtype == torch.uint8 else pixels

    def _resized(self, image: Any) -> Array:
        return np.asarray(self._processor(images=image, do_rescale=False, do_normalize=False)["pixel_values"][0])

    def _check(self, device: torch.device) -> None:
        own = self._processor
        mean, spread = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        scale, shift = np.divide(own.rescale_factor if own.do_rescale else 1, spread), -np.divide(mean, spread)
        self._scale, self._shift = (
            torch.tensor(values, dtype=torch.float32, device=device).reshape(-1, 1, 1) for values in (scale, shift)
        )
        for width, height in _PROBE_SIZES:
            image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
            quick = self.normalize(torch.tensor(self._resized(image), device=device)).cpu()
            require_same(quick, torch.from_numpy(self.processed(image)), 1e-5)
