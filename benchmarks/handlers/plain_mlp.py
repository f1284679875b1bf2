"""The mlp workload as a user would write it: the module that the peers run, with no tuning."""

from models import build_module

from v2serve.handlers import Handler, Spec


class PlainMlp(Handler):
    inputs = {"x": Spec("FP32", [-1, 256])}
    outputs = {"y": Spec("FP32", [-1, 10])}

    def load(self):
        self.model = build_module("mlp").to(self.device)

    def forward(self, batch):
        return {"y": self.model(batch["x"])}
