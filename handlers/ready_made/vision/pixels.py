"""Splits an image processor in two: resizing on the CPU, to uint8, and normalising on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.envelopes.datatypes import Array
from v2serve.handlers.ready_made.pictures import Image

_PROBE_SIZES = ((500, 375), (97, 230), (31, 31))
_CONVNEXT_WARPS_FROM = 384
# The rules for these processors' sizes are known here. A few probes could miss another's special case.
_PLAIN_PROCESSORS = ("ConvNext", "ViT", "Bit", "DeiT", "Beit", "CLIP", "Siglip", "MobileNetV1", "MobileNetV2")


class Pixels:
    """A quarter of the bytes cross to the device, and the arithmetic leaves the CPU."""

    def __init__(self, processor: Any, device: torch.device) -> None:
        self._processor = processor
        self._timm = getattr(processor, "data_config", None)
        ways = {"resizing in Pillow alone": self._by_pillow} if _is_plain(processor) else {}
        ways["images as uint8"] = self._by_timm if self._timm else self._by_processor
        passing = (way for name, way in ways.items() if passes_check(name, partial(self._check, way, device)))
        self.prepare: Callable[[Any], Array] = next(passing, self.processed)

    def processed(self, image: Any) -> Array:
        array: Array = self._processor(images=self._in_its_mode(image), return_tensors="pt")["pixel_values"][0].numpy()
        return array

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.dtype != torch.uint8:
            return pixels
        return torch.addcmul(self._shift, pixels.permute(0, 3, 1, 2).contiguous(), self._scale)

    def _in_its_mode(self, image: Any) -> Any:
        is_grey = self._timm and self._timm["input_size"][0] == 1
        return image.convert("L") if is_grey else image

    def _by_timm(self, image: Any) -> Array:
        """timm's last two steps make a tensor and normalise it."""
        image = self._in_its_mode(image)
        for step in self._processor.val_transforms.transforms[:-2]:
            image = step(image)
        return np.atleast_3d(np.asarray(image))

    def _by_processor(self, image: Any) -> Array:
        (resized,) = self._processor(images=image, do_rescale=False, do_normalize=False)["pixel_values"]
        return np.asarray(resized).transpose(1, 2, 0)

    def _by_pillow(self, image: Any) -> Array:
        """Uses the processor's sizes and filter, without its several copies to numpy and back."""
        processor = self._processor
        crop = (
            (processor.crop_size["width"], processor.crop_size["height"])
            if getattr(processor, "do_center_crop", None)
            else None
        )
        edge = processor.size.get("shortest_edge")
        if not edge:
            size = processor.size["width"], processor.size["height"]
        elif getattr(processor, "crop_pct", None) and edge >= _CONVNEXT_WARPS_FROM:
            size = edge, edge
        else:
            if getattr(processor, "crop_pct", None):
                crop, edge = (edge, edge), int(edge / processor.crop_pct)
            longer = int(edge * max(image.size) / min(image.size))
            size = (edge, longer) if image.width <= image.height else (longer, edge)
        width, height = crop or size
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        if min(left, top) < 0:  # the processor would pad the image
            return self._by_processor(image)
        return np.asarray(image.resize(size, processor.resample).crop((left, top, left + width, top + height)))

    def _check(self, way: Callable[[Any], Array], device: torch.device) -> None:
        processor = self._processor
        if self._timm:
            factor, mean, spread = 1 / 255, self._timm["mean"], self._timm["std"]
        else:
            factor = processor.rescale_factor if processor.do_rescale else 1
            mean, spread = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        scale, shift = np.divide(factor, spread), -np.divide(mean, spread)
        self._scale, self._shift = (
            torch.tensor(values, dtype=torch.float32, device=device).reshape(-1, 1, 1) for values in (scale, shift)
        )
        for width, height in _PROBE_SIZES:
            image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
            quick = self.normalize(torch.tensor(way(image)[None], device=device))[0].cpu()
            require_same(quick, torch.from_numpy(self.processed(image)), 1e-5)


def _is_plain(processor: Any) -> bool:
    """With torchvision installed a processor resizes with that, which rounds otherwise."""
    is_known = type(processor).__name__.partition("ImageProcessor")[0] in _PLAIN_PROCESSORS
    is_pillows = is_known and getattr(processor, "backend", None) == "pil" and processor.do_resize
    return bool(is_pillows and not processor.size.get("longest_edge"))
