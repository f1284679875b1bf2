"""The layout of HTTP/2's frames, with the names and numbers of RFC 9113."""

import struct
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM = ACK = 1
END_HEADERS, PADDED, HAS_PRIORITY = 4, 8, 32
TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(1, 7)

MAX_FRAME_BYTES = 16384  # the protocol's default, which every peer takes
MAX_WINDOW = MAX_STREAM_ID = (1 << 31) - 1
DEFAULT_WINDOW = 65535
_MAX_RUN_FRAMES = 64

FRAME_HEAD = struct.Struct(">IBI")  # length and type, flags, stream id
HEAD_BYTES = FRAME_HEAD.size
SETTING = struct.Struct(">HI")

Run = NDArray[np.uint8]
"""The payloads of equal DATA frames that follow one another, a row for each. A large message is dozens."""


class ErrorCode(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The client broke the protocol in a way that ends its connection."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def unpadded(flags: int, payload: memoryview, least: int = 0) -> memoryview:
    """Returns the payload without its padding. At least `least` bytes must be left."""
    if len(payload) < least + bool(flags & PADDED):
        raise Violation("a frame is too short for its flags", ErrorCode.FRAME_SIZE_ERROR)
    if not flags & PADDED:
        return payload
    end = len(payload) - payload[0]
    if end < 1 + least:
        raise Violation("a frame's padding is longer than its payload")
    return payload[1:end]


def read_run(data: memoryview, frame_bytes: int) -> Run:
    """Returns a view of the payloads of the frames that begin `data` and have the same head."""
    rows: Run = np.ndarray((min(len(data) // frame_bytes, _MAX_RUN_FRAMES), frame_bytes), np.uint8, data)
    heads, count = rows[:, :HEAD_BYTES].tobytes(), len(rows)
    while not heads.startswith(heads[:HEAD_BYTES] * count):
        count -= 1
    return rows[:count, HEAD_BYTES:]
