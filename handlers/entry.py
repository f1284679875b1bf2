"""What an archive's entry module calls: finds the handler, loads it, warms it up and puts the envelope around it.

Stored archives import `Entry` from here, so its name and arguments are part of the archive format.
"""

import importlib
import importlib.util
import inspect
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from v2serve.common.allocator import keep_freed_memory
from v2serve.common.archive_info import INFO_FILE, READY_MADE, ArchiveInfo
from v2serve.common.settings import retry_setting, truth, whole_numbers
from v2serve.envelopes import InvalidRequest, KServeV2Envelope, Request, StockHandlerEnvelope
from v2serve.envelopes.compression import DEFAULT_MAX_REQUEST_BYTES
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.outputs import to_input

from . import developing, stock_server
from .blame import fails_every_request, is_no_fault_of_the_input
from .check_record import CheckRecord, check_in_one_worker
from .compiler import checking_for_a_compiler, is_failure_to_compile
from .examples import shown_request
from .handler import Handler, overrides, precision_of, stages_of
from .in_process import check_batching
from .stages import Stages

logger = logging.getLogger("v2serve")

# Whatever the input was, these are mistakes in the code.
CODE_FAULTS = (NameError, ImportError, AttributeError)
_STOCK_HANDLER_NEEDS = ("captum", "torchvision")


class Entry:
    """An archive's `handle` function. It is called first with no data, to load."""

    envelope: KServeV2Envelope
    handler: Handler | None
    stages: Stages | None
    """None where the handler takes whole windows: it was made for stock TorchServe, or has its own `handle`."""

    is_on_trial = False
    """`pack` sets it, to refuse what a server gives the benefit of the doubt."""

    def __init__(self) -> None:
        stock_server.stand_aside()
        stock_server.read_with_buffer()
        keep_freed_memory()
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would fill the server's log

    def preload(self, model_dir: Path, on_cpu: bool) -> None:
        """Imports what workers will need, before they are forked. Never the user's code, which may start threads."""
        os.register_at_fork(after_in_child=_reseed)
        if on_cpu:  # these imports may ask for CUDA, which would not survive the fork
            kind = ArchiveInfo.parse((model_dir / INFO_FILE).read_text(encoding="utf-8")).handler
            if any(model_dir.glob("*.pt2")):
                for module in ("torch._dynamo", "torch.export.pt2_archive._package"):
                    importlib.import_module(module)
            if kind in READY_MADE:
                find_handler(kind, model_dir)
                if transformers := sys.modules.get("transformers"):
                    for lazy in ("PreTrainedModel", "AutoModel", "AutoTokenizer"):
                        getattr(transformers, lazy)

    def __call__(self, data: Any, context: Any) -> Any:
        if data is not None:
            return self.envelope.handle(data, context)
        model_dir = Path(context.system_properties["model_dir"])
        info = ArchiveInfo.parse((model_dir / INFO_FILE).read_text(encoding="utf-8"))
        try:
            developing.set_up(info.serving, model_dir)
            with checking_for_a_compiler(model_dir, on_gpu=context.system_properties.get("gpu_id") is not None):
                self.envelope, self.handler = in_this_process(_load, info, model_dir, context, self.is_on_trial)
        except (Exception, SystemExit) as error:
            if report := info.serving.get("error_file"):  # TorchServe itself would only say that a worker died
                reason = explain(error).encode(errors="backslashreplace")
                draft = Path(f"{report}.{os.getpid()}")  # the front may read, and another worker write, at any time
                draft.write_bytes(reason)
                draft.replace(report)
                raise _NotLoaded(reason.decode()) from developing.from_own_code_on(error, info.serving)
            raise
        self.stages = stages_of(self.handler) if self.handler and not overrides(self.handler, "handle") else None
        return None


class _NotLoaded(Exception):
    """After a RuntimeError or MemoryError, TorchServe would give the queued requests to the worker as it dies."""


def explain(error: BaseException) -> str:
    """A failure to load, in one message."""
    text = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, ModuleNotFoundError) and error.name:
        missing = error.name.partition(".")[0]
        text += f": install the package that provides {missing!r} where the model is served"
        if missing in _STOCK_HANDLER_NEEDS:  # an import reports only the first
            absent = [name for name in _STOCK_HANDLER_NEEDS if not importlib.util.find_spec(name)]
            text += f". Of what TorchServe's vision and text handlers need, these are missing: {', '.join(absent)}"
    return text


