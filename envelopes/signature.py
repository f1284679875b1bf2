"""What a model takes and gives, and the fitting of each request to it."""

import binascii
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from operator import contains, is_
from typing import Any, Literal

import numpy as np

from .datatypes import DATATYPES, DTYPES, FLOATS, Array, cast, objects, parse_datatype, widen
from .errors import BadOutput, InvalidRequest, Mismatch, show
from .messages import ModelInfo, Request, Tensor, TensorMetadata
from .outputs import to_tensor
from .params import Param, bounds_schema

LENGTHS_SUFFIX = "_lengths"
_PROTOCOL_PARAMETERS = {"binary_data_output", "binary_data_size", "triton_enable_empty_final_response"}
_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Spec:
    """An input or output. The first axis is rows, and -1 is any length.

    For BYTES, `encoding="utf-8"` gives `str`, `"base64"` decodes what came as JSON text, and None gives `bytes`.
    `minimum` and `maximum` bound an input's values. Where chunks are joined, `join="last"` keeps only an output's last.
    With `any_name`, an input that has others beside it still takes a request's only tensor, whatever that is called.
    """

    datatype: str
    shape: Sequence[int]
    optional: bool = False
    encoding: Literal["utf-8", "base64"] | None = None
    _: KW_ONLY
    minimum: float | None = None
    maximum: float | None = None
    join: Literal["all", "last"] = "all"
    any_name: bool = False

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "datatype", parse_datatype(self.datatype))
        except Mismatch as error:
            raise ValueError(f"Spec: {error}") from None
        if not isinstance(self.shape, list | tuple) or any(type(n) is not int or n < -1 for n in self.shape):
            raise ValueError(f"Spec: expected a shape like [-1, 4], with -1 for any length, got {self.shape!r}")
        object.__setattr__(self, "shape", list(self.shape))
        if self.encoding not in (None, "utf-8", "base64") or (self.encoding and self.datatype != "BYTES"):
            raise ValueError(f"Spec: only BYTES have an encoding, 'utf-8' or 'base64'; got {self.encoding!r}")
        if self.join not in ("all", "last"):
            raise ValueError(f"Spec: expected join 'all' or 'last', got {self.join!r}")
        if self.datatype == "BYTES" and (self.minimum, self.maximum) != (None, None):
            raise ValueError("Spec: BYTES cannot have a minimum or a maximum")

    def fits(self, shape: Sequence[int]) -> bool:
        if len(shape) != len(self.shape):
            return False
        return all(map(contains, self._allowed, shape))

    @cached_property
    def _allowed(self) -> list[Container[int]]:
        return [range(1 << 63) if length == -1 else (length,) for length in self.shape]

    def element_schema(self) -> dict[str, Any]:
        return {"contentEncoding": "base64"} if self.encoding == "base64" else bounds_schema(self.minimum, self.maximum)

    def sample(self, shape: Sequence[int]) -> Array:
        """Made-up data that this input would accept."""
        if self.datatype == "BYTES":
            return np.full(shape, b"What a lovely day.", object)
        low = -np.inf if self.minimum is None else self.minimum
        return cast(np.full(shape, np.clip(1.0, low, self.maximum)), self.datatype)


