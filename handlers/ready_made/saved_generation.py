"""The generation config that a model was saved with. Each field is followed, has no effect, or is refused by name."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from v2serve.common.settings import refuse_unknown_keys
from v2serve.envelopes.errors import InvalidRequest

from .pretrained import require

transformers = require("transformers", "transformers")

_FIELDS = [name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")]
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# transformers' processors follow these. Each is given with the value at which it does nothing.
_PROCESSED: dict[str, Any] = {
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("watermarking_config", "top_h")),
    **dict.fromkeys(("min_length", "encoder_no_repeat_ngram_size", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits"), False),
}
# These are the defaults of a request's parameters.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("max_length", "max_new_tokens", "min_new_tokens", "stop_strings")),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "num_beams"), 1),
    "no_repeat_ngram_size": 0,
    "early_stopping": False,
}
_SAMPLING: dict[str, Any] = {"do_sample": False, "temperature": 0, "top_k": 0, "top_p": 1}
_NO_EFFECT = {
    # The handlers have documented defaults for sampling.
    *_SAMPLING,
    # These choose how the same tokens are computed.
    *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("low_memory", "continuous_batching_config", "use_mtp", "speculation_type", "prompt_lookup_num_tokens"),
    *("max_matching_ngram_size", "target_lookbehind", *(name for name in _FIELDS if "assistant" in name)),
    # These choose what else `generate` returns.
    *("return_dict_in_generate", "transformers_version", *(name for name in _FIELDS if name.startswith("output_"))),
    # This field acts only with num_beam_groups, which is refused.
    "diversity_penalty",
}
# Any other field is refused, as is one that a later transformers adds, unless it has one of these values.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("guidance_scale", "num_beam_groups", "num_return_sequences"), (1,)),
    "penalty_alpha": (0,),
    "token_healing": (False,),
    "cache_implementation": (
        *("dynamic", "dynamic_full", "static", "offloaded", "offloaded_static", "sliding_window", "paged"),
        *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}
_NEUTRAL = _PROCESSED | _DEFAULTS
_MIN_TEMPERATURE = 1e-6


def cannot_follow(name: str, value: object) -> ValueError:
    return ValueError(
        f"the model's generation config sets {name} to {value!r}, which this handler cannot follow: to serve the "
        f"model without it, put `generation_config: {{{name}: null}}` in the YAML's handler section"
    )


def settle_config(config: Any, changes: Mapping[str, Any]) -> None:
    """Applies the YAML's changes, refuses what cannot be followed, and clears each field that does nothing."""
    refuse_unknown_keys("handler.generation_config", changes, dict.fromkeys([*_FIELDS, *vars(config)]))
    config.update(**changes)
    for name in _FIELDS:
        value = getattr(config, name)
        if value is None or name in _TOKENS:
            continue
        if name in _NEUTRAL and value not in (_NEUTRAL[name], []):
            continue
        if name in _NEUTRAL or name in _NO_EFFECT or value in _HARMLESS.get(name, ()):
            setattr(config, name, None)
        else:
            raise cannot_follow(name, value)


def refuse_other_fields(parameters: Mapping[str, Any], declared: Mapping[str, Any], config: Any) -> None:
    """Refuses a request's undeclared parameter if transformers would give another answer with it."""
    for name in sorted(parameters.keys() - declared.keys()):
        if name not in _FIELDS or name == "pad_token_id" or name in _NO_EFFECT - _SAMPLING.keys():
            continue
        in_force = getattr(config, name)
        if in_force is None:
            in_force = (_NEUTRAL | _SAMPLING).get(name)
        if parameters[name] not in (None, in_force, *_HARMLESS.get(name, ())):
            raise InvalidRequest(
                f"parameter {name!r}: this handler cannot follow it for one request, so leave it out. "
                "The model's generation config is changed under handler.generation_config in its YAML"
            )


@dataclass
class _OpenAIPenalties:
    """A logits processor. It counts the tokens from `start` on, which leaves out the prompt."""

    start: int
    presence: float
    frequency: float
    bias: Mapping[str, float]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        generated = ids[:, self.start :]
        counts = torch.zeros_like(scores).scatter_add_(1, generated, scores.new_ones(generated.shape))
        offsets = -(self.presence * (counts > 0) + self.frequency * counts)
        offsets[:, list(map(int, self.bias))] += scores.new_tensor(list(self.bias.values()))
        return scores + offsets


