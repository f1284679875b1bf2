"""Keeps every input that it is sent, as it came, and answers with the last value of each."""

import os
import random

import numpy as np
import torch

from v2serve.handlers import Handler


class Keeper(Handler):
    batched = False

    def load(self):
        self.kept = []
        self.random = [random.random(), np.random.random(), torch.rand(1).item()]

    def prepare(self, request):
        torch.from_numpy(request["x"])[0] = 0  # torch only warns that it is read-only
        self.kept.append(request["x"][1:])
        return {"x": request["x"]}

    def forward(self, batch):
        return {"kept": [int(each[-1]) for each in self.kept], "pid": [os.getpid()], "random": self.random}
