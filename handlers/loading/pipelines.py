"""Loads a `Pipeline`, and puts an engine around it. Its models need not be there yet."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from v2serve.common.settings import retry_setting, switch, whole_number
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import ModelInfo, Request
from v2serve.envelopes.outputs import to_input
from v2serve.envelopes.signature import Signature
from v2serve.handlers.handler import is_async
from v2serve.handlers.pipeline import Pipeline
from v2serve.runtime.pipeline_executor import PipelineExecutor

from .examples import packed_request, shown_request

DEFAULT_OPEN_REQUESTS = 256
_ENTRY = re.compile(r"[A-Za-z0-9][\w.-]*(/[^/\s]+)?", re.ASCII)
_HANDLERS_ONLY = ("prepare", "forward", "finish", "handle", "initialize")
_NOT_IN_YAML = ("feeders", "batching", "precision")


def is_pipeline(found: object) -> bool:
    return isinstance(found, type) and issubclass(found, Pipeline)


def check_pipeline(pipeline: Pipeline | type[Pipeline], name: str) -> None:
    """Refuses what cannot work, whatever models there are. `name` is the one that it is served by."""
    kind = pipeline.__name__ if isinstance(pipeline, type) else type(pipeline).__name__
    if not is_async(pipeline.run):
        raise TypeError(f"{kind} must define `async def run(self, request)`")
    if is_async(pipeline.load):
        raise TypeError(f"{kind}.load must be a plain `def`: open what needs an event loop at its first use in `run`")
    for hook in _HANDLERS_ONLY:
        if callable(getattr(pipeline, hook, None)):
            raise TypeError(f"{kind} defines {hook!r}, which only a Handler has: a Pipeline has `load` and `run`")
    if getattr(pipeline, "sessions", None) is True:
        raise TypeError(f"{kind} has `sessions = True`, but a pipeline keeps none: call a model that does")
    uses = pipeline.uses
    if not isinstance(uses, list | tuple) or not all(isinstance(use, str) and _ENTRY.fullmatch(use) for use in uses):
        raise ValueError(f'{kind}.uses: expected a list like ["whisper", "sentiment/2.0"], got {uses!r}')
    if name in uses:
        raise ValueError(f"{kind}.uses names {name!r}, which is this pipeline: that is a cycle, {name} -> {name}")
    if type(pipeline.max_calls) is not int or pipeline.max_calls < 1:
        raise ValueError(f"{kind}.max_calls: expected a whole number of at least 1, got {pipeline.max_calls!r}")


def open_pipeline(
    pipeline: Pipeline, context: Any, open_requests: int | None, example_file: str | None = None
) -> tuple[PipelineExecutor, ModelInfo]:
    yaml = context.model_yaml_config or {}
    _check_yaml(yaml)
    check_pipeline(pipeline, context.model_name)
    pipeline.model_dir = Path(context.system_properties.get("model_dir") or ".")
    pipeline.config = dict(yaml.get("handler") or {})
    pipeline.load()
    check_pipeline(pipeline, context.model_name)

    signature = Signature(pipeline.inputs, pipeline.outputs, pipeline.params, pipeline.batched)
    uses, capacity = list(dict.fromkeys(pipeline.uses)), open_requests or DEFAULT_OPEN_REQUESTS
    info = replace(
        signature.describe(),
        uses=uses,
        retry=pipeline.retry and retry_setting(yaml) is not False,
        example=_shown_example(pipeline, signature, example_file),
        packed_example=packed_request(None, pipeline),
    )
    return PipelineExecutor(pipeline.run, signature, uses, capacity, pipeline.max_calls), info


def not_run_note(pipeline: Pipeline) -> str:
    """What `pack` says of its check."""
    models = ", ".join(pipeline.uses) or "none"
    return (
        f"note: the pipeline's declarations and `load` were checked, but `run` was not run, as it needs its models "
        f"({models}). The server must have them too. To try it now, use v2serve.load."
    )


def _check_yaml(yaml: Mapping[str, Any]) -> None:
    keys = [key for key in _NOT_IN_YAML if yaml.get(key) and whole_number(yaml[key]) != 0]
    keys += [key for key in ("sequenceBatching", "continuousBatching") if switch(yaml, key)]
    if keys:
        raise ValueError(f"a pipeline runs no forward, so its YAML cannot have {keys[0]}: set that for its models")


def _shown_example(pipeline: Pipeline, signature: Signature, file: str | None) -> str | None:
    if pipeline.example is None:
        return None
    try:
        inputs = {name: to_input(name, value) for name, value in pipeline.example.items()}
        request = Request(inputs, None, dict(pipeline.example_parameters))
        signature.bind(request)
    except V2Error as error:
        raise ValueError(f"the pipeline's `example` does not fit it: {error.message}") from None
    return shown_request(request, pipeline.inputs, file)