@dataclass(frozen=True)
class Signature:
    """Empty `inputs` or `outputs` mean undeclared: anything is taken, or given."""

    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    params: Mapping[str, Param]
    batched: bool = True

    def __post_init__(self) -> None:
        for role, declared, kind in (
            ("inputs", self.inputs, Spec),
            ("outputs", self.outputs, Spec),
            ("params", self.params, Param),
        ):
            if not isinstance(declared, Mapping):
                raise TypeError(f"{role}: expected a dict of name to {kind.__name__}, got {declared!r}")
            for name, item in declared.items():
                if not isinstance(name, str) or not isinstance(item, kind):
                    raise TypeError(f"{role}[{name!r}]: expected a {kind.__name__}, got {item!r}")
        for name, spec in self.inputs.items():
            if self.batched and spec.shape[:1] != [-1]:
                raise ValueError(
                    f"inputs[{name!r}]: the first axis is rows and must be -1, got {spec.shape}; "
                    "a handler with no batch axis sets batched = False"
                )
        for name, param in self.params.items():
            if param.input is not None and self.inputs and param.input not in self.inputs:
                raise ValueError(f"params[{name!r}] reads input {param.input!r}, not one of {list(self.inputs)}")

    @cached_property
    def required_outputs(self) -> set[str]:
        return {name for name, spec in self.outputs.items() if not spec.optional}

    def describe(self) -> ModelInfo:
        return ModelInfo(
            inputs=_metadata(self.inputs),
            outputs=_metadata(self.outputs),
            optional=[name for name, spec in self.inputs.items() if spec.optional],
            parameters={name: param.maximum for name, param in self.params.items()},
            element_schemas={name: spec.element_schema() for name, spec in self.inputs.items()},
            parameter_schemas={name: param.schema() for name, param in self.params.items()},
            joins_last=[name for name, spec in self.outputs.items() if spec.join == "last"],
            batched=self.batched,
        )

    def unused_parameters(self, request: Request) -> list[str]:
        """The parameters that the request has, and that neither the handler nor the protocol reads."""
        names = [name for name in request.parameters if name not in self.params]
        for input, tensor in request.inputs.items():
            names += [name for name in tensor.parameters if name not in self.params or self.params[name].input != input]
        return sorted(set(names) - _PROTOCOL_PARAMETERS)

    def bind(self, request: Request) -> Request:
        """The request as the handler declared it, or an InvalidRequest."""
        for name in request.outputs:
            if self.outputs and name not in self.outputs and name.removesuffix(LENGTHS_SUFFIX) not in self.outputs:
                raise InvalidRequest(f"unknown output {show(name)}: the model gives {list(self.outputs)}")
        bound = Request(self.bind_inputs(request.inputs), request.id, request.parameters, request.outputs, {})
        bound.caller = request.caller
        for name, param in self.params.items():
            bound.params[name] = param.read(name, bound)
        return bound

    def is_as_declared(self, sent: Request, bound: Request) -> bool:
        """Whether `bind` would leave the inputs as they are, whatever their values."""
        has_bounds = any(spec.minimum is not None or spec.maximum is not None for spec in self.inputs.values())
        is_unchanged = all(map(is_, sent.inputs.values(), bound.inputs.values()))
        return is_unchanged and not has_bounds

    def check_batch(self, outputs: Mapping[Any, Any]) -> dict[str, Array] | None:
        """A whole forward's outputs in their declared datatypes. None where each request needs a check of its own."""
        checked = {}
        for name, array in outputs.items():
            if type(name) is not str or type(array) is not np.ndarray or DATATYPES.get(array.dtype, "BYTES") == "BYTES":
                return None
            if self.outputs:
                spec = self.outputs.get(name)
                if spec is None or spec.shape[:1] != [-1] or not spec.fits(array.shape):
                    return None
                try:
                    array = to_tensor(name, array, spec.datatype).data
                except BadOutput:
                    return None
            checked[name] = array
        return checked

    def check_outputs(self, outputs: Mapping[str, Any], request: Request) -> dict[str, Tensor]:
        """One request's outputs in their declared datatypes, or a BadOutput."""
        checked = {}
        for name, value in outputs.items():
            if request.outputs and name not in request.outputs:
                continue
            spec = self.outputs.get(name)
            if spec is None and self.outputs and str(name).removesuffix(LENGTHS_SUFFIX) not in self.outputs:
                raise BadOutput(name, f"the handler returned it, but declares only {list(self.outputs)}")
            checked[name] = tensor = to_tensor(name, value, spec.datatype if spec else None)
            if spec and not spec.fits(tensor.data.shape):
                if tensor.data.shape != (0,) or len(spec.shape) < 2:
                    raise BadOutput(name, f"expected shape {spec.shape}, the handler returned {list(tensor.shape)}")
                checked[name] = empty_output(name, spec)  # an empty list cannot show its other axes
        for name, spec in self.outputs.items():
            if name not in checked and not spec.optional and (not request.outputs or name in request.outputs):
                raise BadOutput(name, "the handler declares it, but did not return it")
        return checked

    def made_up_inputs(self) -> dict[str, Tensor]:
        """The simplest inputs that the signature allows, for a warm-up."""
        inputs: dict[str, Tensor] = {}
        for name, spec in self.inputs.items():
            if spec.optional and inputs:
                continue
            inputs[name] = Tensor(name, spec.datatype, spec.sample([1 if n == -1 else n for n in spec.shape]))
        return inputs

    def bind_inputs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.inputs:
            return given
        if len(given) == 1 == len(self.inputs):
            ((only_name,), (only_tensor,)) = self.inputs, given.values()
            given = {only_name: only_tensor}
        elif len(given) == 1 and given.keys().isdisjoint(self.inputs):
            (only_tensor,) = given.values()
            given = {self._meant_name(only_tensor): only_tensor}
        for name in given:
            if name not in self.inputs:
                raise InvalidRequest(f"unknown input {show(name)}: the model takes {list(self.inputs)}")
        bound = {}
        for name, spec in self.inputs.items():
            if name in given:
                try:
                    bound[name] = _bind_tensor(name, given[name], spec, self.batched)
                except Mismatch as error:
                    sent_as = "" if given[name].name == name else f" (sent as {show(given[name].name)})"
                    raise InvalidRequest(f"input {name!r}{sent_as}: {error}") from None
            elif not spec.optional:
                raise InvalidRequest(f"missing input {name!r}: expected {spec.datatype} {spec.shape}")
        return bound

    def _meant_name(self, tensor: Tensor) -> str:
        """Chooses the most similar of the inputs that take any name: by being text, then by shape and datatype."""

        def likeness(name: str) -> tuple[bool, ...]:
            spec = self.inputs[name]
            is_float = tensor.datatype in FLOATS
            fits = spec.fits(tensor.shape) or spec.fits((1, *tensor.shape))
            if fits and is_float and spec.datatype not in FLOATS:
                values = widen(tensor.data)
                fits = bool((np.floor(values) == values).all())
            return (
                (tensor.datatype == "BYTES") == (spec.datatype == "BYTES"),
                fits,
                is_float == (spec.datatype in FLOATS),
            )

        return max((name for name, spec in self.inputs.items() if spec.any_name), key=likeness, default=tensor.name)


