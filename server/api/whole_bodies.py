"""The bodies that the front reads itself: those that name their model, and those of calls that have none."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from v2serve.envelopes.compression import is_compressed
from v2serve.envelopes.messages import Buffer
from v2serve.server.models.admission import Arrived
from v2serve.server.transport.http_messages import HttpRequest
from v2serve.server.transport.inflating import inflated, joined, scanned
from v2serve.server.transport.limits import Allowance, Claim, SizeLimits, refuse_arrival

Found = TypeVar("Found")

MAX_JSON_BYTES = 16 << 20


async def read_inflated(request: HttpRequest, limit: int, claim: Claim) -> Buffer:
    pieces, _ = await request.read(limit, claim.hold)  # it holds the size once inflated
    body = await joined(pieces)
    pieces.clear()
    return await inflated(body, limit) if is_compressed(request.header(b"content-encoding")) else body


async def read_whole(
    request: HttpRequest,
    limits: SizeLimits,
    arriving: Allowance,
    scan: Callable[[Buffer], Found],
    most_bytes: int = MAX_JSON_BYTES,
) -> tuple[Found, Arrived]:
    """What `scan` finds in the body, and the body."""
    timeout, limit = request.timeout, min(most_bytes, limits.request_bytes)
    claim = Claim(arriving, replace(limits, request_bytes=limit), refuse_arrival)
    try:
        found = await scanned(scan, body := await read_inflated(request, limit, claim))
    finally:
        claim.release()
    return found, Arrived([body], request.arrived_at, timeout, request.connection, request.tag)
