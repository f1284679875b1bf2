"""Scores and times what Whisper wrote for a window, by running its decoder once more over those tokens."""

from typing import Any, NamedTuple

import torch

from v2serve.handlers.ready_made.pretrained import require

from .recordings import Scores

_generation = require("transformers.generation", "speech")
_tokenization = require("transformers.models.whisper.tokenization_whisper", "speech")


class Window(NamedTuple):
    encoded: torch.Tensor
    start: list[int]
    """The prompt, and the tokens that name the language and the task."""
    tokens: list[int]
    """What the model wrote, with its end token."""


class WindowScorer:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def scores(self, window: Window, timestamps: bool) -> Scores:
        """As in OpenAI's Whisper, each token's probability is among the tokens that the rules allowed there."""
        config, begin = self._model.generation_config, len(window.start)
        ids, outputs = self._decode(window)
        logits = outputs.logits[0].float()
        rules = _generation.LogitsProcessorList()
        if config.begin_suppress_tokens:
            rules.append(_generation.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begin))
        if config.suppress_tokens:
            rules.append(_generation.SuppressTokensLogitsProcessor(config.suppress_tokens))
        if timestamps:
            rules.append(_generation.WhisperTimeStampLogitsProcessor(config, begin_index=begin))
        ids, logits, total = ids.cpu(), logits.cpu(), 0.0
        for place, token in enumerate(window.tokens, begin):
            allowed = rules(ids[:, :place], logits[place - 1 : place])[0]
            # Rounding may tip a rule against the token that was written.
            total += float((allowed if allowed[token].isfinite() else logits[place - 1]).log_softmax(0)[token])
        # The model tells of silence right after the start token, with the token before <|notimestamps|>.
        first = logits[window.start.index(config.decoder_start_token_id)].softmax(0)
        text = self._tokenizer.decode(window.tokens, skip_special_tokens=True)
        return Scores(text, total / len(window.tokens), float(first[config.no_timestamps_token_id - 1]))

    def token_times(self, window: Window, frames: int) -> list[float]:
        """The seconds at which each token begins, and the last one ends. transformers finds them in the attention."""
        model, begin = self._model, len(window.start)
        usual = model.config._attn_implementation
        model.set_attn_implementation("eager")  # the others do not give their weights
        try:
            ids, outputs = self._decode(window, output_attentions=True)
        finally:
            model.set_attn_implementation(usual)
        attentions = [[layer.float() for layer in outputs.cross_attentions]]
        generated = _generation.GenerateEncoderDecoderOutput(sequences=ids, cross_attentions=attentions)
        heads = model.generation_config.alignment_heads
        # Its filter needs some frames to work on.
        times = model._extract_token_timestamps(generated, heads, num_frames=max(frames, 16), num_input_ids=begin)
        return list(times[0, begin - 1 :].tolist())

    def words(self, tokens: list[int], times: list[float], language: str) -> list[tuple[float, float, str]]:
        """Groups a segment's tokens, whose `token_times` these are, into words."""
        places = [place for place, token in enumerate(tokens) if token < self._tokenizer.eos_token_id]
        if not places:
            return []
        words, _, groups = _tokenization._combine_tokens_into_words(
            self._tokenizer, [tokens[place] for place in places], _tokenization.LANGUAGES.get(language)
        )
        return [
            (times[places[group[0]]], times[places[group[-1]] + 1], word.strip())
            for word, group in zip(words, groups, strict=True)
            if word.strip()
        ]

    def _decode(self, window: Window, **options: bool) -> tuple[torch.Tensor, Any]:
        ids = torch.tensor([window.start + window.tokens], device=window.encoded.device)
        inputs = {"encoder_outputs": (window.encoded,), "decoder_input_ids": ids[:, :-1], "use_cache": False}
        return ids, self._model(**inputs, **options)
