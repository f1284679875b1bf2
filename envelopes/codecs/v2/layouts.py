"""Most clients send the same names, shapes and parameters around different values and ids.

That layout is checked once and remembered. A layout only ever accepts: a request that does not fit it goes to the full
decoder, which words every error.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.errors import Mismatch, V2Error
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Request, Tensor

MAX_LAYOUTS = 256
MAX_KEY_BYTES = 8192

Reader = Callable[[Any, str, list[int]], Array]
"""Makes an array from an input's encoded values, its datatype and its shape."""

known: dict[Hashable, "Layout"] = {}
"""A key holds all of a request but its id and its values, so no request finds the parameters of a different one."""
_numbers = itertools.count()


class Layout:
    def __init__(self, request: Request, readers: Iterable[Reader], places: Iterable[int | slice]) -> None:
        """Each input has a reader, and the place of its values in what `fill` is given."""
        self.number = next(_numbers)
        self._limits = active_limits.get()
        self._parameters = request.parameters.copy()
        self._outputs = [(name, parameters.copy()) for name, parameters in request.outputs.items()]
        self._inputs = [
            (tensor.name, tensor.datatype, list(tensor.shape), tensor.parameters.copy(), tensor.from_json, read, place)
            for tensor, read, place in zip(request.inputs.values(), readers, places, strict=True)
        ]

    def fill(self, values: Any, request_id: str | None) -> Request | None:
        """Returns None if the values do not fit. Parameters are copied, as a handler may change them."""
        if active_limits.get() is not self._limits:
            return None
        inputs, outputs = {}, {}
        try:
            for name, datatype, shape, parameters, from_json, read, place in self._inputs:
                inputs[name] = Tensor(
                    name, datatype, read(values[place], datatype, shape), parameters.copy(), from_json
                )
        except (Mismatch, V2Error, ValueError):
            return None
        for name, parameters in self._outputs:
            outputs[name] = parameters.copy()
        return Request(inputs, request_id, self._parameters.copy(), outputs, {}, self.number)


def remember(keys: list[Hashable], request: Request, readers: Iterable[Reader], places: Iterable[int | slice]) -> None:
    """Keeps the layout of a request that has just been decoded in full."""
    tensors = request.inputs.values()
    if not all(tensor.data.size for tensor in tensors):  # an empty tensor's shape may have come from its nesting
        return
    levels = [request.parameters, *request.outputs.values(), *(tensor.parameters for tensor in tensors)]
    if any(isinstance(value, dict | list) for level in levels for value in level.values()):
        return  # a shallow copy would let requests share these
    layout = Layout(request, readers, places)
    request.layout = layout.number
    keep(layout, keys)


def keep(layout: Layout, keys: list[Hashable]) -> None:
    if len(known) + len(keys) > MAX_LAYOUTS:
        known.clear()
    known.update(dict.fromkeys(keys, layout))
