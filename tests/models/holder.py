"""Holds 64 MB of weights, and whatever else `keeps` in its config names. A request can wait for one in each worker."""

import os
import random
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from v2serve.handlers import Handler, Param, Spec


class Holder(Handler):
    inputs = {"x": Spec("INT64", [-1])}
    params = {"meet": Param(""), "act": Param("")}

    def load(self):
        with open(self.config["loads"], "a") as loads:
            print(os.getpid(), file=loads)
        torch.manual_seed(0)
        self.weights = torch.ones(4096, 4096)
        self.total = self.weights.sum()  # with several threads, this starts OpenMP's
        (self.model_dir / "digits.txt").write_text("0123456789")
        self.file = open(self.model_dir / "digits.txt", "rb", buffering=0)  # noqa: SIM115
        self.file.read(1)
        self.pool = self.database = None
        if self.config.get("keeps") == "thread":
            self.pool = ThreadPoolExecutor(1)
            self.pool.submit(int).result()
        if self.config.get("keeps") == "connection":
            self.database = sqlite3.connect(self.model_dir / "notes.db")
        os.environ[self.config["variable"]] = "set"
        if "threads" in self.config:
            torch.set_num_threads(self.config["threads"])

    def forward(self, batch):
        act, meet = batch.params["act"], batch.params["meet"]
        if meet:
            Path(meet, str(os.getpid())).touch()
            give_up = time.monotonic() + 60
            while len(os.listdir(meet)) < 2 and time.monotonic() < give_up:
                time.sleep(0.01)
        if act == "die":
            os._exit(3)
        if act == "write":
            self.weights[0, 0] += 1
        while act == "spin" and (self.model_dir.parents[2] / "spin").exists():
            pass
        seen = {
            "pid": os.getpid(),
            "sum": float(self.weights[:64].sum()) - 64 * 4096,
            "digit": self.file.read(1).decode() if act == "read" else "",
            "drawn": f"{torch.rand(1).item()} {np.random.rand()} {random.random()}",
            "pool": self.pool.submit(os.getpid).result(30) if self.pool else 0,
            "threads": torch.get_num_threads(),
            "variables": " ".join(name for name in os.environ if name.startswith("HOLDER_")),
            "has_transformers": "transformers" in sys.modules,
        }
        return {name: [value] * batch.rows for name, value in seen.items()}
