"""The form of messages on a socket. A frame is two lengths, a list of messages in MessagePack, and an attachment.

The attachment, if there is one, is the body of the frame's last message. A large upload goes so, to avoid a copy.
"""

import struct
from collections.abc import Sequence

import msgspec
import numpy as np

from .messages import Message, Submit

_LENGTHS = struct.Struct("<QQ")
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(list[Message]).decode


def frame(messages: Sequence[Message], attached_bytes: int = 0) -> bytearray:
    """Returns the frame up to its attachment, which the caller writes after it."""
    data = bytearray()
    try:
        _encode_into(messages, data, _LENGTHS.size)
    except UnicodeEncodeError:  # a client's or a handler's text may hold a lone surrogate
        plain = msgspec.to_builtins(messages, builtin_types=(bytes, bytearray, memoryview))
        _encode_into(_escape_surrogates(plain), data, _LENGTHS.size)
    _LENGTHS.pack_into(data, 0, len(data) - _LENGTHS.size, attached_bytes)
    return data


def _escape_surrogates(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escape_surrogates(key): _escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_surrogates(item) for item in value]
    return value


class FrameReader:
    """Turns a socket's bytes, however they are cut, into messages."""

    def __init__(self) -> None:
        self._start = b""
        self._frame: memoryview | None = None
        self.missing: memoryview | None = None
        """The rest of a frame that has begun. A caller may read into it, and then call `filled`."""

    def feed(self, data: bytes) -> list[Message]:
        messages: list[Message] = []
        view = memoryview(self._start + data)
        if self.missing:
            count = min(len(view), len(self.missing))
            self.missing[:count], view = view[:count], view[count:]
            messages += self.filled(count)
        while len(view) >= _LENGTHS.size:
            end = _LENGTHS.size + sum(_LENGTHS.unpack_from(view))
            if end <= len(view):
                messages += _read_frame(view)
            else:
                # Each frame gets a new buffer, as a handler may keep an array that is a view of it.
                self._frame = whole = np.empty(end, np.uint8).data
                whole[: len(view)], self.missing = view, whole[len(view) :]
            view = view[end:]
        self._start = bytes(view)
        return messages

    def filled(self, count: int) -> list[Message]:
        assert self._frame is not None and self.missing is not None
        self.missing = self.missing[count:] or None
        if self.missing:
            return []
        whole, self._frame = self._frame, None
        return _read_frame(whole)


def _read_frame(view: memoryview) -> list[Message]:
    size, attached_bytes = _LENGTHS.unpack_from(view)
    end = _LENGTHS.size + size
    messages = _decode(view[_LENGTHS.size : end])
    if attached_bytes and isinstance(messages[-1], Submit):
        messages[-1].body = view[end : end + attached_bytes]
    return messages
