"""Tiny chat models, with templates that write tools in the ways of Qwen, Llama 3, Mistral and Qwen 3.5."""

import itertools
import json
from contextlib import contextmanager

import tokenizers
import torch
import transformers

END = "<|end|>"
_SPECIALS = [END, "<|sep|>", "<|ask|>", "<|told|>", "[CALLS]"]


def _template(calls, tools="{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"):
    return (
        tools + "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% if hush %}...{% endif %}"
        "{{ '<|told|>' if messages[-1].role == 'tool' else '<|ask|>' }}{% endif %}"
    )


TEMPLATES = {
    "tags": _template(
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{{ '' if loop.last else ' ' }}"
        "{% endfor %}"
    ),
    "bare": _template(
        "{% if m.tool_calls[1] %}{{ raise_exception('one call at a time') }}{% endif %}"
        '{"name": "{{ m.tool_calls[0].function.name }}", '
        '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    ),
    "ids": _template(
        "[CALLS][{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        """{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ']' if loop.last else ', ' }}{% endfor %}"""
    ),
    "xml": _template(
        "{% for c in m.tool_calls %}<call={{ c.function.name }}>{% for key, value in c.function.arguments | items %}"
        "<{{ key }}>{{ value }}</>{% endfor %}</call>{% endfor %}"
    ),
    "none": _template("", tools=""),
    "late system": (
        "{% set system = messages[0].content if messages[0].role == 'system' %}"
        "{% for m in messages if m.role != 'system' %}{{ m.role }}: "
        "{% if system and loop.last and m.role == 'user' %}{{ system }}\n\n{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>{% endfor %}"
    ),
    "no system": "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}",
}
_CALLS = {
    "tags": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "xml": {
        "open_pattern": r"<call=(?P<name>\w+)>",
        "close": "</call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    },
}


def tool(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def tiny_chat(folder, template="tags", has_parser=False, architecture="Llama", says=()):
    """Its tokens are bytes. Each list in `says` is a chain of whole tokens, in which it goes from one to the next."""
    torch.manual_seed(0)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIALS)
    backend.add_tokens(["<think>", "</think>", *(piece for chain in says for piece in chain if piece not in _SPECIALS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=TEMPLATES[template]
    )
    if has_parser:
        fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
        fields["tool_calls"] = _CALLS[template] | {"repeats": True}
        tokenizer.response_template = {"start_anchor": ["<|ask|>", "<|told|>"], "fields": fields}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 2048, "tie_word_embeddings": False}
    config = getattr(transformers, f"{architecture}Config")(
        **sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=tokenizer.eos_token_id
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if says:
        weights = model.state_dict()
        for name in (name for name in weights if "norm" not in name):
            weights[name].zero_()
        steps = (pair for chain in says for pair in itertools.pairwise(tokenizer.convert_tokens_to_ids(chain)))
        for place, (token, following) in enumerate(steps):
            weights["model.embed_tokens.weight"][token, place] = 1
            weights["lm_head.weight"][following, place] = 20
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@contextmanager
def wanting_to_say(harness, text):
    """While one request runs, its model prefers this text, and then its end token."""
    lm = harness.handler.lm
    tokens = iter(lm.tokenizer(text).input_ids)

    def prefer(module, given, logits):
        if logits.numel():
            logits[..., next(tokens, lm.tokenizer.eos_token_id)] += 1000

    with lm.model.lm_head.register_forward_hook(prefer):
        yield


def chat(*messages, **parameters):
    """A request for a `Harness`. A text stands for a user's message."""
    listed = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return {"inputs": {"text": [json.dumps(listed)]}, "parameters": {"prompt_format": "chat", **parameters}}
