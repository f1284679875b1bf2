"""Compresses a reply for a client that asks for just that, as tritonclient's `response_compression_algorithm` does.

Most libraries list several encodings whether or not their user cares, and compressing for those would slow them all.
"""

import zlib
from functools import partial

from v2serve.server.inflating import off_the_loop

from .http_messages import HttpResponse

ENCODINGS = {b"gzip": 16, b"deflate": 0}
"""What each encoding adds to zlib's window bits."""
_MAX_BYTES_AT_ONCE = 32 << 10
_SLICE_BYTES = 256 << 10


async def compressed(response: HttpResponse, encoding: bytes) -> HttpResponse:
    """Compresses a successful response. An error is never compressed, as tritonclient would not inflate it."""
    body = memoryview(response.body)
    bits = min(max(len(body).bit_length(), 9), 15)  # setting up a full window costs more than a small reply
    compressor = zlib.compressobj(1, zlib.DEFLATED, bits + ENCODINGS[encoding], bits - 7)
    if len(body) <= _MAX_BYTES_AT_ONCE:
        pieces = [compressor.compress(body)]
    else:
        slices = (body[start : start + _SLICE_BYTES] for start in range(0, len(body), _SLICE_BYTES))
        pieces = [await off_the_loop(partial(compressor.compress, piece)) for piece in slices]
    headers = b"%sContent-Encoding: %s\r\n" % (response.headers, encoding)
    return HttpResponse(200, b"".join([*pieces, compressor.flush()]), headers)
