"""The parameters of a generation request."""

from typing import Any

from v2serve.handlers import InvalidRequest, Param, Request
from v2serve.handlers.ready_made.prompts import FORMATS
from v2serve.handlers.ready_made.saved_generation import refuse_other_fields

_MAX_STOPS, _MAX_STOP_LENGTH = 16, 4096
_MAX_SAMPLES, _MAX_SAMPLED_ROWS = 128, 1024
_MAX_ALTERNATIVES = 20


def declare_parameters(saved: Any, max_new_tokens: int) -> dict[str, Param]:
    """`saved` is the model's generation config, which gives some of the defaults."""
    beams = saved.num_beams or 1
    return {
        "max_new_tokens": Param(None, type=int, per_row=True, minimum=1, maximum=max_new_tokens),
        "max_tokens": Param(None, type=int, per_row=True, minimum=1, maximum=max_new_tokens),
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
        "top_logprobs": Param(0, per_row=True, minimum=0, maximum=_MAX_ALTERNATIVES),
    }


def check_parameters(request: Request, saved: Any) -> None:
    """Checks what a single `Param` cannot."""
    params = request.params
    if len(params["stop"]) > _MAX_STOPS or max(map(len, params["stop"]), default=0) > _MAX_STOP_LENGTH:
        raise InvalidRequest(
            f"parameter 'stop': expected at most {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters"
        )
    refuse_other_fields(request.parameters, params, saved)
    if params["do_sample"] not in (None, params["temperature"] > 0):
        raise InvalidRequest("parameter 'do_sample' contradicts 'temperature': 0 is greedy, and more samples")
    if len({params["max_tokens"], params["max_new_tokens"]} - {None}) > 1:
        raise InvalidRequest("the parameters 'max_tokens' and 'max_new_tokens' mean the same, but differ")
    rows = params["samples"] * len(request["text"])
    if params["samples"] > 1 and rows > _MAX_SAMPLED_ROWS:
        raise InvalidRequest(f"expected at most {_MAX_SAMPLED_ROWS} samples in all, got {rows}")
