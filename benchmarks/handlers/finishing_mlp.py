"""plain_mlp.py with a `finish`, which runs once for each request and only renames the output."""

from models import build_module

from v2serve.handlers import Handler, Spec


class FinishingMlp(Handler):
    inputs = {"x": Spec("FP32", [-1, 256])}
    outputs = {"y": Spec("FP32", [-1, 10])}

    def load(self):
        self.model = build_module("mlp").to(self.device)

    def forward(self, batch):
        return {"scores": self.model(batch["x"])}

    def finish(self, request, outputs):
        return {"y": outputs["scores"]}
