"""`v2serve.load`: a model in the caller's process, with no port and no child."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, chdir, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import torch

from v2serve.archives.context import new_context
from v2serve.archives.errors import ArchiveError
from v2serve.archives.in_place import open_class, open_in_place
from v2serve.archives.model_yaml import as_file, check_servable
from v2serve.archives.reader import UnpackedModel, unpack
from v2serve.archives.sources import Staging
from v2serve.archives.targets import resolve_target
from v2serve.archives.writer import Recipe
from v2serve.common.settings import whole_number, whole_numbers, word
from v2serve.common.worker_config import DEFAULT_MAX_RESPONSE_BYTES, WorkerConfig
from v2serve.handlers.loading.finding import find_handler, is_native
from v2serve.handlers.loading.model import LoadedModel, check_here, load_model
from v2serve.handlers.loading.private_modules import PrivateModules, is_loading_here
from v2serve.handlers.loading.process_settings import undone_at_exit
from v2serve.handlers.pipeline import Pipeline
from v2serve.runtime.calls import Outputs, Stream, outputs_of
from v2serve.runtime.drivers import ThreadDriver
from v2serve.runtime.local_calls import LocalModels
from v2serve.server.models.store import Source

from .stored_models import default_store, find_in_store

AnyPath = str | PathLike[str]


def load(
    target: AnyPath | type,
    *,
    model: AnyPath | None = None,
    config: AnyPath | Mapping[str, Any] | None = None,
    handler: str | None = None,
    model_file: AnyPath | None = None,
    extra_files: Sequence[AnyPath] = (),
    trust_remote_code: bool = False,
    model_store: AnyPath | None = None,
) -> "Model":
    """Loads whatever `v2serve serve` takes, or a handler class. The options are that command's.

    `config` is the model's YAML, as a path or a dict. Use the result in a `with` block, or call its `close`.
    A pipeline's models are loaded from `model_store`. By default that is its archive's folder, or else ./model_store.
    """
    if is_loading_here():
        raise RuntimeError("v2serve.load cannot be called while a model loads: open the inner model first")
    recipe = Recipe(
        name="",
        handler=handler,
        model=None if model is None else fspath(model),
        model_file=None if model_file is None else Path(model_file),
        extra_files=[Path(path) for path in extra_files],
        trust_remote_code=trust_remote_code,
    )
    target = target if isinstance(target, type) else fspath(target)
    store = default_store(target) if model_store is None else Path(model_store).expanduser().absolute()
    return Model(partial(_open, target, recipe, config, store))


class Model:
    """Calls from any threads and coroutines share forwards. One thread of the model's own runs all its hooks."""

    def __init__(self, open_model: Callable[[ExitStack], tuple[str, LoadedModel, WorkerConfig]]) -> None:
        opened: Future[tuple[str, LoadedModel, ThreadDriver]] = Future()
        self._thread = threading.Thread(target=_run, args=(open_model, opened), name="v2serve", daemon=True)
        self._thread.start()
        try:
            self.name, loaded, self._driver = opened.result()
        except BaseException:
            opened.cancel()  # after Ctrl-C, the thread lets go of the model once it has loaded
            if not opened.cancelled():
                self._thread.join()
            raise
        self.inputs, self.outputs = loaded.info.inputs, loaded.info.outputs
        """As in the model's V2 metadata."""
        self._stop = weakref.finalize(self, _stop, self._driver, self._thread, f"model {self.name!r} has been closed")

    def infer(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = ()
    ) -> Outputs:
        """One request's outputs. Raises the V2Error that a client would get, from the hook's own exception."""
        call = self._driver.shared.make_call(inputs, parameters, outputs, streams=False)
        wait = self._driver.start(call)
        wait(call)
        return outputs_of(call)

    async def ainfer(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = ()
    ) -> Outputs:
        """As `infer`, without blocking the event loop. Cancelling it drops the request."""
        call = self._driver.shared.make_call(inputs, parameters, outputs, streams=False)
        await self._driver.answer(call)
        return outputs_of(call)

    def stream(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = ()
    ) -> Stream:
        """Sends a request, and returns an iterator of its chunks, each a `Response`. Its `close()` leaves early."""
        shared = self._driver.shared
        call = shared.make_call(inputs, parameters, outputs, streams=True)
        # The stream refers to this model, so that a model with no name is not closed under it.
        return Stream(shared, call, self._driver.start(call), lambda call: self._driver.shared.cancel(call))

    def close(self) -> None:
        """Waits for the running hook, fails the calls that are still open, and frees the model."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class UsedModels:
    """Loads a pipeline's models from a store, and theirs in turn. Each is loaded once, and closed with `resources`."""

    def __init__(self, store: Path, resources: ExitStack, default_gpu: int = 0, scratch: Path | None = None) -> None:
        self._store, self._resources, self._default_gpu, self._scratch = store, resources, default_gpu, scratch
        self._loaded: dict[Path, Model] = {}
        self._loading: list[Source] = []

    def connect(self, loaded: LoadedModel) -> None:
        if isinstance(loaded.handler, Pipeline):
            sources = {entry: find_in_store(self._store, entry) for entry in loaded.info.uses}
            loaded.connect(LocalModels({entry: self._model(source)._driver for entry, source in sources.items()}))

    def _model(self, source: Source) -> Model:
        if source in self._loading:
            cycle = " -> ".join(each.name for each in [*self._loading[self._loading.index(source) :], source])
            raise ArchiveError(f"pipelines cannot call each other in a cycle: {cycle}")
        if source.path not in self._loaded:
            self._loading.append(source)
            try:
                self._loaded[source.path] = self._resources.enter_context(Model(partial(self._open, source)))
            except Exception as error:
                error.add_note(f"(This was the load of {source.name!r}, which the pipeline uses.)")
                raise
            self._loading.pop()
        return self._loaded[source.path]

    def _open(self, source: Source, resources: ExitStack) -> tuple[str, LoadedModel, WorkerConfig]:
        model = source.open(_scratch(resources, self._scratch) / "model")
        loaded, config = _load(source.name, model, None, resources, self._default_gpu)
        self.connect(loaded)
        return source.name, loaded, config


