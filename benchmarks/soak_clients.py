"""The soak's clients: good requests, each with different values, and among them every kind of fault."""

import asyncio
import gzip
import json
import random
from argparse import Namespace
from collections import Counter

import aiohttp
import grpc
import numpy as np

from v2serve.envelopes import Tensor
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs.descriptors import message_class
from v2serve.envelopes.codecs.v2 import rest
from v2serve.envelopes.errors import Kind

from .workloads import GRPC_PATH, REST_PATH

LEFT = 0
"""This stands for the status of a caller who does not wait for one."""
# Each kind of request has its share of the load, and the statuses that it may get.
KINDS = {
    "json": (45, {200}),
    "binary": (25, {200}),
    "grpc": (25, {200}),
    "large": (1, {200}),
    "malformed": (3, {400}),
    "raise": (1, {500}),
}
# Only the embedded backend keeps these faults from the other callers.
FAULTS = {
    "die": (0.03, {500}),
    "same killer": (0.5, {500}),
    "hang": (0.003, {500}),
    "fork": (0.05, {200}),
    "expires": (0.2, {200, 504}),
    "many inputs": (0.01, {413}),
    "many strings": (0.01, {413}),
    "nested lists": (0.01, {413}),
    "empty deflate": (0.02, {400, 413}),
    "unread reply": (0.02, {LEFT}),
    "unfinished upload": (0.02, {LEFT}),
}
_STAY_SECONDS = 5


class Clients:
    def __init__(
        self, session: aiohttp.ClientSession, channel: grpc.aio.Channel, port: int, options: Namespace
    ) -> None:
        self.session, self.call, self.port, self.seed = session, channel.unary_unary(GRPC_PATH), port, options.seed
        self.is_embedded = options.engine == "embedded"
        self.kinds = KINDS | FAULTS if self.is_embedded else KINDS
        self.numbers = iter(range(options.requests))
        self.statuses: Counter[int] = Counter()
        self.sent: Counter[str] = Counter()
        self.wrong: list[str] = []
        entry = b'{"inputs": [{"name": "x", "datatype": "BYTES", "shape": [-1], "data": [%s""]}]}'
        self._bodies = {
            "many strings": (REST_PATH, gzip.compress(entry % (b'"a",' * 4_000_000))),
            "nested lists": (
                "/v1/embeddings",
                gzip.compress(b'{"model": "model", "input": [%s0]}' % (b"[[]]," * 3_000_000)),
            ),
            "empty deflate": (REST_PATH, b"\x03\x00" * 500_000),
        }
        self._many_inputs = b"\x0a\x05model" + b"\x2a\x00" * 4_000_000

    async def client(self) -> None:
        for number in self.numbers:
            chance = random.Random(f"{self.seed} {number}")
            (kind,) = chance.choices(list(self.kinds), [share for share, _ in self.kinds.values()])
            # No two requests hold the same values, so another's answer cannot pass for this one's.
            values = np.arange(20_000 if kind == "large" else chance.randint(1, 8)) + number * 100_000
            try:
                status, doubled = await self._send(kind, values)
            except (aiohttp.ClientError, TimeoutError) as error:
                self.wrong.append(f"request {number} ({kind}) got no answer: {error!r}")
                continue
            self.statuses[status] += 1
            self.sent[kind] += 1
            is_due = status in self.kinds[kind][1] or (status == 503 and not self.is_embedded)
            if not is_due or (status == 200 and not np.array_equal(doubled, values * 2)):
                self.wrong.append(f"request {number} ({kind}) got {status}, {doubled}")

    async def _send(self, kind: str, values: np.ndarray) -> tuple[int, object]:
        if kind in ("grpc", "many inputs"):
            return await self._by_grpc(values, self._many_inputs if kind == "many inputs" else None)
        if kind in self._bodies:
            return await self._post(*self._bodies[kind], {"Content-Encoding": "gzip"})
        if kind in ("binary", "large"):
            return await self._post(REST_PATH, *encode_request([Tensor("x", "INT64", values)]))
        if kind in ("unread reply", "unfinished upload"):
            return await self._leave(kind)
        data, act = ([-1], "die") if kind == "same killer" else (values.tolist(), kind)
        entry = {"name": "x", "datatype": "INT64", "shape": [len(data) + (kind == "malformed")], "data": data}
        body = json.dumps({"inputs": [entry], "parameters": {"act": act}}).encode()
        return await self._post(REST_PATH, body, {"X-Request-Timeout-Ms": "3"} if kind == "expires" else {})

    async def _post(self, path: str, body: bytes, headers: dict[str, str]) -> tuple[int, object]:
        async with self.session.post(path, data=body, headers=headers) as reply:
            body = await reply.read()
        if reply.status != 200:
            return reply.status, body
        return 200, rest.decode_reply(body, reply.headers.get("Inference-Header-Content-Length"))[0]["y"].data

    async def _leave(self, kind: str) -> tuple[int, object]:
        body, headers = encode_request([Tensor("x", "INT64", np.arange(1))], {"blob": 8 << 20})
        length = len(body)
        if kind == "unfinished upload":
            body += bytes(4 << 20)
            length = len(body) + 1
        fields = {**headers, "Host": "soak", "Content-Length": length}
        _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.transport.pause_reading()
        head = "".join([f"POST {REST_PATH} HTTP/1.1\r\n", *(f"{key}: {value}\r\n" for key, value in fields.items())])
        writer.write(f"{head}\r\n".encode() + body)
        asyncio.get_running_loop().call_later(_STAY_SECONDS, _hang_up, writer)
        return LEFT, None

    async def _by_grpc(self, values: np.ndarray, message: bytes | None) -> tuple[int, object]:
        entry = {"name": "x", "datatype": "INT64", "shape": values.shape}
        request = message_class("ModelInferRequest")(
            model_name="model", inputs=[entry], raw_input_contents=[values.tobytes()]
        )
        try:
            sent = await self.call(message or request.SerializeToString(), timeout=120)
        except grpc.aio.AioRpcError as error:
            # Only the server's own refusal counts as an answer, not a broken connection.
            code = error.code().name
            if code == Kind.UNAVAILABLE.grpc and "'model'" not in error.details():
                return -1, error.details()
            return next((kind.http for kind in Kind if kind.grpc == code), -1), error.details()
        return 200, np.frombuffer(message_class("ModelInferResponse").FromString(sent).raw_output_contents[0], np.int64)


def _hang_up(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.transport.abort()
