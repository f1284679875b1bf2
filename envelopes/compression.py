"""gzip and deflate bodies, inflated a piece at a time so that a limit can stop them."""

import zlib
from collections.abc import Iterator

from .errors import InvalidRequest, Kind, V2Error, show
from .messages import Buffer

DEFAULT_MAX_REQUEST_BYTES = 64 << 20
_PIECE_BYTES = 256 << 10
# zlib copies what it has not consumed at each step, so it is fed little at a time.
_FEED_BYTES = 16 << 10
# No compressor writes much more than it was given, or a gzip member for every few bytes. Either costs time for nothing.
_SLACK_BYTES = 256 << 10
_MIN_MEMBERS, _BYTES_FOR_EACH_MEMBER = 1024, 16 << 10


def too_large(limit: int) -> V2Error:
    return V2Error(Kind.TOO_LARGE, f"the request is larger than the limit of {limit} bytes (after decompression)")


def is_compressed(content_encoding: str | None) -> bool:
    coding = (content_encoding or "").strip().lower()
    if coding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise InvalidRequest(f"expected Content-Encoding gzip or deflate, got {show(content_encoding)}")
    return coding not in ("", "identity")


def inflate(body: Buffer, limit: int) -> Iterator[bytes]:
    """The inflated body, in pieces. Takes gzip, of one member or several, and deflate with or without its wrapper."""
    view = memoryview(body)
    has_header = bytes(view[:2]) == b"\x1f\x8b" or (
        len(view) > 1 and view[0] & 15 == 8 and (view[0] << 8 | view[1]) % 31 == 0
    )
    wbits = 32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
    inflater = zlib.decompressobj(wbits)
    total, members, most_members = 0, 1, max(_MIN_MEMBERS, limit // _BYTES_FOR_EACH_MEMBER)
    try:
        for start in range(0, len(view), _FEED_BYTES):
            if start > 2 * total + _SLACK_BYTES:
                raise InvalidRequest("the compressed body is mostly empty blocks")
            pending: Buffer = view[start : start + _FEED_BYTES]
            more_output = False
            while pending or more_output:
                if inflater.eof:
                    members += 1
                    if members > most_members:
                        raise V2Error(Kind.TOO_LARGE, f"the compressed body has more than {most_members} members")
                    inflater = zlib.decompressobj(wbits)
                piece = inflater.decompress(pending, _PIECE_BYTES)
                total += len(piece)
                if total > limit:
                    raise too_large(limit)
                yield piece
                pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                more_output = len(piece) == _PIECE_BYTES and not inflater.eof
    except zlib.error as error:
        raise InvalidRequest(f"the compressed body is damaged: {error}") from None
    if not inflater.eof:
        raise InvalidRequest("the compressed body is cut short")
