"""Logs each stage that a request reaches, can be held or failed in any, and tells in which processes they ran."""

import os
import time
from pathlib import Path

import numpy as np
import torch

from v2serve.handlers import Handler, InvalidRequest, Param, Ragged, Response, Spec


class Staged(Handler):
    inputs = {"x": Spec("INT64", [-1, -1])}
    params = {name: Param("", per_row=True) for name in ("act", "stage")} | {"shift": Param(0, per_row=True)}
    batching = {"max_rows": 4}

    def load(self):
        self.folder, self.kept = Path(self.config["folder"]), []
        self.weights = torch.ones(self.config.get("weights", 1))
        self.reach("load", None)

    def reach(self, stage, request):
        with open(self.folder / "trace", "a") as file:
            file.write(f"{stage}:{request and request.id}:{os.getpid()}\n")
        act = request.params["act"] if request and request.params["stage"] == stage else ""
        give_up = time.monotonic() + 100
        while act == "hold" and not (self.folder / request.id).exists() and time.monotonic() < give_up:
            time.sleep(0.01)
        if act == "die":
            os._exit(3)
        if act in ("raise", "refuse"):
            raise (ValueError if act == "raise" else InvalidRequest)(f"not in {stage}")
        return [lambda: None] if act == "lambda" else [None]

    def prepare(self, request):
        extra = self.reach("prepare", request) * len(request["x"])
        assert self.weights.sum() == len(self.weights)
        request.parameters["prepared_by"] = os.getpid()
        return {
            "x": request["x"],
            "heads": Ragged([row[: 1 + n] for n, row in enumerate(request["x"])]),
            "extra": extra,
        }

    def forward(self, batch):
        extra = {request.id: self.reach("forward", request)[0] for request in batch.requests}
        for request in batch.requests:
            request.parameters["computed_by"] = os.getpid()
            self.kept += [request["x"]] * (request.params["act"] == "keep")
        return {
            "y": batch["x"] * 2 + batch.column("shift")[:, None],
            "heads": batch.unpad("heads", batch["heads"].bfloat16()),
            "last": [int(request["x"][-1, -1]) for request in batch.row_requests],
            "kept": np.array([[item[-1, -1] for item in self.kept]] * batch.rows, np.int64),
            "extra": [extra[request.id] for request in batch.row_requests],
        }

    def finish(self, request, outputs):
        self.reach("finish", request)
        del outputs["extra"]
        outputs["y"].add_(1)
        return Response({**outputs, "y": outputs["y"][:, -3:]}, request.parameters)
