"""A text model's outputs as OpenAI's completions and chat completions, whole or in events."""

import time
import uuid
from itertools import accumulate
from typing import Any

from v2serve.envelopes.codecs.json_writer import as_event, dumps
from v2serve.envelopes.codecs.torchserve.plain import text_output
from v2serve.envelopes.codecs.v2.generate import read_tokens
from v2serve.envelopes.errors import BadOutput
from v2serve.envelopes.messages import ROWS_PARAMETER, Answer, Reply, StreamEncoder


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
        self._counts: dict[str, dict[int, int]] = {"prompt_tokens": {}, "completion_tokens": {}}
        self._offsets: dict[int, int] = {}

    def __call__(self, answer: Answer) -> Reply:
        choices = self._choices(answer)
        for choice in choices:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            if self._is_chat:
                choice["message"] = {"role": "assistant", "content": choice.pop("text")}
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
            choices.append({"index": index, **choice})
        return choices

    def _usage(self) -> dict[str, int]:
        prompt = sum(count for index, count in self._counts["prompt_tokens"].items() if not index % self._samples)
        completion = sum(self._counts["completion_tokens"].values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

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
            if choice["text"] or choice["finish_reason"] or choice["logprobs"]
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
            choice["delta"] = delta | {"content": choice.pop("text")}
        return as_event(dumps(event))


def _chat_token(token: dict[str, Any]) -> dict[str, Any]:
    text = token["text"]
    return {"token": text, "logprob": token["logprob"], "bytes": None if "\ufffd" in text else list(text.encode())}


def _ignored(answer: Answer) -> dict[str, Any]:
    return {key: value for key, value in answer.parameters.items() if key == "ignored_parameters"}
