"""Returns its scores, and their whole parts."""

from v2serve.handlers import Handler, Spec


class Scores(Handler):
    inputs = {"x": Spec("FP32", [-1, 4]), "unused": Spec("BYTES", [-1], optional=True)}
    outputs = {"scores": Spec("FP32", [-1, 4]), "whole": Spec("INT32", [-1, 2])}

    def forward(self, batch):
        return {"scores": batch["x"], "whole": batch["x"][:, :2].int()}
