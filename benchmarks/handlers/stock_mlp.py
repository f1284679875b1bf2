"""The mlp workload as a handler for stock TorchServe's `/predictions`: each body is one row, as JSON."""

import torch
from models import build_module
from ts.torch_handler.base_handler import BaseHandler


class Mlp(BaseHandler):
    def initialize(self, context):
        self.model, self.device, self.initialized = build_module("mlp"), torch.device("cpu"), True

    def preprocess(self, data):
        return torch.tensor([row.get("data") or row.get("body") for row in data])
