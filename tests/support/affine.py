"""A handler for the tests of devices, with its requests and their right answers."""

import numpy as np
import torch

from v2serve.handlers import Handler, Param, Ragged, Spec


class Affine(Handler):
    inputs = {"x": Spec("FP32", [-1, 4]), "w": Spec("BF16", [-1])}
    outputs = {"y": Spec("FP32", [-1, 4]), "z": Spec("BF16", [-1]), "r": Spec("FP32", [-1, -1], optional=True)}
    params = {"shift": Param(0.0, per_row=True), "scale": Param(1.0)}

    def load(self):
        self.weight = torch.eye(4, device=self.device) * 2
        self.dtypes = []

    def forward(self, batch):
        product = batch["x"] @ self.weight
        self.dtypes.append(product.dtype)
        outputs = {"y": product * batch.params["scale"] + batch.column("shift")[:, None], "z": batch["w"] + 1}
        return outputs | ({"r": Ragged(list(batch["x"]))} if self.config.get("ragged") else {})


def batch_of(count, start=0, **more):
    inputs = [{"x": np.full((1, 4), n, np.float32), "w": [1.0]} for n in range(start, start + count)]
    return [{"inputs": row, "parameters": {"shift": n + start}, **more} for n, row in enumerate(inputs)]


def check(results, start=0):
    assert [result.outputs["y"].tolist() for result in results] == [
        [[3 * n] * 4] for n in range(start, start + len(results))
    ]
