"""A chat's messages as templates take them, and in plain words for a template that knows no tools."""

import json
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, show

from .answer_format import AnswerFormat
from .call_syntax import DEFAULT_SYNTAX

Message = dict[str, Any]

_RULES = "\n".join(
    [
        "When a tool can help, do not answer yourself. Your reply must then start with <tool_call>, like this:",
        DEFAULT_SYNTAX.write([{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}]),
        "Its result then comes in <tool_response> tags. Use that to answer in plain words.",
    ]
)
_EXAMPLE_TURNS = {
    "What time is it in Tokyo?": DEFAULT_SYNTAX.write([{"name": "get_time", "arguments": {"city": "Tokyo"}}]),
    "Hi!": "Hello!",
    "Find a book by Ibsen.": DEFAULT_SYNTAX.write([{"name": "find_book", "arguments": {"author": "Ibsen"}}]),
    "What is the price of gold today?": DEFAULT_SYNTAX.write([{"name": "get_price", "arguments": {"item": "gold"}}]),
}
_EXAMPLES = "\n".join(
    [
        "When a tool can help, reply only with calls. You are then given their results, to answer in plain words.",
        "",
        "Examples, with other tools:",
        *(f"user\n{asked}\nassistant\n{answer}" for asked, answer in _EXAMPLE_TURNS.items()),
    ]
)


def read_messages(chat: list[Message]) -> list[Message]:
    """OpenAI's API gives a call's arguments as JSON text, and templates expect an object."""
    messages = []
    for index, given in enumerate(chat):
        message, place = dict(given), f"messages[{index}]"
        calls = message.pop("tool_calls", None)
        if calls:
            if message.get("role") != "assistant" or not isinstance(calls, list):
                raise InvalidRequest(f'{place}: expected "tool_calls" as a list, in a message of the assistant')
            message["tool_calls"] = [_read_call(place, call) for call in calls]
            message["content"] = message.get("content") or ""
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InvalidRequest(f"{place}: expected each message to have a string as its role, and as its content")
        if not isinstance(message.get("tool_call_id", ""), str):
            raise InvalidRequest(f'{place}: expected "tool_call_id" as a string, got {show(message["tool_call_id"])}')
        messages.append(message)
    return messages


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""
    ids: dict[str | None, str] = {}

    def short(given: str | None) -> str:
        return ids.setdefault(given, f"call{len(ids):05}")

    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = short(call.get("id"))
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))
    return messages


def without_tool_roles(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text. Their results become one turn of the user, as roles may have to alternate."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if "tool_calls" in message:
            calls = DEFAULT_SYNTAX.write(call["function"] for call in message["tool_calls"])
            message = {"role": role, "content": f"{content}\n{calls}" if content else calls}
        elif role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if follows_result and message["role"] == "user":
            plain[-1]["content"] += "\n" + message["content"]
        else:
            plain.append(message)
        follows_result = role == "tool"
    return plain


def with_instructions(messages: list[Message], wanted: AnswerFormat, has_calls: bool) -> list[Message]:
    """Describes the tools in the system message. `has_calls` says whether the chat holds an earlier call."""
    described = [
        {key: tool["function"][key] for key in ("name", "description", "parameters") if tool["function"].get(key)}
        for tool in wanted.tools
    ]
    functions = "\n".join(json.dumps(function, ensure_ascii=False) for function in described)
    # A small model calls only if it sees examples. Beside a call of its own, they make it repeat that call for ever.
    instructions = f"You can call these tools:\n{functions}\n\n{_RULES if has_calls else _EXAMPLES}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def with_system_as_user(messages: list[Message], in_last_turn: bool) -> list[Message]:
    """Moves the opening system message into the user's first or last turn, for a template that would lose it."""
    system, *rest = messages
    turns = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not turns:
        return [{"role": "user", "content": system["content"]}, *rest]
    index = turns[-1] if in_last_turn else turns[0]
    rest[index] = rest[index] | {"content": f"{system['content']}\n\n{rest[index]['content']}"}
    return rest


def _read_call(place: str, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **others}} if isinstance(call.get("id", ""), str):
            given = arguments = others.get("arguments") or {}
        case _:
            expected = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}'
            raise InvalidRequest(f'{place}: expected each of "tool_calls" as {expected}, got {show(call)}')
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidRequest(f'{place}: expected the "arguments" of {show(name)} as a JSON object, got {show(given)}')
    function = {"name": name, "arguments": arguments}
    return {key: call[key] for key in ("id",) if key in call} | {"type": "function", "function": function}
