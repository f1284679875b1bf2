"""Two inputs, a parameter and two outputs."""

from v2serve.handlers import Handler, Param, Spec


class Adder(Handler):
    inputs = {"a": Spec("FP32", [-1, 3]), "b": Spec("FP32", [-1, 3], optional=True)}
    outputs = {"sum": Spec("FP32", [-1, 3]), "largest": Spec("INT64", [-1])}
    params = {"scale": Param(1.0, per_row=True)}

    def prepare(self, request):
        return {"total": sum(tensor.data for tensor in request.inputs.values())}

    def forward(self, batch):
        return {"sum": batch["total"] * batch.column("scale")[:, None], "largest": batch["total"].argmax(1)}
