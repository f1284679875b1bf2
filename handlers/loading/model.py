"""Takes a handler from its class to an engine: loaded, warmed up and checked. It changes nothing in the process."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from v2serve.common.archive_info import READY_MADE, ArchiveInfo
from v2serve.common.settings import (
    BatchLimits,
    SessionLimits,
    retry_setting,
    switch,
    truth,
    whole_number,
    whole_numbers,
)
from v2serve.common.worker_config import WorkerConfig
from v2serve.envelopes import KServeV2Envelope, StockHandlerEnvelope
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.messages import ModelInfo
from v2serve.envelopes.stock.continuous import ContinuousEnvelope
from v2serve.handlers.handler import NO_SESSIONS_HERE, Handler, describe, overrides, refuse_async_hooks
from v2serve.handlers.pipeline import Pipeline
from v2serve.runtime import Engine
from v2serve.runtime.calls import SharedEngine
from v2serve.runtime.drivers import CallersDriver
from v2serve.runtime.executors import ContinuousExecutor, LocalExecutor, StockExecutor
from v2serve.runtime.hooks import guarded
from v2serve.runtime.pipeline_executor import PipelineExecutor
from v2serve.runtime.runs import Models
from v2serve.runtime.sessions import LocalSessions
from v2serve.runtime.stages import Stages

from .batch_check import check_batching
from .check_record import SECONDS_AT_LOAD, Check, failure_in, stored_failure, unbatched_message
from .examples import packed_request, shown_request
from .finding import built_in_module, is_native
from .pipelines import is_pipeline, open_pipeline
from .warm_up import warm_up

logger = logging.getLogger("v2serve")

RunCheck = Callable[[Check], str]
"""Decides where the check of batching runs, and returns its failure, if any."""


@dataclass
class LoadedModel:
    engine: Engine
    envelope: KServeV2Envelope
    handler: Handler | Pipeline | None = None
    stages: Stages | None = None
    """None where the handler takes a whole batch in one call: it was made for TorchServe, or has its own `handle`.

    A pipeline has none either.
    """
    session_limits: SessionLimits = field(default_factory=SessionLimits)
    sequence_headers: Sequence[str] = ()

    @property
    def info(self) -> ModelInfo:
        return self.envelope.info

    def connect(self, models: Models) -> None:
        """Gives a pipeline its models. A server's worker does that itself."""
        assert isinstance(self.engine.executor, PipelineExecutor)
        self.engine.executor.models = models

    def share(self) -> SharedEngine:
        """The engine, for callers in this process."""
        sessions = None
        if self.info.sessions:
            sessions = LocalSessions(self.session_limits, self.engine.executor.forget, self.sequence_headers)
        limits = self.handler.runtime_stages.limits if isinstance(self.handler, Handler) else BatchLimits()
        return SharedEngine(self.engine, self.info, self.envelope.limits, limits.max_wait, sessions)


def load_model(
    found: Any, archive: ArchiveInfo, config: WorkerConfig, context: Any, run_check: RunCheck, strict: bool = False
) -> LoadedModel:
    """`found` is what `find_handler` returned. With `strict`, a warm-up that fails more often refuses the model."""
    context.model_name = config.name or context.model_name
    if getattr(context, "metrics", None):
        context.metrics.model_name = context.model_name
    if not is_native(found):
        return _load_stock(found, archive, config, context)
    if is_pipeline(found):
        return load_pipeline(found(), context, config, archive.filled_in)
    refuse_async_hooks(found)
    if config.max_rows:
        _limit_rows(context, config.max_rows)
    # The other ready-made kinds prove their models as they load, but not any code that comes with a model.
    is_checked = archive.handler == "module" or archive.handler not in READY_MADE or archive.trust_remote_code
    failure = stored_failure(Path(context.system_properties["model_dir"]), context.model_yaml_config)

    handler = found()
    handler.initialize(context)
    if handler.runtime_stages.has_sessions and not config.keeps_sessions:
        raise ValueError(f"the handler has `sessions = True`, {NO_SESSIONS_HERE}")
    model = wrap_handler(handler, context, config)
    example = warm_up(handler, context, strict, config.was_warmed_up)
    shown = shown_request(example, handler.inputs, config.example_file) if example else None
    if not (is_checked and (handler.inputs or handler.example) and handler.runtime_stages.limits.check):
        failure = ""
    elif failure is None:
        failure = run_check(partial(check_batching, handler, CallersDriver(_for_the_check(handler, context)), None))
    if failure:
        logger.warning("model %s %s", context.model_name, unbatched_message(failure))
        handler.runtime_stages.steps.shares_forwards = model.envelope.shares_calls = False
    handler.runtime_stages.steps.ready.max_requests = config.batch_size
    packed = packed_request(example, handler)
    model.envelope.info = replace(model.info, example=shown, packed_example=packed, unbatched_reason=failure)
    return model


