"""One model of the chain as a node of a TorchServe workflow. Each body is one row of FP32, as bytes."""

import numpy as np
from models import load

run = load("link")


def handle(data, context):
    if data is None:
        return None
    return [row.tobytes() for row in run(np.stack([np.frombuffer(row["body"], np.float32) for row in data]))]