def find_handler(reference: str, model_dir: Path) -> Any:
    """The class or function named by a ready-made kind, FILE.py, FILE.py:NAME, or one of TorchServe's."""
    if reference in READY_MADE:
        return _only_class(importlib.import_module(f"v2serve.handlers.ready_made.{reference}"))
    file, _, name = reference.partition(":")
    module = _import(file, model_dir)
    if name:
        if not hasattr(module, name):
            raise ValueError(f"{file} has no class or function named {name!r}")
        return getattr(module, name)
    return module.handle if hasattr(module, "handle") else _only_class(module)


def is_native(handler: object) -> bool:
    return isinstance(handler, type) and issubclass(handler, Handler)


def _reseed() -> None:
    """Else all workers would draw the same random numbers."""
    torch.default_generator.seed()
    np.random.seed()


def _load(
    info: ArchiveInfo, model_dir: Path, context: Any, is_packing: bool
) -> tuple[KServeV2Envelope, Handler | None]:
    strict = is_packing or info.serving.get("is_on_trial", False)
    context.model_name = info.serving.get("name", context.model_name)
    if getattr(context, "metrics", None):
        context.metrics.model_name = context.model_name
    limits: dict[str, Any] = {
        "max_request_bytes": info.serving.get("max_request_bytes", DEFAULT_MAX_REQUEST_BYTES),
        "max_response_bytes": info.serving.get("max_response_bytes") or stock_server.max_response_bytes(),
    }
    limits |= {key: info.serving[key] for key in ("max_request_strings", "max_request_tensors") if key in info.serving}
    if packages := info.serving.get("packages"):
        sys.path.insert(1, packages)
    if threads := info.serving.get("threads"):
        torch.set_num_threads(threads)
    root, level = logging.getLogger(), logging.getLogger().level
    if info.serving and info.handler not in READY_MADE:
        root.setLevel(logger.getEffectiveLevel())  # TorchServe shows a handler's INFO lines, from its import on
    found = find_handler(info.handler, model_dir)
    if not is_native(found):
        gpu_id = context.system_properties.get("gpu_id")
        retry = retry_setting(context.model_yaml_config or {})
        if retry is None:  # only TorchServe's own handlers are known to have no side effects
            retry = _built_in_module(info.handler.partition(":")[0], model_dir) is not None
        metadata = {"device": "cpu" if gpu_id is None else f"cuda:{gpu_id}", "reads_headers": True, "retry": retry}
        metadata |= {"takes_rows": True, "decodes_bodies": info.serving.get("decodes_bodies", True)}
        metadata["scheduling"] = info.serving.get("scheduling", [])
        json_output = info.serving.get("json_output", (context.model_yaml_config or {}).get("json_output"))
        stock = StockHandlerEnvelope(
            _load_stock(found, context),
            batch_multi_input=info.batch_multi_input,
            json_output=bool(truth(json_output)),
            describe=lambda: metadata,
            retry=retry,
            **limits,
        )
        return stock, None
    root.setLevel(level)
    if most := info.serving.get("max_rows"):
        _limit_rows(context, most)
    is_checked = info.handler == "module" or info.handler not in READY_MADE  # the others prove themselves as they load
    record = CheckRecord(model_dir, (context.model_yaml_config or {}).get("handler")) if is_checked else None
    handler = found()
    handler.initialize(context)
    example = _warm_up(handler, context, strict, info.serving.get("was_warmed_up", False))
    stages = stages_of(handler)
    metadata = {**stages.signature.describe(), "retry": handler.retry}
    metadata |= {
        "optional": [name for name, spec in handler.inputs.items() if spec.optional],
        "batched": handler.batched,
        "max_rows": stages.limits.max_rows,
        "scheduling": info.serving.get("scheduling", []),
    }
    metadata["parameters"] = {name: param.maximum for name, param in handler.params.items()}
    metadata |= {"device": str(handler.device), "precision": precision_of(handler).name}
    metadata["example"] = example and shown_request(example, handler.inputs, info.serving.get("example_file"))
    envelope = KServeV2Envelope(handler.handle, describe=lambda: metadata, retry=handler.retry, **limits)
    if record and is_checkable(handler) and not is_packing:
        failure = record.stored_failure()
        if failure is None:
            failure = check_in_one_worker(model_dir, lambda: check_batching(handler, context))
        if failure:
            logger.warning("model %s %s", context.model_name, unbatched_message(failure))
            metadata["unbatched_reason"] = failure
            stages.steps.shares_forwards = envelope.shares_calls = False
    return envelope, handler


