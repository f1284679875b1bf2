"""Holds as many megabytes as its YAML says, and grows by as many as a request asks."""

import os

import numpy as np

from v2serve.handlers import Handler, Spec


class Ballast(Handler):
    inputs = {"grow": Spec("INT64", [-1])}

    def load(self):
        self.held = [np.ones(int(self.config["mb"]) * 10**6, np.uint8)]

    def forward(self, batch):
        self.held += [np.ones(mb * 10**6, np.uint8) for mb in batch["grow"].tolist()]
        return {"mb": [sum(map(len, self.held)) // 10**6] * batch.rows, "pid": [os.getpid()] * batch.rows}
