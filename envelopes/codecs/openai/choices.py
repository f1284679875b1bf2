"""A text model's outputs as OpenAI's completions and chat completions, whole or in events."""

import json
import re
import time
import uuid
from itertools import accumulate
from typing import Any

from v2serve.envelopes.codecs.json_writer import as_event, dumps
from v2serve.envelopes.codecs.torchserve.plain import text_output
from v2serve.envelopes.codecs.v2.generate import read_tokens
from v2serve.envelopes.errors import BadOutput
from v2serve.envelopes.messages import ROWS_PARAMETER, Answer, Reply, StreamEncoder, Tensor

# The output `tool_calls` has a line for each call. A chunk holds all of its beginning, or none of it.
_CALL_BEGINNING, _CALL_END = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": '), "}\n"
_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")


class _Calls:
    """One choice's calls of tools, as OpenAI's deltas."""

    def __init__(self) -> None:
        self._index = -1
        self._is_open = False

    def read(self, text: str) -> list[dict[str, Any]]:
        deltas = []
        for line in re.findall(r"[^\n]+\n?", text):
            delta: dict[str, Any] = {"function": {}}
            beginning = None if self._is_open else _CALL_BEGINNING.match(line)
            if beginning:
                self._index += 1
                function = {"name": json.loads(beginning[1])}
                delta = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
                line = line[beginning.end() :]
            self._is_open = not line.endswith(_CALL_END)
            delta["function"]["arguments"] = line.removesuffix(_CALL_END)
            deltas.append({"index": self._index, **delta})
        return deltas


class Choices:
    def __init__(self, model: str, is_chat: bool, samples: int) -> None:
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._is_chat = is_chat
        self._samples = samples
        self._counts: dict[str, dict[int, int]] = {name: {} for name in _COUNTS}
        self._calls: dict[int, _Calls] = {}
        self._offsets: dict[int, int] = {}

    def __call__(self, answer: Answer) -> Reply:
        choices = self._choices(answer)
        for choice in choices:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            if self._is_chat:
                message = {"role": "assistant", "content": choice.pop("text"), **choice.pop("parts", {})}
                for call in message.get("tool_calls", ()):
                    del call["index"]
                    message["content"] = message["content"] or None
                choice["message"] = message
        return Reply(200, dumps(self._head | {"choices": choices, "usage": self._usage()} | _ignored(answer)))

    def _choices(self, answer: Answer) -> list[dict[str, Any]]:
        outputs = {tensor.name: tensor for tensor in answer.outputs}
        name = text_output(answer, "text")
        if name is None:
            raise BadOutput("text", f"expected one text among the outputs, the handler returned {list(outputs)}")
        texts, rows = outputs[name].data.ravel(), answer.parameters.get(ROWS_PARAMETER)
        choices = []
        for place, index in enumerate(map(int, rows.split(",")) if rows else range(len(texts))):
            for count in self._counts.keys() & outputs.keys():
                self._counts[count][index] = int(outputs[count].data.flat[place])
            reason = outputs["finish_reason"].data.flat[place].decode() if "finish_reason" in outputs else ""
            logprobs = self._logprobs(index, read_tokens(outputs, place)) if "tokens_lengths" in outputs else None
            choice = {"text": texts[place].decode(), "logprobs": logprobs, "finish_reason": reason or None}
            if self._is_chat and "tool_calls" in outputs:
                choice["parts"] = self._parts(index, outputs, place)
            choices.append({"index": index, **choice})
        return choices

    def _parts(self, index: int, outputs: dict[str, Tensor], place: int) -> dict[str, Any]:
        """What a message holds beside its content."""
        calls = self._calls.setdefault(index, _Calls()).read(outputs["tool_calls"].data.flat[place].decode())
        parts: dict[str, Any] = {"tool_calls": calls}
        if "reasoning_content" in outputs:
            parts["reasoning_content"] = outputs["reasoning_content"].data.flat[place].decode()
        return {name: part for name, part in parts.items() if part}

    def _usage(self) -> dict[str, Any]:
        def of_prompts(name: str) -> int:
            return sum(count for index, count in self._counts[name].items() if not index % self._samples)

        prompt, completion = of_prompts("prompt_tokens"), sum(self._counts["completion_tokens"].values())
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        if not self._counts["cached_tokens"]:
            return usage
        return usage | {"prompt_tokens_details": {"cached_tokens": of_prompts("cached_tokens")}}

    def _logprobs(self, index: int, tokens: list[dict[str, Any]]) -> dict[str, Any]:
        if self._is_chat:
            content = [_chat_token(token) | {"top_logprobs": list(map(_chat_token, token["top"]))} for token in tokens]
            return {"content": content}
        offsets = list(accumulate((len(token["text"]) for token in tokens), initial=self._offsets.get(index, 0)))
        self._offsets[index] = offsets.pop()
        return {
            "tokens": [token["text"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [{other["text"]: other["logprob"] for other in (*token["top"], token)} for token in tokens],
            "text_offset": offsets,
        }


class StreamedChoices(StreamEncoder, Choices):
    def __init__(self, model: str, is_chat: bool, samples: int, count: int, with_usage: bool) -> None:
        Choices.__init__(self, model, is_chat, samples)
        if is_chat:
            self._head["object"] = "chat.completion.chunk"
        if with_usage:
            self._head["usage"] = None
        self._unstarted, self._unfinished = set(range(count)), set(range(count))

    def chunk(self, answer: Answer) -> bytes:
        return b"".join(
            self._event(choice, _ignored(answer))
            for choice in self._choices(answer)
            if choice["text"] or choice["finish_reason"] or choice["logprobs"] or choice.get("parts")
        )

    def end(self) -> bytes:
        """Finishes each choice for which the handler gave no finish_reason."""
        last = {"text": "", "logprobs": None, "finish_reason": "stop"}
        events = [self._event({"index": index, **last}, {}) for index in sorted(self._unfinished)]
        if "usage" in self._head:
            events.append(as_event(dumps(self._head | {"choices": [], "usage": self._usage()})))
        return b"".join([*events, as_event(b"[DONE]")])

    def _event(self, choice: dict[str, Any], extra: dict[str, Any]) -> bytes:
        event, delta = self._head | {"choices": [choice]}, {}
        if choice["index"] in self._unstarted:
            self._unstarted.remove(choice["index"])
            event |= extra
            delta["role"] = "assistant"
        if choice["finish_reason"]:
            self._unfinished.discard(choice["index"])
        if self._is_chat:
            choice["delta"] = delta | {"content": choice.pop("text")} | choice.pop("parts", {})
        return as_event(dumps(event))


def _chat_token(token: dict[str, Any]) -> dict[str, Any]:
    text = token["text"]
    return {"token": text, "logprob": token["logprob"], "bytes": token.get("bytes") or list(text.encode())}


def _ignored(answer: Answer) -> dict[str, Any]:
    return {key: value for key, value in answer.parameters.items() if key == "ignored_parameters"}
