"""One model of the chain: the module that the peers run, with no tuning."""

from models import build_module

from v2serve.handlers import Handler, Spec


class Link(Handler):
    inputs = {"x": Spec("FP32", [-1, 256])}
    outputs = {"y": Spec("FP32", [-1, 256])}

    def load(self):
        self.model = build_module("link").to(self.device)

    def forward(self, batch):
        return {"y": self.model(batch["x"])}
