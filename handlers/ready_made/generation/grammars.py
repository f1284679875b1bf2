"""Holds an answer to a grammar, through llguidance. Grammars are compiled in threads, beside the running steps."""

import json
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from v2serve.envelopes.errors import InvalidRequest
from v2serve.handlers.ready_made.pretrained import require

# With free white space a model may write nothing else. The last two keep a schema from asking to be only approximated.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
# llguidance's messages that do not name the keyword at fault.
_KEYWORDS = {"regex": "pattern", "Resource": "$ref", "Pointer": "$ref", "Unknown format": "format"}
_COMPILING_THREADS = 8
# llguidance recurses along a chain of `$ref`, which would overflow an ordinary stack and end the worker.
_STACK_BYTES = 256 << 20


class Unenforceable(InvalidRequest):
    """A schema or a grammar that llguidance refuses."""


def json_rule(schema: dict[str, Any], **options: bool) -> str:
    """The right side of a Lark rule that matches the JSON which a schema allows."""
    text = json.dumps(schema | {"x-guidance": _JSON_OPTIONS | options})
    # llguidance counts a repeated key twice, so the parsed object could have too few.
    if not options and re.search(r'[{ ]"minProperties": (?:[2-9]|\d\d)', text):
        raise Unenforceable('the keyword "minProperties" cannot be enforced above 1')
    return f"%json {text}"


class Grammars:
    """One model's vocabulary as llguidance sees it."""

    def __init__(self, tokenizer: Any, end_tokens: set[int]) -> None:
        """Raises InvalidRequest if this model cannot follow a grammar. It blocks all threads for up to a second."""
        try:
            self._library = require("llguidance", "transformers")
        except ImportError as error:
            raise InvalidRequest(f"for schemas and tools, {error}") from None
        if not end_tokens:
            raise InvalidRequest("this model cannot follow a schema or a tool's grammar, as it has no end token")
        try:
            self._tokens = require("llguidance.hf", "transformers").from_tokenizer(
                tokenizer, eos_token=sorted(end_tokens)
            )
        except ValueError as error:
            raise InvalidRequest(
                f"this model's tokenizer cannot follow a schema or a tool's grammar: {error}"
            ) from None
        self.end_tokens = end_tokens
        added = tokenizer.added_tokens_decoder.items()
        self.specials = {number: token.content for number, token in added if self._tokens.is_special_token(number)}
        """The tokens that a grammar matches by id, and never as text."""

    def bytes_of(self, token: int) -> bytes:
        return bytes(self._tokens.decode_bytes([token]))

    def compile(self, lark: str) -> Any:
        """Returns llguidance's matcher, or raises Unenforceable."""
        limits = self._library.LLParserLimits(verbose_errors=False)
        matcher = self._library.LLMatcher(self._tokens, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows a grammar that nothing matches
        if matcher.is_error():
            raise Unenforceable(_explain(matcher.get_error()))
        return matcher


class Matcher:
    """One row's place in its grammar."""

    def __init__(self, compiled: Any, end_tokens: set[int]) -> None:
        self._matcher = compiled.deep_copy()
        self._end_tokens = end_tokens

    def allowed(self) -> bytes:
        return bytes(self._matcher.compute_bitmask())

    def add(self, token: int) -> None:
        matcher = self._matcher
        if matcher.is_error():
            raise InvalidRequest(f"the answer cannot be held to its schema: {_explain(matcher.get_error())}")
        if not (matcher.is_accepting() if token in self._end_tokens else matcher.consume_token(token)):
            raise InvalidRequest(
                "the answer cannot be held to its schema, as 'min_new_tokens', 'no_repeat_ngram_size' or the model's "
                "generation config rules out every token that the schema allows"
            )


def in_background(work: Callable[[], Any]) -> Future[Any]:
    before = threading.stack_size(_STACK_BYTES)
    try:
        return _threads(os.getpid()).submit(work)
    finally:
        threading.stack_size(before)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked process needs a pool of its own, as it inherits no threads."""
    return ThreadPoolExecutor(_COMPILING_THREADS, "v2serve-grammar")


def _explain(error: str) -> str:
    """Leaves out the grammar's source, which the client did not write, and the advice to approximate."""
    problem = re.split(r"\n +\d+ \||\n<non-verbose|\. Enable ", error)[0]
    problem = " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem).split())
    if problem.startswith("NoExtension"):
        return "no text that this model can write matches it"
    keywords = [keyword for start, keyword in _KEYWORDS.items() if problem.startswith(start)]
    return f'in the keyword "{keywords[0]}": {problem}' if keywords else problem
