"""Compares a handler that keeps 1,000 open sessions with the same handler without sessions, and checks every total.

One client sends both models the same numbers, in rounds that take turns. The client works on bare sockets, so
that the server sets the pace. The server's CPU time for a request is given too, as it does not depend on the client.
"""

import argparse
import json
import selectors
import socket
import statistics
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

import v2serve

HANDLER = """
from v2serve.handlers import Handler, Spec


class Total(Handler):
    sessions = {sessions}
    inputs = {{"n": Spec("INT64", [-1])}}
    outputs = {{"total": Spec("INT64", [-1])}}

    def forward(self, batch):
        states = batch.states if self.sessions else [{{}} for _ in range(batch.rows)]
        for state, n in zip(states, batch["n"].tolist()):
            state["total"] = state.get("total", 0) + n
        return {{"total": [state["total"] for state in states]}}
"""
_HEAD = b"POST /v2/models/model/infer HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n"
_BODY = b'{"parameters":{%s},"inputs":[{"name":"n","datatype":"INT64","shape":[1],"data":[%d]}]}'


@dataclass(slots=True)
class Counter:
    id: int
    total: int = 0


class Load:
    """Each connection sends the next request of the counter that has waited longest."""

    def __init__(self, server: v2serve.Server, has_sessions: bool, counters: int, clients: int, stack: ExitStack):
        self.wrong = self.answered = 0
        self._has_sessions = has_sessions
        self._front = psutil.Process(server.pid)
        self._idle = deque(Counter(number) for number in range(1, counters + 1))
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        self._connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(clients)]

    def run(self, seconds: float, at_least: int = 0) -> tuple[float, float]:
        """Returns the requests a second, and the server's microseconds of CPU for each."""
        before, cpu_before, started = self.answered, self._cpu_seconds(), time.perf_counter()
        with selectors.DefaultSelector() as selector:
            for connection in self._connections:
                selector.register(connection, selectors.EVENT_READ, [self._send(connection)])
            while selector.get_map():
                ready = selector.select(60)
                assert ready, "no reply for 60 s"
                goes_on = time.perf_counter() - started < seconds or self.answered - before < at_least
                for key, _ in ready:
                    self._read(key.fileobj, key.data.pop())
                    if goes_on:
                        key.data.append(self._send(key.fileobj))
                    else:
                        selector.unregister(key.fileobj)
        count = self.answered - before
        return count / (time.perf_counter() - started), 1e6 * (self._cpu_seconds() - cpu_before) / count

    def _send(self, connection: socket.socket) -> Counter:
        counter, marks = self._idle.popleft(), b""
        n = 1 + (counter.id + counter.total) % 9
        if self._has_sessions:
            starts = b"false" if counter.total else b"true"
            marks = b'"sequence_id":%d,"sequence_start":%s,"sequence_end":false' % (counter.id, starts)
        counter.total = counter.total + n if self._has_sessions else n
        body = _BODY % (marks, n)
        connection.sendall(_HEAD % len(body) + body)
        return counter

    def _read(self, connection: socket.socket, counter: Counter) -> None:
        reply = b""
        while not reply.endswith(b"}"):
            piece = connection.recv(4096)
            assert piece, reply
            reply += piece
        self.wrong += b'"data":[%d]' % counter.total not in reply
        self.answered += 1
        self._idle.append(counter)

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in [self._front, *self._front.children(recursive=True)])


def measure(sessions: int, clients: int, workers: int, rounds: int, seconds: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        loads = []
        for has_sessions in (False, True):
            handler = Path(folder, str(has_sessions), "total.py")
            handler.parent.mkdir()
            handler.write_text(HANDLER.format(sessions=has_sessions))
            config = {"maxNumSequence": sessions, "sequenceMaxIdleMSec": 600_000}
            server = stack.enter_context(
                v2serve.serve(handler, name="model", config=config, flags=[f"--workers={workers}"])
            )
            loads.append(Load(server, has_sessions, sessions, min(clients, sessions), stack))
        for load in loads:
            load.run(seconds / 2, at_least=sessions)  # this opens every session
        pairs = [[load.run(seconds) for load in loads] for _ in range(rounds)]
    median = statistics.median
    return {
        "open sessions": sessions,
        "requests in sessions": loads[1].answered,
        "wrong totals": sum(load.wrong for load in loads),
        "requests/s without sessions": round(median(plain[0] for plain, _ in pairs)),
        "requests/s with sessions": round(median(kept[0] for _, kept in pairs)),
        "throughput ratio": round(median(kept[0] / plain[0] for plain, kept in pairs), 3),
        "server CPU us/request without sessions": round(median(plain[1] for plain, _ in pairs), 1),
        "server CPU us/request with sessions": round(median(kept[1] for _, kept in pairs), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"sessions": 1000, "clients": 64, "workers": 1, "rounds": 7, "seconds": 2.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    figures = measure(**vars(parser.parse_args()))
    print(json.dumps(figures, indent=2))
    sys.exit(1 if figures["wrong totals"] else 0)


if __name__ == "__main__":
    main()