def is_checkable(handler: Handler) -> bool:
    """Requests can be made up only from a signature or an example."""
    return bool(handler.inputs or handler.example) and stages_of(handler).limits.check


def unbatched_message(failure: str) -> str:
    cure = "To batch it all the same, put `batching: {check: false}` in its YAML"
    return f"gets a forward for each request, as {failure}. {cure}"


def _limit_rows(context: Any, most: int) -> None:
    """A load's `max_batch_size` outranks the YAML."""
    context.model_yaml_config = settings = dict(context.model_yaml_config or {})
    settings["batching"] = section = {**(settings.get("batching") or {}), "max_rows": most}
    if buckets := whole_numbers(section.get("buckets") or []):
        section["buckets"] = [*(size for size in buckets if size < most), most]


def _load_stock(found: Any, context: Any) -> Callable[[Any, Any], Any]:
    if not isinstance(found, type):
        found(None, context)
        return found  # type: ignore[no-any-return]
    instance = found()
    instance.initialize(context)
    return instance.handle  # type: ignore[no-any-return]


def _warm_up(handler: Handler, context: Any, strict: bool, worked_before: bool) -> Request | None:
    """Returns the request, if it was answered. `worked_before` is for an edit of code that answered it."""
    if handler.example is not None:
        inputs = {name: to_input(name, value) for name, value in handler.example.items()}
    elif handler.inputs and handler.retry:  # a handler with side effects is not run on made-up data
        inputs = stages_of(handler).signature.made_up_inputs()
    else:
        return None
    request = Request(inputs, "warm-up", dict(handler.example_parameters))
    with stages_of(handler).cutting_streams_short():
        (result,) = handler.handle([request], context)
    if isinstance(result, BaseException):
        is_certain = is_no_fault_of_the_input if strict else fails_every_request
        if handler.example is not None or isinstance(result, CODE_FAULTS) or is_certain(handler, result):
            raise result
        if is_failure_to_compile(result):
            raise result
        if worked_before and not isinstance(result, InvalidRequest):
            result.add_note("(If the made-up request of the warm-up is at fault, give the handler an `example`.)")
            raise result
        logger.warning(
            "model %s was not warmed up, as a made-up request failed with %s. Give the handler an `example`.",
            context.model_name,
            json.dumps(explain(result)),
        )
        return None
    return request


def _built_in_module(file: str, model_dir: Path) -> str | None:
    """The module of TorchServe's own that the file names, unless the archive has a file of that name."""
    name = file.removesuffix(".py").rpartition("/")[2]
    if (model_dir / f"{name}.py").is_file() or not name.isidentifier():
        return None
    return f"ts.torch_handler.{name}" if importlib.util.find_spec(f"ts.torch_handler.{name}") else None


def _import(file: str, model_dir: Path) -> ModuleType:
    name = file.removesuffix(".py").rpartition("/")[2]
    path = model_dir / f"{name}.py"
    if not path.is_file():
        return importlib.import_module(_built_in_module(file, model_dir) or name)
    if os.fspath(model_dir) not in sys.path:
        sys.path.insert(0, os.fspath(model_dir))
    if getattr(sys.modules.get(name), "__file__", None) == os.fspath(path):
        return sys.modules[name]
    # By path: an installed or already imported module of the same name must not take its place.
    name = f"archived_{name}" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path, loader=developing.CopyLoader(name, os.fspath(path)))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _only_class(module: ModuleType) -> type:
    own = {c for _, c in inspect.getmembers(module, inspect.isclass) if c.__module__ == module.__name__}
    handlers = [candidate for candidate in own if hasattr(candidate, "handle")]
    leaves = [one for one in handlers if not any(other is not one and issubclass(other, one) for other in handlers)]
    if len(leaves) == 1:
        return leaves[0]
    file = Path(module.__file__ or module.__name__).name
    if not leaves:
        raise ValueError(f"{file} defines no handler: expected a subclass of v2serve.handlers.Handler")
    names = sorted(leaf.__name__ for leaf in leaves)
    raise ValueError(f"{file} defines several handlers, {', '.join(names)}: choose one, as in {file}:{names[0]}")
