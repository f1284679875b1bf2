"""All that crosses between the front, a runner and its feeders, and its form on a socket. No I/O, and no torch.

Each message about a request names it by an id that is never used again. One with an unknown id is dropped.
"""

import marshal
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from v2serve.envelopes.messages import Buffer, Head, Span

CANCELLED = 499
# The front takes a process that holds work for hung once it has been silent for this and the model's responseTimeout.
BEAT_SECONDS = 0.1
Recorded = tuple[str, str, dict[str, str], float]
"""A value of a handler's metric: its kind, name, labels and value."""
_LENGTHS = struct.Struct("<IQ")


class Submit(NamedTuple):
    """A request. Its body is in a slot of the front's shared memory, or else is `body`."""

    id: int
    codec: str
    headers: dict[str, str]
    slot: int | None
    size: int
    on_trial: bool = False
    """A worker was lost while it held this, so it now runs alone."""
    arrived_at: float = 0.0
    """On the monotonic clock, which all processes share."""
    request_id: str = ""
    is_id_given: bool = False
    is_traced: bool = False
    body: Sequence[Buffer] = ()


class Digests(NamedTuple):
    """Of a request on trial: sent before it is decoded, and with the second again before it is run."""

    id: int
    exact: bytes
    without_id: bytes | None
    request_id: str = ""


class Refuse(NamedTuple):
    """The front's `Culprits`."""

    exact: dict[Any, float]
    sizes: dict[Any, float]
    any_id: dict[Any, float]


class Cancel(NamedTuple):
    """Its caller has left, or its deadline has passed. A `Submit` still gets its one `Done`; a runner echoes it."""

    id: int


class Pause(NamedTuple):
    """A stream's caller is behind with reading, or has caught up. It waits only if that holds up no other."""

    id: int
    paused: bool


class Threads(NamedTuple):
    """A worker's share of the cores, now that its model has another number of them."""

    each: int


class Ready(NamedTuple):
    """A worker's first message: the fields of its `ModelInfo`."""

    described: dict[str, Any]


class NotLoaded(NamedTuple):
    reason: str


class Credit(NamedTuple):
    """Asks for one delivery, of at most so much. It is void if more than `seen` requests have been sent."""

    seen: int
    requests: int
    size: int


class Chunk(NamedTuple):
    """The next part of a reply. An empty one only says that a request on trial has got so far."""

    id: int
    status: int = 200
    head: Head | None = None
    request_id: str = ""
    body: Sequence[Buffer] = ()


class Done(NamedTuple):
    id: int
    status: int
    json_length: int | None = None
    head: Head | None = None
    is_refusal: bool = False
    request_id: str = ""
    rows: int = 0
    spans: Sequence[Span] = ()
    body: Sequence[Buffer] = ()


class Released(NamedTuple):
    """The receiver's shared slots that the sender no longer reads."""

    slots: list[int]


class Stats(NamedTuple):
    """The work since the last one. An empty one still shows that the process is not hung."""

    seconds: dict[str, float]
    forwards: list[tuple[int, int, int, int]]
    first_chunks: Sequence[float] = ()
    later_chunks: Sequence[float] = ()
    recorded: Sequence[Recorded] = ()
    gpu_bytes: dict[str, int] | None = None


class RowsMessage(NamedTuple):
    """A request's prepared rows on their way to the runner, or its outputs on their way back.

    It is a pickle and its buffers, of these `sizes`, in a slot of the sender's shared memory; or else it is `body`.
    """

    id: int
    slot: int | None
    sizes: list[int]
    is_chunk: bool = False
    body: Sequence[Buffer] = ()


_WithBody = Submit | Done | RowsMessage | Chunk
Message = _WithBody | Pause | Cancel | Ready | NotLoaded | Credit | Released | Stats | Digests | Refuse | Threads
_KINDS: tuple[Any, ...] = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_WITH_BODIES = len(get_args(_WithBody))


def frame(messages: Sequence[Message]) -> list[Buffer]:
    """For one write: two lengths, the marshalled messages, then their bodies end to end."""
    heads, total = [], 0
    bodies: list[Buffer] = []
    message: Any
    for message in messages:
        if (number := _NUMBERS[type(message)]) < _WITH_BODIES:
            bodies += message.body
            total += (size := sum(map(len, message.body)))
            heads.append((number, size, message[:-1]))
        else:
            heads.append((number, 0, tuple(message)))
    encoded = marshal.dumps(heads)
    return [_LENGTHS.pack(len(encoded), total) + encoded, *bodies]


class FrameReader:
    """Turns a socket's bytes, however they are cut, into messages. Each body is then one piece."""

    def __init__(self) -> None:
        self._start = b""
        self._frame: memoryview | None = None
        self.missing: memoryview | None = None
        """The rest of a frame that has begun. It may be read in place, and then `filled` told."""

    def feed(self, data: bytes) -> list[Message]:
        messages: list[Message] = []
        view = memoryview(self._start + data if self._start else data)
        if self.missing:
            count = min(len(view), len(self.missing))
            self.missing[:count], view = view[:count], view[count:]
            messages += self.filled(count)
        while len(view) >= _LENGTHS.size:
            if (end := _LENGTHS.size + sum(_LENGTHS.unpack_from(view))) > len(view):
                # A new buffer each time: a handler may keep an array that is a view of it.
                self._frame = whole = np.empty(end, np.uint8).data
                whole[: len(view)], self.missing = view, whole[len(view) :]
            else:
                messages += _read_frame(view)
            view = view[end:]
        self._start = bytes(view)
        return messages

    def filled(self, count: int) -> list[Message]:
        assert self._frame is not None and self.missing is not None
        self.missing = self.missing[count:] or None
        if self.missing:
            return []
        whole, self._frame = self._frame, None
        return list(_read_frame(whole))


def _read_frame(view: memoryview) -> Iterator[Message]:
    start = _LENGTHS.size + _LENGTHS.unpack_from(view)[0]
    for number, size, fields in marshal.loads(view[_LENGTHS.size : start]):
        if number < _WITH_BODIES:
            fields = (*fields, (view[start : (start := start + size)],))
        yield tuple.__new__(_KINDS[number], fields)
