"""Returns each input `in_<TYPE>` that was sent as the output `out_<TYPE>`."""

from v2serve.handlers import Handler, Spec

TYPES = ["BOOL", "FP16", "BF16", "FP32", "FP64", "BYTES"]
TYPES += [f"{kind}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)]


class Echo(Handler):
    inputs = {f"in_{t}": Spec(t, [-1, -1], optional=True) for t in TYPES}
    outputs = {f"out_{t}": Spec(t, [-1, -1], optional=True) for t in TYPES}

    def forward(self, batch):
        return {name.replace("in_", "out_"): rows for name, rows in batch.items()}
