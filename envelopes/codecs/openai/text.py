"""The codecs of OpenAI's `/v1/completions` and `/v1/chat/completions`: from a body to a request for a text model."""

import json
from functools import partial
from typing import Any

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.json_fields import BadField, read_field, utf8
from v2serve.envelopes.codecs.torchserve.plain import text_role
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import show
from v2serve.envelopes.messages import Buffer, Request, Tensor

from .choices import Choices, StreamedChoices
from .common import MAX_INPUTS, read_fields, refuse, refuse_unsupported
from .options import SAMPLING, UNLESS_DECLARED, UNSUPPORTED

_DEFAULT_COMPLETION_TOKENS = 16
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ALL_THAT_IS_LEFT = (1 << 31) - 1
_READ_HERE = {"model", "stream", "stream_options", "n", "best_of", "logprobs", "max_completion_tokens", *UNSUPPORTED}
_INTERNAL_PARAMETERS = ("prompt_format", "samples")


def _decode(is_chat: bool, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    given = "messages" if is_chat else "prompt"
    fields = read_fields(body, model, given)
    refuse_unsupported(fields, UNSUPPORTED | dict.fromkeys(_INTERNAL_PARAMETERS, ()))
    info = model.info
    text, declared = text_role(info.inputs, "text"), info.parameters
    undeclared = {name: fields[name] for name in fields if name not in declared}
    refuse_unsupported(undeclared, UNLESS_DECLARED)
    if "max_tokens" in declared or "max_new_tokens" in declared:
        refuse_unsupported(undeclared, SAMPLING)
    if text is None or (info.outputs and text_role(info.outputs, "text") is None):
        raise BadField("model", f"model {model.name!r} does not generate text: it needs one text input and output")
    form, prompts = (
        ("chat", [_chat(fields.get(given), "tools" in declared)]) if is_chat else _prompts(fields.get(given))
    )
    samples = read_field(fields, "n", int, 1)
    if read_field(fields, "best_of", int, samples) != samples:
        raise BadField("best_of", '"best_of" is not supported, unless it equals "n"')
    parameters = {name: value for name, value in fields.items() if name not in _READ_HERE and name != given}
    parameters |= _defaults(fields, declared, is_chat)
    if "max_tokens" in parameters and "max_tokens" not in declared and "max_new_tokens" in declared:
        parameters.setdefault("max_new_tokens", parameters.pop("max_tokens"))
    if "cached_tokens" in declared:
        parameters["cached_tokens"] = True
    if not 0 < samples <= (declared.get("samples") or samples):
        raise BadField("n", f'expected "n" from 1 to {declared.get("samples") or 1}, got {samples}')
    logprobs = read_field(fields, "logprobs", bool if is_chat else int)

    def require(name: str, value: Any, field: str, feature: str) -> None:
        if name not in declared:
            raise BadField(field, f"model {model.name!r} does not take {feature}")
        parameters[name] = value

    if form != "text":
        require("prompt_format", form, given, "chat, as it has no chat template" if is_chat else "token ids")
    if samples != 1:
        require("samples", samples, "n", '"n"')
    if type(logprobs) is int:
        parameters["top_logprobs"] = logprobs
    if logprobs or type(logprobs) is int:
        require("logprobs", True, "logprobs", '"logprobs"')
    request = Request({text: Tensor(text, "BYTES", objects(prompts), from_json=True)}, None, parameters)
    if not read_field(fields, "stream", bool):
        return request, Choices(fields["model"], is_chat, samples)
    with_usage = read_field(read_field(fields, "stream_options", dict, {}), "include_usage", bool, False)
    return request, StreamedChoices(fields["model"], is_chat, samples, len(prompts) * samples, with_usage)


def _defaults(fields: dict[str, Any], declared: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """OpenAI's defaults, which differ from the handler's."""
    temperature = fields.get("temperature", 1)
    if type(temperature) not in (int, float) or not 0 <= temperature <= 2:
        raise BadField("temperature", f'expected "temperature" from 0 to 2, got {show(temperature)}')
    defaults = {"temperature": temperature} if "temperature" in declared else {}
    cap = declared.get("max_tokens")
    if not cap and declared.keys() >= {"max_tokens", "prompt_format"}:  # such a handler takes it only as a bound
        cap = _ALL_THAT_IS_LEFT
    if "max_completion_tokens" in fields:
        defaults["max_tokens"] = fields["max_completion_tokens"]
    elif cap and not fields.keys() & {"max_tokens", "max_new_tokens"}:
        defaults["max_tokens"] = cap if is_chat else min(cap, _DEFAULT_COMPLETION_TOKENS)
    return defaults


def _prompts(given: Any) -> tuple[str, list[bytes]]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) <= MAX_INPUTS:
        if all(isinstance(prompt, str) for prompt in prompts):
            return "text", [utf8("prompt", prompt) for prompt in prompts]
        if all(isinstance(prompt, list) and set(map(type, prompt)) == {int} for prompt in prompts):
            return "token_ids", [json.dumps(prompt).encode() for prompt in prompts]
    raise BadField(
        "prompt",
        f'expected "prompt" as a string, token ids, or a list of up to {MAX_INPUTS} of either, got {show(given)}',
    )


def _chat(messages: Any, takes_tools: bool) -> bytes:
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise BadField("messages", f'expected "messages" as a list of objects, got {show(messages)}')
    plain = [_message(index, message, takes_tools) for index, message in enumerate(messages)]
    return utf8("messages", json.dumps(plain, ensure_ascii=False))


def _message(index: int, message: dict[str, Any], takes_tools: bool) -> dict[str, Any]:
    place, role, content = f"messages[{index}]", message.get("role"), message.get("content")
    if not takes_tools and (role == "tool" or message.get("tool_calls")):
        raise BadField(place, f"{place}: this model's handler takes no tools, nor their calls or results")
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        raise BadField(place, f'{place}: expected the "tool_call_id" of the call that this is the result of')
    if role == "assistant" and content is None:  # it held only calls, or nothing at all
        content = read_field(message, "refusal", str, "")
    for name in ("function_call", "audio"):
        if message.get(name):
            raise BadField(place, f'{place}: "{name}" is not supported')
    if not isinstance(role, str) or role not in _ROLES:
        raise BadField(place, f"{place}: the role {show(role)} is not supported: expected one of {list(_ROLES)}")
    texts = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        if isinstance(part, dict) and part.get("type") != "text":
            raise BadField(place, f"{place}: content of type {show(part.get('type'))} is not supported, only text")
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise BadField(place, f'{place}: expected "content" as a string or a list of parts, got {show(content)}')
        texts.append(part["text"])
    plain = {"role": _ROLES[role], "content": "\n".join(texts)}
    for name, kind in {"name": str, "tool_call_id": str, "tool_calls": list, "reasoning_content": str}.items():
        if read_field(message, name, kind):
            plain[name] = message[name]
    return plain


COMPLETIONS_CODEC, CHAT_CODEC = (Codec(partial(_decode, is_chat), refuse) for is_chat in (False, True))
