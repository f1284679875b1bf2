"""A worker's life: it loads an archive as TorchServe would, then serves alone or with feeders until the front goes."""

import gc
import importlib
import logging
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from v2serve.archives.context import make_context
from v2serve.archives.entry_module import ENTRY_MODULE
from v2serve.common.shared_memory import Reader
from v2serve.envelopes.envelope import EnvelopeStages
from v2serve.handlers.placement import gpu_bytes
from v2serve.handlers.stages import Stages

from .channel import Channel
from .desk import Desk, Work
from .feeder import RunnersSteps
from .handler_metrics import HandlerMetrics
from .link import Link
from .messages import Ready
from .orders import Shape, fork_on_demand
from .report import Report
from .runner import Runner
from .work import OwnSteps, WholeWindows

logger = logging.getLogger("v2serve")


class Worker:
    def __init__(self, shape: Shape, gpu_id: int | None) -> None:
        # The tokenizer's threads would not survive a fork, and handing a text to its only one is pure cost.
        if shape.feeders or os.environ.get("RAYON_NUM_THREADS") == "1":
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        context = make_context(Path(shape.folder), gpu_id, shape.window, HandlerMetrics(shape.metrics_config))
        entry = importlib.import_module(ENTRY_MODULE).handle
        entry(None, context)
        self._shape, self._gpu_id = shape, gpu_id
        self._envelope = EnvelopeStages(entry.envelope, context)
        self._stages: Stages | None = entry.stages
        self._slots: Reader | None = None
        # Only a user's Handler is given the arrays themselves, and might write to them.
        self._may_write = bool(entry.handler) and not type(entry.handler).__module__.startswith("v2serve.")
        if self._stages:
            self._stages.steps.ready.max_requests = shape.window
        elif shape.feeders:
            raise ValueError(
                "feeders run a Handler's prepare and finish, but this handler has a `handle` of its own: "
                "remove `feeders` from its YAML, and raise minWorkers instead"
            )
        gc.collect()
        gc.freeze()  # else each full collection walks all of the model's objects, in the middle of some request

    def serve(self, front: Channel, orders: int, shared: int | None = None) -> None:
        """`orders` is the socket on which the front asks for feeders, and `shared` its memory for large bodies."""
        shape, stages, described = self._shape, self._stages, self._envelope.model.describe()
        self._slots = None if shared is None else Reader(shared, private=self._may_write)
        with socket.socket(fileno=orders) as control:
            door = self._fork_feeders_parent(control, stages) if stages and shape.feeders else None
        report = Report(
            partial(gpu_bytes, self._gpu_id) if self._gpu_id is not None and torch.cuda.is_available() else None
        )
        front.send([Ready(described), report.take(with_metrics=False)])
        if stages is None:
            work = WholeWindows(self._envelope, shape.window, described.get("reads_headers", False))
            return self._take_requests(front, work, shape.window_bytes, report)
        with torch.inference_mode():
            if door:
                return Runner(front, door, stages.steps, shape.delay_ms / 1000, report).serve()
            return self._take_requests(
                front, OwnSteps(stages, shape.window), shape.window_bytes * stages.steps.depth, report
            )

    def _take_requests(self, front: Channel, work: Work, size: int, report: Report) -> None:
        Desk(front, self._slots, self._envelope, work, size, report).serve()

    def _fork_feeders_parent(self, control: socket.socket, stages: Stages) -> socket.socket:
        """Forked once, now, it can replace a feeder without waiting for a forward. All share the weights."""
        door, knocker = socket.socketpair(type=socket.SOCK_DGRAM)
        if os.fork():
            knocker.close()
            return door
        door.close()
        return self._be_feeders_parent(control, knocker, stages)

    def _be_feeders_parent(self, control: socket.socket, knocker: socket.socket, stages: Stages) -> NoReturn:
        shape, status = self._shape, 0
        try:
            torch.set_num_threads(1)  # the threads of OpenMP did not come along
            with suppress(AttributeError, OSError):  # a feeder that the runner wakes must not take its core
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            if order := fork_on_demand(control):
                ours, theirs = socket.socketpair()
                with knocker, theirs:
                    socket.send_fds(knocker, [b"\0"], [theirs.fileno()])
                # Together they hold what is launched, the next forward, and a window that is being prepared.
                windows = stages.steps.depth + 2
                work = RunnersSteps(stages, Link(ours), max(2, -(-windows * shape.window // shape.feeders)))
                with torch.inference_mode():
                    front = Channel(socket.socket(fileno=order[1][0]))
                    self._take_requests(front, work, windows * shape.window_bytes // shape.feeders, Report())
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            logger.exception("a feeder failed")
            status = 1
        os._exit(status)  # the exit hooks, and the device, are the runner's
