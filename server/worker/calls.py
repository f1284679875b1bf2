"""A pipeline's calls, in its worker: each goes to the front, which submits it to the called model."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from v2serve.common import shared_memory
from v2serve.envelopes.client import readable
from v2serve.envelopes.codecs import codec_named
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.codecs.v2.calls import STREAM_CODEC_NAME, split_chunk
from v2serve.envelopes.codecs.v2.raw import raw_reader
from v2serve.envelopes.codecs.v2.rest import encode_tensor
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, ActiveRequest, Buffer, Reply, Request, Response, Tensor
from v2serve.runtime.pipeline_executor import PipelineExecutor
from v2serve.server.ipc.channel import Channel
from v2serve.server.ipc.messages import (
    BEAT_SECONDS,
    NO_BODY,
    Call,
    CallReply,
    CancelCall,
    ChunksRead,
    Failed,
    Message,
    SlotLent,
    WantSlot,
)

# The front pauses a stream that has much unread, so it is told of what has been read in steps of this size.
_REPORTED_BYTES = 256 << 10
_IDLE_SECONDS = 3600


class _Sizes(msgspec.Struct, gc=False):
    binary_data_size: int


class _Output(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: list[int]
    parameters: _Sizes


class _ReplyHead(msgspec.Struct, gc=False):
    outputs: list[_Output]
    parameters: dict[str, Any] = {}


_read_head = msgspec.json.Decoder(_ReplyHead).decode


class FrontCalls:
    def __init__(
        self, executor: PipelineExecutor, slots: shared_memory.Reader | None, send: Callable[[Message], None]
    ) -> None:
        """`send` adds a message to the next write."""
        self.open: dict[int, _OpenCall] = {}
        self.loop = executor.stepped.loop
        self._executor = executor
        self._slots = slots
        self._send = send
        self._wake = executor.stepped.wake
        self._numbers = itertools.count()
        self._is_listening = False
        executor.models = self

    def start(self, caller: ActiveRequest, model: str, request: Request, streams: bool) -> "_OpenCall":
        pieces: list[bytes] = []
        head = dumps(
            {
                "id": request.id,
                "inputs": [encode_tensor(tensor, pieces) for tensor in request.inputs.values()],
                "parameters": {**request.parameters, "binary_data_output": True},
            }
        )
        headers = {JSON_LENGTH_HEADER: str(len(head))}
        return self._start(caller, model, STREAM_CODEC_NAME if streams else "rest", headers, [head, *pieces])

    async def post(
        self, caller: ActiveRequest, model: str, codec: str, body: bytes, headers: dict[str, str], timeout: float | None
    ) -> Reply:
        call, pieces = self._start(caller, model, codec, headers, [body], timeout), []
        try:
            while True:
                await call.wait()
                reply = call.take()
                pieces.append(reply.body)
                if not reply.is_chunk:
                    return Reply(reply.status, b"".join(pieces), reply.json_length, reply.head)
        except V2Error as error:
            return codec_named(codec).refuse(error)
        finally:
            call.close()

    def send(self, message: Message) -> None:
        self._send(message)
        self._wake()

    def wait(self, front: Channel) -> None:
        """Runs the pipeline's timers and sockets until there is something to send, or the front has written."""
        if not self._is_listening:
            self._is_listening = True
            self.loop.add_reader(front.connection, self._wake)
        self._executor.run_loop(BEAT_SECONDS if self._executor.is_on_device else _IDLE_SECONDS)

    def handle(self, message: Message) -> None:
        if type(message) is CallReply:
            if message.slot is not None:  # the slot is released when this view goes, even if nobody waits for it
                assert self._slots is not None
                message.body = self._slots.read(message.slot, message.size)
            if message.id in self.open:
                self.open[message.id].put(message)
        elif type(message) is Failed:
            if message.id in self.open:
                self.open[message.id].put(message)
        elif type(message) is SlotLent:
            self._send_large(message)

    def _start(
        self,
        caller: ActiveRequest,
        model: str,
        codec: str,
        headers: dict[str, str],
        pieces: list[bytes],
        timeout: float | None = None,
    ) -> "_OpenCall":
        number, size = next(self._numbers), sum(map(len, pieces))
        message = Call(number, caller.id, model, codec, headers, caller.log_id, size, NO_BODY, None, timeout)
        self.open[number] = call = _OpenCall(self, message)
        if self._slots and shared_memory.MIN_BYTES <= size <= shared_memory.SLOT_BYTES:
            call.unsent = pieces
            self.send(WantSlot(number, size))
        else:
            message.body = memoryview(b"".join(pieces))
            self.send(message)
        return call

    def _send_large(self, lent: SlotLent) -> None:
        """The body is written straight to where the called model's worker reads it."""
        assert self._slots is not None
        call = self.open.get(lent.id)
        if call:
            pieces, call.unsent = call.unsent, []
            if lent.slot is None:
                call.message.body = memoryview(b"".join(pieces))
            else:
                self._slots.write(lent.slot, pieces)
                call.message.slot = lent.slot
            self.send(call.message)
        if lent.slot is not None:
            self._slots.give_back(lent.slot)


class _OpenCall:
    def __init__(self, calls: FrontCalls, message: Call) -> None:
        self.message = message
        self.unsent: list[bytes] = []
        """A large body, while it waits for a slot."""
        self._calls = calls
        self._received: deque[CallReply | Failed] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._unreported = 0
        self._has_ended = False

    def put(self, message: CallReply | Failed) -> None:
        self._received.append(message)
        if type(message) is Failed or not message.is_chunk:  # type: ignore[union-attr]
            del self._calls.open[message.id]
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def wait(self) -> asyncio.Future[None]:
        """The future is done once there is something to `take`."""
        self._waiter = asyncio.Future(loop=self._calls.loop)
        if self._received:
            self._waiter.set_result(None)
        return self._waiter

    def take(self) -> CallReply:
        message = self._received.popleft()
        if isinstance(message, Failed):
            raise message.error()
        if message.is_chunk:
            self._unreported += message.size
            if self._unreported >= _REPORTED_BYTES:
                self._calls.send(ChunksRead(message.id, self._unreported))
                self._unreported = 0
        return message

    async def next(self) -> Response | None:
        if self._has_ended:
            return None
        await self.wait()
        reply = self.take()
        self._has_ended = not reply.is_chunk
        if self.message.codec == "rest":
            return _response(reply.body, reply.json_length or reply.size)
        return _response(*split_chunk(reply.body)) if reply.size else None

    def close(self) -> None:
        if self._calls.open.pop(self.message.id, None):
            self._calls.send(CancelCall(self.message.id))
        if self._waiter:
            self._waiter.cancel()


def _response(body: Buffer, json_length: int) -> Response:
    """The arrays are copies, so that they are aligned and writable, and keep no other call's reply in memory."""
    head, start, outputs = _read_head(body[:json_length]), json_length, {}
    for output in head.outputs:
        end = start + output.parameters.binary_data_size
        datatype = output.datatype
        data = raw_reader(datatype)(body[start:end], datatype, output.shape)
        outputs[output.name] = readable(Tensor(output.name, datatype, data)) if datatype == "BYTES" else data.copy()
        start = end
    return Response(outputs, head.parameters)
