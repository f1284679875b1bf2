"""Looks up its input in a table, with no check. Each row also takes a share of the device's memory."""

import torch

from v2serve.handlers import Handler, Param, Spec


class Faulty(Handler):
    inputs = {"x": Spec("INT64", [-1])}
    params = {"share": Param(0.0, per_row=True)}

    def load(self):
        self.table = torch.arange(100, device=self.device) * 3
        self.memory = torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else 0

    def forward(self, batch):
        share = float(batch.column("share").sum())
        size = int(share * self.memory)
        if not self.memory and share > 1:
            size = 1 << 60  # Linux overcommits a CPU's memory, so only an impossible size fails.
        torch.empty(size, dtype=torch.uint8, device=self.device)
        return {"y": self.table[batch["x"]]}
