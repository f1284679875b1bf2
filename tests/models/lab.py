"""Doubles its input, and misbehaves on request. With `trace` in its config, it logs the id of each request it runs."""

import json
import os
import time
from pathlib import Path

import numpy as np

from v2serve.handlers import Handler, Param, Response, Spec


class Lab(Handler):
    inputs = {"x": Spec("INT64", [-1])}
    outputs = {"y": Spec("INT64", [-1]), "pid": Spec("INT64", [-1]), "blob": Spec("UINT8", [-1], optional=True)}
    params = {
        "sleep": Param(0.0, per_row=True),
        "act": Param("", per_row=True),
        "blob": Param(0, per_row=True),
        "hold": Param("", per_row=True),
    }

    def load(self):
        if (gate := self.config.get("wait_for")) is not None:
            wait_for(gate)
        if Path(self.config.get("broken_if", "/nonexistent")).exists():
            self.note([f"broken:{os.getpid()}"])
            raise RuntimeError("the weights are scrambled")
        (self.model_dir / "scratch.txt").write_text("a handler may write to its own folder")

    def note(self, lines):
        if trace := self.config.get("trace"):
            with open(trace, "a") as file:
                file.writelines(f"{line}\n" for line in lines)

    def forward(self, batch):
        self.note(request.id for request in batch.requests)
        for gate in filter(None, batch.column("hold")):
            wait_for(gate)
        time.sleep(float(batch.column("sleep").max()))
        if "raise" in batch.column("act"):
            raise ValueError("a secret in /srv/keys")
        if "exit" in batch.column("act"):
            raise SystemExit(3)
        if "die" in batch.column("act"):
            os._exit(3)
        return {"y": batch["x"] * self.config.get("factor", 2), "pid": [os.getpid()] * batch.rows}

    def finish(self, request, outputs):
        if request.params["blob"]:
            outputs["blob"] = np.zeros(request.params["blob"], np.uint8)
        if request.params["act"] == "surrogate":
            return Response(outputs, parameters={"note": "\ud800"})
        levels = [request.parameters, request.inputs["x"].parameters, request.outputs.get("y")]
        return Response(outputs, parameters={"seen": json.dumps(levels)})


def wait_for(path):
    give_up = time.monotonic() + 100
    while not Path(path).exists() and time.monotonic() < give_up:
        time.sleep(0.01)
