"""The way between a feeder and its runner: a socket for messages, and shared memory for what is large."""

import copyreg
import io
import os
import pickle
import socket
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from v2serve.batching.transfer import to_torch
from v2serve.common.shared_memory import Reader, Slots
from v2serve.envelopes.datatypes import Array
from v2serve.envelopes.outputs import from_torch
from v2serve.server.ipc.channel import Channel
from v2serve.server.ipc.messages import NO_BODY, Credit, Message, Released, RowsMessage

_SLOT_BYTES, _SLOTS = 256 << 20, 256
# Below this, a copy through the socket costs less than a slot's bookkeeping.
_MIN_SHARED_BYTES = 16 << 10
_ALIGNMENT = 64
_CHUNKS_PER_ACKNOWLEDGEMENT = 16


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """torch's pickle would hold the whole batch that a slice is a view of, and might name the device."""
    return to_torch, (from_torch(tensor),)


def _reduce_array(array: Array) -> Any:
    """numpy's pickle takes several times as long to load."""
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and array.flags.c_contiguous and array.size:
        return np.ndarray, (array.shape, array.dtype.char, pickle.PickleBuffer(array.data))
    return array.__reduce_ex__(5)


class _Pickler(pickle.Pickler):
    dispatch_table = {**vars(copyreg)["dispatch_table"], torch.Tensor: _reduce_tensor, np.ndarray: _reduce_array}


class Link:
    """Each end has its slots to write to, and the other reads them in place for as long as it likes."""

    def __init__(self, connection: socket.socket) -> None:
        self.channel = Channel(connection)
        self._ours = Slots.if_possible(_SLOT_BYTES, _SLOTS)
        self._theirs: Reader | None = None
        self._lent: dict[int, memoryview] = {}
        self._outbox: list[Message] = []
        self._chunks_sent = self._chunks_acknowledged = self._chunks_taken = 0
        socket.send_fds(connection, [b"\0"], [self._ours.descriptor] if self._ours else [])
        self._is_introduced = False

    @property
    def chunks_in_flight(self) -> int:
        """How many of the chunks that this end has sent are not acknowledged yet."""
        return self._chunks_sent - self._chunks_acknowledged

    def acknowledge_chunk(self) -> None:
        self._chunks_taken += 1
        if self._chunks_taken % _CHUNKS_PER_ACKNOWLEDGEMENT == 0:
            self.put(Credit(self._chunks_taken, 0, 0))

    def put(self, message: Message) -> None:
        self._outbox.append(message)

    def put_rows(self, number: int, *contents: object, is_chunk: bool = False) -> None:
        """Raises if the contents cannot be pickled. Chunks go by the socket, which holds their sender back."""
        pieces = _pickled(contents, apart=not is_chunk)
        sizes = [len(piece) for piece in pieces]
        starts = _starts(sizes)
        is_shared = not is_chunk and _MIN_SHARED_BYTES <= starts[-1] <= _SLOT_BYTES
        memory = self._ours.take(starts[-1]) if self._ours and is_shared else None
        if memory is None:
            if len(pieces) > 1:
                pieces = _pickled(contents, apart=False)
            self.put(RowsMessage(number, pieces[0], is_chunk))
            self._chunks_sent += is_chunk
            return
        for piece, start in zip(pieces, starts, strict=False):
            memory[start : start + len(piece)] = piece
        slot = Slots.number_of(memory)
        self._lent[slot] = memory
        self.put(RowsMessage(number, NO_BODY, slot=slot, sizes=sizes))

    def flush(self) -> None:
        released = self._theirs.done_with() if self._theirs else []
        if released:
            self.put(Released(released))
        outbox, self._outbox = self._outbox, []
        self.channel.post(outbox)

    def receive(self) -> list[Message]:
        """Call this only when the socket can be read."""
        if not self._is_introduced:
            _, descriptors, _, _ = socket.recv_fds(self.channel.connection, 1, 1)
            self._is_introduced = True
            for descriptor in descriptors:
                self._theirs = Reader(descriptor, _SLOT_BYTES)
                os.close(descriptor)
        messages = self.channel.receive(wait=False)
        for message in messages:
            if type(message) is Released:
                for slot in message.slots:
                    del self._lent[slot]
            elif type(message) is Credit:
                self._chunks_acknowledged = message.seen
        return messages

    def open(self, message: RowsMessage) -> Callable[[], Any]:
        """Returns a function that loads the next of the message's contents each time it is called."""
        if message.slot is None or self._theirs is None:
            return pickle.Unpickler(io.BytesIO(message.body)).load
        starts = _starts(message.sizes)
        memory = self._theirs.read(message.slot, starts[-1])
        pickled, *buffers = (memory[start : start + size] for start, size in zip(starts, message.sizes, strict=False))
        return pickle.Unpickler(io.BytesIO(pickled), buffers=buffers).load

    def discard(self, message: RowsMessage) -> None:
        if message.slot is not None and self._theirs:
            self._theirs.read(message.slot, 1)  # a slot is released when its view goes


def _pickled(contents: tuple[object, ...], apart: bool) -> list[memoryview]:
    """Returns the pickle. If `apart`, the memory of each large array follows it, and is not copied into it."""
    file, buffers = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) < _MIN_SHARED_BYTES:
            return True
        buffers.append(raw)
        return False

    pickler = _Pickler(file, 5, buffer_callback=stays_inside if apart else None)
    for content in contents:
        pickler.dump(content)
    return [file.getbuffer(), *buffers]


def _starts(sizes: list[int]) -> list[int]:
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
