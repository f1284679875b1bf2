"""Parameters that a handler declares."""

import builtins
import json
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from .errors import InvalidRequest, show
from .messages import Request

_MAX_LISTED_CHOICES = 256


def parse_bool(value: object) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False, "1": True, "0": False}.get(value.strip().lower())
    if value not in (True, False):
        raise ValueError
    return bool(value)


def _parse_float(value: Any) -> float:
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError
    return number + 0.0  # -0.0 and 0.0 share a batch, so they must be one value


def _parse_int(value: Any) -> int:
    if isinstance(value, str):
        value = json.loads(value)
    if type(value) not in (int, float) or value != int(value) or not -(1 << 63) <= value < 1 << 63:
        raise ValueError
    return int(value)


def _parse_str(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError
    value.encode()  # refuses lone surrogates
    return value


def _parse_strings(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        # gRPC has no list parameter: there a list travels as its JSON text.
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            parsed = None
        value = parsed if isinstance(parsed, list) and all(isinstance(item, str) for item in parsed) else [value]
    if not isinstance(value, list | tuple):
        raise ValueError
    return tuple(map(_parse_str, value))


def _parse_numbers(parse: Callable[[Any], Any], value: object) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = json.loads(value)
    return tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def _parse_dict(value: object) -> dict[str, Any]:
    """A round trip through JSON checks the value, and gives each request a separate copy."""
    parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    if not isinstance(parsed, dict):
        raise ValueError
    return parsed


_TYPES: dict[object, tuple[str, Any]] = {
    bool: ("true or false", parse_bool),
    int: ("a whole number", _parse_int),
    float: ("a finite number", _parse_float),
    str: ("a string", _parse_str),
    **dict.fromkeys((list, tuple, list[str]), ("a string or a list of strings", _parse_strings)),
    list[int]: ("a list of whole numbers", partial(_parse_numbers, _parse_int)),
    list[float]: ("a list of finite numbers", partial(_parse_numbers, _parse_float)),
    dict: ("an object", _parse_dict),
}
_SCHEMAS: dict[object, dict[str, Any]] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    **{kind: {"type": ["array", "string"], "items": {"type": "string"}} for kind in (list, tuple, list[str])},
    list[int]: {"type": "array", "items": {"type": "integer"}},
    list[float]: {"type": "array", "items": {"type": "number"}},
    dict: {"type": "object"},
}
_NUMERIC = (int, float, list[int], list[float])


def bounds_schema(minimum: float | None, maximum: float | None) -> dict[str, Any]:
    bounds = {"minimum": minimum, "maximum": maximum}
    return {name: float(bound) for name, bound in bounds.items() if bound is not None and math.isfinite(bound)}


def _type_of(default: object, declared: Any) -> Any:
    kind = declared or type(default)
    if kind in (list, tuple) and isinstance(default, list | tuple) and default:
        kinds = set(map(type, default))
        if kinds <= {int, float}:
            return list[float] if float in kinds else list[int]
    return kind


@dataclass(frozen=True)
class Param:
    """A request parameter: a bool, int, float, str, dict, or list of strings or numbers (which arrives as a tuple).

    Requests that differ in it are run apart, unless it is `per_row`. With `input`, that input's parameters are
    read first, then the request's. A default of None needs a `type`, as does an empty list of
    numbers: `list[float]`.
    """

    default: Any
    _: KW_ONLY
    per_row: bool = False
    input: str | None = None
    choices: Collection[Any] | None = None
    minimum: float | None = None
    maximum: float | None = None
    type: builtins.type | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", _type_of(self.default, self.type))
        if self.type not in _TYPES:
            raise TypeError(
                f"Param({self.default!r}): expected a bool, int, float, str, dict or list, or None with type=..."
            )
        if self.type not in _NUMERIC and (self.minimum, self.maximum) != (None, None):
            raise TypeError(f"Param({self.default!r}): only numbers can have a minimum or a maximum")
        if self.default is not None:
            try:
                object.__setattr__(self, "default", self._check("default", self.default))
            except InvalidRequest as error:
                raise ValueError(f"Param({self.default!r}): {error}") from None

    def schema(self) -> dict[str, Any]:
        """The parameter in JSON Schema."""
        schema, bounds = dict(_SCHEMAS[self.type]), bounds_schema(self.minimum, self.maximum)
        if "items" in schema:
            schema["items"] = schema["items"] | bounds
        else:
            schema |= bounds
        if self.choices is not None and len(self.choices) <= _MAX_LISTED_CHOICES:
            schema["enum"] = []
            for choice in self.choices:
                with suppress(InvalidRequest):  # no request can send such a choice, as None
                    schema["enum"].append(self._check("", choice))
        if self.default is not None:
            schema["default"] = self.default
        return schema

    def read(self, name: str, request: Request) -> Any:
        value = request.inputs[self.input].parameters.get(name) if self.input in request.inputs else None
        if value is None:
            value = request.parameters.get(name)
        if value is None:
            return _parse_dict(self.default) if type(self.default) is dict else self.default
        return self._check(name, value)

    def _check(self, name: str, given: object) -> Any:
        assert self.type is not None
        expected, parse = _TYPES[self.type]
        try:
            value = parse(given)
        except (ValueError, TypeError, OverflowError, RecursionError):
            pass
        else:
            numbers = value if type(value) is tuple else (value,)
            if self.choices is not None and value not in self.choices:
                expected = f"one of {show(list(self.choices))}"
            elif self.minimum is not None and min(numbers, default=self.minimum) < self.minimum:
                expected = f"at least {self.minimum}"
            elif self.maximum is not None and max(numbers, default=self.maximum) > self.maximum:
                expected = f"at most {self.maximum}"
            else:
                return value
        raise InvalidRequest(f"parameter {name!r}: expected {expected}, got {show(given)}")
