"""Texts or pairs as sentence-transformers tokenises them: after a prompt, or in the model's chat template."""

import importlib
from collections.abc import Mapping
from typing import Any

from v2serve.handlers import InvalidRequest, Param
from v2serve.handlers.ready_made.pretrained import context_length, load_tokenizer, within_positions
from v2serve.handlers.ready_made.tokens import check_repeats, shorten, tokenize

from .sentence_files import SavedSettings
from .special_tokens import Template, TokenizedRows, fit

# A model that states no length gets this one, as attention over a whole request could take all of the memory.
DEFAULT_LENGTH = 4096


class SentenceTexts:
    def __init__(self, saved: SavedSettings, transformer: Any, in_pairs: bool) -> None:
        arguments = saved.arguments("processor_kwargs")
        self.tokenizer = tokenizer = load_tokenizer(saved.root, **arguments)
        if saved.settings.get("do_lower_case"):
            _lower_case(tokenizer)
        stated = saved.processing.get("max_length") or arguments.get("model_max_length")
        stated = stated or saved.settings.get("max_seq_length") or context_length(transformer.config, tokenizer)
        self.max_length: int = within_positions(transformer, stated) or DEFAULT_LENGTH

        known = {} if in_pairs else {"query": "", "document": ""}
        self.prompts = known | {name: text or "" for name, text in (saved.general.get("prompts") or {}).items()}
        self.params = {
            "prompt": Param(None, type=str, per_row=True),
            "prompt_name": Param(
                saved.general.get("default_prompt_name"), type=str, per_row=True, choices=self.prompts
            ),
        }

        message = saved.settings.get("modality_config", {}).get("message")
        self.is_chat = bool(message or (saved.is_plain and tokenizer.chat_template))
        self._roles = ("query", "document") if in_pairs else ("user",)
        self._template_arguments = dict(saved.template_arguments)
        self._keeps_ending = self._template_arguments.pop("restore_suffix", True)
        if self.is_chat:
            self._choose_format((message or {}).get("format"))
        specials = not self.is_chat and saved.processing.get("add_special_tokens", True)
        self._template = Template(tokenizer, 1 if self.is_chat else len(self._roles), specials)
        # A model with a table of types takes the first where it is given none.
        has_table = hasattr(transformer.config, "type_vocab_size")
        self._with_types = self._template.has_types and not (has_table and self._template.has_one_type)

    def prompt_of(self, params: Mapping[str, Any]) -> str:
        given: str | None = params.get("prompt")
        return self.prompts.get(params.get("prompt_name") or "", "") if given is None else given

    def prompt_length(self, prompt: str) -> int:
        """How many of a row's first tokens count as its prompt."""
        if not prompt or self.is_chat:
            return 0
        (ids,) = self.read({"prompt": [prompt]}, "").ids
        return len(ids) - bool(ids and ids[-1] in self.tokenizer.all_special_ids)

    def read(self, columns: dict[str, list[str]], prompt: str) -> TokenizedRows:
        if self.is_chat:
            columns = self._in_template(columns, prompt)
        elif prompt:
            name = next(iter(columns))
            columns = columns | {name: _after_prompt(prompt, columns[name])}
        rows = TokenizedRows(self._with_types)
        for texts, was_cut in fit(self.tokenizer, columns, self.max_length - self._template.size):
            rows.add(self._template, texts, was_cut)
        if rows.cut and self.is_chat and self._keeps_ending:
            ending = self._ending(prompt)[-self.max_length :]
            for index in rows.cut:
                row = rows.ids[index]
                row[max(0, len(row) - len(ending)) :] = ending
        return rows

    def _in_template(self, columns: dict[str, list[str]], prompt: str) -> dict[str, list[str]]:
        each = [shorten(self.tokenizer, texts, self.max_length, name) for name, texts in columns.items()]
        check_repeats(len(self._render([""] * len(each), prompt)), len(each[0]), "the prompt and the chat template")
        return {list(columns)[-1]: [self._render(texts, prompt) for texts in zip(*each, strict=True)]}

    def _render(self, texts: Any, prompt: str) -> str:
        messages = [("system", prompt)] if prompt else []
        messages += zip(self._roles, texts, strict=True)
        chat = [
            {"role": role, "content": text if self._is_flat else [{"type": "text", "text": text}]}
            for role, text in messages
        ]
        try:
            return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **self._template_arguments))
        except Exception as error:  # a template refuses by raising, as when it takes no system message
            raise InvalidRequest(f"the model's chat template refuses this: {error}") from None

    def _choose_format(self, saved: str | None) -> None:
        """A message's content is a string, or a list of parts."""
        probes = [f"the {role}'s text" for role in self._roles]
        for is_flat in {"flat": [True], "structured": [False]}.get(saved or "", [True, False]):
            self._is_flat = is_flat
            try:
                if all(probe in self._render(probes, "") for probe in probes):
                    return
            except InvalidRequest:
                continue
        raise ValueError(f"the model's chat template leaves out a message of the roles {list(self._roles)}")

    def _ending(self, prompt: str) -> list[int]:
        """The tokens with which the template ends every chat. The model's result is read at the last."""
        chats = [self._render([filling] * len(self._roles), prompt) for filling in ("0", "1 2 3 4")]
        one, other = tokenize(self.tokenizer, chats, None, truncate=False, specials=False)
        for count, (left, right) in enumerate(zip(reversed(one), reversed(other), strict=False)):
            if left != right:
                return one[len(one) - count :]
        return []


def _after_prompt(prompt: str, texts: list[str]) -> list[str]:
    distinct = set(texts)  # a query may be repeated for each document
    check_repeats(len(prompt), len(distinct), "the prompt")
    joined = {text: prompt + text for text in distinct}
    return [joined[text] for text in texts]


def _lower_case(tokenizer: Any) -> None:
    """The tokenizer does it, because it leaves the special tokens in a text as they are."""
    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    normalizers, backend = importlib.import_module("tokenizers.normalizers"), tokenizer.backend_tokenizer
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
