import torch

from v2serve.handlers import Handler, Spec


class Doubler(Handler):
    inputs = {"x": Spec("FP32", [-1, 256])}
    outputs = {"y": Spec("FP32", [-1, 10])}

    def forward(self, batch):
        return {"y": torch.mul(batch["x"][:, :10], 2)}
