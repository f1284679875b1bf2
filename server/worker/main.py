"""A worker's process: it loads an archive as TorchServe would, then serves, alone or with feeders."""

import gc
import importlib
import json
import logging
import os
import socket
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from v2serve.archives.context import make_context
from v2serve.archives.entry_module import ENTRY_MODULE
from v2serve.common.archive_info import READY_MADE, ArchiveInfo
from v2serve.common.settings import max_wait_in
from v2serve.common.shared_memory import Reader
from v2serve.handlers.loading.model import LoadedModel
from v2serve.runtime import Engine
from v2serve.runtime.placement import gpu_bytes
from v2serve.runtime.stages import Stages
from v2serve.server.ipc.begun import ALL, open_count
from v2serve.server.ipc.channel import Channel
from v2serve.server.ipc.messages import Ready

from .feeder import RemoteExecutor
from .forking import fork_on_demand
from .handler_metrics import HandlerMetrics
from .link import Link
from .loop import WorkerLoop
from .report import Report
from .runner import Runner
from .threads import keep_threads, size_blas_threads

logger = logging.getLogger("v2serve")


class Worker:
    def __init__(self, folder: Path, gpu_id: int | None) -> None:
        archive = ArchiveInfo.read(folder)
        assert archive.serving is not None
        self._config = config = archive.serving
        self._gpu_id = gpu_id
        # The tokenizer's threads would not survive a fork, and handing a text to its only one is pure cost.
        if config.feeders or os.environ.get("RAYON_NUM_THREADS") == "1":
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        size_blas_threads()
        context = make_context(folder, gpu_id, config.batch_size, HandlerMetrics(config.metrics_config))
        entry = importlib.import_module(ENTRY_MODULE).handle
        entry(None, context)
        if config.threads and torch.get_num_threads() != config.threads:
            keep_threads()
        self._model: LoadedModel = entry.model
        self._served = self._model.envelope.served(context)
        self._max_wait = (
            self._model.stages.limits.max_wait if self._model.stages else max_wait_in(context.model_yaml_config)
        )
        self._slots: Reader | None = None
        # Only a user's Handler is given the arrays themselves, and might write to them.
        self._may_write = self._model.handler is not None and archive.handler not in READY_MADE
        if config.feeders and not self._model.stages:
            raise ValueError(
                "feeders run a Handler's prepare and finish, but this handler has a `handle` of its own: "
                "remove `feeders` from its YAML, and raise minWorkers instead"
            )
        gc.collect()
        gc.freeze()  # else each full collection walks all of the model's objects, in the middle of some request

    def serve(self, front: Channel, fork_requests: int, begun: int, shared: int | None = None) -> None:
        """The front asks for feeders on the socket `fork_requests`. `shared` is its memory for large bodies."""
        config, model, stages = self._config, self._model, self._model.stages
        begun_count = open_count(begun)
        if stages:
            stages.steps.begun_count = begun_count
        else:
            begun_count[0] = ALL
        if shared is not None:
            self._slots = Reader(shared, private=self._may_write)
        with socket.socket(fileno=fork_requests) as control:
            link_inbox = self._fork_feeders_parent(control, stages) if stages and config.feeders else None
        on_gpu = self._gpu_id is not None and torch.cuda.is_available()
        report = Report(partial(gpu_bytes, self._gpu_id or 0) if on_gpu else None)
        front.send([Ready(json.dumps(asdict(model.info)), self._max_wait), report.take(with_metrics=False)])
        if stages and link_inbox:
            with model.engine.running(report.stats, model.envelope.limits):
                Runner(front, link_inbox, stages.steps, config.delay_ms / 1000, report).serve()
        else:
            max_bytes = config.batch_bytes * (stages.steps.depth if stages else 1)
            WorkerLoop(front, self._slots, model.engine, model.envelope, self._served, max_bytes, report).serve()

    def _fork_feeders_parent(self, control: socket.socket, stages: Stages) -> socket.socket:
        """Returns the socket on which each new feeder sends its link to the runner.

        The parent is forked once, now, so that it can replace a feeder without waiting for a forward.
        """
        link_inbox, link_outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        if os.fork():
            link_outbox.close()
            return link_inbox
        link_inbox.close()
        return self._be_feeders_parent(control, link_outbox, stages)

    def _be_feeders_parent(self, control: socket.socket, link_outbox: socket.socket, stages: Stages) -> NoReturn:
        status = 0
        try:
            torch.set_num_threads(1)  # the threads of OpenMP did not come along
            with suppress(AttributeError, OSError):  # a feeder that the runner wakes must not take its core
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            _, (front,) = fork_on_demand(control)
            channel = Channel(socket.socket(fileno=front))
            with suppress(EOFError, ConnectionError):
                self._be_feeder(channel, link_outbox, stages)
            # If the runner has died, the front must learn that first, or it would blame this feeder's requests.
            while True:
                channel.receive(wait=True)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            logger.exception("a feeder failed")
            status = 1
        os._exit(status)  # the exit hooks, and the device, are the runner's

    def _be_feeder(self, front: Channel, link_outbox: socket.socket, stages: Stages) -> None:
        config = self._config
        ours, theirs = socket.socketpair()
        with link_outbox, theirs:
            socket.send_fds(link_outbox, [b"\0"], [theirs.fileno()])
        # Together the feeders hold the batches that are launched, the next one, and one that is being prepared.
        batches = stages.steps.depth + 2
        executor = RemoteExecutor(stages, Link(ours), max(2, -(-batches * config.batch_size // config.feeders)))
        max_bytes = batches * config.batch_bytes // config.feeders
        envelope = self._model.envelope
        WorkerLoop(
            front, self._slots, Engine(executor), envelope, self._served, max_bytes, Report(), executor.wait
        ).serve()
