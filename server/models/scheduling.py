"""Triton's request parameters `priority` and `timeout`, for a model whose YAML has switched them on."""

from functools import partial

from v2serve.common.settings import whole_number
from v2serve.envelopes.codecs.v2.scheduling_parameters import peek_parameters
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.limits import RequestLimits
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, Parameters
from v2serve.server.pool.backend import ModelPlan, Payload
from v2serve.server.transport.inflating import inflated, joined, scanned

_LONGEST_SECONDS = 1e6


async def schedule(payload: Payload, plan: ModelPlan, limits: RequestLimits) -> None:
    """The queue needs them, so here alone the front looks into a request."""
    body, headers = await joined(payload.chunks), payload.headers
    if payload.size != len(body):
        body = await inflated(body, limits.request_bytes)
    peek = partial(peek_parameters, payload.codec, json_length=headers.get(JSON_LENGTH_HEADER), limits=limits)
    parameters = await scanned(peek, body)
    if plan.priority_levels:
        level = _count(parameters, "priority")
        payload.priority = level if 0 < level <= plan.priority_levels else plan.default_priority
    if plan.takes_timeout and (microseconds := _count(parameters, "timeout")):
        payload.patience = min(microseconds, _LONGEST_SECONDS * 1e6) / 1e6


def _count(parameters: Parameters, name: str) -> int:
    if (given := parameters.get(name)) is None:
        return 0
    if (number := whole_number(given)) is None or number < 0:
        raise InvalidRequest(f"parameter {name!r}: expected a whole number of at least 0, got {show(given)}")
    return number
