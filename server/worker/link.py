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
from v2serve.server.ipc.messages import Message, Released, RowsMessage

_SLOT_BYTES, _SLOTS = 256 << 20, 256
# Below this, a copy through the socket costs less than a slot's bookkeeping.
_MIN_SHARED_BYTES = 16 << 10
_ALIGNMENT = 64


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """torch's own pickle would hold the whole batch that a slice is a view of, and might name the device."""
    return to_torch, (from_torch(tensor),)


def _reduce_array(array: Array) -> Any:
    """numpy's own takes several times as long to load."""
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and array.flags.c_contiguous and array.size:
        return np.ndarray, (array.shape, array.dtype.char, pickle.PickleBuffer(array.data))
    return array.__reduce_ex__(5)


class _Pickler(pickle.Pickler):
    dispatch_table = {**vars(copyreg)["dispatch_table"], torch.Tensor: _reduce_tensor, np.ndarray: _reduce_array}


class Link:
    """Each end writes to slots of its own, and the other reads them in place for as long as it likes."""

    def __init__(self, connection: socket.socket) -> None:
        self.channel = Channel(connection)
        self._own = Slots.if_possible(_SLOT_BYTES, _SLOTS)
        self._theirs: Reader | None = None
        self._lent: dict[int, memoryview] = {}
        self._outbox: list[Message] = []
        socket.send_fds(connection, [b"\0"], [self._own.descriptor] if self._own else [])
        self._is_introduced = False

    def put(self, message: Message) -> None:
        self._outbox.append(message)

    def put_rows(self, number: int, *contents: object, is_chunk: bool = False) -> None:
        """Raises if the contents cannot be pickled. Chunks go by the socket, which holds their sender back."""
        pieces = _pickled(contents, apart=not is_chunk)
        sizes = [len(piece) for piece in pieces]
        starts = _starts(sizes)
        is_shared = not is_chunk and _MIN_SHARED_BYTES <= starts[-1] <= _SLOT_BYTES
        if self._own and is_shared and (memory := self._own.take(starts[-1])):
            for piece, start in zip(pieces, starts, strict=False):
                memory[start : start + len(piece)] = piece
            self._lent[slot := Slots.number_of(memory)] = memory
            self.put(RowsMessage(number, slot, sizes))
        else:
            self.put(
                RowsMessage(number, None, [], is_chunk, pieces if len(pieces) == 1 else _pickled(contents, apart=False))
            )

    def flush(self) -> None:
        if self._theirs and (released := self._theirs.done_with()):
            self.put(Released(released))
        outbox, self._outbox = self._outbox, []
        self.channel.post(outbox)

    def receive(self) -> list[Message]:
        """Call it when the socket can be read."""
        if not self._is_introduced:
            _, descriptors, _, _ = socket.recv_fds(self.channel.connection, 1, 1)
            self._is_introduced = True
            for descriptor in descriptors:
                self._theirs = Reader(descriptor, _SLOT_BYTES)
                os.close(descriptor)
        messages = self.channel.receive(wait=False)
        for message in messages:
            for slot in message.slots if type(message) is Released else ():
                del self._lent[slot]
        return messages

    def open(self, message: RowsMessage) -> Callable[[], Any]:
        """Each call of the result loads the next of its contents."""
        if message.slot is None or self._theirs is None:
            return pickle.Unpickler(io.BytesIO(message.body[0])).load
        starts = _starts(message.sizes)
        memory = self._theirs.read(message.slot, starts[-1])
        pickled, *buffers = (memory[start : start + size] for start, size in zip(starts, message.sizes, strict=False))
        return pickle.Unpickler(io.BytesIO(pickled), buffers=buffers).load

    def discard(self, message: RowsMessage) -> None:
        if message.slot is not None and self._theirs:
            self._theirs.read(message.slot, 1)  # a slot is released when its view goes


def _pickled(contents: tuple[object, ...], apart: bool) -> list[memoryview]:
    """The pickle, and if `apart`, the memory of its large arrays, which is then not in it."""
    file, buffers = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_apart := len(raw := buffer.raw()) >= _MIN_SHARED_BYTES:
            buffers.append(raw)
        return not is_apart

    pickler = _Pickler(file, 5, buffer_callback=stays_inside if apart else None)
    for content in contents:
        pickler.dump(content)
    return [file.getbuffer(), *buffers]


def _starts(sizes: list[int]) -> list[int]:
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
