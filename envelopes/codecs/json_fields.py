"""A body that is one JSON object of plain fields, as OpenAI's and V2's generation routes take."""

from typing import Any

from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.limits import active_limits
from v2serve.envelopes.messages import Buffer

from .json_limits import check_counts
from .json_reader import loads


class BadField(InvalidRequest):
    def __init__(self, field: str | None, message: str, code: str | None = None) -> None:
        """`code` is the name that OpenAI's API has for the fault."""
        super().__init__(message)
        self.field = field
        self.code = code


def parse_json(body: Buffer) -> Any:
    text, limits = bytes(body), active_limits.get()
    check_counts(text, limits, most_lists=limits.strings)
    try:
        return loads(text)
    except (ValueError, RecursionError) as error:
        raise BadField(None, f"the body is not valid JSON: {error}") from None


def parse_fields(body: Buffer, needed: str) -> dict[str, Any]:
    fields = parse_json(body)
    if not isinstance(fields, dict):
        raise BadField(None, f"expected a JSON object with {needed}")
    return fields


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def read_field(fields: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    """A null is as good as no field."""
    value = fields.get(name)
    if value is None:
        return default
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        expected = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object", list: "a list"}
        raise BadField(name, f'expected "{name}" as {expected[kind]}, got {show(value)}')
    return value


def utf8(field: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise BadField(field, f'expected "{field}" in valid Unicode, got a lone surrogate') from None
