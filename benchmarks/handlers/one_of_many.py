"""One of the memory benchmark's models. It multiplies by its weights, and tells how long its `load` took."""

import time

import torch

from v2serve.handlers import Handler, Spec


class OneOfMany(Handler):
    inputs = {"x": Spec("FP32", [-1, 256])}

    def load(self):
        started = time.perf_counter()
        self.weights = torch.load(self.model_dir / "weights.pt")
        self.load_seconds = time.perf_counter() - started

    def forward(self, batch):
        return {"y": (batch["x"] @ self.weights).double().sum(1), "load_seconds": [self.load_seconds] * batch.rows}
