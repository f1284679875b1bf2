"""The server's life: listen, load, serve, drain."""

import asyncio
import gc
import json
import logging
import os
import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from v2serve.common.allocator import keep_freed_memory
from v2serve.common.sizes import megabytes
from v2serve.envelopes.compression import DEFAULT_MAX_REQUEST_BYTES
from v2serve.envelopes.limits import DEFAULT_MAX_STRINGS, DEFAULT_MAX_TENSORS

from .api.auth import gate_for
from .api.ports import Ports
from .api.torchserve.registry import Registry
from .api.torchserve.workflows import Workflows
from .config.files import check_working_folder, log_what_is_ignored, read_named_config, read_store_config
from .dev.store import DevStore
from .limits import SizeLimits
from .logs import choose_logging
from .models.calls import CallRouter
from .models.loader import Loader
from .models.machine import Machine
from .models.repository import Repository
from .models.store import Source, Store
from .observe.call_log import CallLog
from .observe.metrics import Metrics
from .options import Options, StartError
from .pool.backend import Backend
from .pool.children import Children
from .pool.embedded import EmbeddedBackend
from .startup.addresses import choose_addresses, withheld_apis
from .startup.banner import print_banner
from .startup.gpus import require_gpus
from .startup.process import allow_connections, hide_variables, stop_signal, suit_any_user
from .transport.listeners import Address, Listeners

if TYPE_CHECKING:
    from .observe.tracing import Tracer

logger = logging.getLogger("v2serve")

DEFAULT_STORE = Path("model_store")
MAX_DEFAULT_QUEUE_BYTES = 1 << 30
# Kubernetes kills a pod 30 s after SIGTERM. This leaves time to answer the stragglers and to end the workers.
SHUTDOWN_SECONDS = 24
# Streams end sooner, so that the requests which waited behind them can still be answered.
_SHUTDOWN_STREAM_SECONDS = 20
_ASKING_FOR_TRACES = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def serve(options: Options, dev_store: DevStore | None = None) -> None:
    """Returns after SIGTERM or SIGINT. Raises StartError or ArchiveError if it cannot start."""
    choose_logging(options.log_level, options.log_format)
    keep_freed_memory()
    children = Children()
    try:
        suit_any_user(children.scratch)
        uvloop.run(_Server(options, children, dev_store).run())
    finally:
        children.close()


def _tracer() -> "Tracer | None":
    named = {name: value.strip().lower() for name, value in os.environ.items() if name.startswith("OTEL_")}
    is_off = named.get("OTEL_SDK_DISABLED") == "true" or named.get("OTEL_TRACES_EXPORTER") == "none"
    if is_off or not any(map(named.get, _ASKING_FOR_TRACES)):
        return None
    try:
        from .observe.tracing import Tracer

        return Tracer()
    except Exception as error:  # A cluster may set these for every pod, so they must not stop the server.
        cure = ": in the clone, pip install '.[otel]'" if isinstance(error, ImportError) else ""
        logger.warning("NO TRACES ARE SENT: %s%s", error, cure)
        return None


