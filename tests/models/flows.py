"""A pipeline whose parameter `do` chooses what it does, and small models for it to call."""

import asyncio
import itertools
import logging
import mmap
import os
import time
from pathlib import Path

import numpy as np

from v2serve.handlers import CallError, Handler, InvalidRequest, Param, Pipeline, Response, Spec
from v2serve.runtime.runs import current_run


def exit_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)


class Scale(Handler):
    inputs = {"x": Spec("FP32", [-1, -1])}
    params = {"gate": Param(""), "fault": Param("", per_row=True)}
    batching = {"check": False, "max_rows": 4096}

    def prepare(self, request):
        if request.params["fault"] == "refuse":
            raise InvalidRequest("no such x")
        if request.params["fault"] == "raise":
            raise RuntimeError("a secret")
        return {"x": request["x"]}

    def forward(self, batch):
        if gate := batch.params["gate"]:
            Path(f"{gate}.reached").touch()
            while not Path(gate).exists():
                time.sleep(0.005)
        return {"y": batch["x"] * self.config.get("by", 2), "rows": [batch.rows] * batch.rows}

    def finish(self, request, outputs):
        base = request["x"]
        while getattr(base, "base", None) is not None or isinstance(base, memoryview):
            base = base.obj if isinstance(base, memoryview) else base.base
        return {**outputs, "id": [request.id or ""], "is_shared": [isinstance(base, mmap.mmap)]}


class Count(Handler):
    """Streams the numbers below `to`, for each row. A `to` of -1 never ends."""

    inputs = {"to": Spec("INT64", [-1])}
    outputs = {"text": Spec("BYTES", [-1]), "wide": Spec("BYTES", [-1], join="last")}
    params = {"width": Param(1)}
    batching = {"check": False}

    def forward(self, batch):
        for n in itertools.count():
            batch.done = batch["to"] == n
            yield {"text": [f"{n} "] * batch.rows, "wide": ["." * batch.params["width"]] * batch.rows}


class Flow(Pipeline):
    inputs = {"x": Spec("FP32", [-1, -1])}
    params = {"do": Param("chain"), "gate": Param(""), "fault": Param(""), "n": Param(1)}
    uses = ["scale/1.0", "scale/2.0", "count", "total", "stock"]
    max_calls = 8
    example = {"x": [[1.0]]}

    async def run(self, request):
        return await getattr(self, request.params["do"])(request["x"], request.params)

    async def chain(self, x, params):
        first = await self.call("scale/1.0", {"x": x}, {"gate": params["gate"], "fault": params["fault"]})
        second = await self.call("scale/2.0", {"x": first["y"]})
        return {"y": second["y"], "rows": first["rows"], "id": second["id"], "is_shared": second["is_shared"]}

    async def fall_back(self, x, params):
        try:
            return await self.chain(x, params)
        except CallError as error:
            return {"model": [error.model], "status": [error.status]}

    async def fan_out(self, x, params):
        calls = [self.call("scale/2.0", {"x": x + n}) for n in range(params["n"])]
        return {"y": np.concatenate([each["y"] for each in await asyncio.gather(*calls)])}

    async def hurry(self, x, params):
        try:
            async with asyncio.timeout(0.05):
                return await self.chain(x, params)
        except TimeoutError:
            return {"late": [True]}

    async def listen(self, x, params):
        async for chunk in self.stream("count", {"to": [-1]}):
            if chunk.outputs["text"][0] == f"{params['n']} ":
                return {"text": chunk.outputs["text"]}
        return None

    async def add_up(self, x, params):
        if params["gate"]:
            exit_once(params["gate"])
        session = {"sequence_id": 7, "sequence_start": params["n"] == 1}
        total = await self.call("total", {"n": [params["n"]]}, session)
        if params["fault"] == "exit":
            os._exit(1)
        if params["fault"] == "wait":
            await asyncio.Event().wait()
        return {"total": total["total"]}

    async def die_once(self, x, params):
        answer = await self.chain(x, {"gate": "", "fault": ""})
        exit_once(params["gate"])
        return answer

    async def wait(self, x, params):
        Path(f"{params['gate']}.reached").touch()
        while not Path(params["gate"]).exists():
            await asyncio.sleep(0.01)
        return {"y": x}

    async def join_endless(self, x, params):
        return await self.call("count", {"to": [-1]})

    async def stray(self, x, params):
        return await self.call("elsewhere", {"x": x})

    async def talk(self, x, params):
        await asyncio.sleep(0.01)
        logging.getLogger(__name__).warning("said %d", params["n"])
        return {"y": x}

    async def ask_stock(self, x, params):
        return await self.call("stock", {"x": x})

    async def post(self, x, params):
        headers = {"Content-Type": "application/json"}
        reply = await current_run().post(params["gate"], "predictions", params["fault"].encode(), headers)
        return Response({"status": [reply.status], "body": [reply.body]})


class Relay(Pipeline):
    """Passes on a stream, and after its first chunk calls another pipeline."""

    inputs = {"to": Spec("INT64", [-1])}
    params = {"width": Param(1), "fault": Param("")}
    uses = ["count", "flow"]

    async def run(self, request):
        number = 0
        async for chunk in self.stream("count", {"to": request["to"]}, {"width": request.params["width"]}):
            yield chunk
            number += 1
            if number == 1:
                answer = await self.call("flow", {"x": [[1.0]]}, {"fault": request.params["fault"]})
                assert answer["y"].tolist() == [[6.0]]


class Forward(Pipeline):
    """Calls the model that its YAML names."""

    def load(self):
        self.uses = [self.config["to"]]

    async def run(self, request):
        answer = await self.call(self.config["to"], request.inputs, request.parameters)
        if request.parameters.get("fault") == "exit outside":
            os._exit(1)
        return answer
