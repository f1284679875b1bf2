"""Counts from `start`, `count` times, in both ways that a handler can stream. Each misbehaves on request."""

import itertools
import os
import time

import numpy as np

from v2serve.handlers import Handler, InvalidRequest, Param, Spec


class _Counting(Handler):
    inputs = {"start": Spec("INT64", [-1]), "count": Spec("INT64", [-1])}
    params = {
        "sleep": Param(0.0, per_row=True),
        "act": Param("", per_row=True),
        "at": Param(0, per_row=True),
        "blob": Param(0, per_row=True),
    }

    def outputs_of(self, rows):
        """Each row is its request's params, its start, and how far it has got."""
        if trace := self.config.get("trace"):
            with open(trace, "a") as file:
                print(*(start for _, start, _ in rows), file=file)
        time.sleep(max(params["sleep"] for params, _, _ in rows))
        for params, start, n in rows:
            act = params["act"] * (n == params["at"])
            if act == "raise":
                raise ValueError(f"a secret of {start}")
            if act == "refuse":
                raise InvalidRequest(f"no more of {start}")
            if act == "die":
                os._exit(3)
            time.sleep(100 * (act == "hang"))
        random = [np.random.default_rng().integers(1 << 40) * (params["act"] == "random") for params, _, _ in rows]
        return {"n": np.array([start + n for _, start, n in rows]) + random}

    def finish(self, request, outputs):
        if request.params["act"] == "finish" and request["start"][0] + request.params["at"] in outputs["n"]:
            raise InvalidRequest("finish refuses it")
        if size := request.params["blob"]:
            outputs["blob"] = ["x" * size] * len(outputs["n"])
        return outputs


class Yielding(_Counting):
    def forward(self, batch):
        rows = list(zip(batch.row_requests, batch["start"].tolist(), strict=True))
        for n in itertools.count():
            batch.done |= batch["count"] <= n
            idle = {"sleep": 0, "act": "", "at": 0}
            states = [(idle, 0, 0) if done else (r.params, s, n) for (r, s), done in zip(rows, batch.done, strict=True)]
            yield self.outputs_of(states)


class Stepping(_Counting):
    def load(self):
        self.rows = {}

    def join(self, batch):
        columns = batch.row_ids, batch.row_requests, batch["start"].tolist(), batch["count"].tolist()
        for row, request, start, count in zip(*columns, strict=True):
            if request.params["act"] == "join":
                raise InvalidRequest("join refuses it")
            self.rows[row] = [request.params, start, 0, count]

    def step(self):
        outputs = self.outputs_of([state[:3] for state in self.rows.values()])
        for state in self.rows.values():
            state[2] += 1
        return list(self.rows), outputs, [n >= count for _, _, n, count in self.rows.values()]

    def leave(self, rows):
        for row in rows:
            del self.rows[row]
