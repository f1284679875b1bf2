"""How a model writes calls of tools, and the grammar that holds an answer to that and to its schemas."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .answer_format import AnswerFormat
from .grammars import Grammars, Unenforceable, json_rule

ID_SLOT = "\0"
"""Stands for the id that some models give each call."""
ID_PATTERN = "[a-zA-Z0-9]{9}"
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class CallSyntax:
    """Two calls are written as: opening NAME middle ARGUMENTS between NAME middle ARGUMENTS closing.

    The arguments are a JSON object.
    """

    opening: str
    middle: str
    closing: str
    between: str | None
    """None if the model makes one call at a time."""

    @property
    def marker(self) -> str | None:
        """The tag that opens a call. Llama 3 has none."""
        found = _MARKER.match(self.opening)
        return found[0] if found else None

    def triggers(self, names: Iterable[str]) -> list[str]:
        """The texts that begin a call. With no marker, only a tool's name tells a call from JSON."""
        return [self.marker] if self.marker else [self.opening + name + self.middle for name in names]

    def write(self, calls: Iterable[dict[str, Any]]) -> str:
        written = [call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls]
        return self.opening + (self.between or "").join(written) + self.closing


# The calls are one list. With a tag for each, a small model repeats its call until the context is full.
DEFAULT_SYNTAX = CallSyntax('<tool_call>[{"name": "', '", "arguments": ', "}]</tool_call>", '}, {"name": "')


def compile_format(grammars: Grammars, wanted: AnswerFormat, syntax: CallSyntax | None) -> Any:
    """Returns llguidance's matcher. It may take seconds, during which other threads run."""
    answer = None
    try:
        if wanted.schema is not None:
            answer = json_rule(wanted.schema)
            compiled = grammars.compile(f"start: {answer}")
    except Unenforceable as error:
        raise Unenforceable(f"parameter 'response_format': the schema cannot be enforced: {error}") from None
    if syntax is None:
        return compiled
    arguments = {name: _arguments_rule(grammars, wanted, name) for name in wanted.functions}
    try:
        return grammars.compile(_calls_grammar(grammars, wanted, syntax, arguments, answer))
    except Unenforceable as error:
        raise Unenforceable(f"parameter 'tools': the tools cannot be enforced together: {error}") from None


def _arguments_rule(grammars: Grammars, wanted: AnswerFormat, name: str) -> str:
    """A tool that is neither strict nor required is held to as much of its schema as can be enforced."""
    function = wanted.functions[name]
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and schema.keys().isdisjoint(_COMBINING_KEYWORDS):
        # A function takes no arguments but those listed, even where its schema does not say so.
        schema.setdefault("additionalProperties", not listed.keys() >= set(map(str, required)))
    try:
        rule = json_rule(schema)
        grammars.compile(f"start: {rule}")
        return rule
    except Unenforceable as error:
        if wanted.must_call or function.get("strict"):
            raise Unenforceable(f"parameter 'tools': the schema of {name!r} cannot be enforced: {error}") from None
    with suppress(Unenforceable):
        rule = json_rule(schema, lenient=True, coerce_one_of=True)
        grammars.compile(f"start: {rule}")
        return rule
    return json_rule({"type": "object"})


def _calls_grammar(
    grammars: Grammars, wanted: AnswerFormat, syntax: CallSyntax, arguments: dict[str, str], answer: str | None
) -> str:
    written = syntax.opening + syntax.middle + syntax.closing + (syntax.between or "")
    specials = {name: token for token, name in grammars.specials.items() if name in written}

    def literal(text: str) -> str:
        terminals = {ID_SLOT: f"/{ID_PATTERN}/"} | {name: f"<[{token}]>" for name, token in specials.items()}
        parts = re.split(f"({'|'.join(map(re.escape, sorted(terminals, key=len, reverse=True)))})", text)
        return " ".join(terminals.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)

    rules = {f"arguments_{index}": rule for index, rule in enumerate(arguments.values())}
    rules["call"] = " | ".join(f"{literal(name + syntax.middle)} arguments_{i}" for i, name in enumerate(arguments))
    rest = literal(syntax.closing)
    if wanted.may_call_several and syntax.between is not None:
        rest = f"({literal(syntax.between)} call)* {rest}"
    if wanted.must_call or answer:
        rules["start"] = f"{literal(syntax.opening)} call {rest}"
        if answer and not wanted.must_call:
            rules |= {"start": rules["start"] + " | answer", "answer": answer}
    else:
        # The text is free until a trigger, and may hold any other special token, such as that of a model's thoughts.
        triggers = syntax.triggers(arguments)
        if syntax.marker:
            following = [f"{literal(syntax.opening.removeprefix(syntax.marker))} call"]
        else:
            following = [f"arguments_{index}" for index in range(len(triggers))]
        ways = []
        for index, (trigger, call) in enumerate(zip(triggers, following, strict=True)):
            if trigger in specials:
                ways.append(f"TEXT? {literal(trigger)} {call}")
            else:
                rules[f"head_{index}[lazy]"] = f"TEXT {json.dumps(trigger, ensure_ascii=False)}"
                ways.append(f"head_{index} {call}")
        others = grammars.specials.keys() - grammars.end_tokens - {specials.get(triggers[0])}
        before = f"(TEXT? <[{','.join(map(str, sorted(others)))}]>)*" if others else ""
        rules |= {"start": f"{before} (TEXT? | ({' | '.join(ways)}) {rest})", "TEXT": "/(?s:.*)/"}
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())
