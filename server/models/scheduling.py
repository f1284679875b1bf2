"""Deadlines, and Triton's request parameters `priority` and `timeout` for a model whose YAML has switched them on."""

import math
import time
from functools import partial

from v2serve.common.settings import whole_number
from v2serve.envelopes.codecs.v2.scheduling_parameters import peek_parameters
from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, Buffer, Parameters
from v2serve.server.inflating import inflated, joined, scanned
from v2serve.server.ipc.messages import Done, Failed
from v2serve.server.pool.backend import ModelPlan, Pool, deadline_passed
from v2serve.server.pool.ticket import Ticket

_LONGEST_MICROSECONDS = 1e12


async def run_scheduled(ticket: Ticket, pool: Pool, plan: ModelPlan) -> Done | Failed:
    """Submits a request that has a deadline, or may have scheduling parameters, and waits for its reply."""
    if plan.deadline is not None:
        ticket.deadline = min(ticket.deadline, ticket.arrived_at + plan.deadline)
    if plan.priority_levels or plan.takes_timeout:
        await _read_parameters(ticket, plan)
    seconds_left = ticket.deadline - time.monotonic()
    if seconds_left <= 0:
        raise deadline_passed()
    pool.submit(ticket)
    call_later, timers = ticket.future.get_loop().call_later, []
    if seconds_left < math.inf:
        timers.append(call_later(seconds_left, _give_up, ticket, pool))
    if ticket.queue_timeout:
        timers.append(call_later(ticket.queue_timeout, pool.expire, ticket))
    try:
        return await ticket.future
    finally:
        for timer in timers:
            timer.cancel()


def _give_up(ticket: Ticket, pool: Pool) -> None:
    ticket.fail(deadline_passed())
    pool.cancel(ticket)


async def whole_body(ticket: Ticket) -> Buffer:
    """The body in one piece and inflated, for the few parameters that the front acts on."""
    body = await joined(ticket.pieces)
    return body if ticket.size == len(body) else await inflated(body, ticket.limits.request_bytes)


async def _read_parameters(ticket: Ticket, plan: ModelPlan) -> None:
    body, limits = await whole_body(ticket), ticket.limits.of_a_request
    peek = partial(peek_parameters, ticket.codec, json_length=ticket.headers.get(JSON_LENGTH_HEADER), limits=limits)
    parameters = await scanned(peek, body)
    if plan.priority_levels:
        level = _count(parameters, "priority")
        ticket.priority = level if 0 < level <= plan.priority_levels else plan.default_priority
    if plan.takes_timeout:
        ticket.queue_timeout = min(_count(parameters, "timeout"), _LONGEST_MICROSECONDS) / 1e6


def _count(parameters: Parameters, name: str) -> int:
    given = parameters.get(name)
    if given is None:
        return 0
    number = whole_number(given)
    if number is None or number < 0:
        raise InvalidRequest(f"parameter {name!r}: expected a whole number of at least 0, got {show(given)}")
    return number
