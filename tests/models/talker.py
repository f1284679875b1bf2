"""Sleeps in the stage that it is told to, and says what it does."""

import logging
import time

from v2serve.handlers import Handler, Param, Spec


class Talker(Handler):
    inputs = {"x": Spec("FP32", [-1, 64])}
    outputs = {"y": Spec("FP32", [-1])}
    params = {"slow": Param(""), "say": Param("")}

    def prepare(self, request):
        time.sleep(0.02 * (request.params["slow"] == "prepare"))
        if said := request.params["say"]:
            print("printed", said)
            logging.getLogger(__name__).warning("logged %s", said)
        return super().prepare(request)

    def forward(self, batch):
        time.sleep(0.03 * (batch.params["slow"] == "forward"))
        return {"y": batch["x"].sum(1)}
