"""Reads a request's body against the limits, without joining or inflating it."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from v2serve.envelopes.compression import inflate, is_compressed, too_large
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error

# A client that sends nothing for this long has gone, and must not keep its share of the queue.
_STALL_SECONDS = 60


async def read_body(request: web.BaseRequest, limit: int, hold: Callable[[int], None]) -> tuple[list[bytes], int]:
    """The chunks as they came, and their size once inflated. `hold` is told the size so far, and may refuse it."""
    headers = request.headers
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    compressed = "Content-Encoding" in headers and is_compressed(headers["Content-Encoding"])
    if "Expect" in headers and headers["Expect"].lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    content = request.content
    chunks = []
    size = 0
    try:
        while not content.at_eof():
            if content.is_eof():
                chunk, _ = await content.readchunk()
            else:
                async with asyncio.timeout(_STALL_SECONDS):
                    chunk, _ = await content.readchunk()
            size += len(chunk)
            if size > limit:
                raise too_large(limit)
            hold(size)
            chunks.append(chunk)
    except TimeoutError:
        raise V2Error(Kind.DEADLINE, f"the body stopped arriving for {_STALL_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise InvalidRequest(f"the body could not be read: {error}") from None
    if compressed:
        # Measured and dropped: the worker inflates it again, and the front never holds a bomb.
        chunks = [b"".join(chunks)]
        size = max(size, await asyncio.to_thread(lambda: sum(map(len, inflate(chunks[0], limit)))))
        hold(size)
    return chunks, size
