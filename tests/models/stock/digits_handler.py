"""A handler for stock TorchServe, in the style of its MNIST example: each item is one PNG or one tensor."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler


class DigitsHandler(BaseHandler):
    def preprocess(self, data):
        images = []
        for row in data:
            image = row.get("data") or row.get("body")
            if isinstance(image, str):
                image = base64.b64decode(image)
            if isinstance(image, bytes | bytearray):
                image = np.asarray(Image.open(io.BytesIO(image)))[None] / 255
            images.append(torch.tensor(image, dtype=torch.float32))
        return torch.stack(images).to(self.device)

    def postprocess(self, data):
        return data.tolist()
