"""Writes a chat as a model's prompt. What the template does with tools is found by rendering a few made-up chats."""

import inspect
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.handlers.ready_made.pretrained import require

from .answer_format import AnswerFormat
from .call_syntax import DEFAULT_SYNTAX, ID_SLOT, CallSyntax
from .messages import Message, read_messages, with_instructions, with_short_ids, with_system_as_user, without_tool_roles

_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER, _RESULT, _DESCRIPTION = "probe answer", "probe result", "probe description"
_NAMES, _IDS = ("probe_first", "probe_second"), ("probeId01", "probeId02")
_ARGUMENTS = {"probe_key": "probe value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in _NAMES
]


class ChatTemplate:
    def __init__(self, tokenizer: Any, config: Any, end_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._ends = list(filter(None, tokenizer.convert_ids_to_tokens(sorted(end_tokens))))
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents", "kwargs"}
        self._shows_tools = _NAMES[0] in self._try([_QUESTION], _TOOLS)
        instructed = [{"role": "system", "content": _DESCRIPTION}, _QUESTION]
        self._shows_system = _DESCRIPTION in self._try(instructed, None)
        answered = self._try([*instructed, {"role": "assistant", "content": _ANSWER}], None)
        self._loses_system = _ANSWER in answered and _DESCRIPTION not in answered
        """Mistral's templates show the system message only while the user's turn is the last."""
        self._shows_calls = {bool(tools): self._shows_history(tools, _IDS[0]) for tools in (_TOOLS, None)}
        """Whether it writes out earlier calls and their results, when it is given tools and when it is not."""
        self._takes_any_id = self._shows_history(_TOOLS, "call_with_a_long_id")
        self._syntax = self._find_syntax() if self._shows_tools else None
        self.response_template = self._find_response_template(config) if self._shows_tools else None

    def syntax_for(self, wanted: AnswerFormat) -> CallSyntax | None:
        """The syntax that a grammar holds the calls to. None if there are no tools, or transformers parses them."""
        if not wanted.tools or (self.response_template and not wanted.has_promises):
            return None
        may_be_json = wanted.schema is not None and not wanted.must_call
        if self._syntax is None or (may_be_json and not self._syntax.marker):  # a call would look like the answer
            return DEFAULT_SYNTAX
        return self._syntax

    def render(self, chat: list[Any], wanted: AnswerFormat, params: Mapping[str, Any]) -> str:
        messages, tools = read_messages(chat), wanted.tools or None
        has_calls = any("tool_calls" in message for message in messages)
        is_described = tools is not None and self.syntax_for(wanted) is DEFAULT_SYNTAX
        if is_described or not self._shows_calls[bool(tools)]:
            messages = without_tool_roles(messages)
        elif not self._takes_any_id:
            messages = with_short_ids(messages)
        if is_described:
            messages, tools = with_instructions(messages, wanted, has_calls), None
        is_system_shown = self._shows_system and not (self._loses_system and messages[-1]["role"] != "user")
        if messages[0]["role"] == "system" and not is_system_shown:
            messages = with_system_as_user(messages, in_last_turn=self._shows_system)
        variables, continues = params["chat_template_kwargs"], params["continue_final_message"]
        for name in self._reserved & variables.keys():
            raise InvalidRequest(
                f"parameter 'chat_template_kwargs': {show(name)} is not a variable for a request to set"
            )
        opens_turn = not continues if params["add_generation_prompt"] is None else params["add_generation_prompt"]
        options = {"add_generation_prompt": opens_turn, "continue_final_message": continues, **variables}
        try:
            text = str(self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))
            text.encode()
        except Exception as error:  # templates refuse a chat by raising, as when its roles do not alternate
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None
        return text

    def _try(self, messages: list[Message], tools: Any, opens_turn: bool = False) -> str:
        """The text is empty if the template refuses the chat."""
        with suppress(Exception):
            options = {"tools": tools, "add_generation_prompt": opens_turn, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, **options))
        return ""

    def _shows_history(self, tools: Any, call_id: str) -> bool:
        result = {"role": "tool", "tool_call_id": call_id, "content": _RESULT}
        text = self._try([_QUESTION, _calling([call_id]), result], tools)
        return _ARGUMENTS["probe_key"] in text and _RESULT in text

    def _turn_of_calls(self, count: int) -> str:
        """What a model writes for so many calls, without its end token. Empty if the template does not show."""
        plain = self._try([_QUESTION, {"role": "assistant", "content": _ANSWER}], _TOOLS)
        head, _, tail = plain.partition(_ANSWER)
        text = self._try([_QUESTION, _calling(_IDS[:count])], _TOOLS)
        for start in (head.rstrip(), self._try([_QUESTION], _TOOLS, opens_turn=True).rstrip()):
            if start and text.startswith(start):
                turn = text.removeprefix(start)
                for end in self._ends:
                    turn, tail = turn.partition(end)[0], tail.partition(end)[0]
                return turn.removesuffix(tail).strip()
        return ""

    def _find_syntax(self) -> CallSyntax | None:
        """Returns None unless a call is its name and then its arguments as JSON."""
        one, two = self._turn_of_calls(1), self._turn_of_calls(2)
        for call_id in _IDS:
            one, two = one.replace(call_id, ID_SLOT), two.replace(call_id, ID_SLOT)
        arguments = json.dumps(_ARGUMENTS)
        one, two = (text.replace(json.dumps(_ARGUMENTS, separators=(",", ":")), arguments) for text in (one, two))
        opening, _, rest = one.partition(_NAMES[0])
        middle, found, closing = rest.partition(arguments)
        if not (opening and found) or one.count(_NAMES[0]) > 1:
            return None
        first, last = opening + _NAMES[0] + middle + arguments, _NAMES[1] + middle + arguments + closing
        between = two[len(first) : -len(last)] if two.startswith(first) and two.endswith(last) else None
        syntax = CallSyntax(opening, middle, closing, between)
        (trigger,) = syntax.triggers(_NAMES[:1])
        # A grammar can wait for one special token or for plain text, but not for a mixture.
        parts = (ID_SLOT, *(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special))
        return None if any(part in trigger and part != trigger for part in parts) else syntax

    def _find_response_template(self, config: Any) -> dict[str, Any] | None:
        """transformers has templates for some families, which are tried only where we cannot read the calls."""
        template = getattr(self._tokenizer, "response_template", None)
        if template is None and self._syntax is None:
            with suppress(Exception):  # these are no public interface, and a fine-tuned model may not follow its family
                known = require("transformers.cli.serving.utils", "transformers")
                guess = known.get_response_template(self._tokenizer, config)
                (call,) = self._tokenizer.parse_response(self._turn_of_calls(1), guess, prefix="")["tool_calls"]
                if call["function"] == {"name": _NAMES[0], "arguments": _ARGUMENTS}:
                    template = guess
        return template if template and "tool_calls" in template.get("fields", {}) else None


def _calling(ids: Iterable[str]) -> Message:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for call_id, name in zip(ids, _NAMES, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
