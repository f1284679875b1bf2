"""The base class of a model that calls other models."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import Any

from v2serve.envelopes import Param, Request, Response, Spec
from v2serve.runtime.calls import Outputs
from v2serve.runtime.runs import current_run


class Pipeline:
    """Subclass it and write `async def run`. Many requests are open at once, on one thread.

    The attributes below may also be set in `load`.
    """

    inputs: Mapping[str, Spec] = {}
    outputs: Mapping[str, Spec] = {}
    params: Mapping[str, Param] = {}
    uses: Sequence[str] = ()
    """The models that `run` may call, each as NAME or NAME/VERSION."""
    max_calls = 32
    """How many calls one request may have open. Its further calls wait for their turn."""
    batched = True
    """False if inputs and outputs have no axis of rows."""
    retry = True
    """False if `run` has side effects of its own: a request is then not run again after its worker has died."""
    example: Mapping[str, Any] | None = None
    """Inputs to show to users. They are not run at load, when the models may not be there."""
    example_parameters: Mapping[str, Any] = {}

    model_dir: Path
    config: dict[str, Any]

    def load(self) -> None:
        """Reads what `run` needs from `self.model_dir`. `self.config` is the YAML's `handler:` section."""

    def run(self, request: Request) -> Any:
        """Answers one request, as `async def`. Returns a dict of outputs or a `Response`, or yields those to stream."""
        raise NotImplementedError

    async def call(self, model: str, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None) -> Outputs:
        """Returns the model's outputs as arrays, with text as `str`. Raises CallError."""
        return dict((await current_run().call(model, inputs, parameters)).outputs)

    def stream(
        self, model: str, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Response, None]:
        """Gives the model's chunks to `async for`, each a `Response` that `run` may yield. Raises CallError."""
        return current_run().stream(model, inputs, parameters)
