"""Adds up the numbers that a session is sent, and fails where a request asks it to."""

import os
import time
from pathlib import Path

from v2serve.handlers import Handler, InvalidRequest, Param, Spec


class Total(Handler):
    sessions = True
    inputs = {"n": Spec("INT64", [-1]), "padding": Spec("INT8", [-1, -1], optional=True)}
    params = {
        "fault": Param("", per_row=True),
        "hold": Param("", per_row=True),
        "count_states": Param(False, per_row=True),
    }

    def prepare(self, request):
        if request.params["fault"] == "prepare":
            raise InvalidRequest("refused in prepare")
        if request.params["fault"] == "exit in prepare":
            os._exit(1)
        return {"n": request["n"]}

    def forward(self, batch):
        for state, n in zip(batch.states, batch["n"].tolist(), strict=True):
            state["total"] = state.get("total", 0) + n
        for gate in filter(None, batch.column("hold")):
            Path(f"{gate}.reached").touch()
            while not Path(gate).exists():
                time.sleep(0.01)
        if "forward" in batch.column("fault"):
            raise RuntimeError("failed in forward")
        if "exit" in batch.column("fault"):
            os._exit(1)
        kept = len(self.runtime_stages.steps.states)
        return {
            "total": [state["total"] for state in batch.states],
            "pid": [os.getpid()] * batch.rows,
            "states": [kept if asked else 0 for asked in batch.column("count_states").tolist()],
        }
