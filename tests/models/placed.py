"""Answers with the number of cores that its forward may run on."""

import os
import time

from v2serve.handlers import Handler


class Placed(Handler):
    def forward(self, batch):
        time.sleep(0.05)  # so that the other worker is needed too
        return {"cores": [len(os.sched_getaffinity(0))] * batch.rows, "pid": [os.getpid()] * batch.rows}
