"""Writes a nearest-mean classifier of irises as a `.pt2` file: `export.py OUT.pt2`."""

import sys
from pathlib import Path

import torch

# Mean sepal length and width, and petal length and width, in cm, in Anderson's iris data (Fisher, 1936).
MEANS = torch.tensor(
    [
        [5.006, 3.428, 1.462, 0.246],  # setosa
        [5.936, 2.770, 4.260, 1.326],  # versicolor
        [6.588, 2.974, 5.552, 2.026],  # virginica
    ]
)


def build() -> torch.nn.Module:
    net = torch.nn.Linear(4, 3)
    net.load_state_dict({"weight": 2 * MEANS, "bias": -MEANS.square().sum(1)})
    return net.eval()


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(torch.export.export(build(), (MEANS,), dynamic_shapes=({0: torch.export.Dim("rows")},)), target)
