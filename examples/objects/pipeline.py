"""Finds the objects in a photo, cuts each one out, and asks a classifier what exactly it is.

Each crop is a call of its own, so the classifier's forwards hold the crops of all callers.
"""

import asyncio
import io
import math

import numpy as np
from PIL import Image, ImageOps

from v2serve.handlers import Param, Pipeline, Spec


def crop(file, boxes):
    """The detector's boxes are for the upright image, and may reach past its edges."""
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
    height, width, _ = pixels.shape
    crops = []
    for left, top, right, bottom in boxes.clip(0, [width - 1, height - 1] * 2):
        crops.append(pixels[int(top) : math.ceil(bottom) + 1, int(left) : math.ceil(right) + 1])
    return crops


class Objects(Pipeline):
    batched = False  # one photo goes in, and a row for each object comes out
    inputs = {"image": Spec("BYTES", [1], encoding="base64")}
    outputs = {"box": Spec("FP32", [-1, 4]), "kind": Spec("BYTES", [-1]), "label": Spec("BYTES", [-1])}
    params = {"threshold": Param(0.9, minimum=0, maximum=1)}
    uses = ["detr", "resnet"]

    async def run(self, request):
        found = await self.call("detr", {"image": request["image"]}, request.params)
        boxes = found["box"][0]
        crops = await asyncio.to_thread(crop, request["image"][0], boxes)  # other requests go on meanwhile
        named = await asyncio.gather(*(self.call("resnet", {"pixels": each[None]}) for each in crops))
        return {"box": boxes, "kind": found["label"][0], "label": [each["label"][0, 0] for each in named]}
