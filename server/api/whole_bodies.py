"""The bodies that the front reads itself: those that name their model, and those of calls that have none."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from v2serve.envelopes.compression import is_compressed
from v2serve.envelopes.messages import Buffer
from v2serve.server.inflating import inflated, joined, scanned
from v2serve.server.limits import Allowance, Claim, SizeLimits, refuse_arrival
from v2serve.server.transport.http_messages import HttpRequest

Found = TypeVar("Found")

MAX_JSON_BYTES = 16 << 20


async def read_whole(
    request: HttpRequest,
    limits: SizeLimits,
    arriving: Allowance,
    scan: Callable[[Buffer], Found],
    most_bytes: int = MAX_JSON_BYTES,
) -> tuple[Found, Buffer]:
    """Returns what `scan` finds in the inflated body, and that body. Until then it counts against `arriving`."""
    limit = min(most_bytes, limits.request_bytes)
    claim = Claim(arriving, replace(limits, request_bytes=limit), refuse_arrival)
    try:
        pieces, _ = await request.read(limit, claim.hold)
        body = await joined(pieces)
        pieces.clear()
        if is_compressed(request.header(b"content-encoding")):
            body = await inflated(body, limit)
        return await scanned(scan, body), body
    finally:
        claim.release()
