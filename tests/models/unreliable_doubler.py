"""Doubles a number. Some numbers make it raise, crash or hang."""

import os
import signal
import time

from v2serve.handlers import Handler, Param, Spec

RAISES, CRASHES, HANGS = -1, -2, -3


class Doubler(Handler):
    inputs = {"n": Spec("INT64", [-1])}
    outputs = {"double": Spec("INT64", [-1])}
    params = {"seconds_per_row": Param(0.0), "offset": Param(0)}
    batching = {"check": False}

    def forward(self, batch):
        numbers = batch["n"].tolist()
        if RAISES in numbers:
            raise ValueError("a bad mood")
        if CRASHES in numbers:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600 if HANGS in numbers else len(numbers) * batch.params["seconds_per_row"])
        return {"double": batch["n"] * 2 + batch.params["offset"]}