class _Server:
    def __init__(self, options: Options, children: Children, dev_store: DevStore | None) -> None:
        self._options = options
        self._children = children
        self._machine = Machine.detect()
        require_gpus(self._machine, options.required_gpus)
        if self._machine.gpu_problem:
            logger.warning("THIS MACHINE'S GPU CANNOT BE USED, so models run on the CPU: %s", self._machine.gpu_problem)
        self._config = read_named_config(options)
        self._dev_store = dev_store
        self._store = dev_store or Store((self._config.model_store or DEFAULT_STORE).absolute())
        if not (dev_store or self._config.is_named):
            check_working_folder(options, self._store.config_file)
        if not options.wait_for_store:
            if not self._store.path.exists():
                raise StartError(f"the model store {self._store.path} does not exist: name one with --model-store")
            self._read_mounted_config()
        self._gate = gate_for(options, self._config)
        self._metrics = Metrics()
        self._repository = Repository(self._store, self._metrics, self._limits(), options)
        self._registry = Registry(self._repository, self._store)

    async def run(self) -> None:
        signalled = stop_signal(self._options.parent_socket)
        addresses, management = choose_addresses(self._options, self._config)
        tracer = _tracer()
        ports = Ports(self._repository, self._metrics, self._gate, CallLog(self._options.access_log, tracer))
        ports.withheld = withheld_apis(addresses, self._config)
        ports.exports_metrics = self._config.metrics_api
        if self._options.engine == "embedded":
            workflows = Workflows(self._repository, self._store, lambda: self._config)
            ports.stand_in_for_torchserve(self._registry, workflows, management, lambda: self._config.envelope)
            self._repository.extensions.append("schedule_policy")
        listeners = Listeners(addresses, ports.port_for, allow_connections(self._options.max_connections))
        self._gate.start()
        backend = self._backend()
        await listeners.start()
        opening = asyncio.create_task(self._open(backend, ports, listeners.addresses))
        delay = 0.0
        try:
            awaited: list[asyncio.Future[Any]] = [opening, signalled]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            if opening.done():
                opening.result()
            if await signalled == signal.SIGTERM:
                delay = self._options.drain_delay
        finally:
            self._repository.draining = True
            debugs = self._dev_store and self._dev_store.debugs  # A request may be stopped at a breakpoint.
            grace = min(delay + self._options.stream_grace, _SHUTDOWN_STREAM_SECONDS)
            ending_streams = asyncio.create_task(self._repository.loading.end_lasting_work_after(grace))
            await listeners.drain(delay, delay + 1 if debugs else SHUTDOWN_SECONDS)
            ending_streams.cancel()
            opening.cancel()
            await asyncio.gather(opening, self._repository.close(), return_exceptions=True)
            await asyncio.gather(listeners.close(), backend.stop())
            if tracer:
                tracer.close()

    def _backend(self) -> Backend:
        if self._options.engine == "embedded":
            backend = EmbeddedBackend(self._children)
            backend.calls_for = partial(CallRouter, self._repository)
            return backend
        from .pool.java.backend import TorchServeBackend  # Only this backend needs an HTTP client.

        return TorchServeBackend(self._children)

    async def _open(self, backend: Backend, ports: Ports, addresses: dict[str, Address]) -> None:
        if self._options.wait_for_store:
            await self._wait_for_store()
            self._read_mounted_config()
            self._gate.configure(self._options, self._config)
            self._repository.limits = self._limits()
            ports.exports_metrics = self._config.metrics_api
        config = self._config
        hide_variables(config.hidden_variables)
        await backend.start()
        self._registry.is_enabled = config.model_api
        self._metrics.torchserve.config = config.metrics
        self._log_warnings()
        sources = self._sources()
        loader = Loader(
            backend, self._children, self._options, config, self._machine, self._repository.limits.of_a_request
        )
        opening = self._repository.open(loader, sources, config.named is None)
        if self._dev_store:
            announce = partial(self._announce, addresses)
            await self._dev_store.run(opening, self._repository, self._children.scratch, announce)
        else:
            await opening
            self._announce(addresses)

    def _announce(self, addresses: dict[str, Address]) -> None:
        print_banner(self._repository, addresses, self._options.engine, self._machine.gpu_problem, self._gate.key_hint)
        if self._options.parent_socket is not None:
            places = {
                "http": addresses["http"].url,
                "grpc": str(addresses["grpc"]),
                "metrics": addresses["metrics"].url,
            }
            announcement = {**places, "models": [model.name for model in self._repository.models]}
            os.write(self._options.parent_socket, json.dumps(announcement).encode() + b"\n")
        gc.collect()
        gc.freeze()

    def _log_warnings(self) -> None:
        options = self._options
        log_what_is_ignored(self._config)
        if (options.max_memory or 0) > self._machine.memory:
            logger.warning("--max-memory is more than the %s that this machine has", megabytes(self._machine.memory))
        has_one_kind_of_key = options.api_key_file and not (options.admin_key_file or self._config.wants_tokens)
        if has_one_kind_of_key and (options.model_control or self._registry.is_enabled):
            logger.warning("every API key may load and unload models, as there is no --admin-key-file")

    def _sources(self) -> list[Source]:
        try:
            if self._config.named is not None:
                return self._store.named(self._config.named)
            sources = self._store.at_start()
            for skipped in self._store.skipped(sources):
                logger.warning("the model store: skipping %s", skipped)
        except OSError as error:
            raise StartError(f"cannot read the model store: {error.filename}: {error.strerror}") from None
        return sources

    async def _wait_for_store(self) -> None:
        """Waits until the store holds a model and has stopped changing. KServe's agent starts with an empty store."""
        logger.info("waiting for models in %s (MODEL_INIT_MODE=async)", self._store.path)
        last = None
        while True:
            now = await asyncio.to_thread(self._store.fingerprint)
            if now == last and self._store.path.exists() and (self._options.model_control or self._store.scan()):
                return
            last = now
            await asyncio.sleep(1)

    def _read_mounted_config(self) -> None:
        if not self._config.is_named and self._store.config_file:
            self._config = read_store_config(self._store.config_file, self._options)

    def _limits(self) -> SizeLimits:
        options = self._options
        return SizeLimits(
            options.max_request_bytes or self._config.counts.max_request_size or DEFAULT_MAX_REQUEST_BYTES,
            options.max_queue_bytes or min(MAX_DEFAULT_QUEUE_BYTES, self._machine.memory // 4),
            options.max_request_strings or DEFAULT_MAX_STRINGS,
            options.max_request_tensors or DEFAULT_MAX_TENSORS,
        )
