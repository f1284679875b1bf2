"""The server's life: listen, load, serve, drain."""

import asyncio
import gc
import logging
import os
import signal
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from v2serve.archives.server_config import ServerConfig, listed_models, read_server_config
from v2serve.common.allocator import keep_freed_memory
from v2serve.envelopes.compression import DEFAULT_MAX_REQUEST_BYTES
from v2serve.envelopes.limits import DEFAULT_MAX_STRINGS, DEFAULT_MAX_TENSORS

from .addresses import choose_addresses
from .api.ports import Ports
from .banner import print_banner
from .engines.children import Children
from .engines.embedded import EmbeddedEngine
from .engines.engine import Engine
from .models.loader import Loader
from .models.machine import Machine
from .models.metrics import Metrics
from .models.registry import Registry
from .models.repository import Repository
from .models.store import Source, Store
from .options import Options, StartError
from .process import allow_connections, configure_logging, suit_any_user
from .transport.limits import SizeLimits
from .transport.listeners import Address, Listeners
from .workbench import Workbench

logger = logging.getLogger("v2serve")

DEFAULT_STORE = Path("model_store")
MAX_DEFAULT_QUEUE_BYTES = 1 << 30
# Kubernetes kills a pod 30 s after SIGTERM. This leaves time to answer the stragglers and to end the workers.
SHUTDOWN_SECONDS = 24


def serve(options: Options, store: Store | None = None) -> None:
    """Returns after SIGTERM or SIGINT. Raises StartError or ArchiveError if it cannot start."""
    configure_logging()
    keep_freed_memory()
    children = Children()
    try:
        suit_any_user(children.scratch)
        uvloop.run(_Server(options, children, store).run())
    finally:
        children.close()


class _Server:
    def __init__(self, options: Options, children: Children, store: Store | None) -> None:
        self._options = options
        self._children = children
        self._machine = Machine.detect()
        if problem := self._machine.gpu_problem:
            logger.warning("THIS MACHINE'S GPU CANNOT BE USED, so models run on the CPU: %s", problem)
        self._config = read_server_config(options.ts_config) if options.ts_config else ServerConfig()
        self._store = store or Store((options.model_store or self._config.model_store or DEFAULT_STORE).absolute())
        if not options.wait_for_store:
            if not self._store.path.exists():
                raise StartError(f"the model store {self._store.path} does not exist: name one with --model-store")
            self._read_mounted_config()
        self._metrics = Metrics()
        self._repository = Repository(self._store, self._metrics, self._limits(), options.model_control)
        self._registry = Registry(self._repository, self._store)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        signalled: asyncio.Future[int] = loop.create_future()

        def on_signal(number: int) -> None:
            if not signalled.done():
                signalled.set_result(number)
            elif number == signal.SIGINT:  # a second Ctrl-C; the reaper ends the workers
                os._exit(128 + number)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal, number)
        addresses, management = choose_addresses(self._options, self._config)
        ports = Ports(self._repository, self._metrics)
        if self._options.engine == "embedded":
            ports.stand_in_for_torchserve(self._registry, management, lambda: self._config.envelope)
        listeners = Listeners(addresses, ports.port_for, allow_connections(self._options.max_connections))
        engine = self._engine()
        await listeners.start()
        opening = asyncio.create_task(self._open(engine, listeners.addresses))
        delay = 0.0
        try:
            either: list[asyncio.Future[Any]] = [opening, signalled]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if opening.done():
                opening.result()
            if await signalled == signal.SIGTERM:
                delay = self._options.drain_delay
        finally:
            self._repository.draining = True
            await listeners.drain(delay, SHUTDOWN_SECONDS)
            opening.cancel()
            await asyncio.gather(opening, self._repository.close(), return_exceptions=True)
            await asyncio.gather(listeners.close(), engine.stop())

    def _engine(self) -> Engine:
        if self._options.engine == "embedded":
            return EmbeddedEngine(self._children)
        from .engines.torchserve import TorchServeEngine  # only it needs an HTTP client

        return TorchServeEngine(self._children)

    async def _open(self, engine: Engine, addresses: dict[str, Address]) -> None:
        await engine.start()
        if self._options.wait_for_store:
            await self._wait_for_store()
            self._read_mounted_config()
            self._repository.limits = self._limits()
        config = self._config
        self._registry.is_enabled = config.model_api or self._options.enable_model_api
        self._metrics.torchserve.config = config.metrics
        self._say_what_is_not_done()
        sources = self._sources()
        loader = Loader(
            engine, self._children, self._options, config, self._machine, self._repository.limits.of_a_request
        )
        opening = self._repository.open(loader, sources)
        if isinstance(self._store, Workbench):
            return await self._store.run(
                opening, self._repository, self._children.scratch, partial(self._announce, addresses)
            )
        await opening
        return self._announce(addresses)

    def _announce(self, addresses: dict[str, Address]) -> None:
        print_banner(self._repository.models, addresses, self._options.engine, self._machine.gpu_problem)
        gc.collect()
        gc.freeze()

    def _say_what_is_not_done(self) -> None:
        config = self._config
        if config.ignored:
            logger.info("config.properties: ignoring %s", ", ".join(config.ignored))
        for warning in config.warnings:
            logger.warning("config.properties: %s", warning)
        if config.wants_tokens and not self._options.disable_token_auth:
            logger.warning(
                "THIS SERVER IS OPEN TO ANYONE WHO CAN REACH IT: "
                "config.properties has disable_token_authorization=false, but v2serve makes no tokens"
            )

    def _sources(self) -> list[Source]:
        named = self._config.named if self._options.models is None else listed_models(self._options.models)
        try:
            if named is not None:
                return self._store.named(named)
            for skipped in self._store.skipped(sources := self._store.scan()):
                logger.warning("the model store: skipping %s", skipped)
        except OSError as error:
            raise StartError(f"cannot read the model store: {error.filename}: {error.strerror}") from None
        return sources

    async def _wait_for_store(self) -> None:
        """Until it holds a model, and has stopped changing. KServe's agent starts with an empty one."""
        logger.info("waiting for models in %s (MODEL_INIT_MODE=async)", self._store.path)
        last = None
        while True:
            now = await asyncio.to_thread(self._store.fingerprint)
            if now == last and self._store.path.exists() and (self._options.model_control or self._store.scan()):
                return
            last = now
            await asyncio.sleep(1)

    def _read_mounted_config(self) -> None:
        if not self._options.ts_config and (mounted := self._store.config_file):
            self._config = read_server_config(mounted, with_places=False)

    def _limits(self) -> SizeLimits:
        options = self._options
        return SizeLimits(
            options.max_request_bytes or self._config.counts.get("max_request_size") or DEFAULT_MAX_REQUEST_BYTES,
            options.max_queue_bytes or min(MAX_DEFAULT_QUEUE_BYTES, self._machine.memory // 4),
            options.max_request_strings or DEFAULT_MAX_STRINGS,
            options.max_request_tensors or DEFAULT_MAX_TENSORS,
        )