def _metadata(specs: Mapping[str, Spec]) -> list[TensorMetadata]:
    return [{"name": name, "datatype": spec.datatype, "shape": list(spec.shape)} for name, spec in specs.items()]


def empty_output(name: str, spec: Spec) -> Tensor:
    return Tensor(name, spec.datatype, np.empty([0, *(max(n, 0) for n in spec.shape[1:])], DTYPES[spec.datatype]))


def _bind_tensor(name: str, tensor: Tensor, spec: Spec, batched: bool) -> Tensor:
    data = tensor.data
    if tensor.datatype != spec.datatype:
        if tensor.datatype in ("BYTES", "BOOL") or spec.datatype == "BYTES":
            raise Mismatch(f"expected datatype {spec.datatype}, got {tensor.datatype}")
        data = cast(data, spec.datatype)
    if not spec.fits(data.shape):
        data = data.reshape(_meant_shape(data.shape, spec, batched))
    if spec.encoding == "utf-8":
        data = objects([_decode_text(element) for element in data.flat]).reshape(data.shape)
    elif spec.encoding == "base64" and tensor.from_json:
        data = objects([_decode_base64(element) for element in data.flat]).reshape(data.shape)
    if data.size and (spec.minimum is not None or spec.maximum is not None):
        _check_bounds(widen(data) if spec.datatype in FLOATS else data, spec)
    if data is tensor.data and name == tensor.name:
        return tensor
    return Tensor(name, spec.datatype, data, tensor.parameters, tensor.from_json)


def _meant_shape(shape: tuple[int, ...], spec: Spec, batched: bool) -> tuple[int, ...]:
    readings = [(1, *shape)] if batched else []
    if spec.datatype == "BYTES" and shape[1:] in ((), (1,)):
        count = shape[0] if shape else 1
        readings += [(count,), (count, 1)] + ([()] if count == 1 else [])
    for reading in readings:
        if spec.fits(reading):
            return reading
    raise Mismatch(f"expected shape {spec.shape}, got {list(shape)}")


def _decode_text(element: bytes) -> str:
    try:
        return element.decode()
    except UnicodeDecodeError as error:
        raise Mismatch(f"expected UTF-8 text, got invalid Unicode at byte {error.start} of {show(element)}") from None


def _decode_base64(element: bytes) -> bytes:
    """Takes what encoders write: wrapped lines, the URL-safe alphabet, no padding, a data: URL."""
    prefix = _DATA_URL.match(element)
    text = element[prefix.end() if prefix else 0 :].translate(_URL_SAFE_TO_STANDARD, b" \t\r\n")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise Mismatch(
            f"expected base64 text (or binary data), got {show(element[:100].decode(errors='replace'))}"
        ) from None


def _check_bounds(data: Array, spec: Spec) -> None:
    # A bound of 0.1 must admit FP32's 0.1. Each test is written so that NaN fails it.
    rounded = data.dtype.type if data.dtype.kind == "f" else lambda bound: bound
    if spec.minimum is not None and not data.min().item() >= rounded(spec.minimum):
        raise Mismatch(f"expected values of at least {spec.minimum}, got {data.min().item()}")
    if spec.maximum is not None and not data.max().item() <= rounded(spec.maximum):
        raise Mismatch(f"expected values of at most {spec.maximum}, got {data.max().item()}")
