"""What `pack` can tell from a handler's class, before it loads."""

from v2serve.common.settings import closest
from v2serve.envelopes.signature import Signature
from v2serve.handlers.handler import Handler, refuse_async_hooks
from v2serve.handlers.pipeline import Pipeline

from .pipelines import check_pipeline


def check_class(handler: type[Handler] | type[Pipeline]) -> None:
    base = Pipeline if issubclass(handler, Pipeline) else Handler
    defined = {name for each in handler.__mro__ if each not in (base, object) for name in vars(each)}
    known = [name for name in vars(base) if not name.startswith("_") and name not in ("handle", "initialize")]
    unset = [name for name in known if name not in defined]
    for name in sorted(defined - set(known)):
        meant = None if name.startswith("_") else closest(name, unset, cutoff=0.83)
        if meant == "sessions" and getattr(handler, name) is not True:  # such as an ONNX session
            continue
        if meant and callable(getattr(handler, name)) == callable(getattr(base, meant)):
            raise ValueError(f"{handler.__name__} defines {name!r}, which nothing reads; did you mean {meant!r}?")
    if issubclass(handler, Pipeline):
        check_pipeline(handler, "")
    else:
        refuse_async_hooks(handler)
        if "forward" not in defined and not defined >= {"join", "step", "leave"}:
            raise ValueError(f"{handler.__name__} must define forward(self, batch), or else join, step and leave")
    if "load" not in defined:  # else `load` may complete them
        Signature(handler.inputs, handler.outputs, handler.params, handler.batched)
