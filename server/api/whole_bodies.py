"""For the routes that name their model in the body, which must then be read before it can be admitted."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from v2serve.envelopes.compression import is_compressed
from v2serve.envelopes.messages import Buffer
from v2serve.server.models.admission import Arrived
from v2serve.server.transport.http_messages import HttpRequest
from v2serve.server.transport.inflating import inflated, joined, off_the_loop
from v2serve.server.transport.limits import Allowance, Claim, SizeLimits, refuse_arrival

Found = TypeVar("Found")

MAX_JSON_BYTES = 16 << 20
_MAX_BYTES_SCANNED_AT_ONCE = 256 << 10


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
        pieces, _ = await request.read(limit, claim.hold)  # it holds the size once inflated
        body = await joined(pieces)
        pieces.clear()
        if is_compressed(request.header(b"content-encoding")):
            body = await inflated(body, limit)
        found = scan(body) if len(body) <= _MAX_BYTES_SCANNED_AT_ONCE else await off_the_loop(partial(scan, body))
    finally:
        claim.release()
    return found, Arrived([body], request.arrived_at, timeout, request.connection, request.tag)
