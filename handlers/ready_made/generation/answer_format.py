"""The form that a request asks of its answer: JSON by a schema, calls of tools, or either."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, show

MAX_SCHEMA_CHARACTERS = 256 << 10
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_CHOICES = (
    '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or {"type": "allowed_tools", ...}'
)


@dataclass(frozen=True)
class AnswerFormat:
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The tools that the model is shown, in OpenAI's form."""
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The functions that it may call, by name."""
    must_call: bool = False
    may_call_several: bool = False

    @property
    def has_promises(self) -> bool:
        """Whether something is promised that a model could break."""
        is_strict = any(function.get("strict") for function in self.functions.values())
        return self.schema is not None or self.must_call or is_strict or len(self.functions) < len(self.tools)


def read_format(params: Mapping[str, Any]) -> AnswerFormat:
    schema = _read_schema(_parse(params, "response_format"))
    tools, choice = _parse(params, "tools"), _parse(params, "tool_choice")
    functions = {} if tools is None else _read_functions(tools)
    if choice == "none" or (choice in (None, "auto") and not functions):
        return AnswerFormat(schema)
    must_call, names, is_named = _read_choice(choice, list(functions))
    if not names:
        raise InvalidRequest("parameter 'tool_choice' asks for a call, but there are no tools to choose from")
    for name in names:
        if not isinstance(name, str) or name not in functions:
            raise InvalidRequest(f"parameter 'tool_choice': {show(name)} is not in 'tools', {show(list(functions))}")
    allowed = {name: functions[name] for name in names}
    return AnswerFormat(schema, tools, allowed, must_call, params["parallel_tool_calls"] and not is_named)


def _parse(params: Mapping[str, Any], name: str) -> Any:
    """The parameter is JSON, or a bare word."""
    text = params[name]
    if text is None or text.isidentifier():
        return text
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(
            f"parameter {name!r}: expected at most {MAX_SCHEMA_CHARACTERS} characters of JSON, got {len(text)}"
        )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"parameter {name!r}: expected JSON, got {show(text)} ({error})") from None


def _read_schema(given: Any) -> dict[str, Any] | None:
    match given:
        case None | "text" | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's form
            return schema
        case "json_object":
            return {"type": "object"}
        case {"type": "json_object", **others} if not any(others.values()):
            return {"type": "object"}
    raise InvalidRequest(
        """parameter 'response_format': expected {"type": "text"}, {"type": "json_object"} or """
        f"""{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, got {show(given)}"""
    )


def _read_functions(tools: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(tools, list):
        raise InvalidRequest(f"parameter 'tools': expected a list, got {show(tools)}")
    functions = {}
    for index, tool in enumerate(tools):
        place = f"parameter 'tools': tool {index}"
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                pass
            case _:
                expected = '{"type": "function", "function": {"name": ...}}'
                raise InvalidRequest(f"{place}: only functions are supported: expected {expected}, got {show(tool)}")
        if not _TOOL_NAME.fullmatch(name):
            raise InvalidRequest(f"{place}: expected a name of 1 to 128 letters, digits or _-.:/, got {show(name)}")
        if name in functions:
            raise InvalidRequest(f"{place}: an earlier tool has the name {name!r} too")
        schema = function.get("parameters")
        if schema is not None and (not isinstance(schema, dict) or schema.get("type", "object") != "object"):
            raise InvalidRequest(f'{place}: expected "parameters" as the schema of an object, got {show(schema)}')
        if function.get("strict") not in (None, True, False):
            raise InvalidRequest(f'{place}: expected "strict" as true or false, got {show(function["strict"])}')
        functions[name] = function
    return functions


def _read_choice(choice: Any, names: list[str]) -> tuple[bool, list[Any], bool]:
    """Whether a call is required, the names to choose from, and whether the request named its one call."""
    match choice:
        case None | "auto" | "required":
            return choice == "required", names, False
        case {"type": "function", "function": {"name": name}}:
            return True, [name], True
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode == "required", [_read_choice_of_one(tool) for tool in tools], False
    raise InvalidRequest(f"parameter 'tool_choice': expected {_CHOICES}, got {show(choice)}")


def _read_choice_of_one(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}}:
            return name
    return tool
