"""Options of OpenAI's API and of other servers that would change a generated text.

Each comes with the values at which it asks for nothing.
"""

from typing import Any

Options = dict[str, tuple[Any, ...]]

# No handler follows these.
UNSUPPORTED: Options = {
    **dict.fromkeys(("audio", "prediction", "web_search_options", "grammar", "json_schema", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "verbosity"), ()),
    **dict.fromkeys(("echo", "store"), (False,)),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "suffix": ("",),
}
# These pass only to a handler that declares them.
UNLESS_DECLARED: Options = {
    **dict.fromkeys(("tools", "stop_token_ids", "bad_words", "documents", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("stop_sequences", "samplers", "stop_regex"), ([],)),
    **dict.fromkeys(("logit_bias", "chat_template_kwargs", "options", "custom_params", "vllm_xargs"), ({},)),
    **dict.fromkeys(("min_p", "min_tokens", "top_a", "mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "n_probs", "top_n_tokens"), (0,)),
    **dict.fromkeys(("typical_p", "repeat_penalty", "dynatemp_exponent", "tfs_z"), (1,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("continue_final_message", "return_full_text", "watermark", "return_token_ids"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("chat_template", "add_special_tokens", "truncate_prompt_tokens", "allowed_token_ids"), ()),
    **dict.fromkeys(("prompt_logprobs", "prompt_embeds", "n_predict", "reasoning", "enable_thinking", "regex"), ()),
    **dict.fromkeys(("thinking", "think", "thinking_token_budget", "structural_tag", "ebnf", "format"), ()),
    **dict.fromkeys(("adapter_id", "lora_path", "system", "max_output_tokens", "guided_whitespace_pattern"), ()),
    "top_n_sigma": (-1, 0),
    "truncate": (False,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}
# Clients send these to any model, so they are refused only by one that declares the length of its text.
SAMPLING: Options = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
    "stop": ([], ""),
    "top_p": (1,),
}