def wrap_handler(handler: Handler, context: Any, config: WorkerConfig) -> LoadedModel:
    """Puts an engine and an envelope around a handler that has loaded."""
    info = replace(describe(handler), scheduling=config.scheduling)
    handle = guarded(handler.handle, context, handler.runtime_settings)
    envelope = KServeV2Envelope(handle, info=info, retry=handler.retry, **_request_limits(config))
    envelope.tokenize = handler.runtime_text.tokenize if handler.runtime_text else None
    yaml = context.model_yaml_config or {}
    if switch(yaml, "sequenceBatching") and not handler.runtime_stages.has_sessions:
        raise ValueError("sequenceBatching is for handlers written for TorchServe: a Handler sets `sessions = True`")
    if switch(yaml, "continuousBatching"):
        raise ValueError(
            "continuousBatching is for handlers written for TorchServe: a Handler has join, step and leave"
        )
    if overrides(handler, "handle"):
        if handler.runtime_stages.has_sessions:
            raise ValueError("a handler with `sessions = True` cannot have a `handle` of its own: write `forward`")
        return LoadedModel(Engine(StockExecutor(envelope, context, config.batch_size)), envelope, handler)
    stages = handler.runtime_stages
    return LoadedModel(Engine(LocalExecutor(stages)), envelope, handler, stages, SessionLimits.parse(yaml))


def load_pipeline(pipeline: Pipeline, context: Any, config: WorkerConfig, filled_in: Sequence[str] = ()) -> LoadedModel:
    """`filled_in` names the keys of the YAML that its author did not write."""
    open_requests = (
        None if "batchSize" in filled_in else whole_number((context.model_yaml_config or {}).get("batchSize"))
    )
    executor, info = open_pipeline(pipeline, context, config.max_rows or open_requests, config.example_file)
    info = replace(info, scheduling=config.scheduling)
    return LoadedModel(
        Engine(executor), KServeV2Envelope(_never_called, info=info, **_request_limits(config)), pipeline
    )


def _never_called(requests: Any, context: Any) -> None:
    raise RuntimeError("a pipeline's requests go through its engine")


def check_here(check: Check) -> str:
    return failure_in(check(SECONDS_AT_LOAD))


def _for_the_check(handler: Handler, context: Any) -> SharedEngine:
    """The check needs all its requests in one batch, whatever the model's batchSize is."""
    return wrap_handler(handler, context, WorkerConfig(batch_size=1 << 30)).share()


def _load_stock(found: Any, archive: ArchiveInfo, config: WorkerConfig, context: Any) -> LoadedModel:
    yaml, gpu_id = context.model_yaml_config or {}, context.system_properties.get("gpu_id")
    retry = retry_setting(yaml)
    if retry is None:  # only TorchServe's own handlers are known to have no side effects
        retry = built_in_module(archive.handler, Path(context.system_properties["model_dir"])) is not None
    has_sessions, is_continuous = switch(yaml, "sequenceBatching"), switch(yaml, "continuousBatching")
    if has_sessions or is_continuous:
        if not config.keeps_sessions:
            key = "sequenceBatching" if has_sessions else "continuousBatching"
            raise ValueError(f"the model's YAML has {key}, {NO_SESSIONS_HERE}")
        retry = False
        context.header_key_sequence_id, context.header_key_sequence_start, context.header_key_sequence_end = (
            config.sequence_headers
        )
    if isinstance(found, type):
        instance = found()
        instance.initialize(context)
        handle = instance.handle
    else:
        found(None, context)
        handle = found
    info = ModelInfo(
        device="cpu" if gpu_id is None else f"cuda:{gpu_id}",
        is_stock=True,
        retry=retry,
        decodes_bodies=config.decodes_bodies,
        scheduling=config.scheduling,
        sessions=has_sessions,
        is_continuous=is_continuous,
    )
    envelope = (ContinuousEnvelope if is_continuous else StockHandlerEnvelope)(
        guarded(handle, context),
        batch_multi_input=archive.batch_multi_input,
        json_output=bool(truth(yaml.get("json_output")) if config.json_output is None else config.json_output),
        info=info,
        retry=retry,
        **_request_limits(config),
    )
    executor = StockExecutor(envelope, context, config.batch_size)
    if isinstance(envelope, ContinuousEnvelope):
        # As in TorchServe, each session has a second place, for a request that steers its stream.
        executor = ContinuousExecutor(envelope, context, config.batch_size * (2 if has_sessions else 1))
    limits = SessionLimits.parse(yaml).for_stock_handler(config.batch_size)
    return LoadedModel(Engine(executor), envelope, session_limits=limits, sequence_headers=config.sequence_headers)


def _request_limits(config: WorkerConfig) -> dict[str, Any]:
    default = RequestLimits()
    return {
        "max_request_bytes": config.max_request_bytes or default.request_bytes,
        "max_request_strings": config.max_request_strings or default.strings,
        "max_request_tensors": config.max_request_tensors or default.tensors,
        "max_response_bytes": config.max_response_bytes or default.reply_bytes,
    }


def _limit_rows(context: Any, most: int) -> None:
    context.model_yaml_config = settings = dict(context.model_yaml_config or {})
    settings["batching"] = section = {**(settings.get("batching") or {}), "max_rows": most}
    buckets = whole_numbers(section.get("buckets") or [])
    if buckets:
        section["buckets"] = [*(size for size in buckets if size < most), most]
