"""Doubles its input, and misbehaves on request. With `trace` in its config, it logs the id of each request it runs."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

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

    def prepare(self, request):
        if request.params["act"] == "scribble":  # it ignores that the array is read-only
            torch.from_numpy(request["x"]).add_(1)
        return super().prepare(request)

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
        if "quote" in batch.column("act"):
            raise ValueError(batch.requests[0].parameters["text"])
        for how in {"fork", "fork and return", "fork and raise"} & set(batch.column("act")):
            if child := os.fork():
                os.waitpid(child, 0)
            elif how != "fork and return":
                sys.exit(0) if how == "fork" else 1 / 0
        if "native fork" in batch.column("act") and (child := ctypes.PyDLL(None).fork()):
            os.waitpid(child, 0)
        if "spawn" in batch.column("act"):
            plain, apart = (subprocess.Popen(["sleep", "300"], start_new_session=item).pid for item in (False, True))
            daemon = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, start_new_session=True)
            self.note([f"spawned:{plain},{apart},{int(daemon)}"])
        time.sleep(100 * ("hang" in batch.column("act")))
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
