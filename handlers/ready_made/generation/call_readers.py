"""Splits an answer into its text and its calls of tools, token by token.

Calls are given out in pieces that add up to one line for each: {"name": "...", "arguments": {...}}
"""

import codecs
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from v2serve.handlers.ready_made.pretrained import require

from .answer_format import AnswerFormat
from .call_syntax import ID_PATTERN, ID_SLOT, CallSyntax
from .detokenizer import Detokenizer, Vocabulary, search
from .grammars import Grammars

# Decoded text holds no lone surrogate, so these can stand for special tokens, which the same letters as text are not.
_OTHER_SPECIAL, _FIRST_MARK = "\ud800", 0xD801
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PARSER_ERRORS = (ValueError, KeyError, TypeError, AttributeError, SyntaxError, RecursionError)


class CallReader:
    """It takes a `Detokenizer`'s place. Stop strings end the text, and are not looked for inside a call."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self.call_count = 0
        self.calls = self.reasoning = ""
        """What the last token has added to each."""
        self._stops = stops
        self._text = ""

    def add(self, token: int, is_last: bool) -> str:
        """Returns the text that has become certain. White space before a call is no part of it."""
        self.calls = self.reasoning = ""
        self._read(token, is_last)
        text = self._text
        found, held = search(text, self._stops, 0)
        if found is not None:
            self.has_stopped = True
            return text[:found]
        if is_last or self.has_stopped:
            return text.rstrip() if self.call_count else text
        certain = text[:held].rstrip()
        self._text = text[len(certain) :]
        return certain

    def _read(self, token: int, is_last: bool) -> None:
        raise NotImplementedError

    def _begin_call(self, name: str) -> None:
        self.call_count += 1
        self.calls += f'{{"name": {json.dumps(name)}, "arguments": '


class GrammarReader(CallReader):
    """Reads an answer that a grammar holds, from the very bytes that the grammar saw.

    transformers' parser would end a call at a closing tag inside one of its strings, and gives no part of a call.
    """

    def __init__(
        self,
        grammars: Grammars,
        wanted: AnswerFormat,
        syntax: CallSyntax | None,
        stops: Sequence[str],
        hidden: set[int],
    ) -> None:
        """`hidden` has the tokens that are left out of the text."""
        super().__init__(stops)
        self._grammars = grammars
        self._hidden = hidden | grammars.end_tokens
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unread = ""
        self._marks: dict[str, str] = {}
        self._triggers: list[str] = []
        self._is_calling = False
        self._is_call_or_json = wanted.schema is not None
        self._depth, self._is_in_string, self._is_escaped = 0, False, False
        self._as_text = {ord(_OTHER_SPECIAL): ""}
        if syntax is None:
            return
        written = syntax.opening + syntax.middle + syntax.closing + (syntax.between or "")
        for token, name in grammars.specials.items():
            if name in written:
                self._marks[name] = mark = chr(_FIRST_MARK + len(self._marks))
                self._as_text[ord(mark)] = "" if token in hidden else name
        self._triggers = list(map(self._marked, syntax.triggers(wanted.functions)))
        self._is_calling = wanted.must_call
        name_and_middle = f"({'|'.join(map(re.escape, wanted.functions))}){self._pattern(syntax.middle)}(?={{)"
        self._first_head = self._pattern(syntax.opening) + name_and_middle
        self._later_head = self._pattern(syntax.between or "") + name_and_middle

    def _read(self, token: int, is_last: bool) -> None:
        name = self._grammars.specials.get(token)
        if name in self._marks:
            self._unread += self._marks[name]
        elif token in self._hidden:
            self._unread += _OTHER_SPECIAL
            self.has_stopped = name in self._stops and not self._is_calling
        elif name:
            self._unread += _OTHER_SPECIAL + name + _OTHER_SPECIAL
        else:
            self._unread += self._decode(self._grammars.bytes_of(token))
        if not self._is_calling:
            self._read_text(is_last)
        while self._is_calling and self._unread and (self._depth or self._read_head()):
            self._read_arguments()

    def _read_text(self, is_last: bool) -> None:
        found, held = search(self._unread, self._triggers, 0)
        if self._is_call_or_json and held and found != 0:
            self._triggers, found, held = [], None, len(self._unread)
        self._is_calling = found is not None
        if found is None:
            found = len(self._unread) if is_last else held
        self._text += self._unread[:found].translate(self._as_text)
        self._unread = self._unread[found:]

    def _read_head(self) -> bool:
        head = re.match(self._later_head if self.call_count else self._first_head, self._unread)
        if head:
            self._begin_call(head[1])
            self._unread = self._unread[head.end() :]
        return bool(head)

    def _read_arguments(self) -> None:
        for place, character in enumerate(self._unread):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
            if not self._depth:
                self.calls += self._unread[: place + 1] + "}\n"
                self._unread = self._unread[place + 1 :]
                return
        self.calls += self._unread.translate(self._as_text)
        self._unread = ""

    def _marked(self, text: str) -> str:
        for name in sorted(self._marks, key=len, reverse=True):
            text = text.replace(name, self._marks[name])
        return text

    def _pattern(self, text: str) -> str:
        return ID_PATTERN.join(map(re.escape, self._marked(text).split(ID_SLOT)))


class TemplateReader(CallReader):
    """Reads a free answer with transformers' parser. What is no call of a known tool stays in the text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: dict[str, Any],
        wanted: AnswerFormat,
        prompt: list[int],
        stops: Sequence[str],
        hidden: set[int],
        end_tokens: set[int],
    ) -> None:
        super().__init__(stops)
        self._wanted = wanted
        self._hidden = {token: name for token, name in vocabulary.specials.items() if token in hidden}
        self._hidden_seen: set[str] = set()
        self._detokenizer = Detokenizer(vocabulary, prompt, (), hidden=end_tokens, tidies=False)
        self._unread = ""
        """The answer since the last part that was given out."""
        self._is_in_text = False
        self._body = ""
        parser = require("transformers.utils.chat_parsing", "transformers").ResponseParser
        self._parser = parser(template, "", tools=wanted.tools)
        with suppress(*_PARSER_ERRORS):  # a prompt may open a field, such as the model's thoughts
            self._parser = parser(template, vocabulary.decode(prompt), tools=wanted.tools)

    def _read(self, token: int, is_last: bool) -> None:
        if token in self._hidden:
            self._hidden_seen.add(self._hidden[token])
            is_last |= self._hidden[token] in self._stops
            self.has_stopped = self._hidden[token] in self._stops
        text = self._detokenizer.add(token, is_last)
        self._unread += text
        try:
            if self._parser:
                self._take(self._parser.feed(text))
            if self._parser and is_last and not self.has_stopped:
                self._take(self._parser.finalize()[1])
        except _PARSER_ERRORS:
            self._parser = None
        if not self._parser:
            self._text += self._visible(self._unread)
            self._unread = ""

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            field, text = event["field"], event.get("text", "")
            if field == "tool_calls":
                self._body += text
                if event["type"] == "region_close" and not self.has_stopped:
                    self._take_calls(event["value"])
                    self._unread = self._unread.partition(self._body)[2] if self._body else self._unread
                    self._body = ""
            elif text:
                self._unread = self._unread.partition(text)[2]
                if field in _REASONING_FIELDS:
                    self.reasoning += self._visible(text)
                else:
                    text = self._visible(text if self._is_in_text else text.lstrip())
                    self._is_in_text |= bool(text)
                    self._text += text

    def _take_calls(self, value: Any) -> None:
        functions = [call["function"] for call in (value if isinstance(value, list) else [value])]
        written = []
        for function in functions:
            name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if name not in self._wanted.functions or not isinstance(arguments, dict):
                raise ValueError("it is no call of a known tool")
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            written.append((name, text.encode(errors="backslashreplace").decode()))
        for name, text in written:
            self._begin_call(name)
            self.calls += text + "}\n"
            if not self._wanted.may_call_several:
                self.has_stopped = True
                return

    def _visible(self, text: str) -> str:
        for name in self._hidden_seen:
            text = text.replace(name, "")
        return text
