"""Watches sensors for faults. Each sensor is a session, and sends its samples in pieces as they come.

A GRU predicts each sample from all before it, so a jump between two pieces shows only to a model that keeps state.
"""

import torch

from v2serve.handlers import Handler, Param, Spec


class Predictor(torch.nn.Module):
    width = 16

    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(1, self.width, batch_first=True)
        self.head = torch.nn.Linear(self.width, 1)

    def forward(self, samples, hidden):
        """Returns what it expected of each sample, and the hidden state after the last."""
        after_each, last = self.gru(samples[..., None], hidden[None])
        before_each = torch.cat([hidden[:, None], after_each[:, :-1]], dim=1)
        return self.head(before_each)[..., 0], last[0]


class Detector(Handler):
    sessions = True
    inputs = {"samples": Spec("FP32", [-1, 8])}
    outputs = {"surprise": Spec("FP32", [-1]), "alarm": Spec("BOOL", [-1])}
    params = {"threshold": Param(0.5, per_row=True, minimum=0)}

    def load(self):
        self.net = Predictor().to(self.device).eval()
        self.net.load_state_dict(torch.load(self.model_dir / "detector.pt", map_location=self.device))
        self.blank = torch.zeros(self.net.width, device=self.device)

    def forward(self, batch):
        has_history = torch.tensor(["hidden" in state for state in batch.states], device=self.device)
        hidden = torch.stack([state.get("hidden", self.blank) for state in batch.states])
        expected, hidden = self.net(batch["samples"], hidden)
        for state, row in zip(batch.states, hidden, strict=True):
            state["hidden"] = row.clone()  # a view would keep the whole batch's tensor alive
        surprise = (expected - batch["samples"]).abs().amax(1)
        return {"surprise": surprise, "alarm": has_history & (surprise > batch.column("threshold"))}
