"""Makes the ticket for a request that came over a connection."""

from collections.abc import Callable
from functools import partial

from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import Buffer
from v2serve.server.limits import SizeLimits
from v2serve.server.pool.relay import Outlet
from v2serve.server.pool.ticket import Ticket
from v2serve.server.transport.grpc_calls import Call
from v2serve.server.transport.http_messages import TIMEOUT_KEY, HttpRequest

Hold = Callable[[int], None]


def ticket_for_upload(
    request: HttpRequest,
    limits: SizeLimits,
    codec: str,
    headers: dict[str, str],
    version: str = "",
    outlet: Outlet | None = None,
) -> Ticket:
    """The body may still be arriving. The model then reads the rest, within its limits."""
    connection, body = request.connection, request.body
    ticket = Ticket(
        codec,
        headers,
        body.pieces,
        body.size,
        limits,
        request.request_id,
        request.arrived_at,
        id(connection),
        version,
        outlet,
        connection.make_room,
        request.caller_key,
    )
    if connection.port.connection_limits.is_over_limit:
        ticket.receive = _refuse_connection
    elif not request.is_plain or body.size > limits.request_bytes or TIMEOUT_KEY in request.headers:
        ticket.pieces, ticket.receive = [], partial(_receive, request)
    return ticket


def ticket_for_body(
    source: HttpRequest | Call,
    body: Buffer,
    limits: SizeLimits,
    codec: str,
    headers: dict[str, str],
    version: str = "",
    outlet: Outlet | None = None,
) -> Ticket:
    """The route has read the whole body already, as it names the model."""
    connection, timeout = source.connection, source.timeout
    ticket = Ticket(
        codec,
        headers,
        [body],
        len(body),
        limits,
        source.request_id,
        source.arrived_at,
        id(connection),
        version,
        outlet,
        connection.make_room,
        source.caller_key,
    )
    if timeout is not None:
        ticket.deadline = source.arrived_at + timeout
    if connection.port.connection_limits.is_over_limit:
        ticket.receive = _refuse_connection
    return ticket


async def _receive(request: HttpRequest, ticket: Ticket, hold: Hold) -> None:
    timeout = request.timeout
    if timeout is not None:
        ticket.deadline = request.arrived_at + timeout
    ticket.pieces, ticket.size = await request.read(ticket.limits.request_bytes, hold)


async def _refuse_connection(ticket: Ticket, hold: Hold) -> None:
    """The connections past the limit are for probes only."""
    raise V2Error(Kind.UNAVAILABLE, "the server has too many connections (--max-connections): try again later")
