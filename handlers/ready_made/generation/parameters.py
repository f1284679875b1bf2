"""The parameters of a generation request."""

import json
from collections.abc import Mapping
from typing import Any

from v2serve.envelopes.codecs.openai.options import UNLESS_DECLARED, UNSUPPORTED
from v2serve.envelopes.errors import show
from v2serve.handlers import InvalidRequest, Param, Request
from v2serve.handlers.ready_made.prompts import FORMATS
from v2serve.handlers.ready_made.saved_generation import refuse_other_fields

from .answer_format import AnswerFormat
from .sampling import MAX_ALTERNATIVES

_MAX_STOPS, _MAX_STOP_LENGTH = 16, 4096
_MAX_SAMPLES, _MAX_SAMPLED_ROWS = 128, 1024
_MAX_BIAS = 100
_MAX_SALT_LENGTH = 4096
_NOT_FOLLOWED = UNSUPPORTED | UNLESS_DECLARED | {"n": (1,), "best_of": (1,), "max_completion_tokens": ()}


class _JsonParam(Param):
    """Any JSON value, which the handler gets as text. gRPC can send it in no other form."""

    def schema(self) -> dict[str, Any]:
        return {"type": ["object", "array", "string"]}

    def _check(self, name: str, given: object) -> Any:
        try:
            return super()._check(name, given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
        except (TypeError, ValueError, RecursionError):
            raise InvalidRequest(f"parameter {name!r}: expected JSON, got {show(given)}") from None


def declare_parameters(saved: Any) -> dict[str, Param]:
    """`saved` is the model's generation config, which gives some of the defaults."""
    beams = saved.num_beams or 1
    return {
        "max_new_tokens": Param(None, type=int, per_row=True, minimum=1),
        "max_tokens": Param(None, type=int, per_row=True, minimum=1),
        "min_new_tokens": Param(saved.min_new_tokens, type=int, per_row=True, minimum=0),
        "do_sample": Param(None, type=bool, per_row=True),
        "temperature": Param(0.0, per_row=True, minimum=0, maximum=100),
        "top_p": Param(1.0, per_row=True, minimum=0, maximum=1),
        "top_k": Param(0, per_row=True, minimum=-1),
        "repetition_penalty": Param(float(saved.repetition_penalty or 1), per_row=True, minimum=0.01, maximum=100),
        "no_repeat_ngram_size": Param(saved.no_repeat_ngram_size or 0, per_row=True, minimum=0),
        "num_beams": Param(beams, per_row=True, minimum=1, maximum=beams),
        "length_penalty": Param(saved.length_penalty, type=float, per_row=True, minimum=-10, maximum=10),
        "presence_penalty": Param(0.0, per_row=True, minimum=-2, maximum=2),
        "frequency_penalty": Param(0.0, per_row=True, minimum=-2, maximum=2),
        "seed": Param(None, type=int, per_row=True),
        "stop": Param(saved.stop_strings or [], type=list, per_row=True),
        "prompt_format": Param("text", per_row=True, choices=FORMATS),
        "samples": Param(1, per_row=True, minimum=1, maximum=_MAX_SAMPLES),
        "logprobs": Param(False, per_row=True),
        "top_logprobs": Param(0, per_row=True, minimum=0, maximum=MAX_ALTERNATIVES),
        "logit_bias": Param({}, per_row=True),
        "skip_special_tokens": Param(True, per_row=True),
        "response_format": _JsonParam(None, type=str, per_row=True),
        "tools": _JsonParam(None, type=str, per_row=True),
        "tool_choice": _JsonParam(None, type=str, per_row=True),
        "parallel_tool_calls": Param(True, per_row=True),
        "chat_template_kwargs": Param({}, per_row=True),
        "add_generation_prompt": Param(None, type=bool, per_row=True),
        "continue_final_message": Param(False, per_row=True),
        "cache_salt": Param("", per_row=True),
        "cached_tokens": Param(False, per_row=True),
    }


def check_parameters(request: Request, wanted: AnswerFormat, saved: Any, known_tokens: int) -> None:
    """Checks what a single `Param` cannot."""
    params = request.params
    if len(params["stop"]) > _MAX_STOPS or max(map(len, params["stop"]), default=0) > _MAX_STOP_LENGTH:
        raise InvalidRequest(
            f"parameter 'stop': expected at most {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters"
        )
    if len(params["cache_salt"]) > _MAX_SALT_LENGTH:
        raise InvalidRequest(f"parameter 'cache_salt': expected at most {_MAX_SALT_LENGTH} characters")
    refuse_other_fields(request.parameters, params, saved)
    for name in sorted(request.parameters.keys() & _NOT_FOLLOWED.keys() - params.keys()):
        if request.parameters[name] not in (None, *_NOT_FOLLOWED[name]) and not hasattr(saved, name):
            raise InvalidRequest(f"parameter {name!r} would change the answer, and is not supported: leave it out")
    _check_bias(params["logit_bias"], known_tokens)
    _check_chat_options(params, wanted)
    if params["num_beams"] > 1 and (wanted.schema is not None or wanted.tools):
        raise InvalidRequest("a beam search cannot follow 'response_format' or 'tools': set 'num_beams' to 1")
    if params["do_sample"] not in (None, params["temperature"] > 0):
        raise InvalidRequest("parameter 'do_sample' contradicts 'temperature': 0 is greedy, and more samples")
    if len({params["max_tokens"], params["max_new_tokens"]} - {None}) > 1:
        raise InvalidRequest("the parameters 'max_tokens' and 'max_new_tokens' mean the same, but differ")
    rows = params["samples"] * len(request["text"])
    if params["samples"] > 1 and rows > _MAX_SAMPLED_ROWS:
        raise InvalidRequest(f"expected at most {_MAX_SAMPLED_ROWS} samples in all, got {rows}")


def _check_bias(bias: Mapping[str, Any], known_tokens: int) -> None:
    for token, amount in bias.items():
        if not (token.isascii() and token.isdigit() and len(token) < 16 and int(token) < known_tokens):
            raise InvalidRequest(f"parameter 'logit_bias': expected token ids below {known_tokens}, got {show(token)}")
        if type(amount) not in (int, float) or not -_MAX_BIAS <= amount <= _MAX_BIAS:
            raise InvalidRequest(
                f"parameter 'logit_bias': expected numbers from -{_MAX_BIAS} to {_MAX_BIAS}, got {show(amount)}"
            )


def _check_chat_options(params: Mapping[str, Any], wanted: AnswerFormat) -> None:
    given = {name: params[name] for name in ("chat_template_kwargs", "continue_final_message")}
    for name, value in (given | {"tools": wanted.tools}).items():
        if value and params["prompt_format"] != "chat":
            raise InvalidRequest(f"parameter {name!r} applies only to a chat, and this is a plain prompt")
    if not params["continue_final_message"]:
        return
    if params["add_generation_prompt"]:
        raise InvalidRequest("parameter 'continue_final_message' contradicts 'add_generation_prompt': send only one")
    if wanted.schema is not None or wanted.must_call:
        raise InvalidRequest(
            "parameter 'continue_final_message' cannot go with 'response_format' or a required tool, which begin anew"
        )
