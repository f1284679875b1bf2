"""Runs a handler in this process, through the real engine and batching, with no server."""

import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from types import SimpleNamespace
from typing import Any

from v2serve.common.worker_config import WorkerConfig
from v2serve.envelopes import Response, V2Error
from v2serve.runtime.calls import Outputs, Stream
from v2serve.runtime.drivers import CallersDriver, Sample

from .handler import Handler, refuse_async_hooks
from .loading.batch_check import check_batching
from .loading.finding import is_native
from .loading.model import load_pipeline, wrap_handler
from .pipeline import Pipeline
from .stand_ins import StandIns

__all__ = ["Harness"]


class Harness:
    """Loads a handler as a server would. `settings` is the model's YAML, as a dict.

    A `Pipeline` needs `models`, with a stand-in for each one that it uses. That is a dict of outputs, a function of
    `(inputs, parameters)` that returns or yields such dicts, a handler's class, a `Harness` or a loaded model.

    Calls from several threads share forwards. The handler runs only while a caller waits, on that caller's thread.
    """

    def __init__(
        self,
        handler: type[Handler] | Handler | type[Pipeline] | Pipeline,
        model_dir: str | PathLike[str] = ".",
        settings: Mapping[str, Any] | None = None,
        gpu_id: int | None = None,
        *,
        models: Mapping[str, Any] | None = None,
    ) -> None:
        self.handler: Any = handler() if isinstance(handler, type) else handler
        self.forwards: list[int] = []
        """The rows in each forward of the last call."""
        context = SimpleNamespace(
            model_name=type(self.handler).__name__.lower(),
            system_properties={"model_dir": model_dir, "gpu_id": gpu_id},
            model_yaml_config=settings,
        )
        config = WorkerConfig(batch_size=sys.maxsize)
        if isinstance(self.handler, Pipeline):
            model = load_pipeline(self.handler, context, config)
            given = {name: Harness(each) if is_native(each) else each for name, each in (models or {}).items()}
            model.connect(StandIns(model.info.uses, given))
        elif models:
            raise ValueError("only a Pipeline calls other models, so a Handler takes no `models`")
        else:
            refuse_async_hooks(type(self.handler))
            self.handler.initialize(context)
            model = wrap_handler(self.handler, context, config)
        self._driver = CallersDriver(model.share())

    def infer(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = ()
    ) -> Outputs:
        """One request's outputs. Raises the V2Error that a client would get, from the hook's own exception."""
        (result,) = self.infer_batch([{"inputs": inputs, "parameters": parameters, "outputs": outputs}])
        if isinstance(result, V2Error):
            raise result
        return dict(result.outputs)

    def infer_batch(self, requests: Sequence[Sample]) -> list[Response | V2Error]:
        """Several requests in one batch, each a dict of `infer`'s arguments. Errors are returned in their place."""
        results, stats = self._driver.run_together(requests)
        self.forwards = [rows for _, rows, _, _ in stats.forwards]
        return results

    def stream(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = ()
    ) -> Stream:
        """Sends a request, and returns an iterator of its chunks, each a `Response`. Its `close()` leaves early.

        Streams that are open at the same time share their steps, so one can be begun in the middle of another.
        """
        shared = self._driver.shared
        call = shared.make_call(inputs, parameters, outputs, streams=True)
        shared.submit([call])
        return Stream(shared, call, self._driver.wait, self._driver.leave)

    def check_batching(self, requests: Sequence[Sample] | None = None) -> list[str]:
        """Runs requests alone and then together, and returns a warning for each output that differs.

        They are as for `infer_batch`, and by default made up. A handler with `retry = False` is not run.
        """
        if isinstance(self.handler, Pipeline):
            raise TypeError("a pipeline runs no forward: check the batching of its models")
        return [finding.message for finding in check_batching(self.handler, self._driver, requests)]
