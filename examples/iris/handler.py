import torch

from v2serve.handlers import Handler, Param, Spec


class Iris(Handler):
    inputs = {"features": Spec("FP32", [-1, 4])}
    outputs = {"probabilities": Spec("FP32", [-1, 3])}
    params = {"temperature": Param(1.0, per_row=True, minimum=0.01)}

    def load(self):
        self.net = torch.export.load(self.model_dir / "iris.pt2").module().to(self.device)

    def forward(self, batch):
        logits = self.net(batch["features"]) / batch.column("temperature")[:, None]
        return {"probabilities": logits.softmax(-1)}
