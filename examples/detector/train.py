"""Trains a small GRU to predict the next sample of a steady vibration, and writes its weights: `train.py OUT.pt`."""

import sys
from pathlib import Path

import torch
from handler import Predictor


def vibrations(count: int, length: int) -> torch.Tensor:
    """Sine waves with a period of 12 to 30 samples."""
    steps = 2 * torch.pi / (12 + 18 * torch.rand(count, 1))
    return torch.sin(steps * torch.arange(length) + 2 * torch.pi * torch.rand(count, 1))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = Predictor()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
    for _ in range(200):
        samples = vibrations(32, 32)
        expected, _ = net(samples, torch.zeros(32, net.width))
        loss = (expected - samples)[:, 4:].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    torch.save(net.state_dict(), target)
