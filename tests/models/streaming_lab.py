"""The lab, which also streams: with `endless`, it counts up from its input for ever."""

import itertools
import time

import lab

from v2serve.handlers import Param


class StreamingLab(lab.Lab):
    params = {**lab.Lab.params, "endless": Param(False)}

    def forward(self, batch):
        return self.count(batch) if batch.requests[0].params["endless"] else super().forward(batch)

    def count(self, batch):
        for step in itertools.count():
            time.sleep(0.001)
            yield {"y": batch["x"] + step, "pid": [0] * batch.rows}
