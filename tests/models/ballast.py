"""Holds as many megabytes as its YAML says, and grows by as many as a request asks."""

import os

import numpy as np

from v2serve.handlers import Handler, Param, Spec


class Ballast(Handler):
    inputs = {"n": Spec("INT64", [-1])}
    params = {"grow": Param(0)}

    def load(self):
        self.held = [np.ones(int(self.config["mb"]) * 10**6, np.uint8)]

    def forward(self, batch):
        self.held.append(np.ones(batch.params["grow"] * 10**6, np.uint8))
        return {"mb": [sum(map(len, self.held)) // 10**6] * batch.rows, "pid": [os.getpid()] * batch.rows}
