"""HTTP/2's header blocks: their compression, which is the hpack package's, and the rules of RFC 9113 section 8."""

import re
from collections.abc import Iterable
from operator import itemgetter

import hpack
from msgspec import Struct

from .http2_frames import ErrorCode, Violation

MAX_HEADER_BYTES = 64 << 10

Headers = dict[bytes, bytes]

_PSEUDO_HEADERS = {b":method", b":scheme", b":authority", b":path"}
_CONNECTION_HEADERS = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
_IS_NAME = re.compile(rb"[!-9;-@\[-~]+").fullmatch  # visible ASCII, with no capital and no colon
_IS_VALUE = re.compile(rb"(?![ \t])[^\0\r\n]*+(?<![ \t])").fullmatch
_IS_LENGTH = re.compile(rb"\d{1,19}").fullmatch


class HeaderBlock(Struct):
    headers: Headers
    is_request: bool = False
    is_trailers: bool = False
    """A block that is neither a request nor trailers is malformed."""
    content_length: int | None = None


def encode_headers(fields: Iterable[tuple[str, str]]) -> bytes:
    """The block adds nothing to the peer's table, so it means the same on any connection at any time."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


class HeaderDecoder:
    """A client mostly repeats one block, which means the same for as long as the table does not change."""

    def __init__(self) -> None:
        self._hpack = hpack.Decoder(MAX_HEADER_BYTES)
        self.cached_bytes: bytes | None = None
        self.cached = HeaderBlock({})

    def decode(self, encoded: bytes) -> HeaderBlock:
        if encoded == self.cached_bytes:
            return self.cached
        table = self._hpack.header_table.dynamic_entries
        count, newest = len(table), next(iter(table), None)
        try:
            block = _checked(list(self._hpack.decode(encoded, raw=True)))
        except (hpack.HPACKError, ValueError):  # hpack fails to word its own error about a huge index
            raise Violation("a header block cannot be decoded, or is too large", ErrorCode.COMPRESSION_ERROR) from None
        if len(table) == count and next(iter(table), None) is newest:
            self.cached_bytes, self.cached = encoded, block
        else:
            self.cached_bytes, self.cached = None, HeaderBlock({})
        return block


def _checked(fields: list[tuple[bytes, bytes]]) -> HeaderBlock:
    """A client that sends deadlines changes its block with every call, so this has no loop in Python."""
    headers = dict(fields)
    pseudo = headers.keys() & _PSEUDO_HEADERS
    # A pseudo-header that is unknown, repeated or late is among these names, and fails by its colon.
    names, values = map(itemgetter(0), fields[len(pseudo) :]), map(itemgetter(1), fields)
    if not (all(map(_IS_NAME, names)) and all(map(_IS_VALUE, values)) and _CONNECTION_HEADERS.isdisjoint(headers)):
        return HeaderBlock({})
    replaced = dict(set(fields) - headers.items())  # the last of several values counts
    if b"te" in replaced or headers.get(b"te", b"trailers").lower() != b"trailers":
        return HeaderBlock({})
    length = headers.get(b"content-length")
    if length is not None and (b"content-length" in replaced or not _IS_LENGTH(length)):
        return HeaderBlock({})
    return HeaderBlock(headers, _names_a_target(headers), not pseudo, int(length) if length else None)


def _names_a_target(headers: Headers) -> bool:
    method, path = headers.get(b":method"), headers.get(b":path", b"")
    if method == b"CONNECT":
        return b":authority" in headers and b":scheme" not in headers and b":path" not in headers
    is_path = path.startswith(b"/") or (path == b"*" and method == b"OPTIONS")
    return bool(method and headers.get(b":scheme") and is_path)