def _run(
    open_model: Callable[[ExitStack], tuple[str, LoadedModel, WorkerConfig]],
    opened: "Future[tuple[str, LoadedModel, ThreadDriver]]",
) -> None:
    """The model loads on the thread that runs it, as `load` may open what only its own thread can use."""
    with ExitStack() as resources:
        try:
            name, loaded, config = open_model(resources)
        except BaseException as error:
            if opened.set_running_or_notify_cancel():
                opened.set_exception(RuntimeError("the handler called exit()") if type(error) is SystemExit else error)
            return
        driver = ThreadDriver(loaded.share(), config.batch_size, config.delay_ms / 1000)
        if opened.set_running_or_notify_cancel():
            opened.set_result((name, loaded, driver))
            driver.serve()


def _stop(driver: ThreadDriver, thread: threading.Thread, reason: str) -> None:
    driver.stop(reason)
    if thread is not threading.current_thread():
        thread.join()


def _open(
    target: str | type, recipe: Recipe, yaml: AnyPath | Mapping[str, Any] | None, store: Path, resources: ExitStack
) -> tuple[str, LoadedModel, WorkerConfig]:
    """What has to be undone when the model is closed goes on `resources`."""
    scratch = _scratch(resources)
    name, model = _unpack(target, replace(recipe, config=as_file(yaml, scratch)), scratch / "model")
    loaded, config = _load(name, model, target if isinstance(target, type) else None, resources)
    UsedModels(store, resources).connect(loaded)
    return name, loaded, config


def _scratch(resources: ExitStack, within: Path | None = None) -> Path:
    return Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="v2serve-", dir=within))).resolve()


def _load(
    name: str, model: UnpackedModel, handler: type | None, resources: ExitStack, default_gpu: int = 0
) -> tuple[LoadedModel, WorkerConfig]:
    check_servable(model.settings)
    is_delay_set = "maxBatchDelay" not in model.info.filled_in
    config = replace(
        model.worker,
        name=name,
        batch_size=whole_number(model.settings.get("batchSize")) or 1,
        delay_ms=(whole_number(model.settings.get("maxBatchDelay")) or 0) if is_delay_set else 0,
        keeps_sessions=True,
        max_response_bytes=DEFAULT_MAX_RESPONSE_BYTES,
    )
    model.tell_worker(config)
    modules = PrivateModules(model.folder, config.origins)
    with undone_at_exit(resources), modules.visible():
        gpu_id = _gpu_id(model.settings, default_gpu)
        context = new_context(model.folder, model.manifest, model.settings, gpu_id, config.batch_size)
        found = handler or find_handler(model.info.handler, model.folder, modules.loader)
        # TorchServe runs a handler in its model's folder, from which it may open its files as it loads.
        with nullcontext() if is_native(found) else chdir(model.folder):
            return load_model(found, model.info, config, context, check_here), config


def _unpack(target: AnyPath | type, recipe: Recipe, folder: Path) -> tuple[str, UnpackedModel]:
    if isinstance(target, type):
        name = target.__name__.lower()
        return name, open_class(target, replace(recipe, name=name), Staging(folder, links=True))
    name, path, resolved = resolve_target(fspath(target), recipe)
    if resolved is None:
        model = unpack(path, folder, links=True)
        return name, replace(
            model, info=replace(model.info, trust_remote_code=True)
        ) if recipe.trust_remote_code else model
    return name, open_in_place(replace(resolved, name=name), Staging(folder, links=True))


def _gpu_id(settings: Mapping[str, Any], default: int) -> int | None:
    if word(settings.get("deviceType")) == "cpu" or not torch.cuda.is_available():
        return None
    wanted = whole_numbers(settings.get("deviceIds") or [default])
    if not wanted or wanted[0] >= torch.cuda.device_count():
        raise ArchiveError(f"deviceIds is {settings['deviceIds']!r}, but there are {torch.cuda.device_count()} GPUs")
    return wanted[0]
