"""Stands for a slow decoder before a device: 8 ms for each request in `prepare`, and 1 ms for each row in `forward`."""

import time

from v2serve.handlers import Handler, Spec


class Sleeper(Handler):
    inputs = {"x": Spec("FP32", [-1, 256])}

    def prepare(self, request):
        time.sleep(0.008)
        return super().prepare(request)

    def forward(self, batch):
        time.sleep(0.001 * batch.rows)
        return {"y": batch["x"][:, 0]}