@dataclass
class RowConfig:
    """One row's generation config: the saved one, under its request's parameters."""

    model: Any
    config: Any
    prompt: list[int]
    start: list[int]
    """The tokens that the decoder begins with."""
    penalties: list[_OpenAIPenalties]

    def processors(self) -> Any:
        """The logits processors that `generate` would make for this row alone."""
        device = self.model.device
        self.model._prepare_special_tokens(self.config, True, device=device)
        return self.model._get_logits_processor(
            self.config,
            input_ids_seq_length=len(self.start),
            encoder_input_ids=torch.tensor([self.prompt], device=device),
            logits_processor=transformers.LogitsProcessorList(self.penalties),
            device=device,
        )


class SavedGeneration:
    def __init__(self, model: Any, changes: Mapping[str, Any]) -> None:
        self._model = model
        self.config = config = model.generation_config
        settle_config(config, changes)
        self._has_processors = any(getattr(config, name, None) is not None for name in _PROCESSED)
        self.is_plain = all(getattr(config, name, None) is None for name in _NEUTRAL)
        self.decoder_start = None
        if model.config.is_encoder_decoder:
            start = config.decoder_start_token_id
            self.decoder_start = [config.bos_token_id if start is None else start]
        if not self.is_plain:
            self._try_processors()

    def bare_config(self, pad: int) -> Any:
        """A config that holds only the special tokens, with which `generate` leaves the model's scores as they are."""
        tokens = {name: getattr(self.config, name) for name in _TOKENS}
        return transformers.GenerationConfig(**tokens | {"pad_token_id": pad}, do_sample=False)

    def max_new_tokens(self, prompt: list[int]) -> int | None:
        """The saved limit on an answer's length, for a request that gives none."""
        config = self.config
        if config.max_new_tokens or not config.max_length:
            return config.max_new_tokens or None
        room = config.max_length - len(self.decoder_start or prompt)
        if room < 1:
            raise InvalidRequest(
                f"a prompt of {len(prompt)} tokens leaves no room within the model's saved max_length of "
                f"{config.max_length}: give the parameter 'max_new_tokens'"
            )
        return int(room)

    def for_row(self, params: Mapping[str, Any], prompt: list[int], budget: int, ends: set[int]) -> RowConfig | None:
        """Returns None for a row that needs neither transformers' processors nor beams."""
        asks_for_more = params["min_new_tokens"] or params["no_repeat_ngram_size"] or params["num_beams"] > 1
        if not (self._has_processors or asks_for_more):
            return None
        config, start = copy.copy(self.config), self.decoder_start or prompt
        for name in ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens", "num_beams", "length_penalty"):
            setattr(config, name, params[name])
        config.eos_token_id, config.stop_strings = sorted(ends) or None, None
        config.max_new_tokens, config.max_length = budget, len(start) + budget
        if config.min_new_tokens is not None:
            config.min_length = len(start) + config.min_new_tokens
        config.do_sample = params["temperature"] > 0
        if config.do_sample:
            config.temperature = max(params["temperature"], _MIN_TEMPERATURE)
            config.top_k, config.top_p = max(params["top_k"], 0), params["top_p"]
        amounts = params["presence_penalty"], params["frequency_penalty"], params["logit_bias"]
        penalties = [_OpenAIPenalties(len(start), *amounts)] if any(amounts) else []
        return RowConfig(self._model, config, prompt, start, penalties)

    def _try_processors(self) -> None:
        """A value that transformers cannot use fails the load, and not each request."""
        device, width = self._model.device, self._model.config.get_text_config(decoder=True).vocab_size
        for name in _PROCESSED:
            value = getattr(self.config, name, None)
            if value is None:
                continue
            config = self.bare_config(0)
            config.do_sample, config.max_length = True, 2
            setattr(config, name, value)
            try:
                processors = RowConfig(self._model, config, [0], [0], []).processors()
                processors(torch.zeros((1, 1), dtype=torch.int64, device=device), torch.zeros(1, width, device=device))
            except (ValueError, TypeError, IndexError, RuntimeError) as error:
                raise ValueError(f"{cannot_follow(name, value)} (transformers says: {error})") from None
