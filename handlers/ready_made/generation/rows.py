"""Turns a request into prompts, and each prompt into a row to generate."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from v2serve.handlers import InvalidRequest, Request
from v2serve.handlers.ready_made.prompts import Prompts, parse_list
from v2serve.handlers.ready_made.saved_generation import RowConfig

from .answer_format import AnswerFormat
from .call_readers import CallReader, GrammarReader, TemplateReader
from .call_syntax import CallSyntax, compile_format
from .chat_template import ChatTemplate
from .detokenizer import Detokenizer, Vocabulary
from .generations import Generation
from .grammars import Grammars, in_background
from .language_model import LanguageModel
from .sampling import Sampler


class RowMaker:
    def __init__(self, lm: LanguageModel, vocabulary: Vocabulary) -> None:
        self._lm = lm
        self._vocabulary = vocabulary
        self._prompts = Prompts(lm.tokenizer)
        self.known_tokens: int = lm.model.get_input_embeddings().weight.shape[0]
        self._template: ChatTemplate | None = None
        if lm.tokenizer.chat_template:
            self._template = ChatTemplate(lm.tokenizer, lm.model.config, lm.chat_end_tokens)
        # The vocabulary is read now, as doing so later would hold up the running streams.
        self._grammars: Grammars | str
        try:
            self._grammars = Grammars(lm.tokenizer, lm.chat_end_tokens)
        except InvalidRequest as error:  # only the requests that need a grammar are refused
            self._grammars = error.message

    def grammars(self) -> Grammars:
        """Raises InvalidRequest if the model cannot follow one."""
        if isinstance(self._grammars, str):
            raise InvalidRequest(self._grammars)
        return self._grammars

    def read_prompts(self, texts: list[str], wanted: AnswerFormat, params: Mapping[str, Any]) -> list[list[int]]:
        """Each text's token ids. A prompt that the model could never answer is refused."""
        lm, form = self._lm, params["prompt_format"]
        if form == "chat":
            if not self._template:
                raise InvalidRequest("this model has no chat template, so it cannot chat: send it a plain prompt")
            chats = [parse_list(index, text, dict) for index, text in enumerate(texts)]
            self._prompts.check_lengths(chats, form, lm.max_prompt, lm.prompt_setting)
            texts = [self._template.render(chat, wanted, params) for chat in chats]
        prompts = self._prompts.read(texts, form, lm.max_prompt, lm.prompt_setting)
        if not all(prompts) and lm.tokenizer.bos_token_id is None:
            raise InvalidRequest(f"input 'text': text {prompts.index([])} is empty, and this model needs a prompt")
        prompts = [prompt or [lm.tokenizer.bos_token_id] for prompt in prompts]
        for index, prompt in enumerate(prompts):
            if not 0 <= min(prompt) <= max(prompt) < self.known_tokens:
                raise InvalidRequest(f"input 'text': text {index} has a token outside the model's {self.known_tokens}")
            lm.budget(params, prompt)  # it refuses a prompt that fills the saved length
        return prompts

    def needs_grammar(self, wanted: AnswerFormat) -> bool:
        return wanted.schema is not None or self._syntax_for(wanted) is not None

    def begin_compiling(self, wanted: AnswerFormat) -> Future[Any] | None:
        if not self.needs_grammar(wanted):
            return None
        return in_background(partial(compile_format, self.grammars(), wanted, self._syntax_for(wanted)))

    def make(
        self, row_id: int, request: Request, wanted: AnswerFormat, prompt: list[int], seed: int
    ) -> tuple[Generation, RowConfig | None]:
        """Also returns the row's config, if it searches with beams."""
        lm, params = self._lm, request.params
        wants_logprobs = params["logprobs"] or params["top_logprobs"] or request.outputs.keys() & {"logprobs", "tokens"}
        alternatives = params["top_logprobs"] if wants_logprobs else None
        is_turn = params["prompt_format"] == "chat" or wanted.schema is not None
        ends, budget = lm.chat_end_tokens if is_turn else lm.end_tokens, lm.budget(params, prompt)
        config = lm.saved.for_row(params, prompt, budget, ends)
        sampler = Sampler(
            params, seed, lm.saved.decoder_start or prompt, alternatives, config if params["num_beams"] == 1 else None
        )
        text = self._reader(wanted, request, prompt if lm.is_causal else [], ends)
        generation = Generation(row_id, prompt, budget, sampler, text, ends)
        generation.is_end_forced = lm.saved.config.forced_eos_token_id is not None
        generation.is_json = wanted.schema is not None
        generation.cache_scope = (request.caller, params["cache_salt"])
        generation.reports_cached = params["cached_tokens"] or "cached_tokens" in request.outputs
        generation.reports_calls = bool(wanted.tools)
        return generation, config if params["num_beams"] > 1 else None

    def _syntax_for(self, wanted: AnswerFormat) -> CallSyntax | None:
        return self._template.syntax_for(wanted) if self._template else None

    def _reader(
        self, wanted: AnswerFormat, request: Request, prompt: list[int], ends: set[int]
    ) -> Detokenizer | CallReader:
        vocabulary, template, params = self._vocabulary, self._template, request.params
        hidden = vocabulary.special_ids if params["skip_special_tokens"] else vocabulary.special_ids & ends
        stops = tuple(filter(None, params["stop"]))
        if wanted.schema is not None and not request.parameters.get("stop"):
            stops = ()  # the model's saved stop strings are meant for prose
        if self.needs_grammar(wanted):
            return GrammarReader(self.grammars(), wanted, self._syntax_for(wanted), stops, hidden)
        if wanted.tools and template and template.response_template:
            return TemplateReader(vocabulary, template.response_template, wanted, prompt, stops, hidden, ends)
        return Detokenizer(vocabulary, prompt, stops, hidden)
